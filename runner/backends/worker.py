"""The host's side of the contract: write a request, follow the progress, read the result."""

import queue
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from runner.backends.base import OUTPUT, Backend, Exit, Launch, Process
from runner.backends.turns import gpu_turn
from runner.contract.errors import ERRORS, ResourceError, disk_full
from runner.contract.files import write_whole
from runner.contract.messages import RESULT_NAME, Progress, Request, Result
from runner.options import invalid
from runner.progress import Meter

LOG_NAME = "log.txt"
KILLED = 137
TICK_SECONDS = 0.1
NEARLY_FULL_BYTES = 1 << 20

# Gets each progress line, and None at least once a tick. It ends the stage by raising.
Watcher = Callable[[Progress | None], None]


class Worker:
    """A stage process. It starts with the first request and keeps its models for later ones."""

    def __init__(self, backend: Backend, launch: Launch) -> None:
        self._backend, self._launch = backend, launch
        self._process: Process | None = None
        self._stage = f"The {launch.environment.name} stage"
        self.log_path = launch.output / launch.shard / LOG_NAME
        self.log_path.parent.mkdir(parents=True, exist_ok=True)
        self._log = self.log_path.open("ab", buffering=0)
        self.cache_used: set[str] = set()

    def ask(self, request: Request, subfolder: str = "") -> Result:
        """Run one request, whose files go into `subfolder` of the output. A failure is raised."""
        with Meter() as meter, gpu_turn(self._launch.hardware):
            return self.answer(request, subfolder, lambda p: meter.show(p.label, p.done, p.total) if p else None)

    def answer(self, request: Request, subfolder: str, watcher: Watcher) -> Result:
        """`ask`, for a caller who holds the GPU's turn and shows the progress."""
        folder = self._launch.output / subfolder
        (folder / RESULT_NAME).unlink(missing_ok=True)
        write_whole(folder / "request.json", request.model_dump_json(indent=2))
        seen_by_stage = Path(OUTPUT, subfolder, "request.json").as_posix()
        if self._process is None:
            self._process = self._backend.start(self._launch, seen_by_stage, self._log)
            self._lines: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
            self._reader = threading.Thread(target=_forward, args=(self._process, self._lines), daemon=True)
            self._reader.start()
        else:
            self._process.send(seen_by_stage)
        if not self._follow(self._process, watcher):
            # A stage may also exit after its result; the next request then starts it again.
            try:
                ended = self._process.wait()
            finally:
                self._stop()
            if not (folder / RESULT_NAME).exists():
                raise self._death(ended)
        return self._read_result(folder / RESULT_NAME)

    def close(self) -> None:
        self._stop()
        self._log.close()

    def _stop(self) -> None:
        if self._process is not None:
            process, self._process = self._process, None
            process.stop()
            self._reader.join(1)

    def _follow(self, process: Process, watcher: Watcher) -> bool:
        """Pass on progress until the request is finished (True) or the process ends (False)."""
        silent, looked = 0.0, time.monotonic()
        while True:
            progress = None
            with suppress(queue.Empty):
                if (line := self._lines.get(timeout=TICK_SECONDS)) is None:
                    return False
                try:
                    progress = Progress.model_validate_json(line)
                except ValidationError:
                    self._log.write(line.rstrip(b"\n") + b"\n")
            if progress and progress.finished:
                return True
            watcher(progress)
            # Time in which this process was itself suspended does not count.
            now = time.monotonic()
            silent, looked = 0 if progress else silent + min(now - looked, 1), now
            if 0 < self._launch.stall_seconds < silent:
                raise self._stalled(process)

    def _stalled(self, process: Process) -> ResourceError:
        if not self._launch.environment.command:
            process.send("")  # Our worker then writes its threads' stacks to the log.
            time.sleep(0.5)
        self._stop()
        return ResourceError(
            f"{self._stage} reported no progress for {self._launch.stall_seconds:g} seconds, and was stopped.",
            f"See where it stood in {self.log_path}. The same command resumes; if one batch can take that long, "
            "raise --stall-timeout.",
        )

    def _read_result(self, path: Path) -> Result:
        try:
            result = Result.model_validate_json(path.read_bytes())
        except ValidationError as error:
            raise ResourceError(
                f"The stage's result does not follow the contract. {invalid(error)}.", f"See {self.log_path}."
            ) from None
        if failure := result.failure:
            log = f" The log is {self.log_path}." if failure.kind == "resource" else ""
            raise ERRORS[failure.kind](failure.cause, failure.remedy + log)
        self.cache_used.update(result.cache_used)
        return result

    def _death(self, ended: Exit) -> ResourceError:
        smaller = f"Give it more memory, or a smaller --batch-size. The log is {self.log_path}."
        if ended.out_of_memory:
            return ResourceError(f"{self._stage} was killed: it ran out of memory.", smaller)
        if ended.code == KILLED:
            return ResourceError(f"{self._stage} was killed without a result, most likely for memory.", smaller)
        if shutil.disk_usage(self._launch.output).free < NEARLY_FULL_BYTES:
            return disk_full()
        last_words = self.log_path.read_bytes()[-2000:].decode(errors="replace").strip().splitlines()[-1:]
        return ResourceError(
            f"{self._stage} ended with code {ended.code} and no result. {''.join(last_words)}".strip(),
            f"The same command resumes. The log is {self.log_path}.",
        )


def _forward(process: Process, lines: "queue.SimpleQueue[bytes | None]") -> None:
    try:
        for line in process.lines():
            lines.put(line)
    finally:
        lines.put(None)
