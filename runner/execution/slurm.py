"""Shards as Slurm jobs, through submitit. Slurm queues and requeues; this side submits, watches and cancels."""

import os
import pickle
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import submitit
from pydantic import TypeAdapter
from submitit.core.utils import FailedJobError
from submitit.helpers import DelayedSubmission

from runner.backends import choose_backend
from runner.backends.worker import TICK_SECONDS, Watcher
from runner.contract.errors import InputError, ResourceError, RunnerError
from runner.contract.files import write_whole
from runner.contract.messages import Progress
from runner.digests import digest_json
from runner.execution import Answers, Assignment, Executor, Show, perform, side_by_side
from runner.execution.sbatch import needs_of, slurm
from runner.hardware import Hardware, choose_device
from runner.options import Setup, Spreading
from runner.progress import say
from runner.store import Store

MAX_TIMEOUTS = 20
# The controller is asked often at first, and less the longer a job lasts.
POLL_SECONDS = (0.5, 15)
# How long it may fail to answer, as during a restart; and how long a shared file system may hide a new file.
OUTAGE_SECONDS = 600
VISIBLE_SECONDS = 5
HARDWARE = TypeAdapter(Hardware)


class Slurm(Executor):
    def __init__(self, store: Store, setup: Setup, options: Spreading) -> None:
        if options.gpus or setup.device not in ("auto", "cpu", "cuda"):
            raise InputError("Slurm chooses each job's GPU.", "Use --shards N, and --device auto, cuda or cpu.")
        self._store, self._setup, self._shards = store, setup, options.shards or 1
        self._needs = needs_of(setup, options)
        self._kind = "cuda" if self._needs.has_gpu else "cpu"
        self._known = store.hold("jobs", f"node-{digest_json([self._kind, self._needs.options])[:16]}.json")

    @cached_property
    def devices(self) -> list[Hardware]:
        """The plan depends on the nodes' device, and a login node has none. So a first short job looks."""
        with suppress(OSError, ValueError):
            return [HARDWARE.validate_json(self._known.read_bytes())] * self._shards
        say("Asking Slurm for a node, to see what device it has.")
        look = partial(_device_on_node, self._kind)
        hardware = self._run(Queue(f"runner-{uuid.uuid4().hex[:12]}"), look, lambda _: None)
        write_whole(self._known, HARDWARE.dump_json(hardware))
        return [hardware] * self._shards

    def execute(self, assignments: Sequence[Assignment], show: Show) -> Answers:
        queue = Queue(f"runner-{digest_json(str(assignments[0].launch.output))[:12]}")
        queue.cancel_all()  # Those that a killed submitter left would write to the same folder.
        jobs = [partial(_perform_on_node, self._setup, assignment, self._known) for assignment in assignments]
        try:
            return side_by_side([partial(self._run, queue, job) for job in jobs], show)
        finally:
            queue.cancel_all()

    def _run(self, queue: "Queue", work: Callable[[Path], Any], watcher: Watcher) -> Any:
        # In the store: submitit's files are pickles, which no stage may be able to write.
        folder = self._store.hold("jobs", uuid.uuid4().hex[:12])
        executor = submitit.SlurmExecutor(folder, max_num_timeout=MAX_TIMEOUTS)
        options = self._needs.options
        executor.update_parameters(
            job_name=queue.name,
            time=self._needs.minutes,
            signal_delay_s=min(90, 15 * self._needs.minutes),
            wckey=None,
            stderr_to_stdout=True,
            additional_parameters=options,
            # From Slurm 22.05, srun does not take this over from sbatch.
            srun_args=[f"--cpus-per-task={options['cpus-per-task']}"] if "cpus-per-task" in options else [],
        )
        try:
            job = queue.submit(executor, Resumable(), work, folder / "progress.json")
        except FailedJobError as error:
            said = str(error.args[0]).strip().splitlines()[-1]
            raise ResourceError(f"Slurm refused the job: {said}", "Check the --slurm options and --memory.") from None
        try:
            queue.follow(job.job_id, folder / "progress.json", watcher)
        except BaseException:
            job.cancel(check=False)
            raise
        return _outcome(job)


