"""Prompt files: text, CSV, JSON, JSON Lines, and the COCO caption layouts."""

import csv
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.contract.errors import InputError, some_of
from runner.contract.samples import Sample
from runner.sets.names import without_suffix
from runner.sets.records import Record, first_column, plain, read_records

PROMPT_COLUMNS = ("prompt", "prompts", "caption", "captions", "text", "description")
FILE_COLUMNS = ("file_name", "filename", "file", "image", "image_path", "path")
ID_COLUMNS = ("id", "image_id", "prompt_id", "sample_id")
# Another tool's seeds and our own exported ones say nothing about a sample's content.
IGNORED_COLUMNS = ("seed",)
MAX_PROMPT_CHARACTERS = 100_000


@dataclass(frozen=True)
class Prompts:
    samples: list[Sample]
    # False where the file only gives an order, and the ids are our numbering.
    has_ids: bool


def read_prompts(path: Path, name: str | None = None) -> Prompts:
    """`name` gives the format, where the file is stored under another name."""
    try:
        return _checked(read_records(path, PROMPT_COLUMNS, name, _coco_records))
    except (ValueError, csv.Error, RecursionError) as error:
        raise InputError(
            f"The prompts in {path} cannot be read: {error}.", "docs/sets.md shows the layouts of prompt files."
        ) from None


def _coco_records(whole: Record) -> list[Record] | None:
    """One caption for each image: its first. Reads the official layout and Karpathy's."""
    if not isinstance(whole.get("images"), list):
        return None
    try:
        if "annotations" not in whole:
            return [{"file": i["filename"], "prompt": i["sentences"][0]["raw"]} for i in whole["images"]]
        first = {note["image_id"]: note["caption"] for note in reversed(whole["annotations"])}
        return [{"file": i["file_name"], "prompt": first[i["id"]]} for i in whole["images"] if i["id"] in first]
    except (KeyError, IndexError, TypeError) as error:
        raise ValueError(f"it looks like COCO captions, but lacks {error}") from None


def _checked(records: list[Record]) -> Prompts:
    samples, unnamed = [], 0
    layouts: dict[tuple[str, ...], tuple[str | None, ...]] = {}
    for index, record in enumerate(records):
        if (columns := tuple(record)) not in layouts:
            layouts[columns] = tuple(first_column(columns, c) for c in (PROMPT_COLUMNS, FILE_COLUMNS, ID_COLUMNS))
        prompt_column, file_column, id_column = layouts[columns]
        if prompt_column is None:
            raise ValueError(f"entry {index + 1} has no prompt, caption or text; it has {some_of(columns)}")
        file, id = (_text(record[column]) if column else "" for column in (file_column, id_column))
        file = without_suffix(file.replace("\\", "/").removeprefix("./"))
        unnamed += not (id or file)
        unused = {plain(key): v for key, v in record.items() if key not in layouts[columns] and v not in ("", None)}
        metadata = unused.pop("metadata") if isinstance(unused.get("metadata"), dict) else {}
        metadata |= {key: value for key, value in unused.items() if key not in IGNORED_COLUMNS}
        name = without_suffix(id) or file or f"{index:05d}"
        samples.append(Sample(name, _text(record[prompt_column]), metadata=metadata or None, image=file or None))
    if 0 < unnamed < len(samples):
        raise ValueError(f"{unnamed} of its {len(samples)} entries lack an id")
    if twice := [id for id, count in Counter(sample.id for sample in samples).items() if count > 1]:
        raise ValueError(f"these ids appear more than once: {some_of(twice)}")
    return Prompts(samples, has_ids=not unnamed)


def _text(value: Any) -> str:
    value = value[0] if isinstance(value, list) and value else value
    if isinstance(value, dict | list | bool):
        raise ValueError(f"{str(value)[:60]} stands where text should")
    text = "" if value is None else str(value).strip()
    text.encode()  # A lone surrogate from a JSON escape raises here, with its position.
    return text


def check_prompts(samples: Iterable[Sample]) -> None:
    if bad := [s.id for s in samples if not s.prompt or len(s.prompt) > MAX_PROMPT_CHARACTERS]:
        raise InputError(
            f"These samples have an empty prompt, or one of over {MAX_PROMPT_CHARACTERS:,} characters: {some_of(bad)}.",
            "Correct them or remove them.",
        )
