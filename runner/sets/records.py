"""Lists of records as people save them: CSV with any delimiter, JSON, JSON Lines, or a value a line.

`main` names the column that every such file must have, in its accepted spellings.
"""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from runner.contract.errors import InputError
from runner.sets.text import read_text

HEADER_SEARCH_ROWS = 50
# Around a list that was copied from a chat or a README.
FENCED = re.compile(r"\s*```\w*(\n.*\n)```\s*", re.DOTALL)

Record = dict[str, Any]
Columns = tuple[str, ...]


def first_column(columns: Iterable[str], wanted: tuple[str, ...]) -> str | None:
    by_spelling = {plain(column): column for column in columns}
    return next((by_spelling[name] for name in wanted if name in by_spelling), None)


def plain(column: str) -> str:
    return re.sub(r"[\s-]+", "_", column.strip().lower())


def read_records(
    path: Path, main: Columns, name: str | None = None, layout: Callable[[Record], list[Record] | None] | None = None
) -> list[Record]:
    """`name` gives the format where the file is stored under another. `layout` knows a special JSON object."""
    suffix = Path(name or path).suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods", ".numbers"):
        raise InputError(f"{path} is a workbook.", 'Save its sheet as "CSV UTF-8".')
    text = read_text(path)
    text = fenced[1] if (fenced := FENCED.fullmatch(text)) else text
    if suffix in (".json", ".jsonl", ".ndjson"):
        whole = _parse_json(text)
        items = ((layout and layout(whole)) or _unwrapped(whole, main)) if isinstance(whole, dict) else whole
        records = [i if isinstance(i, dict) else {main[0]: i} for i in (items if isinstance(items, list) else [items])]
    elif suffix in (".csv", ".tsv") or _starts_with_header(text, main):
        records = list(_table_records(text, main))
    else:
        records = [{main[0]: line} for line in text.split("\n") if line.strip()]
    if not records:
        raise ValueError(f"it holds no {main[0]}s")
    return records


def _starts_with_header(text: str, main: Columns) -> bool:
    """A spreadsheet saved as text has tabs between its columns, and names them first."""
    cells = [cell.strip('"') for cell in text.lstrip().partition("\n")[0].split("\t")]
    return first_column(cells, main) is not None


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            if any(cell.strip() for cell in row):
                yield reader.line_num, row
    except csv.Error as error:
        raise csv.Error(f"line {reader.line_num} has a stray or unclosed quote ({error})") from None


def _find_header(text: str, main: Columns) -> tuple[int, str, list[str]]:
    """The first line that names the main column, with its delimiter. Titles above it are passed over."""
    found, lines = [], text.split("\n", HEADER_SEARCH_ROWS)[:HEADER_SEARCH_ROWS]
    for number, line in enumerate(lines):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if first_column(cells, main):
                found.append((number, delimiter, cells))
    if not found:
        raise ValueError(f"no row names a column {' or '.join(main)} (a plain list belongs in a .txt file)")
    # A title may itself read "Prompts": a header with more columns then follows it.
    # But under the lone header `prompt`, the line "a poster, text, 4k" is a prompt, as its spaces tell.
    return next(
        (
            (number, delimiter, cells)
            for number, delimiter, cells in found
            if sum(map(bool, cells)) > 1
            and (number == found[0][0] or f"{delimiter} " not in lines[number] or first_column(cells, ("id",)))
        ),
        found[0],
    )


def _table_records(text: str, main: Columns) -> Iterator[Record]:
    number, delimiter, header = _find_header(text, main)
    named = [plain(cell) for cell in header if cell.strip()]
    if twice := [name for name, count in Counter(named).items() if count > 1]:
        raise ValueError(f"the column {twice[0]!r} appears twice")
    body = "\n" * (number + 1) + "".join(text.split("\n", number + 1)[number + 1 :])
    for line, row in _rows(body, delimiter):
        if any(cell.strip() for cell in row[len(header) :]):
            raise ValueError(f"line {line} has more cells than the header; quote values that hold {delimiter!r}")
        if row != header:
            cells = row + [""] * len(header)
            yield {column: cell.strip() for column, cell in zip(header, cells, strict=False) if column.strip()}


def _parse_json(text: str) -> Any:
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
    return values[0] if len(values) == 1 else values


def _unwrapped(whole: Record, main: Columns) -> Any:
    """A JSON object is a list under one key, a single record, or records by id."""
    if column := first_column(whole, main):
        return whole[column] if isinstance(whole[column], list) and not first_column(whole, ("id",)) else whole
    return [(item if isinstance(item, dict) else {main[0]: item}) | {"id": id} for id, item in whole.items()]
