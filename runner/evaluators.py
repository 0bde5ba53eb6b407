"""GenODE's callbacks. In its configs, write `runner.evaluators` in place of `genode.gico.evaluators`.

A callback keeps its stage and models between calls. They go with `close()`, a `with` block, or the callback itself.
"""

from collections.abc import Mapping
from typing import Any

from runner.contract.measurements import tensor_digest
from runner.genode.again import offer_collecting_again
from runner.genode.collector import Collector
from runner.genode.configs import CollectorConfig, Config, ReportConfig
from runner.genode.evaluator import Evaluator
from runner.genode.identities import clock_rng_seed, measurement_identity
from runner.options import Setup, take

__all__ = ["build_collector", "build_evaluator", "clock_rng_seed", "measurement_identity", "tensor_digest"]


def build_collector(config: Mapping[str, Any]) -> Collector:
    """A function from one planned request to its measured row."""
    settings = CollectorConfig.read(config)
    collector = Collector(settings, _setup(settings))
    collector.open()
    offer_collecting_again(collector, settings, "--plan", "YOUR_PLAN.json")
    return collector


def build_evaluator(config: Mapping[str, Any]) -> Evaluator:
    """A function from one candidate to its rows, each after its replayed anchor."""
    settings = ReportConfig.read(config)
    evaluator = Evaluator(settings, _setup(settings))
    evaluator.open()
    offer_collecting_again(evaluator, settings)
    return evaluator


def _setup(config: Config) -> Setup:
    """All else comes from the RUNNER_ variables."""
    return take(Setup, {"backend": "local"} if config.python else {})
