"""Building images: one for each layer, tagged by the digest of its Dockerfile, lock and parent."""

import os
from collections import deque

import docker
from docker.errors import APIError, ImageNotFound

from runner.backends.environments import SHARED_LAYER, TORCH_BYTES, Environment, Layer, image_tags
from runner.contract.errors import ResourceError
from runner.digests import digest_json
from runner.options import Building
from runner.progress import say
from runner.store import Store
from runner.text import without_credentials

LABEL = "runner.layer"
PASSED_TO_BUILDS = ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy")


class Images:
    def __init__(
        self, client: docker.DockerClient, store: Store, options: Building, foreign: str | None = None
    ) -> None:
        """`foreign` is an architecture other than the engine's. Its images get tags of their own."""
        self._client, self._store, self._options, self._foreign = client, store, options, foreign
        self._platform = foreign and f"linux/{foreign}"

    def tag(self, environment: Environment) -> str:
        return self._local_name(environment.image) if environment.image else self._chain(environment)[-1]

    def identity(self, environment: Environment) -> str:
        """Our tags are digests already. Someone else's tag can move, so it is looked up."""
        if environment.image and self.exists(self.tag(environment)):
            return str(self._client.api.inspect_image(self.tag(environment))["Id"])
        return self.tag(environment)

    def exists(self, tag: str) -> bool:
        try:
            self._client.api.inspect_image(tag)
        except ImageNotFound:
            return False
        return True

    def build(self, environment: Environment) -> None:
        if self._foreign:
            self._get_foreign(environment.image or self._options.base_image)
        elif environment.image:
            say(f"Pulling {environment.image}")
            self._client.images.pull(environment.image)
        chain = self._chain(environment)
        for layer, parent, tag in zip(environment.layers, chain, chain[1:], strict=False):
            with self._store.exclusive("docker-build"):
                if not self.exists(tag):
                    self._build_layer(layer, parent, tag)

    def prune(self, keep: list[Environment]) -> list[str]:
        wanted = {tag for environment in keep for tag in (self.tag(environment), *self._chain(environment))}
        newest_first = self._client.api.images(filters={"label": LABEL})
        removed = []
        for tag in (tag for image in newest_first for tag in image.get("RepoTags") or []):
            if tag.startswith("runner-") and tag not in wanted:
                try:
                    self._client.api.remove_image(tag)
                    removed.append(tag)
                except APIError as error:
                    say(f"{tag} stays: {error.explanation}")
        return removed

    def _chain(self, environment: Environment) -> list[str]:
        return list(map(self._local_name, image_tags(environment, self._options.base_image)))

    def _local_name(self, name: str) -> str:
        return f"runner-{self._foreign}:{digest_json(name)[:16]}" if self._foreign else name

    def _get_foreign(self, name: str) -> None:
        """A pull moves the tag to the other architecture, so it is put back for this machine's own builds."""
        api = self._client.api
        if self.exists(self._local_name(name)):
            return
        before = api.inspect_image(name) if self.exists(name) else None
        if before is None or before["Architecture"] != self._foreign:
            say(f"Pulling {name} for {self._platform}")
            self._client.images.pull(name, platform=self._platform)
        api.tag(name, self._local_name(name))
        if before is None:
            api.remove_image(name)
        elif "@" not in name:
            api.tag(before["Id"], name, force=True)

    def _build_layer(self, layer: Layer, parent: str, tag: str) -> None:
        size = f" (it needs about {TORCH_BYTES // 10**9} GB of disk)" if layer.name == SHARED_LAYER else ""
        say(f"Building the image {tag}{size}")
        context = self._store.scratch()
        (context / "Dockerfile").write_text(layer.dockerfile)
        (context / "requirements.lock").write_text(layer.lock)
        arguments = {n: os.environ[n] for n in (*PASSED_TO_BUILDS, "UV_DEFAULT_INDEX") if n in os.environ}
        arguments |= {"PARENT": parent, "INSTALL_OPTIONS": " ".join(layer.install_options)}
        if self._options.ca_cert:
            (context / "ca.pem").write_bytes(self._options.ca_cert.read_bytes())
            arguments["SSL_CERT_FILE"] = "/context/ca.pem"
        recent: deque[str] = deque(maxlen=20)
        try:
            for message in self._client.api.build(
                path=str(context),
                tag=tag,
                buildargs=arguments,
                labels={LABEL: layer.name},
                network_mode=self._options.build_network,
                platform=self._platform,
                forcerm=True,
                decode=True,
            ):
                if "error" in message:
                    said = without_credentials(f"{message['error']}\n{''.join(recent).strip()}")
                    raise ResourceError(
                        f"The image {tag} could not be built: {said}",
                        "Check the network and the disk. Behind a proxy, see --build-network, --ca-cert and "
                        "--base-image.",
                    )
                recent.append(text := message.get("stream", ""))
                if text.startswith("Step "):
                    say(f"  {' '.join(text.split())[:100]}")
        finally:
            # The download stage holds a second copy of the packages, and the CA bundle.
            self._client.api.prune_images(filters={"label": "runner.discard", "dangling": True})
