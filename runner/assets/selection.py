"""Which of a repository's or folder's files make up an asset."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from runner.catalog.models import AssetSource
from runner.contract.errors import InputError

# model.safetensors, diffusion_pytorch_model.fp16-00001-of-00002.safetensors, model.safetensors.index.json, ...
WEIGHTS = re.compile(
    r"(?:model|pytorch_model|diffusion_pytorch_model)(?:-\d+-of-\d+)?(?:\.(?P<variant>\w+))??(?:-\d+-of-\d+)?"
    r"\.(?P<format>safetensors|bin)(?:\.index(?:\.(?P<index_variant>\w+))?\.json)?"
)
DESCRIPTIONS = (".json", ".txt", ".model", ".jinja", ".yaml")
VARIANTS = (None, "bf16", "fp16")
PIXELMODEL = ("model.py", "model.png")


def select(names: Collection[str], source: AssetSource) -> list[str]:
    if source.include:
        return _included(source, lambda pattern: [name for name in names if fnmatchcase(name, pattern)])
    if all(name in names for name in PIXELMODEL):
        return list(PIXELMODEL)
    if "model_index.json" in names or "config.json" in names:
        return _model_files(names)
    return sorted(names)


def _included(source: AssetSource, matching: Callable[[str], list[str]]) -> list[str]:
    """Of alternatives, written `a|b`, the first that matches is taken."""
    found = (next(filter(None, map(matching, pattern.split("|"))), []) for pattern in source.include)
    return sorted({name for names in found for name in names})


def _model_files(names: Collection[str]) -> list[str]:
    """Configs, tokenizers and one set of weights for each component: full precision and safetensors first."""
    chosen = []
    weights: dict[PurePosixPath, dict[tuple[int, bool], list[str]]] = defaultdict(lambda: defaultdict(list))
    deepest = 2 if "model_index.json" in names else 1
    for name in names:
        path = PurePosixPath(name)
        if len(path.parts) > deepest:
            continue
        if match := WEIGHTS.fullmatch(path.name):
            if (variant := match["variant"] or match["index_variant"]) in VARIANTS:
                weights[path.parent][VARIANTS.index(variant), match["format"] == "bin"].append(name)
        elif path.suffix in DESCRIPTIONS:
            chosen.append(name)
    for sets in weights.values():
        with_tensors = [rank for rank, files in sets.items() if any(not f.endswith(".json") for f in files)]
        chosen += sets[min(with_tensors)] if with_tensors else []
    return sorted(chosen)


def visible_files(folder: Path) -> list[str]:
    found = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__pycache__"))]
        found += [Path(parent, n).relative_to(folder).as_posix() for n in files if not n.startswith(".")]
    return found


def local_files(name: str, path: Path, source: AssetSource) -> dict[str, Path]:
    """A local asset's files by name, with links followed to the real files."""
    if path.is_file():
        return {path.name: path.resolve()}
    if source.files and all((path / file).is_file() for file in source.files):
        chosen = list(source.files)
    elif source.include:
        chosen = _included(
            source, lambda glob: [f.relative_to(path).as_posix() for f in path.glob(glob) if f.is_file()]
        )
    else:
        chosen = select(visible_files(path), source)
    if not chosen:
        expected = ", ".join(source.include or source.files) or "a model or any file"
        raise InputError(f"{path} holds nothing for the asset {name}.", f"It should hold {expected}.")
    return {file: (path / file).resolve() for file in chosen}
