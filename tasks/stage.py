"""What a stage's code is given: its request, assets, output folder, cache and progress line."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TextIO, TypeVar

from runner.contract.errors import InputError
from runner.contract.files import atomic
from runner.contract.messages import NEW_CACHE_NAME, Progress, Request
from runner.contract.samples import Sample, read_samples
from runner.digests import digest_bytes

Kept = TypeVar("Kept")
SECONDS_BETWEEN_REPORTS = 0.2


class Cache:
    """Files by group and name. Earlier runs' are read-only; the host keeps new ones when the stage ends."""

    def __init__(self) -> None:
        self._old, self._new = Path("cache"), Path("output", NEW_CACHE_NAME)
        self.used: set[str] = set()

    def entries(self, group: str, pattern: str = "[!.]*") -> list[Path]:
        return [path for root in (self._new, self._old) for path in sorted((root / group).glob(pattern))]

    def note_use(self, entry: Path) -> None:
        self.used.add(f"{entry.parent.name}/{entry.name}")

    def create(self, group: str, name: str) -> AbstractContextManager[Path]:
        return atomic(self._new / group / name)

    def growing(self, group: str, name: str) -> Path:
        """For an entry that is appended to, and whose reader can tell where it is whole."""
        (self._new / group).mkdir(parents=True, exist_ok=True)
        return self._new / group / name

    def save(self, group: str, name: str, content: bytes) -> None:
        with self.create(group, f"{name}-{digest_bytes(content)[:16]}") as path:
            path.write_bytes(content)

    def load(self, group: str, name: str) -> bytes | None:
        """What `save` kept, unless it is damaged."""
        for entry in self.entries(group, f"{name}-*"):
            if entry.name.endswith(digest_bytes(content := entry.read_bytes())[:16]):
                self.note_use(entry)
                return content
        return None


class Stage:
    def __init__(self, request: Request, folder: Path, events: TextIO, kept: dict[str, Any]) -> None:
        self.request, self.folder, self.cache = request, folder, Cache()
        self._events, self._kept, self._reported = events, kept, 0.0

    def samples(self, role: str) -> list[Sample]:
        return read_samples(Path(self.request.samples[role])) if role in self.request.samples else []

    def asset(self, name: str) -> Path:
        return Path(self.request.assets[name].folder)

    def asset_file(self, name: str, *suffixes: str) -> Path:
        """The asset's one file with such a suffix. An asset of a single file may have any name."""
        files = [path for path in self.asset(name).rglob("*") if path.is_file()]
        matching = files if len(files) == 1 else [path for path in files if path.suffix in suffixes]
        if len(matching) != 1:
            raise InputError(
                f"The asset {name} should hold one {' or '.join(suffixes)} file, and holds {len(matching)}.",
                "Name the file itself.",
            )
        return matching[0]

    def keep(self, key: str, load: Callable[[], Kept]) -> Kept:
        """Load once, for this request and all later ones to the same worker."""
        if key not in self._kept:
            self._kept[key] = load()
        value: Kept = self._kept[key]
        return value

    def progress(self, label: str, done: int, total: int) -> None:
        now = time.monotonic()
        if done in (0, total) or now - self._reported > SECONDS_BETWEEN_REPORTS:
            self._reported = now
            print(Progress(label=label, done=done, total=total).model_dump_json(), file=self._events, flush=True)
