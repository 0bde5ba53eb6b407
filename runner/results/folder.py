"""A run folder: claimed by one plan and one process at a time, and never overwritten."""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from runner.contract.errors import InputError, some_of
from runner.contract.files import PARTIAL, atomic, write_whole
from runner.digests import digest_json
from runner.results import Evaluation, read_evaluation
from runner.sets.runs import METRICS_NAME, PLAN_NAME, ROWS_NAME

LOCK_NAME = ".lock"

# By part: what was asked (`settings`), what the images depend on (`generation`), and `scoring`.
Plan = dict[str, dict[str, Any]]


def differences(first: Any, second: Any, name: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each differing field of two JSON values, by dotted name, with both values."""
    if isinstance(first, dict) and isinstance(second, dict):
        for key in first | second:
            yield from differences(first.get(key), second.get(key), f"{name}.{key}" if name else key)
    elif first != second:
        yield name, first, second


def is_vacant(folder: Path) -> bool:
    """Empty, but for what a killed process may leave."""
    return all(path.name == LOCK_NAME or path.match(PARTIAL) for path in folder.iterdir())


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser()

    @property
    def is_finished(self) -> bool:
        return (self.path / METRICS_NAME).exists()

    def stage(self, name: str) -> Path:
        return self.path / "stages" / name

    def check(self, plan: Plan) -> None:
        """Refuse a folder that holds anything but this plan's own work. `plan` may be just some parts."""
        remedy = "Choose another --output; nothing here was changed."
        existing = next(path for path in (self.path, *self.path.absolute().parents) if path.exists())
        if not existing.is_dir():
            raise InputError(f"{existing} is a file, so {self.path} cannot be the output folder.", remedy)
        if not (self.path / PLAN_NAME).exists():
            if existing == self.path and not is_vacant(self.path):
                raise InputError(f"{self.path} is not empty, and is not a run folder.", remedy)
            return
        try:
            stored = json.loads((self.path / PLAN_NAME).read_bytes())
            if not isinstance(stored, dict) or "settings" not in stored:
                raise ValueError
        except ValueError:
            raise InputError(f"{self.path} holds a {PLAN_NAME} that is not ours.", remedy) from None
        # Until there is a result, scoring may change. Until there is an image, everything may.
        has_images = any(self.path.glob("stages/*/batches/*.json"))
        binding = [part for part in plan if self.is_finished or (has_images and part != "scoring")]
        wanted = json.loads(json.dumps(plan))
        changes = [change for part in binding for change in differences(stored.get(part), wanted[part])]
        if changes:
            listed = some_of([f"{name} is {old!r} there and {new!r} now"[:200] for name, old, new in changes], 4)
            hint = f" To add metrics, run `runner score {self.path} --add --metrics ...`." if self.is_finished else ""
            raise InputError(f"{self.path} holds another run: {listed}.", remedy + hint)

    @contextmanager
    def claim(self, plan: Plan) -> Iterator[None]:
        self.check(plan)
        lock = FileLock(self.path / LOCK_NAME, timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(
                f"Another process is writing to {self.path}.", "Wait, or choose another --output."
            ) from None
        try:
            self.check(plan)
            for partial in self.path.glob(PARTIAL if self.is_finished else f"**/{PARTIAL}"):
                partial.unlink(missing_ok=True)
            if not self.is_finished:
                self._begin(plan)
            yield
        finally:
            lock.release()

    def restart(self, plan: Plan) -> None:
        """For a folder in the store, which may be unfinished or damaged. Only its stages' work stays."""
        for path in filter(Path.is_file, self.path.glob("*")):
            path.unlink()
        self._begin(plan)

    def _begin(self, plan: Plan) -> None:
        write_whole(self.path / PLAN_NAME, json.dumps(plan, indent=2) + "\n")
        (self.path / "stages").mkdir(exist_ok=True)

    def result(self) -> Evaluation:
        return read_evaluation(self.path)

    def finish(self, evaluation: Evaluation, rows: Iterable[dict[str, Any]]) -> None:
        """metrics.json comes last: a folder that has it is whole."""
        with atomic(self.path / ROWS_NAME) as partial, partial.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)
        write_whole(self.path / METRICS_NAME, evaluation.model_dump_json(indent=2) + "\n")

    def copy_from(self, source: "RunFolder") -> None:
        last = shutil.ignore_patterns(METRICS_NAME, PLAN_NAME, ".*", "*.html")
        shutil.copytree(source.path, self.path, ignore=last, dirs_exist_ok=True)
        write_whole(self.path / METRICS_NAME, (source.path / METRICS_NAME).read_bytes())


def folder_for(task: str, plan: Plan, output: str | Path | None, *, fresh: bool) -> RunFolder:
    """By default named by the plan, so that the same command resumes. `fresh` passes over finished ones."""
    if output:
        return RunFolder(Path(output))
    name = f"{task}-{digest_json(plan)[:8]}"
    folders = (RunFolder(Path("runs", name if number == 1 else f"{name}-{number}")) for number in count(1))
    return next(folder for folder in folders if not (fresh and folder.is_finished))