class Queue:
    """Our jobs of one name. submitit's own states need accounting, which not every cluster keeps."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._selection = (f"--user={os.getuid()}", f"--name={name}")
        self._lock = threading.Lock()
        self._states: dict[str, str] = {}
        self._opened = self._asked = self._answered = time.monotonic()

    def submit(self, executor: submitit.SlurmExecutor, *call: Any) -> "submitit.Job[Any]":
        with self._lock:
            job = executor.submit(*call)
            self._states[job.job_id] = ""
        return job

    def follow(self, job_id: str, progress_file: Path, watcher: Watcher) -> None:
        """Until the job has left the queue. A requeued job stays in it, whatever its last attempt wrote."""
        shown = ""
        while (state := self._state(job_id)) is not None:
            if state != shown and not state.startswith("COMPLETING"):
                say(f"Slurm job {job_id}: {(shown := state)}")
            progress = None
            with suppress(OSError, ValueError):
                progress = Progress.model_validate_json(progress_file.read_bytes())
            watcher(progress)
            time.sleep(2 * TICK_SECONDS)

    def cancel_all(self) -> None:
        if self._list():
            slurm("scancel", *self._selection)
            while self._list():
                time.sleep(POLL_SECONDS[0])

    def _state(self, job_id: str) -> str | None:
        with self._lock:
            now = time.monotonic()
            if now - self._asked > min(max((now - self._opened) / 30, POLL_SECONDS[0]), POLL_SECONDS[1]):
                self._asked = now
                try:
                    self._states, self._answered = self._list(), now
                except ResourceError:
                    if now - self._answered > OUTAGE_SECONDS:
                        raise
            return self._states.get(job_id)

    def _list(self) -> dict[str, str]:
        listed = slurm("squeue", "--noheader", "--all", "--format=%i %T (%r)", *self._selection)
        return dict(line.removesuffix(" (None)").split(" ", 1) for line in listed.splitlines())


def _outcome(job: "submitit.Job[Any]") -> Any:
    deadline = time.monotonic() + VISIBLE_SECONDS
    # Listing the folder makes NFS look again.
    while job.paths.result_pickle not in job.paths.folder.iterdir() and time.monotonic() < deadline:
        time.sleep(2 * TICK_SECONDS)
    log = f"The log of Slurm job {job.job_id} is {job.paths.stdout}."
    if not job.paths.stdout.exists():
        raise ResourceError(
            f"Slurm job {job.job_id} ended without writing its log, {job.paths.stdout}.",
            "Unless it was cancelled, check that the nodes see RUNNER_HOME and this Python at the same paths.",
        )
    try:
        status, value = pickle.loads(job.paths.result_pickle.read_bytes())
    except FileNotFoundError:
        status, value = "error", job.paths.stdout.read_text(errors="replace")
    if status != "success":
        last_words = "".join(value.strip().splitlines()[-1:])
        raise ResourceError(f"Slurm job {job.job_id} failed: {last_words}", f"The same command resumes. {log}")
    if isinstance(value, RunnerError):
        raise type(value)(value.cause, f"{value.remedy} {log}")
    return value


class Resumable:
    """At the time limit submitit requeues this as it is, and the stage goes on from its finished batches."""

    def __call__(self, work: Callable[[Path], Any], progress_file: Path) -> Any:
        try:
            return work(progress_file)
        except RunnerError as error:
            say(str(error))
            return error

    def checkpoint(self, *arguments: Any) -> DelayedSubmission:
        return DelayedSubmission(self, *arguments)


def _device_on_node(kind: str, _progress_file: Path) -> Hardware:
    return replace(choose_device(kind, apple_gpu_reachable=False), uuid=None)


def _perform_on_node(setup: Setup, assignment: Assignment, known_device: Path, progress_file: Path) -> Answers:
    launch, written = assignment.launch, 0.0
    if launch.environment.has_torch:
        hardware = choose_device(launch.hardware.kind, apple_gpu_reachable=False)
        if hardware.name != launch.hardware.name:
            known_device.unlink(missing_ok=True)
            raise ResourceError(
                f"The run was planned for {launch.hardware.name}, and this node has {hardware.name}.",
                "Keep to one kind with --slurm-partition, or --slurm-option constraint=NAME.",
            )
        launch = replace(launch, hardware=hardware)
    if unseen := next((path for path in (launch.output, *launch.mounts.values()) if not path.exists()), None):
        raise ResourceError(f"The node cannot see {unseen}.", "Keep inputs and outputs on a shared file system.")

    def show(progress: Progress) -> None:
        nonlocal written
        if time.monotonic() - written > 1:
            written = time.monotonic()
            write_whole(progress_file, progress.model_dump_json())

    with closing(Store()) as store:
        backend = choose_backend(store, setup, setup.python)
        # Slurm limits the memory, and gives each job its own cores.
        here = Assignment(replace(launch, memory=None, shares_cores=False), assignment.requests)
        return side_by_side([partial(perform, backend, here)], show)
