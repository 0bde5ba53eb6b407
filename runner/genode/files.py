"""Reading and writing GenODE's JSON files and context tables. Relative paths start at the current directory."""

import json
import zipfile
from collections.abc import Mapping
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from runner.contract.errors import InputError, IntegrityError
from runner.contract.files import atomic, write_whole
from runner.options import invalid
from runner.results.folder import differences
from runner.sets.text import read_text

SEE_DOCS = "docs/genode.md lists the fields."
SAME_FILES = "Give the rows, cases and runtime that were made together."

Context = NDArray[np.float32]
Text = Annotated[str, Field(min_length=1)]
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Place = Annotated[Path, Field(strict=False), AfterValidator(lambda path: path.expanduser().absolute())]


class Fields(BaseModel):
    """Nothing is converted: `true` is no integer, and "4" is none either."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)


Checked = TypeVar("Checked", bound=Fields)


def checked(model: type[Checked], value: object, place: object) -> Checked:
    if not isinstance(value, Mapping):
        raise InputError(f"{place} is not a JSON object.", SEE_DOCS)
    try:
        return model.model_validate(dict(value))
    except ValidationError as error:
        raise InputError(f"{place}: {invalid(error)[:600]}.", SEE_DOCS) from None


def difference(field: str, stated: Any, found: Any, source: str) -> str | None:
    """Names the innermost field in which two JSON values differ."""
    if stated == found:
        return None
    field, stated, found = min(differences(stated, found, field), key=itemgetter(0), default=(field, stated, found))
    return f"{field} is {stated!r:.160}, and {source} is {found!r:.160}"


def require_same(field: str, stated: Any, found: Any, source: str) -> None:
    if problem := difference(field, stated, found, source):
        raise IntegrityError(f"{problem}.", SAME_FILES)


def require_file(field: str, path: Path) -> Path:
    if not path.is_file():
        raise InputError(f"{field}: there is no file {path}.", "Relative paths start at the current directory.")
    return path


def parse_json(text: str, place: object) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place} is not valid JSON: {error}.", "Correct it.") from None


def read_object(path: Path) -> dict[str, Any]:
    if not isinstance(found := parse_json(read_text(path), path), dict):
        raise InputError(f"{path} is not a JSON object.", SEE_DOCS)
    return found


def write_json(path: Path, value: object) -> None:
    write_whole(path, json.dumps(value) + "\n")


def read_contexts(path: Path) -> dict[str, Context]:
    try:
        with np.load(path) as table:
            ids, embeddings = table["context_ids"], table["embeddings"].astype(np.float32)
        if ids.dtype.kind != "U" or ids.ndim != 1 or not 0 < len(set(ids) - {""}) == len(ids):
            raise ValueError("context_ids are not distinct, non-empty strings")
        if embeddings.ndim != 2 or len(embeddings) != len(ids) or not np.isfinite(embeddings).all():
            raise ValueError("embeddings are not a finite row for each id")
    except (OSError, ValueError, KeyError, TypeError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} is not a table of contexts: {str(error)[:200]}.",
            "Give an .npz file, without pickles, that holds context_ids and embeddings.",
        ) from None
    return dict(zip(ids.tolist(), embeddings, strict=True))


def write_contexts(path: Path, contexts: Mapping[str, Context]) -> None:
    ids = sorted(contexts)
    with atomic(path) as partial, partial.open("wb") as file:
        np.savez(file, context_ids=np.array(ids), embeddings=np.stack([contexts[name] for name in ids]))


def entry_for(table: Mapping[str, Any], key: str, field: str, path: Path) -> Any:
    if key not in table:
        raise InputError(f"{path} has no entry for its {field}, {key!r}.", "Give the files that were made together.")
    return table[key]
