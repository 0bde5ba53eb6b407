"""The kind of job that a task needs."""

from typing import Any

from runner.catalog import load_task
from runner.running.fmow import FmowJob
from runner.running.job import Job
from runner.store import Store


def new_job(store: Store, task: str, options: dict[str, Any], *, needs_model: bool = True) -> Job:
    manifest = load_task(task)
    return (FmowJob if manifest.dataset == "fmow" else Job)(store, manifest, options, needs_model=needs_model)
