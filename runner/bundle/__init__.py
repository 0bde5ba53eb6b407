"""One file that takes a set of runs to a machine with no network. docs/offline.md describes it."""

from runner.bundle.creating import create
from runner.bundle.installing import install
from runner.bundle.records import installed, remove
from runner.bundle.verifying import verify

__all__ = ["create", "install", "installed", "remove", "verify"]
