"""The host's side of a runtime: the part of collection and reports that differs between families of tasks.

A new family subclasses `Runtime` and gets an entry in `runner.genode.runtimes`. Rows, clocks, the checks of
contexts and anchors, and the output's layout are common to all.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

from runner.assets import Asset
from runner.backends.environments import Environment
from runner.catalog.models import AssetSource
from runner.contract.measurements import Measurement, MeasureOutputs, MeasureSettings, Outcome
from runner.contract.messages import Request
from runner.genode.rows import Row
from runner.session import Session, mounted

STAGES_NAME = "stages"

Measure = Callable[[list[Measurement]], list[Outcome]]


class Runtime(ABC):
    def __init__(self, config: dict[str, Any], path: Path) -> None:
        """Check the runtime file's content. Nothing is loaded yet."""
        self.task: str = config["task"]
        self.device: str = config.get("device", "auto")
        self.config, self.path = config, path
        # The files that it needs, by asset name.
        self.sources: dict[str, AssetSource] = {}
        # Set while measuring, where the runtime file pins identities that are others on this machine.
        self.renewed_config: dict[str, Any] | None = None

    def interpreters(self, python: str) -> list[str]:
        """What a config's `python` means, as values of --python."""
        return [python]

    def obstacle(self, row: dict[str, Any]) -> str | None:
        """Once started: why the row cannot replay here until it is collected again, if its identities say so."""
        return None

    @abstractmethod
    def member_seeds(self, row: Row, case: Any) -> list[int]:
        """Refuse a row and case that do not fit the runtime or each other; else give each member's seed."""

    @abstractmethod
    def start(self, session: Session, output: Path) -> AbstractContextManager[Measure]:
        """Verify the assets and provide the environments. Only then may `output` be created."""


class Measurer:
    """One `tasks.measure` worker, which starts with the first request and keeps its models."""

    def __init__(self, ask: Callable[[list[Measurement]], MeasureOutputs]) -> None:
        self._ask = ask

    def __call__(self, measurements: list[Measurement]) -> list[Outcome]:
        return self._ask(measurements).outcomes

    @cached_property
    def loaded(self) -> MeasureOutputs:
        """Its models' fingerprints and its facts, without measuring anything."""
        return self._ask([])


@contextmanager
def staged(
    session: Session,
    output: Path,
    environment: Environment,
    assets: Mapping[str, Asset],
    entry: str,
    options: dict[str, Any],
    *,
    prefix: str = "",
) -> Iterator[Measurer]:
    """`prefix` keeps apart the request folders of two stages with one output."""
    folders = (f"{STAGES_NAME}/{prefix}{number}" for number in count())
    # Users' code gets a cache of its own, so that it cannot spoil another model's.
    own_code = [asset.digest for asset in assets.values() if any(name.endswith(".py") for name in asset.files)]
    with session.worker(environment, output, assets, cache_key=own_code or None) as worker:

        def ask(measurements: list[Measurement]) -> MeasureOutputs:
            settings = MeasureSettings(runtime=entry, options=options, measurements=measurements)
            request = Request(
                entry="tasks.measure",
                device=session.hardware.kind,
                settings=settings.model_dump(),
                assets=mounted(assets),
            )
            return MeasureOutputs.model_validate(worker.ask(request, next(folders)).outputs)

        yield Measurer(ask)
