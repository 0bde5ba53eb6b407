"""Checks of this machine, each with its remedy."""

import shutil
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Literal

from runner.backends import choose_backend
from runner.backends.apptainer import find_apptainer
from runner.backends.environments import TORCH_BYTES, environment_names
from runner.contract.errors import ResourceError, RunnerError
from runner.contract.messages import Request
from runner.hardware import check_driver
from runner.options import Setup, take
from runner.progress import size_text
from runner.session import Session
from runner.store import Store


@dataclass(frozen=True)
class Finding:
    check: str
    # note: nothing is broken, but there is something to know. problem: runs would fail.
    level: Literal["ok", "note", "problem"]
    detail: str
    remedy: str = ""
    exit_code: int = 0


def diagnose(**options: Any) -> list[Finding]:
    setup = take(Setup, options)
    findings = []
    with closing(Store()) as store:
        engine, backend = _engine(store, setup)
        findings.append(engine)
        session = Session(store, replace(setup, backend=backend))
        for name, check in (
            ("gpu", _gpu),
            ("disk", _disk),
            ("environments", _environments),
            ("assets", _assets),
            ("stage", _apptainer_stage),
        ):
            try:
                findings += check(session)
            except RunnerError as error:
                findings.append(_problem(name, error))
    return findings


def _problem(check: str, error: RunnerError) -> Finding:
    return Finding(check, "problem", error.cause, error.remedy, error.exit_code)


def _engine(store: Store, setup: Setup) -> tuple[Finding, Literal["docker", "local", "apptainer"]]:
    if setup.backend == "apptainer":
        try:
            return Finding("engine", "ok", f"Apptainer is at {find_apptainer()}."), "apptainer"
        except ResourceError as error:
            return _problem("engine", error), "local"
    if setup.backend == "local" or setup.python:
        return Finding("engine", "ok", "Not needed by the local backend."), "local"
    try:
        choose_backend(store, replace(setup, backend="docker"))
    except ResourceError as error:
        if setup.backend == "docker":
            return _problem("engine", error), "local"
        return Finding("engine", "note", f"{error.cause} Runs will use the local backend.", error.remedy), "local"
    return Finding("engine", "ok", "A container engine answers."), "docker"


def _gpu(session: Session) -> Iterator[Finding]:
    hardware = session.hardware
    if hardware.kind == "cpu":
        yield Finding("gpu", "note", f"None; work runs on {hardware.name}.", "For a GPU, install NVIDIA's driver.")
        return
    environments = [session.environment(name) for name in ("scorer", "generator")]
    if session.backend.follows_lock(environments[0]) and not session.setup.torch_backend:
        check_driver(hardware)
    if not (built := next(filter(session.backend.is_built, environments), None)):
        remedy = "Run `runner images build scorer`, then this again."
        yield Finding("gpu", "note", f"{hardware.name} is not yet tried inside a stage.", remedy)
        return
    with session.worker(built, session.store.hold("scores", "doctor"), {}) as worker:
        seen = worker.ask(Request(entry="tasks.device", device=hardware.kind)).outputs["device"]
    yield Finding("gpu", "ok", f"{seen} works inside a {session.backend.name} stage.")


def _apptainer_stage(session: Session) -> Iterator[Finding]:
    """Whether Apptainer can start one depends on how the site set it up, and shows only by trying."""
    environments = map(session.environment, environment_names()) if session.backend.name == "apptainer" else ()
    if built := next(filter(session.backend.is_built, environments), None):
        writes_result = replace(built, command=("sh", "-c", 'echo {} > "${0%/*}/result.json"'))
        with session.worker(writes_result, session.store.hold("scores", "doctor"), {}) as worker:
            worker.ask(Request(entry=""))
        yield Finding("stage", "ok", "Apptainer starts an isolated stage.")


def _disk(session: Session) -> Iterator[Finding]:
    free = shutil.disk_usage(session.store.root).free
    detail = f"{size_text(free)} free at {session.store.root}."
    if free >= TORCH_BYTES:
        yield Finding("disk", "ok", detail)
        return
    remedy = "Run `runner gc --max-size 10GB`, or point RUNNER_HOME at a larger disk."
    yield (_problem("disk", ResourceError(detail, remedy)) if free < 1e9 else Finding("disk", "note", detail, remedy))


def _environments(session: Session) -> Iterator[Finding]:
    for name in environment_names():
        if session.backend.is_built(session.environment(name)):
            yield Finding("environments", "ok", f"{name} is built ({session.backend.name}).")
        else:
            remedy = f"It is built on first use, or by `runner images build {name}`."
            yield Finding("environments", "note", f"{name} is not built.", remedy)


def _assets(session: Session) -> Iterator[Finding]:
    present = [name for name in session.assets.known if session.assets.is_present(name)]
    problems = []
    for name in present:
        try:
            session.assets.fetch(name)
        except RunnerError as error:
            problems.append(_problem("assets", error))
    remedy = "" if present else "They are fetched on first use, or by `runner assets fetch --task demo`."
    detail = f"{len(present)} of {len(session.assets.known)} are here and verified."
    yield from problems or [Finding("assets", "ok" if present else "note", detail, remedy)]
