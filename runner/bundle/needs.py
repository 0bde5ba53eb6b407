"""What a set of runs needs, learnt from the jobs that `runner run` would make, and how to ask for them elsewhere."""

from collections.abc import Iterator, Mapping
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from runner.assets import Asset, Assets
from runner.assets.lock import Pin
from runner.assets.selection import local_files
from runner.backends.environments import Environment
from runner.bundle.index import UNSTATED, Item
from runner.bundle.user_files import UserFiles
from runner.catalog import builtin_catalog, is_metric_file, load_task, parse_toml, task_names
from runner.catalog.models import FilePin, Task
from runner.clocks.reference import NAMES as CLOCK_NAMES
from runner.contract.errors import InputError, ResourceError
from runner.options import (
    Building,
    Fetching,
    Generating,
    Scoring,
    Setup,
    Spreading,
    as_typed,
    flag_name,
    refuse_unknown,
)
from runner.running.job import Job
from runner.running.jobs import new_job
from runner.running.self_measured import SelfMeasuredJob
from runner.running.sweeps import variants
from runner.running.task_options import SelfMeasuring
from runner.scoring.metric_files import Declaration as MetricDeclaration
from runner.scoring.selection import parse_metrics
from runner.scripts import read_declaration
from runner.sets.text import read_text
from runner.store import Store

AnyJob = Job | SelfMeasuredJob
SETS = ("prompts", "images", "reference")
# They concern the machine that makes the bundle, or are worked out anew.
NOT_CARRIED = {field.name for group in (Building, Fetching) for field in fields(group)}


