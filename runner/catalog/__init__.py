"""Reading the manifests: tasks, metrics, prompt sets and asset pins. Nothing here fetches or runs."""

import difflib
import tomllib
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from runner.catalog.models import AssetSource, Catalog, Task
from runner.contract.errors import InputError
from runner.options import invalid
from runner.resources import DATA

MANIFESTS = DATA / "manifests"
MAX_MANIFEST_BYTES = 10 << 20

Model = TypeVar("Model", bound=BaseModel)
Value = TypeVar("Value")


@cache
def builtin_catalog() -> Catalog:
    tables: dict[str, Any] = {}
    for name in ("assets", "metrics", "prompt_sets"):
        tables |= _read_toml(MANIFESTS / f"{name}.toml")
    for kind in ("metrics", "extractors"):
        for name, entry in tables[kind].items():
            tables[kind][name] = tables[kind].get(entry.pop("like", None), {}) | entry
    return validated(Catalog, tables, "The built-in manifests")


def task_names() -> list[str]:
    return sorted(path.stem for path in (MANIFESTS / "tasks").glob("*.toml"))


def load_task(name_or_path: str) -> Task:
    """A built-in task by name, or a user's manifest by path."""
    path = Path(name_or_path).expanduser()
    if name_or_path in task_names():
        path = MANIFESTS / "tasks" / f"{name_or_path}.toml"
    elif not path.is_file():
        raise unknown("task or manifest", name_or_path, task_names())
    table = _read_toml(path)
    if isinstance(parent := table.pop("like", None), str):
        if parent not in task_names():
            raise unknown("task", parent, task_names())
        table = _merged(load_task(parent).model_dump(exclude_unset=True), table)
    task = validated(Task, table | {"name": path.stem, "folder": path.parent.resolve()}, f"The manifest {path}")
    catalog = builtin_catalog()
    for name, definition in task.metrics.items():
        if is_metric_file(definition):
            task.metrics[name] = str(task.folder / Path(definition).expanduser())
        else:
            look_up("metric", definition, catalog.metrics)
    for asset in task.generate.assets.values():
        look_up("asset", asset, catalog.assets | task.assets)
    return task


def is_metric_file(definition: str) -> bool:
    return definition.endswith(".py")


def anchored(assets: Mapping[str, AssetSource], folder: Path) -> dict[str, AssetSource]:
    """Local paths are relative to the file that declares them."""
    return {
        name: source.model_copy(update={"path": folder / source.path.expanduser()}) if source.path else source
        for name, source in assets.items()
    }


def look_up(kind: str, name: str, known: Mapping[str, Value]) -> Value:
    if name not in known:
        raise unknown(kind, name, known)
    return known[name]


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    names = sorted(known)
    guess = "".join(f"Did you mean {close}? " for close in difflib.get_close_matches(name, names, n=1))
    return InputError(f"There is no {kind} {name!r}.", f"{guess}Choose from: {', '.join(names)}.")


def validated(model: type[Model], table: object, what: str) -> Model:
    try:
        return model.model_validate(table)
    except ValidationError as error:
        raise InputError(f"{what} has wrong fields. {invalid(error)}.", "See docs/extending.md.") from None


def parse_toml(text: str, where: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{where} is not valid TOML: {error}.", "Correct that line.") from None


def _read_toml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_MANIFEST_BYTES:
        raise InputError(f"{path} is over 10 MB, so it is no manifest.", "Give --task a name or a TOML file.")
    return parse_toml(path.read_text(encoding="utf-8-sig", errors="replace"), path)


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Options, assets and `generate` merge entry by entry. Published figures are never inherited."""
    tables = [key for key in ("options", "assets", "generate") if isinstance(changes.get(key), dict)]
    return base | {"published": []} | changes | {key: base.get(key, {}) | changes[key] for key in tables}
