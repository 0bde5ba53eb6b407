"""`runner run` for a task without images, whose one stage both generates and measures."""

import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from importlib import metadata
from pathlib import Path
from statistics import fmean
from typing import Any

from runner.catalog import load_task, look_up
from runner.catalog.models import Task
from runner.clocks import time_grid
from runner.clocks.solvers import FLOW_SOLVERS, canonical_solver
from runner.contract.errors import InputError
from runner.contract.measurements import SelfMeasuredOutputs, SelfMeasuredSettings
from runner.contract.messages import Request
from runner.contract.stages import BATCHES_NAME
from runner.digests import digest_json
from runner.execution.shards import shared_out, sharing
from runner.options import Setup, Spreading, refuse_unknown, take
from runner.progress import say
from runner.report import add_report
from runner.results import Counts, Evaluation, Metric
from runner.results.folder import Plan, RunFolder, folder_for
from runner.running.model import Model, choose_model
from runner.running.task_options import SelfMeasuring, take_task_options
from runner.scoring.intervals import interval
from runner.session import Session, mounted
from runner.store import Store


def choose_backbone(task: Task, given: str | None, options: dict[str, Any]) -> Model:
    """A checkpoint, or an adapter that may have one. Removes the options that name assets from `options`."""
    model = choose_model(task, given, options)
    if "model" not in model.roles:
        raise InputError(f"The task {task.name} has no default model.", "Pass --model: a checkpoint, or an adapter.")
    if "checkpoint" in model.roles and not model.adapter:
        raise InputError(
            "A separate checkpoint needs an adapter, a .py file.", "Give a checkpoint as the model itself."
        )
    if model.declaration.assets:
        raise InputError(f"{model.adapter} declares assets.", "Use --checkpoint, or `include` for files beside it.")
    return model


