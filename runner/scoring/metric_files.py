"""A metric in a user's Python file, as the catalog would describe it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from runner.catalog import anchored, builtin_catalog
from runner.catalog.models import AssetSource, ExtractorEntry, MetricEntry
from runner.contract.errors import InputError
from runner.scripts import Script, code_source, read_declaration
from runner.sets.runs import INFLUENCE, ROW_FIELDS

BLOCK = '# /// script\n# [tool.runner]\n# direction = "higher"\n# ///'


class Declaration(Script):
    # It has no default: a wrong guess would turn every verdict and gate around.
    direction: Literal["lower", "higher"] | None = None
    summary: str | None = None
    reads: Literal["image", "image+prompt", "pair"] = "image"


@dataclass(frozen=True)
class MetricFile:
    path: Path
    metric: MetricEntry
    extractor: ExtractorEntry
    sources: dict[str, AssetSource]
    dependencies: list[str]


def reported_name(path: Path) -> str:
    name = path.stem.lower().replace("-", "_")
    if name in builtin_catalog().metrics or not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise InputError(
            f"A metric takes its file's name, and {name!r} is taken or is no name.",
            f"Rename {path} with letters, digits and _, starting with a letter.",
        )
    return name


def read_metric_file(name: str, path: Path) -> MetricFile:
    if not path.is_file():
        raise InputError(f"The metric file {path} does not exist.", "Check the path.")
    if name in ROW_FIELDS or name.endswith(INFLUENCE):
        raise InputError(f"A metric cannot be named {name}: samples.jsonl has such a column.", "Rename it.")
    declared = read_declaration(Declaration, path)
    if declared.direction is None:
        raise InputError(f"{path} does not say whether higher or lower is better.", f"Start it with:\n{BLOCK}")
    code = f"metric-{name}"
    sources = {f"{code}-{role}": source for role, source in anchored(declared.assets, path.parent).items()}
    for role, source in zip(declared.assets, sources.values(), strict=True):
        if source.path and not source.path.exists():
            raise InputError(f"The asset {role} of {path} is not at {source.path}.", "Check the path.")
    extractor = ExtractorEntry(
        entry="tasks.metrics.users_file",
        reads=declared.reads,
        assets={path.name: code} | dict(zip(declared.assets, sources, strict=True)),
        options={"file": path.name},
    )
    metric = MetricEntry(summary=declared.summary or path.name, extractors=[code], direction=declared.direction)
    sources[code] = code_source(path, declared.include)
    return MetricFile(path, metric, extractor, sources, declared.dependencies)


def refuse_shared_module_names(files: Iterable[MetricFile]) -> None:
    """All metrics run in one process, where the first module of a name would stand in for the second."""
    folders: dict[str, Path] = {}
    for file in files:
        for name in file.sources[file.metric.extractors[0]].include:
            folder = file.path.parent.resolve()
            if name.endswith(".py") and name != file.path.name and folders.setdefault(name, folder) != folder:
                raise InputError(f"Two metric files each import their own {name}.", "Rename one of those modules.")
