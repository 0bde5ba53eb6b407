"""Run the tests that need torch inside their environment: `python -m tests.inside ENV [pytest arguments]`."""

import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from filelock import FileLock
from uv import find_uv_bin

from runner.backends.environments import load_environment
from runner.backends.local import LocalBackend
from runner.digests import digest_bytes
from runner.options import Building, take
from runner.store import Store, store_root

ROOT = Path(__file__).parent.parent
# Test tools and stand-in models are kept between runs, named by what makes them.
KEPT = store_root().with_name("runner-tests")


def python_of(name):
    """The interpreter of the local environment, built if need be."""
    options = take(Building, {})
    with closing(Store()) as store:
        backend, environment = LocalBackend(store, options, {}), load_environment(name, options.torch_backend)
        backend.build(environment)
        return backend.python(environment)


def made_once(name, recipe, make):
    folder = KEPT / f"{name}-{digest_bytes(recipe)[:12]}"
    with FileLock(KEPT / f"{name}.lock"):
        if not (folder / "complete").exists():
            folder.mkdir(exist_ok=True)
            make(folder)
            (folder / "complete").touch()
    return folder


def variables(name):
    """For a process in that environment, with the test tools and peers beside the locked packages."""
    python, requirements = python_of(name), ROOT / "tests" / name / "requirements.txt"
    install = [find_uv_bin(), "pip", "install", "--quiet", "--compile-bytecode", "--python", python, "--no-deps"]
    tools = made_once(
        f"{name}-tools",
        requirements.read_bytes() + bytes(python),
        lambda folder: subprocess.run([*install, "--target", folder, "-r", requirements], check=True),
    )
    return os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{tools}", "RUNNER_HOST_PYTHON": sys.executable}


def stand_ins(name):
    """The folder of small models that tests/NAME/stand_ins.py makes."""
    script = ROOT / "tests" / name / "stand_ins.py"
    return made_once(
        f"{name}-stand-ins",
        script.read_bytes(),
        lambda folder: subprocess.run([python_of(name), script, folder], env=variables(name), check=True),
    )


def pytest_inside(name, *arguments, **options):
    paths = [] if any(argument.startswith("tests") for argument in arguments) else [f"tests/{name}"]
    command = [python_of(name), "-m", "pytest", f"--confcutdir=tests/{name}", *paths, *arguments]
    return subprocess.run(command, cwd=ROOT, env=variables(name) | {"STAND_INS": str(stand_ins(name))}, **options)


if __name__ == "__main__":
    sys.exit(pytest_inside(*sys.argv[1:]).returncode)
