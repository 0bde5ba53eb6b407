"""Evaluate generative models in pinned, isolated environments.

Names load on first use: workers import this package without the host's dependencies.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runner.contract.errors import RunnerError
    from runner.genode.collect import collect
    from runner.genode.measure import measure
    from runner.running import run
    from runner.scoring import score

__all__ = ["RunnerError", "collect", "measure", "run", "score"]

_HOMES = {
    "RunnerError": "runner.contract.errors",
    "collect": "runner.genode.collect",
    "measure": "runner.genode.measure",
    "run": "runner.running",
    "score": "runner.scoring",
}


def __getattr__(name: str) -> Any:
    if name == "evaluators":
        return import_module("runner.evaluators")
    if name not in _HOMES:
        raise AttributeError(f"module 'runner' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
