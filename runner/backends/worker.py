"""The host's side of the contract: write a request, follow the progress, read the result."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from runner.backends.base import OUTPUT, Backend, Exit, Launch, Process
from runner.contract.errors import ERRORS, ResourceError
from runner.contract.files import write_whole
from runner.contract.messages import RESULT_NAME, Progress, Request, Result
from runner.options import invalid
from runner.progress import Meter

LOG_NAME = "log.txt"
KILLED = 137


class Worker:
    """A stage process. It starts with the first request and keeps its models for later ones."""

    def __init__(self, backend: Backend, launch: Launch) -> None:
        self._backend, self._launch = backend, launch
        self._process: Process | None = None
        self._lines: Iterator[bytes] = iter(())
        launch.output.mkdir(parents=True, exist_ok=True)
        self.log_path = launch.output / LOG_NAME
        self._log = self.log_path.open("ab", buffering=0)

    def ask(self, request: Request, subfolder: str = "") -> Result:
        """Run one request, whose files go into `subfolder` of the output. A failure is raised."""
        folder = self._launch.output / subfolder
        (folder / RESULT_NAME).unlink(missing_ok=True)
        write_whole(folder / "request.json", request.model_dump_json(indent=2))
        seen_by_stage = Path(OUTPUT, subfolder, "request.json").as_posix()
        if self._process is None:
            self._process = self._backend.start(self._launch, seen_by_stage, self._log)
            self._lines = self._process.lines()
        else:
            self._process.send(seen_by_stage)
        if not self._follow():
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
            self._process.stop()
        self._process = None

    def _follow(self) -> bool:
        """Show progress until the request is finished (True) or the process ends (False)."""
        with Meter() as meter:
            for line in self._lines:
                try:
                    progress = Progress.model_validate_json(line)
                except ValidationError:
                    self._log.write(line.rstrip(b"\n") + b"\n")
                    continue
                if progress.finished:
                    return True
                meter.show(progress.label, progress.done, progress.total)
        return False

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
        return result

    def _death(self, ended: Exit) -> ResourceError:
        stage = f"The {self._launch.environment.name} stage"
        smaller = f"Give it more memory, or a smaller --batch-size. The log is {self.log_path}."
        if ended.out_of_memory:
            return ResourceError(f"{stage} was killed: it ran out of memory.", smaller)
        if ended.code == KILLED:
            return ResourceError(f"{stage} was killed without a result, most likely for memory.", smaller)
        last_words = self.log_path.read_bytes()[-2000:].decode(errors="replace").strip().splitlines()[-1:]
        return ResourceError(
            f"{stage} ended with code {ended.code} and no result. {''.join(last_words)}".strip(),
            f"The log is {self.log_path}.",
        )
