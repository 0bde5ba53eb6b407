"""Where stages run. Every backend meets the interface in `base` and passes tests/test_backends.py."""

import shutil
import sys
from pathlib import Path

from runner.backends.base import Backend
from runner.backends.environments import environment_names
from runner.backends.local import LocalBackend
from runner.catalog import unknown
from runner.contract.errors import InputError, ResourceError
from runner.options import Building
from runner.progress import say
from runner.store import Store


def choose_backend(store: Store, options: Building, interpreters: list[str] | None = None) -> Backend:
    if options.ca_cert and not options.ca_cert.is_file():
        raise InputError(f"--ca-cert {options.ca_cert} is not a file.", "Give the path of a PEM bundle.")
    if interpreters and options.backend in ("docker", "apptainer"):
        raise InputError("--python chooses an interpreter on this machine.", "Use it with --backend local.")
    if interpreters or options.backend == "local" or (options.backend is None and sys.platform == "darwin"):
        return LocalBackend(store, options, dict(map(_parse_interpreter, interpreters or [])))
    if options.backend == "apptainer":
        from runner.backends.apptainer import ApptainerBackend

        return ApptainerBackend(store, options)
    from runner.backends.docker import DockerBackend

    try:
        return DockerBackend(store, options)
    except ResourceError:
        if options.backend == "docker":
            raise
    say("No container engine answers, so stages run in local virtual environments (--backend local).")
    return LocalBackend(store, options, {})


def _parse_interpreter(text: str) -> tuple[str, Path]:
    name, _, path = text.rpartition("=")
    if name and name not in environment_names():
        raise unknown("environment", name, environment_names())
    if not (found := shutil.which(Path(path).expanduser())):
        raise InputError(f"--python {path} is not a program.", "Give the path of a Python interpreter.")
    return name, Path(found).absolute()
