"""What an environment holds: a chain of locked layers, the same for an image and a virtual environment."""

import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from uv import find_uv_bin

from runner.catalog import unknown
from runner.contract.errors import InputError, ResourceError
from runner.contract.files import write_whole
from runner.digests import digest_json
from runner.resources import DATA
from runner.store import Store
from runner.store.bundles import in_bundles
from runner.text import without_credentials

IMAGES = DATA / "images"
SHARED_LAYER = "torch"
REQUIREMENTS = "requirements"
WITHOUT_TORCH = ("geo",)
EXACTLY_AS_LOCKED = ("--no-deps", "--require-hashes")
PINNED_LINE = re.compile(r"^([a-z0-9._-]+)==[^\\\n]*", re.MULTILINE)
# Unpacked, with the copy that a build makes on the way.
TORCH_BYTES = 12 * 10**9


@dataclass(frozen=True)
class Layer:
    name: str
    dockerfile: str
    lock: str
    install_options: tuple[str, ...] = EXACTLY_AS_LOCKED


@dataclass(frozen=True)
class Environment:
    name: str
    layers: tuple[Layer, ...] = ()
    # Someone else's image, used as it is; with a command, it does not run our worker.
    image: str | None = None
    command: tuple[str, ...] | None = None
    # What a user's files ask for on top, and where it is locked: nowhere yet, if that would take a network.
    requirements: tuple[str, ...] = ()
    requirements_lock: Path | None = None

    @property
    def is_unlocked(self) -> bool:
        return bool(self.requirements) and self.requirements_lock is None

    @property
    def has_torch(self) -> bool:
        return self.name not in WITHOUT_TORCH

    @property
    def lock_digest(self) -> str:
        return digest_json([(layer.lock, layer.install_options) for layer in self.layers])


def environment_names() -> list[str]:
    return sorted(path.parent.name for path in IMAGES.glob("*/Dockerfile") if path.parent.name != SHARED_LAYER)


def load_environment(name: str, torch_backend: str | None = None) -> Environment:
    if name not in environment_names():
        raise unknown("environment", name, environment_names())
    if name in WITHOUT_TORCH:
        return Environment(name, (_layer(name),))
    shared = _layer(SHARED_LAYER)
    if torch_backend:
        if not re.fullmatch(r"cpu|xpu|cu\d+|rocm[\d.]+", torch_backend):
            raise InputError(f"--torch-backend {torch_backend!r} is unknown.", "Use cpu, cu126, cu128, ...")
        # That build has other hashes and other CUDA libraries, so only the versions carry over.
        lines = [m[0] for m in PINNED_LINE.finditer(shared.lock) if not re.match("nvidia|cuda|triton", m[1])]
        shared = replace(shared, lock="\n".join(lines), install_options=("--torch-backend", torch_backend))
    return Environment(name, (shared, _layer(name)))


def image_tags(environment: Environment, base_image: str) -> list[str]:
    """The base image, then a tag for each layer: the digest of its Dockerfile, lock and parent."""
    tags = [base_image]
    for layer in environment.layers:
        digest = digest_json([tags[-1], layer.dockerfile, layer.lock, layer.install_options])
        tags.append(f"runner-{layer.name}:{digest[:16]}")
    return tags


def image_name(environment: Environment, base_image: str) -> str:
    return environment.image or image_tags(environment, base_image)[-1]


def with_requirements(store: Store, base: Environment, requirements: list[str], *, offline: bool) -> Environment:
    """`base` and one more layer: the requirements, locked once so that they leave its versions alone."""
    pins = [match for layer in base.layers for match in PINNED_LINE.finditer(layer.lock)]
    name = f"{digest_json([base.lock_digest, sorted(requirements)])[:32]}.lock"
    lock = next(iter(in_bundles(store, f"{REQUIREMENTS}/{name}")), store.root / REQUIREMENTS / name)
    extended = replace(base, requirements=tuple(requirements), requirements_lock=lock)
    if not lock.exists():
        if offline:
            # No backend has this built, so it is reported with all else that is missing.
            return replace(extended, layers=(*base.layers, Layer("model", "", name)), requirements_lock=None)
        folder = store.scratch()
        (folder / "wanted.in").write_text("\n".join(requirements))
        (folder / "pins.txt").write_text("\n".join(match[0] for match in pins))
        write_whole(lock, _resolve(folder, [match[1] for match in pins]))
    if not PINNED_LINE.search(text := lock.read_text()):
        return extended
    return replace(extended, layers=(*base.layers, Layer("model", _layer("generator").dockerfile, text)))


def not_built(missing: Sequence[Environment], backend: str) -> ResourceError:
    """What an offline command says of all the environments that it lacks."""
    names = " ".join(dict.fromkeys(e.name for e in missing if not e.image))
    images = ", ".join(dict.fromkeys(e.image for e in missing if e.image))
    added = without_credentials(", ".join(dict.fromkeys(needed for e in missing for needed in e.requirements)))
    causes = [names, images and f"the image {images}", added and f"the requirements of your files ({added})"]
    steps = [names and f"`runner images build {names} --backend {backend}`", (images or added) and "this command once"]
    return ResourceError(
        f"Offline, and these environments are not built: {'; '.join(filter(None, causes))}.",
        f"With a network, run {', then '.join(filter(None, steps))}. For a machine with none, see `runner bundle`.",
    )


def _resolve(folder: Path, installed: list[str]) -> str:
    command = [
        find_uv_bin(),
        "pip",
        "compile",
        "wanted.in",
        "--constraints=pins.txt",
        "--quiet",
        "--universal",
    ]
    command += ["--python-version=3.11", "--generate-hashes", "--no-header", "--no-annotate"]
    command += [f"--no-emit-package={name}" for name in installed]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise InputError(
            f"The model's requirements cannot be added to the environment:\n{without_credentials(done.stderr.strip())}",
            "Loosen them, or use an environment of your own: `image` in the file's [tool.runner], or --python.",
        )
    return done.stdout


def _layer(name: str) -> Layer:
    folder = IMAGES / name
    return Layer(name, (folder / "Dockerfile").read_text(), (folder / "requirements.lock").read_text())
