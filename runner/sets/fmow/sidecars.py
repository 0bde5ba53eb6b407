"""From an fMoW sidecar to the seven values that FlowSat is conditioned on."""

import json
import math
from pathlib import Path
from typing import Any

from runner.contract.errors import InputError
from runner.sets.text import read_text

DEFAULT_DATE = (2015.0, 6.0, 15.0)


def read_sidecar(path: Path) -> dict[str, Any]:
    try:
        sidecar = json.loads(read_text(path))
        if not isinstance(sidecar, dict):
            raise ValueError("it is not a JSON object")
        return describe(sidecar)
    except (ValueError, RecursionError) as error:
        raise InputError(f"its sidecar is broken: {error}", "") from None


def describe(sidecar: dict[str, Any]) -> dict[str, Any]:
    """The values in their own units, and `vector`, in which each is scaled to about 0 to 1000 and never clamped."""
    longitude, latitude = _coordinates(sidecar)
    gsd, cloud = _number(sidecar, "gsd", 1.0), _number(sidecar, "cloud_cover", 0.0)
    year, month, day = _date(sidecar.get("timestamp"))
    shares = [
        (longitude + 180) / 360,
        (latitude + 90) / 180,
        gsd,
        cloud / 100,
        (year - 1980) / 120,
        month / 12,
        day / 31,
    ]
    if not all(math.isfinite(1000 * share) for share in shares):
        raise ValueError("a value is not finite")
    named = {"longitude": longitude, "latitude": latitude, "gsd": gsd, "cloud_cover": cloud}
    return named | {"year": year, "month": month, "day": day, "vector": [share * 1000 for share in shares]}


def _number(sidecar: dict[str, Any], key: str, absent: float) -> float:
    try:
        return float(sidecar.get(key, absent))
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"{key} is {json.dumps(sidecar[key])[:40]}") from None


def _coordinates(sidecar: dict[str, Any]) -> tuple[float, float]:
    try:
        centre = sidecar["bounding_boxes"][0]["centroid_lon_lat"]
        return float(centre[0]), float(centre[1])
    except (LookupError, TypeError, ValueError, OverflowError):
        given = {key: value for key, value in sidecar.items() if value}
        return _number(given, "raw_location_lon", 0.0), _number(given, "raw_location_lat", 0.0)


def _date(timestamp: Any) -> tuple[float, float, float]:
    try:
        if isinstance(timestamp, str) and len(timestamp) >= 10:
            return float(timestamp[:4]), float(timestamp[5:7]), float(timestamp[8:10])
    except ValueError:
        pass
    return DEFAULT_DATE
