"""Research code and pickles from the user's own checkouts and files."""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from runner.contract.errors import IntegrityError
from runner.digests import digest_bytes


@contextmanager
def importing_from(root: Path) -> Iterator[None]:
    """A checkout's top-level modules, for this block alone: several checkouts use the same names."""
    with suppress(ImportError):
        import_module("setuptools")  # It supplies distutils, which dnnlib imports and Python has dropped.
    names, folder = {path.stem for path in root.iterdir()}, str(root.absolute())

    def take_out() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in names}

    shadowed = take_out()
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.path.remove(folder)
        take_out()
        sys.modules.update(shadowed)


def unpickle(path: Path, digest: str, load: Callable[[io.BytesIO], Any]) -> Any:
    """A pickle runs code, so `load` gets only the very bytes that matched the digest."""
    if (found := digest_bytes(content := path.read_bytes())) != digest:
        raise IntegrityError(f"{path.name} has the digest {found}, not {digest}.", "It was not opened. Restore it.")
    return load(io.BytesIO(content))
