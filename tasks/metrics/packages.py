"""Importing one module of a research package without the trainers and scorers that its `__init__` pulls in."""

import sys
import warnings
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from types import ModuleType


def import_alone(module: str, *, skipping: tuple[str, ...]) -> ModuleType:
    """`skipping` names the packages above it whose `__init__` must not run, outermost first."""
    for package in skipping:
        if package not in sys.modules:
            if (specification := find_spec(package)) is None:
                raise ModuleNotFoundError(name=package)
            sys.modules[package] = module_from_spec(specification)
    with warnings.catch_warnings():  # ImageReward switches all warnings off.
        return import_module(module)
