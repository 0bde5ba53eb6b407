"""A stage that is a child of this process: the local backend's interpreter, or Apptainer."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from runner.backends.base import Exit, Process
from runner.locks import locked_folder

SCRATCH_PREFIX = "runner-stage-"
# A folder this new may belong to a process that has yet to lock it.
SECONDS_TO_LOCK = 10


class Child(Process):
    """Make one, fill its `scratch` folder, and `start` it."""

    def __init__(self) -> None:
        _remove_abandoned_scratch()
        self.scratch = Path(tempfile.mkdtemp(prefix=SCRATCH_PREFIX))
        self._cleanup = ExitStack()
        self._cleanup.enter_context(locked_folder(self.scratch))
        self._cleanup.callback(shutil.rmtree, self.scratch, ignore_errors=True)

    def start(self, command: Sequence[str | Path], folder: Path, variables: Mapping[str, str], log: BinaryIO) -> None:
        try:
            self._process = subprocess.Popen(
                command,
                cwd=folder,
                env=variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,
            )
        except BaseException:
            self._cleanup.close()
            raise

    def send(self, line: str) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):
            os.write(self._process.stdin.fileno(), f"{line}\n".encode())

    def lines(self) -> Iterator[bytes]:
        assert self._process.stdout
        with self._process.stdout as output:
            yield from output

    def wait(self) -> Exit:
        code = self._process.wait()
        return Exit(128 - code if code < 0 else code)

    def stop(self) -> None:
        assert self._process.stdin
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._process.stdin.close()
        self._cleanup.close()


def _remove_abandoned_scratch() -> None:
    """What killed hosts left."""
    for folder in Path(tempfile.gettempdir()).glob(f"{SCRATCH_PREFIX}*"):
        with suppress(OSError):
            status = folder.lstat()
            if status.st_uid == os.getuid() and time.time() - status.st_mtime > SECONDS_TO_LOCK:
                with locked_folder(folder):
                    shutil.rmtree(folder)
