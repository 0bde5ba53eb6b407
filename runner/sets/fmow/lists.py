"""The two optional lists: which samples to take, and each sequence's category."""

import csv
import re
from collections import Counter
from pathlib import Path

from runner.contract.errors import InputError, some_of
from runner.sets.names import without_suffix
from runner.sets.records import Record, first_column, read_records

ID_COLUMNS = ("stem", "id")
CATEGORY_COLUMNS = ("category", "class")
# The stem starts with its sequence, so the folder can be left out.
SAMPLE_ID = re.compile(r"(?:(\w[\w.-]*)/)?((\w+?)_[\w.-]*rgb)")


def read_ids(path: Path) -> list[str]:
    """`<sequence>/<stem>`, in scoring order: a line each, or records with `seq_id` and `stem`."""
    try:
        ids = [_sample_id(record) for record in read_records(path, ID_COLUMNS)]
        if twice := [id for id, count in Counter(ids).items() if count > 1]:
            raise ValueError(f"these ids appear more than once: {some_of(twice)}")
    except (ValueError, csv.Error, RecursionError) as error:
        raise InputError(
            f"The ids in {path} cannot be read: {error}.", "An id looks like 0000006/0000006_10_rgb."
        ) from None
    return ids


def _sample_id(record: Record) -> str:
    text = str(record.get(first_column(record, ID_COLUMNS) or "", "")).strip().replace("\\", "/")
    if not (match := SAMPLE_ID.fullmatch(without_suffix(text))):
        raise ValueError(f"{text[:60]!r} is not an id")
    listed = str(record.get(first_column(record, ("seq_id",)) or "", match[3]))
    # A spreadsheet drops the zeros that `seq_id` starts with.
    sequence = match[1] or (match[3] if listed.lstrip("0") == match[3].lstrip("0") else listed)
    if not re.fullmatch(r"\w[\w.-]*", sequence):
        raise ValueError(f"{sequence[:60]!r} is not a sequence")
    return f"{sequence}/{match[2]}"


def read_categories(path: Path) -> dict[str, str]:
    """By sequence, without its leading zeros. fMoW's own mapping gives `input` and `output` folders."""
    categories = {}
    try:
        for record in read_records(path, (*CATEGORY_COLUMNS, "input")):
            sequence, category = first_column(record, ("seq_id", "id")), first_column(record, CATEGORY_COLUMNS)
            if sequence and category:
                categories[str(record[sequence]).lstrip("0")] = str(record[category])
            elif {"input", "output"} <= record.keys():
                categories[Path(record["output"]).name.lstrip("0")] = Path(record["input"]).parent.name
            else:
                raise ValueError("each entry needs an id and a category")
    except (ValueError, TypeError, csv.Error, RecursionError) as error:
        raise InputError(f"The mapping {path} cannot be read: {error}.", "Correct it, or leave it out.") from None
    return categories