class SelfMeasuredJob:
    def __init__(self, store: Store, task: str, given: dict[str, Any]) -> None:
        given, self.task = dict(given), load_task(task)
        setup, spreading, self.asked = take(Setup, given), take(Spreading, given), take(SelfMeasuring, given)
        self.options = options = take_task_options(self.task, given)
        refuse_unknown(given)
        if clock := options.pop("clock", None):
            options["solver"] = canonical_solver(options["solver"], FLOW_SOLVERS)
            options["time_grid"] = time_grid(clock, options["steps"], options["solver"])
        names = self.asked.metrics.split(",") if self.asked.metrics else self.task.measures
        self.metrics = {name: look_up("metric", name, self.task.measures) for name in map(str.strip, names)}
        self.model = choose_backbone(self.task, self.asked.model, options)
        if "data" in self.task.options and "data" not in self.model.roles:
            raise InputError(f"The task {self.task.name} has no default data.", "Pass --data.")
        self.session = Session(store, setup, self.model.sources, spreading)
        self.environment = self.model.environment(self.session)
        stage, on_gpu = self.task.generate, self.session.hardware.kind == "cuda"
        self.batch_size = self.asked.batch_size or (stage.gpu_batch if on_gpu else stage.cpu_batch)
        self.count = self.asked.samples or self.task.samples
        self.settings = {"task": self.task.name, "seed": self.asked.seed, "samples": self.count, **options}

    def provide(self) -> None:
        self.session.provide(self.model.roles.values(), [self.environment])

    def plan(self) -> Plan:
        assets = {role: asset.digest for role, asset in self.model.assets(self.session).items()}
        generation = {"assets": assets, "batch_size": self.batch_size, **self.session.conditions(self.environment)}
        return {"settings": self.settings, "generation": generation, "scoring": {"metrics": list(self.metrics)}}

    def measure(self, folder: Path) -> tuple[SelfMeasuredOutputs, dict[str, Any]]:
        """The stage's outputs and provenance."""
        session, started, assets = self.session, time.monotonic(), self.model.assets(self.session)
        options = self.options | {"task": self.task.name, "adapter": self.model.adapter}
        settings = SelfMeasuredSettings(
            options=options, samples=self.count, seed=self.asked.seed, batch_size=self.batch_size
        )
        request = Request(
            entry=self.task.generate.generator,
            device=session.hardware.kind,
            settings=settings.model_dump(),
            assets=mounted(assets),
        )
        own_code = self.model.adapter and assets["model"].digest
        execute = partial(session.execute, self.environment, folder, assets, cache_key=own_code)
        # The shards leave their batches, and a last process gathers them.
        if len(shards := session.shards(-(-(self.count or sys.maxsize) // self.batch_size))) > 1:
            with sharing([folder], shards, [BATCHES_NAME]):
                execute(shared_out(request, shards))
        result = execute({"": {"": request}})[""].result
        provenance = session.provenance(self.environment, result, time.monotonic() - started)
        return SelfMeasuredOutputs.model_validate(result.outputs), provenance | {"batch_size": self.batch_size}


def run(task: str, output: str | Path | None, options: dict[str, Any]) -> Evaluation:
    with closing(Store()) as store:
        job = SelfMeasuredJob(store, task, options)
        if output:
            RunFolder(Path(output)).check({"settings": job.settings})
        job.provide()
        plan = job.plan()
        folder = folder_for(job.task.name, plan, output, fresh=job.session.setup.no_cache)
        with folder.claim(plan):
            if folder.is_finished:
                say(f"{folder.path} holds this run already; this is its result.")
            else:
                outputs, provenance = job.measure(folder.stage("generate"))
                folder.finish(_evaluation(job, outputs, provenance), _rows(job, outputs))
            shutil.rmtree(folder.stage("generate") / BATCHES_NAME, ignore_errors=True)
            add_report(folder.path)
        return folder.result()


def _evaluation(job: SelfMeasuredJob, outputs: SelfMeasuredOutputs, provenance: dict[str, Any]) -> Evaluation:
    session, samples = job.session, outputs.samples
    subject = {role: asset.describe() for role, asset in job.model.assets(session).items()}
    data = {role: subject.pop(role) for role in ["data"] if role in subject}
    sampler = {"clock" if name == "time_grid" else name: value for name, value in job.options.items()}
    protocol = {
        "samples": {"count": len(samples), "ids": digest_json([s.id for s in samples]), "seed": job.asked.seed},
        "reference": {"digest": data["data"]["digest"]} if data else None,
        "sampler": sampler | outputs.resolved,
        "metrics": {name: {"definition": name} for name in job.metrics},
    }
    metrics, groups = {}, [sample.group for sample in samples]
    for name, metric in job.metrics.items():
        values = [sample.values[name] for sample in samples]
        estimate = {"value": fmean(values), "ci95": interval(fmean(values), values, groups), "count": len(values)}
        metrics[name] = Metric.model_validate(estimate | metric.model_dump() | {"definition": name, "comparable": True})
    no_interval = ["All samples come from one series or trajectory, so there is no interval."] * (len(set(groups)) < 2)
    return Evaluation(
        task=job.task.name,
        protocol=protocol,
        protocol_hash=digest_json(protocol),
        subject=subject,
        provenance={
            "runner": metadata.version("runner"),
            "backend": session.backend.name,
            "device": session.hardware.name,
            "assets": data,
            "stages": {"generate": provenance},
        },
        counts=Counts(requested=job.count or len(samples), scored=len(samples)),
        metrics=metrics,
        warnings=outputs.warnings + no_interval,
    )


def _rows(job: SelfMeasuredJob, outputs: SelfMeasuredOutputs) -> Iterator[dict[str, Any]]:
    for sample in outputs.samples:
        group = {"group": sample.group} if sample.group != sample.id else {}
        yield (
            {"id": sample.id, "seed": sample.seed, "prompt": None} | group | {n: sample.values[n] for n in job.metrics}
        )


def dry_run(task: str, options: dict[str, Any]) -> dict[str, Any]:
    """The number of samples and the GPU memory depend on the checkpoint, which only the stage opens."""
    with closing(Store()) as store:
        job = SelfMeasuredJob(store, task, options)
        assets, backend = job.session.assets, job.session.backend
        absent = {name: assets.known[name] for name in job.model.roles.values() if not assets.is_present(name)}
        sizes = {name: sum((assets.sizes(name) or {}).values()) or None for name in absent}
        return {
            "task": job.task.name,
            "settings": job.settings,
            "samples": job.count,
            "metrics": {name: name for name in job.metrics},
            "backend": backend.name,
            "device": job.session.hardware.name,
            "downloads": [
                {"name": n, "source": s.origin, "licence": s.licence, "bytes": sizes[n]} for n, s in absent.items()
            ],
            "builds": [] if backend.is_built(job.environment) else [job.environment.image or job.environment.name],
            "gpu_bytes": {},
        }
