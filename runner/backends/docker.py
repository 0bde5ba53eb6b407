"""Stages as containers: no network, a read-only root, no capabilities, and one writable folder."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import docker
import requests
from docker.errors import APIError, DockerException, NotFound
from docker.types import DeviceRequest, LogConfig, Mount
from docker.utils.socket import STDOUT, frames_iter

from runner.backends.base import (
    OUTPUT,
    WORKER_ARGUMENTS,
    WORKING_FOLDER,
    Backend,
    Exit,
    Launch,
    Process,
    stage_variables,
)
from runner.backends.docker_images import Images
from runner.backends.environments import Environment
from runner.contract.errors import ResourceError
from runner.options import Building
from runner.store import Store, is_alive

LABEL = "runner.stage"
# Upper limits for shared memory and /tmp; only what is written takes memory.
TMPFS_BYTES = 16 << 30


class DockerBackend(Backend):
    name = "docker"

    def __init__(self, store: Store, options: Building) -> None:
        try:
            self.client = docker.from_env(timeout=10)
        except DockerException as error:
            denied = "PermissionError" in str(error) or "Permission denied" in str(error)
            raise ResourceError(
                f"No container engine answers at {os.environ.get('DOCKER_HOST', 'the default socket')}"
                + (": permission denied." if denied else "."),
                ("Join the `docker` group" if denied else "Start Docker, or point DOCKER_HOST at it or at Podman")
                + "; or pass --backend local.",
            ) from None
        self.client.api.timeout = 3600
        self._store = store
        self._images = Images(self.client, store, options)

    def identity(self, environment: Environment) -> str:
        with engine_errors():
            return self._images.identity(environment)

    def is_built(self, environment: Environment) -> bool:
        with engine_errors():
            return self._images.exists(self._images.tag(environment))

    def build(self, environment: Environment) -> None:
        with engine_errors():
            self._images.build(environment)

    def prune(self, keep: list[Environment]) -> list[str]:
        with engine_errors():
            return self._images.prune(keep)

    def start(self, launch: Launch, request: str, log: BinaryIO) -> Process:
        with engine_errors():
            self._remove_orphans()
            return Container(self.client, self.container_options(launch, request), log)

    def container_options(self, launch: Launch, request: str) -> dict[str, Any]:
        mounts = [
            Mount(f"{WORKING_FOLDER}/{name}", str(path.resolve()), type="bind", read_only=name != OUTPUT)
            for name, path in (launch.mounts | {OUTPUT: launch.output}).items()
        ]
        gpu = launch.hardware.uuid
        return {
            "image": self._images.tag(launch.environment),
            "entrypoint": list(launch.environment.command or ["python3", *WORKER_ARGUMENTS]),
            "command": [request],
            "name": f"runner-{uuid.uuid4().hex[:12]}",
            "labels": {LABEL: str(self._store.lease)},
            "working_dir": WORKING_FOLDER,
            "environment": stage_variables(launch, WORKING_FOLDER, "/tmp"),
            # A rootless engine maps its root to the caller.
            "user": "0:0" if self._is_rootless else f"{os.getuid()}:{os.getgid()}",
            "group_add": [] if self._is_rootless else [str(group) for group in os.getgroups()],
            "network_mode": "none",
            "read_only": True,
            "cap_drop": ["ALL"],
            # SELinux labels are switched off for the container, so that users' files are not relabelled.
            "security_opt": ["no-new-privileges", "label=disable"],
            "mounts": mounts,
            "tmpfs": {"/tmp": f"exec,mode=1777,size={TMPFS_BYTES}"},
            "shm_size": TMPFS_BYTES,
            "mem_limit": launch.memory,
            "memswap_limit": launch.memory,
            "device_requests": [DeviceRequest(device_ids=[gpu], capabilities=[["gpu"]])] if gpu else None,
            # Input closes when the host goes, even by SIGKILL; the worker then exits and is removed.
            "stdin_open": True,
            "auto_remove": True,
            "log_config": LogConfig(type="none"),
        }

    def _remove_orphans(self) -> None:
        """Those of this store's killed hosts that did not end by themselves: never started, or a stranger's."""
        for container in self.client.api.containers(all=True, filters={"label": LABEL}):
            lease = Path(container["Labels"][LABEL])
            if lease.parent == self._store.lease.parent and lease != self._store.lease:
                with self._store.exclusive("gc"):
                    is_orphan = not is_alive(lease)
                if is_orphan:
                    _remove(self.client.api, container["Id"])

    @cached_property
    def _is_rootless(self) -> bool:
        return "name=rootless" in (self.client.info().get("SecurityOptions") or [])


class Container(Process):
    def __init__(self, client: docker.DockerClient, options: dict[str, Any], log: BinaryIO) -> None:
        self._api, self._name, self._log = client.api, options["name"], log
        self._exit: Exit | None = None
        self._socket: Any = None
        self._events: Any = None
        try:
            container = client.containers.create(**options)
            # The container removes itself, so how it ended is read from the engine's events.
            self._events = self._api.events(filters={"container": container.id}, decode=True)
            streams = {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1}
            self._socket = self._api.attach_socket(self._name, params=streams)
            self._connection = getattr(self._socket, "_sock", self._socket)
            self._connection.settimeout(None)
            container.start()
        except BaseException:
            self.stop()
            raise

    def send(self, line: str) -> None:
        with suppress(OSError):
            self._connection.sendall(f"{line}\n".encode())

    def lines(self) -> Iterator[bytes]:
        pending = b""
        with suppress(OSError, ValueError):
            for stream, data in frames_iter(self._socket, tty=False):
                if stream == STDOUT:
                    *complete, pending = (pending + data).split(b"\n")
                    yield from complete
                else:
                    with suppress(OSError, ValueError):  # A full disk must not end the reading.
                        self._log.write(data)

    def wait(self) -> Exit:
        code, out_of_memory = None, False
        for event in self._events if self._exit is None else ():
            out_of_memory |= event.get("Action") == "oom"
            if event.get("Action") == "die":
                code = int(event["Actor"]["Attributes"].get("exitCode", 1))
            if event.get("Action") in ("destroy", "remove"):
                break
        if self._exit is None:
            if code is None:
                raise ResourceError("The container engine went away.", "Start it, and run the command again.")
            self._exit = Exit(code, out_of_memory)
        return self._exit

    def stop(self) -> None:
        _remove(self._api, self._name)
        for stream in (self._events, self._socket):
            if stream is not None:
                with suppress(OSError, DockerException):
                    stream.close()


def _remove(api: docker.APIClient, name: str) -> None:
    with suppress(NotFound, OSError):
        try:
            api.remove_container(name, force=True)
        except APIError as error:
            if error.status_code != 409:
                raise
            api.wait(name, condition="removed")  # It is removing itself already.


@contextmanager
def engine_errors() -> Iterator[None]:
    """Say what the engine's refusals mean."""
    try:
        yield
    except APIError as error:
        said = str(error.explanation)
        if "could not select device driver" in said or "nvidia" in said.lower():
            raise ResourceError(
                f"This machine has a GPU that containers cannot use: {said}",
                "Install the NVIDIA Container Toolkit and restart Docker; or pass --backend local or --device cpu.",
            ) from None
        if "bind source path does not exist" in said or "Mounts denied" in said:
            raise ResourceError(
                f"The engine cannot see this process's files: {said}",
                "In a CI container or with a remote engine, share RUNNER_HOME and your folders at the same "
                "paths; or pass --backend local.",
            ) from None
        raise ResourceError(f"The container engine refused: {said}", "Run `runner doctor`.") from None
    except (DockerException, requests.RequestException) as error:
        raise ResourceError(f"The container engine failed: {error}", "Run `runner doctor`.") from None
