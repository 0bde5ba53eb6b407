"""The machine that a bundle is made for."""

import platform
import sys
from typing import Annotated, Literal

from packaging import tags
from pydantic import BaseModel, Field

Platform = Literal["linux-x86_64", "linux-aarch64", "macos-arm64"]
# The oldest that torch has wheels for.
GLIBC, MACOS = 28, 14
OLD_MANYLINUX_NAMES = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}


class Target(BaseModel):
    platform: Platform
    python: Annotated[str, Field(pattern=r"^3\.(1[1-9]|[2-9]\d)$")]

    def __str__(self) -> str:
        return f"{self.platform} with Python {self.python}"

    @property
    def is_this_machine(self) -> bool:
        return (self.platform, self.python) == (this_platform(), this_python())

    @property
    def image_architecture(self) -> str:
        return "amd64" if self.platform == "linux-x86_64" else "arm64"

    @property
    def uv_arguments(self) -> list[str]:
        system, _, machine = self.platform.partition("-")
        triple = "aarch64-apple-darwin" if system == "macos" else f"{machine}-manylinux_2_{GLIBC}"
        return [f"--python-platform={triple}", f"--python-version={self.python}"]

    def wheel_tags(self) -> list[tags.Tag]:
        """What it can install, best first."""
        system, _, machine = self.platform.partition("-")
        names = (name for n in range(GLIBC, 4, -1) for name in (f"manylinux_2_{n}", OLD_MANYLINUX_NAMES.get(n)) if name)
        platforms = list(tags.mac_platforms((MACOS, 0), machine)) if system == "macos" else []
        platforms = platforms or [f"{name}_{machine}" for name in (*names, "linux")]
        version, interpreter = (3, int(self.python[2:])), f"cp3{self.python[2:]}"
        own = tags.cpython_tags(version, [interpreter], platforms)
        return [*own, *tags.compatible_tags(version, interpreter, platforms)]


def this_platform() -> str:
    return f"{'macos' if sys.platform == 'darwin' else sys.platform}-{platform.machine()}"


def this_python() -> str:
    return f"{sys.version_info.major}.{sys.version_info.minor}"
