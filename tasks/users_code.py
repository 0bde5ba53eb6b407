"""Importing and calling a user's Python file: a model or a metric."""

import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from runner.contract.errors import InputError

Kind = Literal["model", "metric"]
SIGNATURES = {
    "generate": "generate(samples, context), which returns an image for each sample",
    "score": "score(samples, context), which returns a number for each sample",
    "load": "load(checkpoint, device), which returns the model",
    "load_model": "load_model(path), which returns the weights",
    "forward": "forward(weights, prompt), which returns an image",
}


@dataclass(frozen=True, eq=False)
class Context:
    """The same object for every batch, so it can key a `functools.cache`."""

    device: str
    folder: Path
    assets: dict[str, Path]
    options: dict[str, Any]


@contextmanager
def users_code(folder: Path, kind: Kind = "model") -> Iterator[None]:
    """An exception in the user's file is reported with its line there."""
    try:
        yield
    except (MemoryError, ModuleNotFoundError):
        raise
    except (Exception, SystemExit) as error:
        if type(error).__name__ == "OutOfMemoryError":
            raise
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename.startswith(str(folder))]
        where = f" at {Path(frames[-1].filename).name}, line {frames[-1].lineno}" if frames else ""
        raise InputError(
            f"Your {kind} failed{where}: {type(error).__name__}: {error}",
            "The traceback is in the stage's log.txt, inside the output folder. A stage has no network.",
        ) from error


def import_file(path: Path, *functions: str, kind: Kind = "model") -> ModuleType:
    sys.path.insert(0, str(path.parent))
    name = "users_model" if kind == "model" else f"users_metric_{path.stem}"
    specification = importlib.util.spec_from_file_location(name, path)
    assert specification and specification.loader
    module = sys.modules[name] = importlib.util.module_from_spec(specification)
    with users_code(path.parent, kind):
        specification.loader.exec_module(module)
    for function in functions:
        if not callable(getattr(module, function, None)):
            raise InputError(f"{path.name} defines no function `{function}`.", f"Define {SIGNATURES[function]}.")
    return module


def takes_context(function: Callable[..., Any]) -> bool:
    return len(inspect.signature(function).parameters) > 1


def call_with(function: Callable[..., Any], samples: Sequence[Any], context: Context, kind: Kind) -> list[Any]:
    """One result for each sample."""
    with users_code(context.folder, kind):
        results = list(function(samples, context) if takes_context(function) else function(samples))
    if len(results) != len(samples):
        what = "images" if kind == "model" else "values"
        raise InputError(
            f"Your {kind} returned {len(results)} {what} for {len(samples)} samples.", "Return one each, in order."
        )
    return results


def file_or_folder(asset: Path) -> Path:
    inside = list(asset.absolute().iterdir())
    return inside[0] if len(inside) == 1 and inside[0].is_file() else asset.absolute()
