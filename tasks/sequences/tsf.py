"""The Monash archive's .tsf format: `@` header lines, then a series on each line."""

from dataclasses import dataclass

import numpy as np

from runner.contract.errors import InputError
from runner.contract.measurements import naming
from tasks.sequences import Floats
from tasks.sequences.files import Lines

ID_ATTRIBUTES = ("series_name", "series_id", "id", "series", "item_id")
FORMAT = "After @data, a line holds a value and a colon for each @attribute, then numbers with commas; ? is a gap."


@dataclass(frozen=True)
class Series:
    id: str
    values: Floats


def read_tsf(name: str, lines: Lines) -> tuple[str | None, list[Series]]:
    """The frequency, and the series with their gaps filled."""
    frequency, attributes = None, []
    for _, line in lines:
        keyword, *words = line.split() or [""]
        if keyword.lower() == "@attribute" and words:
            attributes.append(words[0])
        elif keyword.lower() == "@frequency" and words:
            frequency = words[0]
        elif keyword.lower() == "@data":
            break
    else:
        raise InputError(f"{name} has no @data line, so it is not a .tsf file.", FORMAT)
    series = []
    for number, line in lines:
        if line and not line.startswith("#"):
            with naming(f"{name}, line {number}"):
                series.append(_series(line, attributes, f"series_{number}"))
    return frequency, series


def _series(line: str, attributes: list[str], fallback_id: str) -> Series:
    *labels, numbers = line.split(":")
    if len(labels) != len(attributes):
        raise InputError(f"It has {len(labels)} attribute values, and the header declares {len(attributes)}.", FORMAT)
    named = dict(zip(attributes, map(str.strip, labels), strict=True))
    try:
        parsed = [np.nan if word.strip() in ("", "?") else float(word) for word in numbers.split(",")]
    except ValueError as error:
        raise InputError(f"{str(error)[:80]}.", FORMAT) from None
    with np.errstate(over="ignore"):
        values = np.array(parsed, np.float32)
    known = np.flatnonzero(~np.isnan(values))
    if not len(known) or np.isinf(values).any():
        raise InputError("The series has no values, or one beyond float32.", "Correct or remove it.")
    if len(known) < len(values):
        values = np.interp(np.arange(len(values)), known, values[known]).astype(np.float32)
    return Series(next(filter(None, map(named.get, ID_ATTRIBUTES)), fallback_id), values)
