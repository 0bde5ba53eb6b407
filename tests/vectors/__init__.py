"""Expected values from GenODE (MIT). Each file states its own provenance and tolerance."""

import json
from pathlib import Path


def cases(name):
    """The file's (input, expected) pairs."""
    found = json.loads((Path(__file__).parent / f"{name}.json").read_text())["cases"]
    return [(case["input"], case["expected"]) for case in found]
