"""Where measurements run: a runtime's stage and a new output folder, kept until they are closed."""

import re
import weakref
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from runner.backends.worker import LOG_NAME
from runner.contract.errors import InputError, IntegrityError
from runner.contract.measurements import Measurement, Outcome, naming
from runner.contract.messages import NEW_CACHE_NAME
from runner.genode.configs import Config
from runner.genode.files import Context, difference, write_json
from runner.genode.objectives import objective_of
from runner.genode.rows import CLOCK_FIELDS, TOLERANCE, Row
from runner.genode.runtime import STAGES_NAME, Measure
from runner.genode.runtimes import open_runtime
from runner.options import Setup
from runner.session import Session
from runner.store import Store

FOLDER_NAME = re.compile(r"\w[\w.,:=+@ -]{0,199}", re.ASCII)
CONFIG_NAME = "config.json"
TAKEN_NAMES = (STAGES_NAME, LOG_NAME, NEW_CACHE_NAME, CONFIG_NAME)


@dataclass(frozen=True)
class Trial:
    measurement: Measurement
    # What it must reproduce: the stored context, and an anchor's stored metrics. Without one, it is collected anew.
    context: Context | None = None
    metrics: dict[str, float] | None = None


class Bench:
    """Its subclasses check their input, and then call `open`."""

    # What to do when this machine does not give the stored values.
    replay_remedy = ""

    def __init__(self, config: Config, setup: Setup) -> None:
        if config.output.exists() or config.output.is_symlink():
            raise InputError(f"output: {config.output} exists.", "Name a new folder; nothing here was changed.")
        self.output, self.runtime = config.output, open_runtime(config.runtime)
        self.setup = replace(
            setup,
            device=self.runtime.device if setup.device == "auto" else setup.device,
            python=setup.python or (self.runtime.interpreters(config.python) if config.python else None),
        )
        self._claimed = set(TAKEN_NAMES)
        self._resources = ExitStack()
        # GenODE never closes a callback, so the stage also ends when the callback or the interpreter goes.
        self.close = weakref.finalize(self, self._resources.close)

    def open(self) -> None:
        with ExitStack() as resources:
            session = Session(resources.enter_context(closing(Store())), self.setup, self.runtime.sources)
            stage = self.runtime.start(session, self.output)
            self.output.mkdir(parents=True)
            self._measure: Measure = resources.enter_context(stage)
            self._resources.push(resources.pop_all())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def claim(self, field: str, name: object) -> str:
        """A name for a folder of the output, which each request or candidate gets once."""
        if not isinstance(name, str) or not FOLDER_NAME.fullmatch(name):
            raise InputError(f"{field} {name!r} cannot name a folder.", "Use up to 200 letters, digits and . _ -")
        if name in self._claimed:
            raise InputError(f"{field} {name!r} is taken in {self.output}.", "Each runs once; use a new output folder.")
        self._claimed.add(name)
        return name

    def prepare(self, row: Row, case: Any, folder: str, grids: list[list[float]] | None = None) -> Measurement:
        with naming(row.label):
            if row["task"] != self.runtime.task:
                raise InputError(
                    f"task is {row['task']}, and that of {self.runtime.path} is {self.runtime.task}.",
                    "Give the runtime of the rows' task.",
                )
            seeds = self.runtime.member_seeds(row, case)
        fields = {field: value for field, value in row.items() if field not in (*CLOCK_FIELDS, "sample_clocks")}
        return Measurement(label=row.label, folder=folder, row=fields, case=case, seeds=seeds, grids=grids or row.grids)

    def run(self, trials: list[Trial]) -> list[Outcome]:
        if not self.close.alive:
            raise InputError("This callback is closed.", "Build another, with a new output folder.")
        for trial in trials:
            if trial.context is not None and (obstacle := self.runtime.obstacle(trial.measurement.row)):
                raise IntegrityError(f"{trial.measurement.label}: {obstacle}.", self.replay_remedy)
        outcomes = []
        # The first goes alone: a machine that cannot replay is found out at once.
        for part in filter(None, (trials[:1], trials[1:])):
            for trial, outcome in zip(part, self._measure([trial.measurement for trial in part]), strict=True):
                if problem := _difference(trial, outcome):
                    raise IntegrityError(f"{trial.measurement.label}: {problem}.", self.replay_remedy)
                write_json(self.output / trial.measurement.folder / "metrics.json", outcome.metrics)
                outcomes.append(outcome)
        return outcomes


def _difference(trial: Trial, outcome: Outcome) -> str | None:
    row, context = trial.measurement.row, np.array(outcome.context, np.float32)
    if trial.context is not None and not np.array_equal(context, trial.context):
        gap = f"by up to {abs(context - trial.context).max():.2g}" if len(context) == len(trial.context) else "in width"
        return f"The context of context_id {row['context_id']!r} differs here from the stored one, {gap}"
    for name, value in outcome.fields.items() if trial.context is not None else ():
        if problem := difference(name, row.get(name, value), value, "this machine's"):
            return problem
    for name in objective_of(row).weights:
        if trial.metrics is not None and abs(outcome.metrics[name] - trial.metrics[name]) > TOLERANCE:
            return f"metrics.{name} does not replay: it is {trial.metrics[name]!r}, and {outcome.metrics[name]!r} here"
    return None
