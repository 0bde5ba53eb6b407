"""The forecast and molecule runtimes: their entries, their cases and their members' seeds."""

from abc import abstractmethod
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

from pydantic import Field

from runner.catalog import load_task, look_up
from runner.catalog.models import AssetSource
from runner.contract.errors import InputError, IntegrityError
from runner.contract.measurements import naming
from runner.genode.files import SAME_FILES, Fields, Place, Text, checked, read_object, require_file
from runner.genode.rows import Row
from runner.genode.runtime import Measure, Runtime, staged
from runner.running.self_measured import choose_backbone
from runner.session import Session

SEEDS_PER_EXAMPLE = 10_000


class Backbones(Fields):
    backbones: dict[str, Any] = Field(min_length=1)


class Entry(Fields):
    backbone_id: Text
    checkpoint: Place
    checkpoint_sha256: Text
    adapter: Place | None = None


class ForecastEntry(Entry):
    dataset_root: Place
    time_feature_mode: Literal["none", "gap_only", "gap_elapsed"]


class MoleculeEntry(Entry):
    processed_dir: Place
    stratum: str
    rollout_steps: int = Field(ge=1)
    stride_eval: int = Field(ge=1)


class Case(Fields):
    backbone: str
    example_idx: int = Field(ge=0)
    reference_id: str
    target_sha256: str


class ForecastCase(Case):
    collection_batch_size: int = Field(ge=1, le=1)
    sample_seed_values: list[int] = Field(min_length=1)


class MonashManifest(Fields):
    frequency: Text


FamilyEntry = TypeVar("FamilyEntry", bound=Entry)


class SequenceRuntime(Runtime, Generic[FamilyEntry]):
    entry_fields: type[FamilyEntry]

    def __init__(self, config: dict[str, Any], path: Path) -> None:
        super().__init__(config, path)
        self._manifest = load_task(self.task)
        listed = checked(Backbones, config, path).backbones
        self._entries = {key: checked(self.entry_fields, entry, self._place(key)) for key, entry in listed.items()}
        self._options: dict[str, dict[str, Any]] = {}
        self._models = []
        for number, (key, entry) in enumerate(self._entries.items()):
            with naming(self._place(key)):
                require_file("checkpoint", entry.checkpoint)
                given = require_file("adapter", entry.adapter) if entry.adapter else entry.checkpoint
                assets = {"data": None, "checkpoint": entry.adapter and str(entry.checkpoint)}
                model = choose_backbone(self._manifest, str(given), assets)
                data, options = self.data(entry)
            sources = {role: model.sources[name] for role, name in model.roles.items() if role != "data"}
            prefix = f"backbone{number}-"
            self.sources |= {prefix + role: source for role, source in (sources | {"data": data}).items()}
            self._options[key] = options | {"task": self.task, "prefix": prefix, "adapter": model.adapter}
            self._models.append(model)

    def _place(self, key: str) -> str:
        return f"{self.path}, backbones.{key}"

    @abstractmethod
    def data(self, entry: FamilyEntry) -> tuple[AssetSource, dict[str, Any]]:
        """The entry's data files, and the options with which the stage reads them."""

    def check_case(self, row: Row, case: Case) -> None:
        backbone_id = look_up("backbone", case.backbone, self._entries).backbone_id
        if row["backbone"] != backbone_id:
            raise IntegrityError(f"backbone is {row['backbone']!r}, and backbone_id is {backbone_id!r}.", SAME_FILES)
        if row["reference_id"] != case.reference_id:
            raise IntegrityError(f"reference_id differs from its case's, {case.reference_id!r}.", SAME_FILES)

    def start(self, session: Session, output: Path) -> AbstractContextManager[Measure]:
        assets = session.assets.require(self.sources)
        for key, entry in self._entries.items():
            digest = assets[self._options[key]["prefix"] + ("checkpoint" if entry.adapter else "model")].digest
            if digest != entry.checkpoint_sha256:
                raise IntegrityError(
                    f"{self._place(key)}: checkpoint_sha256 is not the digest of {entry.checkpoint}, {digest}.",
                    "Restore the checkpoint that the rows were measured with.",
                )
        environment, *others = (model.environment(session) for model in self._models)
        if any(other != environment for other in others):
            raise InputError(f"{self.path}: its adapters need different environments.", "Declare the same in each.")
        session.provide([], [environment])
        return staged(session, output, environment, assets, self._manifest.generate.generator, self._options)


class ForecastRuntime(SequenceRuntime[ForecastEntry]):
    entry_fields = ForecastEntry

    def data(self, entry: ForecastEntry) -> tuple[AssetSource, dict[str, Any]]:
        folder = entry.dataset_root / "monash" / self.task
        manifest = require_file("dataset_root", folder / "manifest.json")
        first = min((folder / "source").rglob("*.tsf"), default=folder / "source" / "*.tsf")
        frequency = checked(MonashManifest, read_object(manifest), manifest).frequency
        options = {"frequency": frequency, "time_feature_mode": entry.time_feature_mode}
        return AssetSource(path=require_file("dataset_root", first)), options

    def member_seeds(self, row: Row, case: Any) -> list[int]:
        self.check_case(row, fields := checked(ForecastCase, case, "Its case"))
        seeds = fields.sample_seed_values
        if seeds != list(range(seeds[0], seeds[0] + row["ensemble_size"])):
            raise IntegrityError("The case's sample_seed_values are not ensemble_size consecutive seeds.", SAME_FILES)
        return _as_planned(row, seeds)


class MoleculeRuntime(SequenceRuntime[MoleculeEntry]):
    entry_fields = MoleculeEntry

    def data(self, entry: MoleculeEntry) -> tuple[AssetSource, dict[str, Any]]:
        names = ["molecule_3d_dataset.npz", "molecule_3d_metadata.json"]
        for name in names:
            require_file("processed_dir", entry.processed_dir / name)
        options = {"stratum": entry.stratum, "rollout_steps": entry.rollout_steps, "stride": entry.stride_eval}
        return AssetSource(path=entry.processed_dir, include=names), options

    def member_seeds(self, row: Row, case: Any) -> list[int]:
        self.check_case(row, fields := checked(Case, case, "Its case"))
        if "molecule_feature_map" not in row:
            raise InputError("molecule_feature_map is missing.", "Each molecule row, or its template, needs it.")
        first = row["seed"] + (0 if "collection_seed" in row else SEEDS_PER_EXAMPLE * fields.example_idx)
        if first < 0:
            raise InputError(f"seed is {row['seed']}.", "A rollout's seed cannot be negative.")
        return _as_planned(row, list(range(first, first + row["ensemble_size"])))


def _as_planned(row: Row, seeds: list[int]) -> list[int]:
    if "collection_seed" in row and row.get("sample_seeds") != seeds:
        raise IntegrityError(f"sample_seeds are not the members' seeds, {seeds[0]} to {seeds[-1]}.", SAME_FILES)
    return seeds
