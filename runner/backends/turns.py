"""One stage at a time on each GPU, among all users and stores of a machine."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from runner.digests import digest_json
from runner.hardware import Hardware
from runner.locks import locked_folder
from runner.progress import say

# Not TMPDIR, which CI systems set for each job.
MEETING_PLACE = Path("/tmp")
SECONDS_BETWEEN_TRIES = 0.1


@contextmanager
def gpu_turn(hardware: Hardware, while_waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
    with ExitStack() as held:
        for attempt in count() if hardware.uuid else ():
            folder = MEETING_PLACE / f"runner-gpu-{digest_json(hardware.uuid)[:16]}"
            with suppress(FileExistsError):
                folder.mkdir()
                folder.chmod(0o755)
            with suppress(BlockingIOError):
                held.enter_context(locked_folder(folder))
                break
            if not attempt:
                say(f"Another stage is using {hardware.name} ({hardware.uuid}); waiting for its turn to end.")
            while_waiting()
            time.sleep(SECONDS_BETWEEN_TRIES)
        yield