def options_by_task(tasks: Mapping[str, Mapping[str, Any]], shared: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """A shared option goes to the tasks that have it. A task's own options come on top."""
    manifests = {name: load_task(name) for name in tasks}
    given = {name: value for name, value in shared.items() if value is not None}
    known = {name: _option_names(task) for name, task in manifests.items()}
    refuse_unknown({option: None for option in given if not any(option in names for names in known.values())})
    declared = {asset for task in manifests.values() for asset in task.assets} - builtin_catalog().assets.keys()
    chosen = {}
    for name, own in tasks.items():
        others = declared - manifests[name].assets.keys()
        pairs = [pair for pair in as_typed("asset", given.get("asset", [])) if pair.partition("=")[0] not in others]
        chosen[name] = {option: value for option, value in given.items() if option in known[name]} | dict(own)
        chosen[name]["asset"] = [*pairs, *as_typed("asset", own.get("asset", []))]
    return chosen


def _option_names(task: Task) -> set[str]:
    groups = [Setup, Spreading, *([SelfMeasuring] if task.measures else [Generating, Scoring])]
    names = {field.name for group in groups for field in fields(group)}
    return (names if task.prompts else names - {"prompts"}) | task.options.keys()


class Needs:
    """Making one checks every task's options, and downloads nothing."""

    def __init__(self, store: Store, tasks: Mapping[str, dict[str, Any]], backend: str) -> None:
        self.files = UserFiles()
        self.blobs: dict[str, Path] = {}
        self.pins: dict[str, Pin] = {}
        self.items: dict[str, Item] = {}
        self._runs = {task: list(variants(task, options).values()) for task, options in tasks.items()}
        # Nothing runs here, and this machine need have neither the site's GPU nor its Apptainer.
        here: dict[str, Any] = {field.name: None for field in fields(Spreading)} | {"gpus": ""}
        here |= {"backend": "local" if backend == "local" else "docker", "device": "cpu", "executor": "here"}
        self._jobs = {
            task: [(SelfMeasuredJob if load_task(task).measures else new_job)(store, task, run | here) for run in runs]
            for task, runs in self._runs.items()
        }
        self.jobs: list[AnyJob] = [job for jobs in self._jobs.values() for job in jobs]

    @cached_property
    def environments(self) -> list[Environment]:
        return list(dict.fromkeys(environment for job in self.jobs for environment in _environments(job)))

    def fetch(self) -> list[ResourceError]:
        """Fetch and verify the assets. Offline, it goes on to the end and returns all that is missing."""
        missing = []
        for job in self.jobs:
            assets, sets = job.session.assets, _set_names(job)
            try:
                assets.require([*(name for name in sets if not assets.local_path(name)), *_asset_names(job)])
            except ResourceError as error:
                if not job.session.setup.offline:
                    raise
                missing.append(error)
                continue
            if isinstance(job, Job) and job.source.needs_download:
                _ = job.samples  # Only reading a set tells how many of its shards it takes.
            if not (isinstance(job, Job) and job.generating.images):
                job.model.assets(job.session)
            for name in sets:
                if path := assets.local_path(name):
                    self.files.add_whole(path)
            for asset in assets.ready.values():
                self._add_asset(assets, asset)
        return missing

    def _add_asset(self, assets: Assets, asset: Asset) -> None:
        source = assets.known[asset.name]
        if path := assets.local_path(asset.name):
            is_replaced = asset.name in assets.supplied and asset.standing == "supplied"
            licence = UNSTATED if is_replaced else source.licence
            self.files.add_some(path, list(local_files(asset.name, path, source)), licence)
            pin = assets.pin(asset.name) if asset.standing == "locked" else None
        else:
            self.blobs |= {asset.digests[file]: real for file, real in asset.files.items()}
            files = {f: FilePin(sha256=asset.digests[f], size=real.stat().st_size) for f, real in asset.files.items()}
            pin, size = Pin(revision=asset.revision, files=files), sum(file.size for file in files.values())
            name = f"{asset.name} ({asset.source})"
            self.items[source.origin] = Item(kind="asset", name=name, bytes=size, licence=source.licence)
        if pin and not source.files:
            self.pins[source.origin] = pin

    def commands(self, setup: Setup) -> list[list[str]]:
        """For each task, the arguments of `runner run`. The local files that they name are added to `files`."""
        changed = {name: getattr(setup, name) for name in ("base_image", "torch_backend")}
        building = [f"{flag_name(n)}={value}" for n, value in changed.items() if value != getattr(Building, n)]
        commands = [[*self._arguments(task), *building] for task in self._runs]
        return [[self.files.anchored(word) for word in command] for command in commands]

    def _arguments(self, name: str) -> Iterator[str]:
        jobs, runs = self._jobs[name], self._runs[name]
        task = jobs[0].task
        yield f"--task={name if name in task_names() else self.files.add_whole(task.folder / Path(name).name)}"
        defaults = task.defaults | {name: option.default for name, option in task.options.items()}
        if isinstance(jobs[0], Job) and jobs[0].source.file and not jobs[0].source.named:
            defaults["prompts"] = str(jobs[0].source.file)
        if isinstance(jobs[0], Job):
            yield from self._metric_arguments(jobs[0], name)
        for option in dict.fromkeys([*runs[0], *defaults]):
            if option == "metrics" and isinstance(jobs[0], Job):
                continue
            if option == "slurm_option":
                yield from (f"--slurm-option={value}" for value in as_typed(option, runs[0][option]))
                continue
            given = list(dict.fromkeys(as_typed(option, run[option]) for run in runs if _is_carried(option, run)))
            values = given or [value for value in [defaults.get(option)] if _is_path(task, option, value)]
            words = [self._path(option, v) if _is_path(task, option, v) else str(v) for v in values]
            if words and _is_switch(task, option):
                yield from _switch(option, words[0], defaults.get(option))
            elif words:
                yield from (f"{flag_name(option)}={w}" for w in (words if option == "model" else [",".join(words)]))
        yield from dict.fromkeys(argument for job in jobs for argument in self._asset_arguments(job))

    def _metric_arguments(self, job: Job, manifest: str) -> Iterator[str]:
        named = parse_metrics(job.scoring.metrics, job.task.metrics)
        own = {name: d for name, d in named.items() if is_metric_file(d) and job.task.metrics.get(name) != d}
        for name, definition in (named or job.task.metrics).items():
            if is_metric_file(definition):
                self.files.add_whole(path := Path(definition).expanduser())
                assets = read_declaration(MetricDeclaration, path).assets.values()
                _refuse_absolute(path, [source.path for source in assets if source.path])
                if name not in own:
                    listed = parse_toml(read_text(Path(manifest).expanduser()), Path(manifest))["metrics"][name]
                    _refuse_absolute(Path(manifest), [Path(listed)])
        if named:
            words = (self.files.word(Path(own[name]).expanduser()) if name in own else name for name in named)
            yield f"--metrics={','.join(words)}"

    def _path(self, option: str, value: str) -> str:
        path = Path(value).expanduser()
        return self.files.word(path) if option not in SETS and self.files.has(path) else self.files.add_whole(path)

    def _asset_arguments(self, job: AnyJob) -> Iterator[str]:
        assets = job.session.assets
        for name, supplied in assets.supplied.items():
            if self.files.has(supplied):
                yield f"--asset={name}={self.files.word(supplied)}"
        for name, declared in (job.task.assets | job.model.declaration.assets).items():
            path = assets.known[name].path
            if not (declared.path and path) or (name in assets.supplied and self.files.has(assets.supplied[name])):
                continue
            if not self.files.has(path):
                self.files.add_some(path, [], declared.licence)  # It is not used, but a run checks that it exists.
            if declared.path.expanduser().is_absolute():
                yield f"--asset={name}={self.files.word(path)}"


def _refuse_absolute(file: Path, paths: list[Path]) -> None:
    """No option can redirect these."""
    for path in paths:
        if path.expanduser().is_absolute():
            raise InputError(f"{file} names {path}, which the site will not have.", "Write it relative to that file.")


def _environments(job: AnyJob) -> list[Environment]:
    return job.environments if isinstance(job, Job) else [job.environment]


def _asset_names(job: AnyJob) -> list[str]:
    return job.asset_names if isinstance(job, Job) else list(job.model.roles.values())


def _set_names(job: AnyJob) -> list[str]:
    return job.set_asset_names if isinstance(job, Job) else []


def _is_carried(option: str, run: Mapping[str, Any]) -> bool:
    return option not in NOT_CARRIED and run.get(option) is not None


def _is_path(task: Task, option: str, value: object) -> bool:
    kind = task.options[option].type if option in task.options else "path" if option in ("model", *SETS) else None
    names = CLOCK_NAMES if kind == "clock" else builtin_catalog().prompt_sets if option == "prompts" else ()
    if kind not in ("path", "asset", "clock") or not isinstance(value, str) or value.strip().lower() in ("", *names):
        return False
    return Path(value).expanduser().exists()


def _is_switch(task: Task, option: str) -> bool:
    return option == "no_cache" or (option in task.options and task.options[option].type == "bool")


def _switch(option: str, word: str, default: object) -> list[str]:
    is_on = TypeAdapter(bool).validate_python(word)
    return [] if is_on == bool(default) else [flag_name(option if is_on else f"no_{option}")]
