"""GenODE's keys. Those that hash its own source files are only ever compared, as opaque text."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from runner.contract.errors import InputError
from runner.digests import digest_bytes, digest_json

ABSOLUTE_PATH = re.compile(r"(~|[A-Za-z]:)?[/\\]")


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


def namespaced_digest(namespace: str, value: Any) -> str:
    _refuse_paths(namespace, value)
    try:
        text = json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False, allow_nan=False).encode()
    except ValueError as error:
        raise InputError(f"{namespace} cannot be hashed: {error}.", "Give finite numbers and valid text.") from None
    return f"{namespace}:{digest_bytes(namespace.encode() + bytes(1) + text)}"


def _refuse_paths(field: str, value: Any) -> None:
    if isinstance(value, str) and ABSOLUTE_PATH.match(value):
        raise InputError(f"{field} is the absolute path {value!r}.", "An identity must be the same on any machine.")
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            _refuse_paths(f"{field}.{key}", inner)


def kid_reference_id(reference_block: dict[str, Any]) -> str:
    return namespaced_digest("kid-reference", reference_block)


def lpips_reference_id(target: dict[str, Any], target_generator: dict[str, Any]) -> str:
    return namespaced_digest("lpips-target", {"generator": target_generator} | target)


def prompt_reference_id(context_id: str, case: Mapping[str, Any]) -> str:
    return digest_json({"prompt_id": context_id} | {key: case[key] for key in ("image_id", "caption_id", "prompt")})


def text_protocol(binding: dict[str, Any], scorer: Mapping[str, Any]) -> str:
    """A text row's measurement_protocol."""
    images = {"clock_protocol": "shared_density64_v1", "postprocess": "decoded_clamp_round_uint8_v1"}
    scores = {key: scorer[key] for key in ("asset_manifest_sha256", "weight_fingerprints")}
    parts = images | {"runtime": binding}, scores | {"scorer_versions": scorer["versions"]}
    return digest_json([digest_json(part) for part in parts])
