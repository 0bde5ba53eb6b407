"""Prompt files: text, CSV, JSON, JSON Lines, and the COCO caption layouts."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.contract.errors import InputError, some_of
from runner.contract.samples import Sample
from runner.sets.names import without_suffix
from runner.sets.text import read_text

PROMPT_COLUMNS = ("prompt", "prompts", "caption", "captions", "text", "description")
FILE_COLUMNS = ("file_name", "filename", "file", "image", "image_path", "path")
ID_COLUMNS = ("id", "image_id", "prompt_id", "sample_id")
# Another tool's seeds and our own exported ones say nothing about a sample's content.
IGNORED_COLUMNS = ("seed",)
HEADER_SEARCH_ROWS = 50
MAX_PROMPT_CHARACTERS = 100_000

Record = dict[str, Any]


@dataclass(frozen=True)
class Prompts:
    samples: list[Sample]
    # False where the file only gives an order, and the ids are our numbering.
    has_ids: bool


def first_column(columns: Iterable[str], wanted: tuple[str, ...]) -> str | None:
    by_spelling = {_plain(column): column for column in columns}
    return next((by_spelling[name] for name in wanted if name in by_spelling), None)


def _plain(column: str) -> str:
    return re.sub(r"[\s-]+", "_", column.strip().lower())


def read_prompts(path: Path, name: str | None = None) -> Prompts:
    """`name` gives the format, where the file is stored under another name."""
    suffix = Path(name or path).suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods", ".numbers"):
        raise InputError(f"{path} is a workbook.", 'Save its sheet as "CSV UTF-8".')
    text = read_text(path)
    try:
        if suffix in (".json", ".jsonl", ".ndjson"):
            records = _json_records(text)
        elif suffix in (".csv", ".tsv") or _starts_with_header(text):
            records = list(_table_records(text))
        else:
            records = [{"prompt": line} for line in text.split("\n") if line.strip()]
        return _checked(records)
    except (ValueError, csv.Error, RecursionError) as error:
        raise InputError(
            f"The prompts in {path} cannot be read: {error}.",
            "docs/sets.md shows the layouts of prompt files.",
        ) from None


def _starts_with_header(text: str) -> bool:
    """A spreadsheet saved as text has tabs between its columns, and names them first."""
    cells = [cell.strip('"') for cell in text.lstrip().partition("\n")[0].split("\t")]
    return first_column(cells, PROMPT_COLUMNS) is not None


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            if any(cell.strip() for cell in row):
                yield reader.line_num, row
    except csv.Error as error:
        raise csv.Error(f"line {reader.line_num} has a stray or unclosed quote ({error})") from None


def _find_header(text: str) -> tuple[int, str, list[str]]:
    """The first line that names a prompt column, with its delimiter. Titles above it are passed over."""
    found = []
    for number, line in enumerate(text.split("\n", HEADER_SEARCH_ROWS)[:HEADER_SEARCH_ROWS]):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if first_column(cells, PROMPT_COLUMNS):
                found.append((number, delimiter, cells))
    if not found:
        raise ValueError("no row names a column prompt, caption or text (a plain list belongs in a .txt file)")
    # A title may itself read "Prompts": a header with more columns then follows it.
    return next((header for header in found if sum(map(bool, header[2])) > 1), found[0])


def _table_records(text: str) -> Iterator[Record]:
    number, delimiter, header = _find_header(text)
    named = [_plain(cell) for cell in header if cell.strip()]
    if twice := [name for name, count in Counter(named).items() if count > 1]:
        raise ValueError(f"the column {twice[0]!r} appears twice")
    body = "\n" * (number + 1) + "".join(text.split("\n", number + 1)[number + 1 :])
    for line, row in _rows(body, delimiter):
        if any(cell.strip() for cell in row[len(header) :]):
            raise ValueError(f"line {line} has more cells than the header; quote prompts that hold {delimiter!r}")
        if row != header:
            cells = row + [""] * len(header)
            yield {column: cell.strip() for column, cell in zip(header, cells, strict=False) if column.strip()}


def _json_records(text: str) -> list[Record]:
    def finite_only(constant: str) -> None:
        return None

    def without_repeats(pairs: list[tuple[str, Any]]) -> Record:
        if len(record := dict(pairs)) < len(pairs):
            raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} appears twice")
        return record

    decoder = json.JSONDecoder(parse_constant=finite_only, object_pairs_hook=without_repeats)
    values, position, start_of_value = [], 0, re.compile(r"\S")
    while start := start_of_value.search(text, position):
        value, position = decoder.raw_decode(text, start.start())
        values.append(value)
    whole = values[0] if len(values) == 1 else values
    if isinstance(whole, dict):
        whole = _unwrapped(whole)
    return [item if isinstance(item, dict) else {"prompt": item} for item in _as_list(whole)]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _unwrapped(whole: Record) -> Any:
    if isinstance(whole.get("images"), list):
        return _coco_records(whole)
    if column := first_column(whole, PROMPT_COLUMNS):
        return whole[column] if isinstance(whole[column], list) and len(whole) == 1 else _one_or_many(whole, column)
    return [(item if isinstance(item, dict) else {"prompt": item}) | {"id": id} for id, item in whole.items()]


def _one_or_many(whole: Record, column: str) -> Any:
    is_one_sample = isinstance(whole[column], str) or first_column(whole, ID_COLUMNS + FILE_COLUMNS)
    return whole if is_one_sample else whole[column]


def _coco_records(whole: Record) -> list[Record]:
    """One caption for each image: its first. Reads the official layout and Karpathy's."""
    try:
        if "annotations" not in whole:
            return [{"file": i["filename"], "prompt": i["sentences"][0]["raw"]} for i in whole["images"]]
        first = {note["image_id"]: note["caption"] for note in reversed(whole["annotations"])}
        return [{"file": i["file_name"], "prompt": first[i["id"]]} for i in whole["images"] if i["id"] in first]
    except (KeyError, IndexError, TypeError) as error:
        raise ValueError(f"it looks like COCO captions, but lacks {error}") from None


def _checked(records: list[Record]) -> Prompts:
    if not records:
        raise ValueError("it holds no prompts")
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
        unused = {_plain(key): v for key, v in record.items() if key not in layouts[columns] and v not in ("", None)}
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
