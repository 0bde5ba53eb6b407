"""A user's Python file, a model or a metric: what it says of itself, and the files it needs. It is not run here."""

import glob
import re
from collections.abc import Sequence
from modulefinder import ModuleFinder
from pathlib import Path
from typing import TypeVar

from runner.catalog import parse_toml, validated
from runner.catalog.models import AssetSource, Entry, FileName, Name
from runner.contract.errors import InputError
from runner.sets.text import read_text

# Python's inline script metadata (PEP 723).
SCRIPT_BLOCK = re.compile(r"^# /// script *\n((?:#.*\n)*?)# /// *$", re.MULTILINE)


class Script(Entry):
    """`dependencies`, and the table `[tool.runner]`."""

    dependencies: list[str] = []
    include: list[FileName] = []
    assets: dict[Name, AssetSource] = {}


Declared = TypeVar("Declared", bound=Script)


def read_declaration(model: type[Declared], path: Path) -> Declared:
    block = SCRIPT_BLOCK.search(read_text(path))
    # With the lines above it left empty, so that an error gives the line of the file.
    above = "\n" * block.string.count("\n", 0, block.start(1)) if block else ""
    table = parse_toml(above + re.sub(r"(?m)^# ?", "", block[1]), path) if block else {}
    ours = table.get("tool", {}).get("runner", {}) | {"dependencies": table.get("dependencies", [])}
    return validated(model, ours, f"The script block of {path}")


def code_source(path: Path, include: Sequence[str]) -> AssetSource:
    """The file, the modules beside it that it imports, and the files that it names."""
    folder = path.parent.absolute()
    finder = ModuleFinder([str(folder)])
    try:
        finder.run_script(str(path.absolute()))
    except SyntaxError as error:
        raise InputError(f"{error.filename}, line {error.lineno}: {error.msg}.", "Correct it.") from None
    found = (getattr(module, "__file__", None) for module in finder.modules.values())
    files = sorted(Path(file).relative_to(folder).as_posix() for file in found if file)
    return AssetSource(path=path.parent, include=[*map(glob.escape, files), *include])
