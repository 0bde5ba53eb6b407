"""Running a stage's processes side by side: on this machine, or as a cluster's jobs."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from runner.backends.base import Backend, Launch
from runner.backends.turns import gpu_turn
from runner.backends.worker import TICK_SECONDS, Watcher, Worker
from runner.contract.messages import Progress, Request, Result
from runner.hardware import Hardware


@dataclass(frozen=True)
class Assignment:
    """One stage process, and the requests that it works through, by their folder in the output."""

    launch: Launch
    requests: dict[str, Request]


@dataclass(frozen=True)
class Answer:
    result: Result
    seconds: float


Answers = dict[str, Answer]
Show = Callable[[Progress], None]


class Executor(ABC):
    @property
    @abstractmethod
    def devices(self) -> list[Hardware]:
        """One for each shard, all of one kind."""

    @abstractmethod
    def execute(self, assignments: Sequence[Assignment], show: Show) -> Answers:
        """The answers of all assignments. The first failure stops the others, and is raised."""


def perform(backend: Backend, assignment: Assignment, watcher: Watcher) -> Answers:
    """The GPU is held from before the process starts until it has gone."""
    answers = {}
    launch = assignment.launch
    with gpu_turn(launch.hardware, partial(watcher, None)), closing(Worker(backend, launch)) as worker:
        for subfolder, request in assignment.requests.items():
            started = time.monotonic()
            result = worker.answer(request, subfolder, watcher)
            answers[subfolder] = Answer(result, time.monotonic() - started)
    return answers


class _Stopped(Exception):
    pass


def side_by_side(shards: Sequence[Callable[[Watcher], Answers]], show: Show) -> Answers:
    """Each in a thread, so that a signal never lands between making a container and owning it."""
    latest: dict[int, Progress] = {}
    stop = threading.Event()

    def watch(shard: int, progress: Progress | None) -> None:
        if stop.is_set():
            raise _Stopped
        if progress:
            latest[shard] = progress

    with ThreadPoolExecutor(len(shards)) as pool:
        try:
            futures = [pool.submit(shard, partial(watch, number)) for number, shard in enumerate(shards)]
            running = set(futures)
            while running:
                ended, running = wait(running, TICK_SECONDS, FIRST_EXCEPTION)
                for future in ended:
                    future.result()
                known = dict(latest)
                if reports := [p.model_copy(update={"finished": futures[n].done()}) for n, p in known.items()]:
                    show(_together(reports))
        finally:
            stop.set()
    return {folder: answer for future in futures for folder, answer in future.result().items()}


def _together(reports: list[Progress]) -> Progress:
    label = min(reports, key=lambda report: report.finished).label
    alike = [report for report in reports if report.label == label]
    done = sum(report.total if report.finished else report.done for report in alike)
    return Progress(label=label, done=done, total=sum(report.total for report in alike))
