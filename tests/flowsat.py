"""What FlowSat's own code gives on the stand-in tree and checkpoint. docs/fmow.md says how it was run."""

import json
from pathlib import Path

UPSTREAM = json.loads(Path(__file__).with_suffix(".json").read_text())
