"""A bundle's images, out of the engine that builds them and into the one that runs them."""

import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import IO

from docker import APIClient
from docker.errors import DockerException, ImageNotFound

from runner.backends.docker import DockerBackend, engine_errors
from runner.backends.docker_images import Images
from runner.backends.environments import Environment, image_name
from runner.backends.image_archives import SavedImage, loadable_archive, save_images
from runner.bundle.target import Target
from runner.contract.errors import InputError, ResourceError
from runner.options import Building, Setup
from runner.progress import say
from runner.store import Store


class Shipment:
    """The images of some environments, built for the target if need be."""

    def __init__(self, store: Store, setup: Setup, target: Target) -> None:
        self._setup, self._target = setup, target
        client = DockerBackend(store, setup).client
        self._api = client.api
        with engine_errors():
            is_native = client.version()["Arch"] == target.image_architecture
        self._images = Images(client, store, setup, None if is_native else target.image_architecture)
        self._environments: dict[str, Environment] = {}
        self.sizes: dict[str, int] = {}

    def is_built(self, environment: Environment) -> bool:
        with engine_errors():
            return self._images.exists(self._images.tag(environment))

    def add(self, environment: Environment) -> None:
        with engine_errors():
            if not self.is_built(environment):
                self._images.build(environment)
            found = self._api.inspect_image(tag := self._images.tag(environment))
        if found["Architecture"] != self._target.image_architecture:
            raise InputError(
                f"The image {tag} is for {found['Architecture']}, and the bundle is for {self._target.platform}.",
                "Pass another --platform, or get that platform's image.",
            )
        self._environments[tag], self.sizes[tag] = environment, found["Size"]

    def save(self, keep: Callable[[IO[bytes], int], str]) -> list[SavedImage]:
        say("Waiting for the engine to gather the images")
        with engine_errors():
            names = {tag: image_name(e, self._setup.base_image) for tag, e in self._environments.items()}
            identities = {t: self._images.identity(e) if e.image else names[t] for t, e in self._environments.items()}
            saved = save_images(self._api, identities, keep)
        return [image.model_copy(update={"name": names[image.name]}) for image in saved]


def load_images(
    store: Store,
    images: Sequence[SavedImage],
    size_of: Callable[[str], int],
    blocks_of: Callable[[str], Iterator[bytes]],
    undo: ExitStack,
) -> None:
    """They arrive under passing names, and get their own only once all are there."""
    try:
        api = DockerBackend(store, Building()).client.api
    except ResourceError as error:
        raise ResourceError(error.cause, "Start Docker or Podman, or pass --backend apptainer.") from None
    with engine_errors(), ExitStack() as passing_names:
        before = {image.name: _image_id(api, image.name) for image in images}
        missing = [image for image in images if before[image.name] != f"sha256:{image.config}"]
        arriving = [image.model_copy(update={"name": f"runner-arriving:{uuid.uuid4().hex}"}) for image in missing]
        for image in arriving:
            passing_names.callback(_untag, api, image.name)
        if arriving:
            _send(api, loadable_archive(arriving, size_of, blocks_of))
        for image, arrived in zip(missing, arriving, strict=True):
            if earlier := before[image.name]:
                undo.callback(_tag, api, earlier, image.name)
            undo.callback(_untag, api, image.name)
            _tag(api, arrived.name, image.name)


def _send(api: APIClient, archive: Iterator[bytes]) -> None:
    """An engine that has the whole archive goes on without us, so Ctrl-C waits for it before cleaning up."""
    interrupted = threading.Event()

    def blocks() -> Iterator[bytes]:
        for block in archive:
            if interrupted.is_set():
                raise InterruptedError
            yield block
        say("Waiting for the engine to unpack the images")

    def load() -> None:
        for message in api.load_image(blocks(), quiet=True) or ():
            if "error" in message:
                raise ResourceError(f"The engine refused the images: {message['error']}", "Check the engine's disk.")

    with ThreadPoolExecutor(1) as thread:
        try:
            thread.submit(load).result()
        finally:
            interrupted.set()


def _image_id(api: APIClient, name: str) -> str | None:
    try:
        return str(api.inspect_image(name)["Id"])
    except ImageNotFound:
        return None


def _tag(api: APIClient, image: str, name: str) -> None:
    api.tag(image, name, force=True)


def _untag(api: APIClient, name: str) -> None:
    with suppress(DockerException, OSError):
        api.remove_image(name)
