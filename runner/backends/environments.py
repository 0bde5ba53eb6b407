"""What an environment holds: a chain of locked layers, the same for an image and a virtual environment."""

import re
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

from uv import find_uv_bin

from runner.catalog import unknown
from runner.contract.errors import InputError, ResourceError
from runner.contract.files import write_whole
from runner.digests import digest_json
from runner.resources import DATA
from runner.store import Store

IMAGES = DATA / "images"
SHARED_LAYER = "torch"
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
    lock = store.root / "requirements" / f"{digest_json([base.lock_digest, sorted(requirements)])[:32]}.lock"
    if not lock.exists():
        if offline:
            raise ResourceError(
                f"Offline, and the model's requirements ({', '.join(requirements)}) are not installed.",
                "Run the command once with a network.",
            )
        folder = store.scratch()
        (folder / "wanted.in").write_text("\n".join(requirements))
        (folder / "pins.txt").write_text("\n".join(match[0] for match in pins))
        write_whole(lock, _resolve(folder, [match[1] for match in pins]))
    if not PINNED_LINE.search(text := lock.read_text()):
        return base
    return replace(base, layers=(*base.layers, Layer("model", _layer("generator").dockerfile, text)))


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
            f"The model's requirements cannot be added to the environment:\n{done.stderr.strip()}",
            "Loosen them, or use an environment of your own: `image` in the file's [tool.runner], or --python.",
        )
    return done.stdout


def _layer(name: str) -> Layer:
    folder = IMAGES / name
    return Layer(name, (folder / "Dockerfile").read_text(), (folder / "requirements.lock").read_text())
