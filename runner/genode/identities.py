"""GenODE's keys. Those that hash its own source files are only ever compared, as opaque text."""

import hashlib
from collections.abc import Mapping
from typing import Any

from runner.digests import digest_json


def measurement_identity(row: Mapping[str, Any]) -> str:
    """A row's key in cases.json. Solver, NFE and clock play no part."""
    return digest_json([row["context_id"], row["seed"], row["reference_id"]])


def clock_request_id(row: Mapping[str, Any], member: int, replicate: int) -> str:
    """The candidate plays no part, so that all candidates see the same random draws."""
    return digest_json([row["context_id"], row["solver"], row["nfe"], row["seed"], member, replicate])


def clock_rng_seed(seed: int, request_id: str) -> int:
    """The seed that GenODE's policies give their generator for one draw."""
    digest = hashlib.sha256(f"genode-clock-rng-v1\0{seed}\0{request_id}".encode()).digest()
    return int.from_bytes(digest[:8], "little") % 2**63
