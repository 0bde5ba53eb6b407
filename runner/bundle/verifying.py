"""`runner.bundle.verify`: every byte, the digest that was carried separately, then the index."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel, ValidationError

from runner.bundle.archive import Reader
from runner.bundle.index import BackendName, Index, Item
from runner.bundle.target import Target
from runner.contract.errors import InputError, IntegrityError
from runner.options import invalid
from runner.text import shortened


class Bundle(BaseModel):
    file: Path
    # What `sha256sum FILE` prints.
    sha256: str
    bytes: int
    runner: str
    target: Target
    backend: BackendName
    contents: list[Item]


def verify(file: str | Path, *, sha256: str | None = None) -> Bundle:
    """Check every byte, and list the contents with their licences. With `sha256`, it must be that very bundle."""
    with verified(file, sha256) as (reader, index):
        return described(reader.path, reader.digest, index)


def described(file: Path, digest: str, index: Index) -> Bundle:
    said = {name: getattr(index, name) for name in ("runner", "target", "backend", "contents")}
    return Bundle(file=file, sha256=digest, bytes=file.stat().st_size, **said)


@contextmanager
def verified(file: str | Path, sha256: str | None) -> Iterator[tuple[Reader, Index]]:
    path = Path(file).expanduser()
    required = None if sha256 is None else sha256.strip().lower().removeprefix("sha256:")
    if required is not None and not re.fullmatch(r"[0-9a-f]{64}", required):
        raise InputError(f"--sha256 {sha256!r} is not a digest.", "Give the 64 digits that `bundle create` printed.")
    if not path.is_file():
        raise InputError(f"{path} is not a file.", "Check the path.")
    with path.open("rb") as opened:
        reader = Reader(opened, path)
        if required not in (None, reader.digest):
            raise IntegrityError(
                f"{path} is not the bundle that was asked for: its digest is {reader.digest}.",
                "Check the digest that you carried. If that is right, do not use this file.",
            )
        try:
            index = Index.model_validate_json(reader.index)
        except ValidationError as error:
            raise reader.damaged(f"its index is wrong. {shortened(invalid(error), 500)}") from None
        reader.name_data(index.members)
        yield reader, index
