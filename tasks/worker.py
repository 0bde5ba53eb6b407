"""A stage process: `python -m tasks.worker REQUEST`.

With RUNNER_SERVE set it then takes further requests, one path a line, from standard input, and
stops at once when that closes. An empty line asks where its threads stand.
"""

import errno
import faulthandler
import os
import queue
import signal
import sys
import threading
import traceback
from concurrent.futures import BrokenExecutor
from contextlib import suppress
from importlib import import_module, metadata
from pathlib import Path
from typing import Any, TextIO

from runner.contract.errors import InputError, ResourceError, RunnerError, disk_full
from runner.contract.files import write_whole
from runner.contract.messages import RESULT_NAME, SERVE_VARIABLE, Failure, Progress, Request, Result
from tasks.stage import Stage

RECORDED_LIBRARIES = (
    *("torch", "torchvision", "diffusers", "transformers", "numpy", "pillow"),
    *("pytorch-fid", "lpips", "image-reward", "t2v-metrics", "rasterio"),
)


def answer(path: Path, events: TextIO, kept: dict[str, Any]) -> None:
    stage = Stage(Request.model_validate_json(path.read_bytes()), path.parent, events, kept)
    try:
        outputs = import_module(stage.request.entry).run(stage)
        result = Result(outputs=outputs, versions=_versions(), cache_used=sorted(stage.cache.used))
    except Exception as error:
        with suppress(OSError):  # The log may be on the disk that is full.
            traceback.print_exc()
        known = _explained(error)
        result = Result(failure=Failure(kind=known.kind, cause=known.cause, remedy=known.remedy))
    write_whole(path.with_name(RESULT_NAME), result.model_dump_json())
    print(Progress(finished=True).model_dump_json(), file=events, flush=True)


def _explained(error: Exception) -> RunnerError:
    if isinstance(error, RunnerError):
        return error
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return ResourceError(
            f"The device ran out of memory: {str(error)[:200]}",
            "Pass a smaller --batch-size or --size, or use a larger GPU.",
        )
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return disk_full()
    if isinstance(error, BrokenExecutor):
        return ResourceError(
            "A decoding process was killed, most likely for memory.", "Give the stage more memory, or fewer --workers."
        )
    if isinstance(error, ModuleNotFoundError):
        return InputError(
            f"The stage's environment has no module {error.name!r}.",
            "Check the manifest, list it among your model's dependencies, or install it for --python.",
        )
    return ResourceError(f"The stage failed: {type(error).__name__}: {str(error)[:500]}", "The log has details.")


def _versions() -> dict[str, str]:
    versions = {"python": sys.version.split()[0]}
    for name in RECORDED_LIBRARIES:
        for distribution in metadata.distributions(name=name):
            versions.setdefault(name, distribution.version)
    return versions


def _listen(source: TextIO, requests: "queue.SimpleQueue[str]") -> None:
    for line in source:
        requests.put(path) if (path := line.rstrip("\n")) else faulthandler.dump_traceback()
    # The host has gone. Take our decoding processes along.
    if os.getpgrp() == os.getpid() != 1:
        os.killpg(0, signal.SIGKILL)
    os._exit(0)


def main() -> None:
    first = Path(sys.argv[1])
    if not first.exists():
        sys.exit("The stage cannot see its request: the engine does not share this machine's paths.")
    # Libraries and users' code may print and read as they like, without disturbing the contract.
    events, source = os.fdopen(os.dup(1), "w"), os.fdopen(os.dup(0))
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    serving = bool(os.environ.get(SERVE_VARIABLE))
    requests: queue.SimpleQueue[str] = queue.SimpleQueue()
    if serving:
        threading.Thread(target=_listen, args=(source, requests), daemon=True).start()
    kept: dict[str, Any] = {}
    answer(first, events, kept)
    while serving:
        answer(Path(requests.get()), events, kept)


if __name__ == "__main__":
    main()
