"""The configs of GenODE's two callbacks."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import ConfigDict, Field

from runner.genode.files import Fields, Place, checked, read_object

GivenConfig = Mapping[str, Any] | str | Path


class Config(Fields):
    model_config = ConfigDict(extra="forbid")

    runtime: Place
    contexts: Place
    cases: Place
    output: Place
    python: str | None = None

    @classmethod
    def read(cls, given: GivenConfig, output: str | Path | None = None) -> Self:
        """The config itself or its file; bare, or wrapped as GenODE does, in `config` or `collector.config`."""
        is_file = isinstance(given, str | Path)
        table: Any = read_object(Path(given).expanduser()) if isinstance(given, str | Path) else given
        for wrapper in ("collector", "config"):
            if isinstance(table, Mapping) and wrapper in table:
                table = table[wrapper]
        if output and isinstance(table, Mapping):
            table = {**table, "output": output}
        return checked(cls, table, given if is_file else "The config")


class CollectorConfig(Config):
    templates: Place


class ReportConfig(Config):
    rows: Place
    clock_seed: int
    clock_replicates: int = Field(4, ge=1, le=1000)
