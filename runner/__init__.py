"""Evaluate generative models in pinned, isolated environments.

Names load on first use: workers import this package without the host's dependencies.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runner.comparison import compare
    from runner.comparison.baselines import check_baseline, save_baseline
    from runner.comparison.reports import write_report
    from runner.contract.errors import RunnerError
    from runner.genode.collect import collect
    from runner.genode.measure import measure
    from runner.running import run
    from runner.running.sweeps import sweep
    from runner.scoring import score

__all__ = [
    "RunnerError",
    "check_baseline",
    "collect",
    "compare",
    "measure",
    "run",
    "save_baseline",
    "score",
    "sweep",
    "write_report",
]

_HOMES = {
    "RunnerError": "runner.contract.errors",
    "check_baseline": "runner.comparison.baselines",
    "collect": "runner.genode.collect",
    "compare": "runner.comparison",
    "measure": "runner.genode.measure",
    "run": "runner.running",
    "save_baseline": "runner.comparison.baselines",
    "score": "runner.scoring",
    "sweep": "runner.running.sweeps",
    "write_report": "runner.comparison.reports",
}


def __getattr__(name: str) -> Any:
    if name in ("bundle", "evaluators"):
        return import_module(f"runner.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'runner' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
