"""Decoding in other processes, in order, with a bounded amount read ahead.

Pixels come back through a temporary file that is mapped and unlinked: a pipe could not keep up with a GPU.
"""

import multiprocessing
import os
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runner.contract.errors import RunnerError
from runner.contract.samples import Content
from runner.contract.stages import Decoding
from tasks.data.decoding import decode, is_blank, read_bytes
from tasks.data.views import View

CHUNK_BYTES = 24 << 20
MAX_CHUNK_IMAGES = 256
ALIGNMENT = 64


class Job(NamedTuple):
    name: str
    content: Content
    decoding: Decoding
    views: tuple[View, ...]


@dataclass(slots=True)
class Decoded:
    views: list[Any]
    conversions: Sequence[str] = ()
    blank: bool = False
    size: tuple[int, ...] = ()
    error: str | None = None


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Loader:
    def __init__(self, workers: int) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
        self._workers = workers
        self._pool = ProcessPoolExecutor(workers, context)

    def load(self, jobs: Iterable[Job]) -> Iterator[Decoded]:
        pending: deque[tuple[Sequence[Job], Future[tuple[str, list[Decoded]]]]] = deque()
        waiting, count = iter(jobs), 4
        try:
            while True:
                while len(pending) <= 2 * self._workers and (taken := list(islice(waiting, count))):
                    pending.append((taken, self._pool.submit(_decode_chunk, taken)))
                if not pending:
                    return
                chunk, future = pending.popleft()
                path, decoded = future.result()
                if rest := chunk[len(decoded) :]:
                    pending.appendleft((rest, self._pool.submit(_decode_chunk, rest)))
                size = _map_views(Path(path), decoded)
                count = max(1, min(MAX_CHUNK_IMAGES, 2 * count, len(decoded) * CHUNK_BYTES // max(size, 1)))
                yield from decoded
        finally:
            for _, future in pending:
                future.cancel()


def _map_views(path: Path, decoded: list[Decoded]) -> int:
    size = path.stat().st_size
    buffer = np.asarray(np.memmap(path, np.uint8, "c")) if size else None
    path.unlink()
    for item in decoded:
        item.views = [np.ndarray(shape, dtype, buffer, offset) for shape, dtype, offset in item.views]
    return size


def _decode_chunk(jobs: Sequence[Job]) -> tuple[str, list[Decoded]]:
    """Stops early where images turn out larger than the caller expected."""
    decoded = []
    with tempfile.NamedTemporaryFile(prefix="pixels-", delete=False) as file:
        for job in jobs:
            item = _decode_one(job)
            views: list[NDArray[Any]] = item.views
            item.views = []
            for view in views:
                item.views.append((view.shape, view.dtype.str, file.tell()))
                file.write(np.ascontiguousarray(view).data)
                file.write(bytes(-view.nbytes % ALIGNMENT))
            decoded.append(item)
            if file.tell() > 2 * CHUNK_BYTES:
                break
    return file.name, decoded


def _decode_one(job: Job) -> Decoded:
    try:
        pixels, conversions = decode(read_bytes(job.content), job.content, job.decoding)
        return Decoded([view(pixels) for view in job.views], conversions, is_blank(pixels), pixels.shape[1::-1])
    except RunnerError as error:
        raise type(error)(f"The {job.name} cannot be scored: {error.cause}", error.remedy) from None
    except (MemoryError, ImportError):
        raise
    except Exception as error:  # Decoders raise all kinds for damaged files.
        return Decoded([], error=getattr(error, "strerror", None) or str(error) or type(error).__name__)
