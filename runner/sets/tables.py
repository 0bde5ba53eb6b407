"""Images in parquet files, as the Hub stores them, with their captions."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
from pyarrow import parquet

from runner.contract.samples import Content
from runner.sets.archives import Member
from runner.sets.prompts import PROMPT_COLUMNS
from runner.sets.records import first_column

IMAGE_COLUMNS = ("image", "img", "jpg", "png")
ROWS_AT_ONCE = 16


def parquet_members(path: Path) -> Iterator[Member]:
    with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as table:
        candidates = [column.name for column in table.schema_arrow if _holds_files(column.type)]
        image = candidates[0] if len(candidates) == 1 else first_column(candidates, IMAGE_COLUMNS)
        if image is None:
            raise ValueError(f"it should have one column of image files; its columns are {table.schema_arrow.names}")
        caption = first_column(table.schema_arrow.names, PROMPT_COLUMNS)
        for batch in table.iter_batches(ROWS_AT_ONCE, columns=[image, caption] if caption else [image]):
            for row in batch.to_pylist():
                data = row[image].get("bytes") if isinstance(row[image], dict) else row[image]
                text = row.get(caption)
                text = text[0] if isinstance(text, list) and text else text
                content = Content("", "", error=None if data else "the row holds no image bytes")
                # Outer spaces stay: a dataset's captions are part of a protocol, and some models read every character.
                yield Member("", data or b"", content, (text.strip() and text) if isinstance(text, str) else None)


def _holds_files(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))
