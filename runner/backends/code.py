"""The code that a stage sees: `tasks`, and the part of `runner` that it may import."""

import compileall
import sys
from pathlib import Path

from runner.digests import digest_bytes, digest_json
from runner.resources import DATA, PACKAGE
from runner.store import Store
from runner.store.seals import kept_folder


def host_digest() -> str:
    """Stored scores are reused only by the code that summarised them."""
    parts = (PACKAGE / "scoring", PACKAGE / "sets")
    return digest_json([digest_bytes(path.read_bytes()) for part in parts for path in sorted(part.glob("*.py"))])


def worker_code(store: Store) -> tuple[str, Path]:
    """The code's digest, and a copy in the store, which an upgrade or an edit cannot change under a stage."""
    shared = [PACKAGE / "__init__.py", PACKAGE / "digests.py", *(PACKAGE / "contract").glob("*.py")]
    files = {path.relative_to(PACKAGE.parent).as_posix(): path.read_bytes() for path in shared}
    files |= {path.relative_to(DATA).as_posix(): path.read_bytes() for path in (DATA / "tasks").rglob("*.py")}
    digest = digest_json({name: digest_bytes(content) for name, content in files.items()})

    def write(copy: Path) -> None:
        for name, content in files.items():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            (copy / name).write_bytes(content)
        compileall.compile_dir(copy, quiet=2)

    return digest, kept_folder(store, store.hold("code", f"{digest[:16]}-{sys.implementation.cache_tag}"), write)
