"""The digest recipes. Results and locks store their values, so a recipe never changes."""

import hashlib
import json
from pathlib import Path


def digest_bytes(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def digest_file(path: Path | str) -> str:
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (a Path per file slows large sets)
        while block := file.read(1 << 18):
            digest.update(block)
    return digest.hexdigest()


def digest_json(value: object) -> str:
    """Digest of a JSON value, whatever the order of its keys."""
    return digest_bytes(json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False).encode())


def sample_seed(seed: int, sample_id: str) -> int:
    """The seed of one sample's noise. It has 52 bits, which every JSON reader keeps exactly."""
    return int(digest_json([seed, sample_id])[:13], 16)
