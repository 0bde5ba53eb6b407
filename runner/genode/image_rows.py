"""The rules that KID and LPIPS rows keep, each alone and all together."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from runner.contract.errors import InputError, IntegrityError
from runner.contract.measurements import naming
from runner.genode.files import SAME_FILES, Digest, Fields, Text, checked, require_same
from runner.genode.identities import kid_reference_id, lpips_reference_id
from runner.genode.objectives import IMAGENET_CLASSES, is_lpips
from runner.genode.rows import Row


def _distinct(values: list[Any]) -> list[Any]:
    if len(set(values)) != len(values) or len(values) < 2:
        raise ValueError("needs two values or more, all different")
    return values


Seed = Annotated[int, Field(ge=0, lt=2**63)]
Distinct = AfterValidator(_distinct)


class Features(Fields):
    weights_sha256: Digest
    implementation_sha256: Digest
    input_protocol: Literal["edm-uint8"]
    estimator: Literal["unbiased-cubic"]


class KidObjective(Fields):
    protocol: Literal["paired-image-kid-v1", "paired-cifar-kid-v1"]
    generator: dict[str, Any]
    features: Features


class TargetGenerator(Fields):
    backbone: Text
    checkpoint_sha256: Digest
    solver: Text
    rtol: float = Field(gt=0)
    atol: float = Field(gt=0)
    time_range: Annotated[list[float], Field(max_length=2), Distinct]
    precision: Literal["float32"]


class LpipsScorer(Fields):
    network: Literal["vgg"]
    version: Text
    weights_sha256: Digest
    implementation_sha256: Digest
    input_protocol: Literal["decoded-float32-no-resize-no-clamp"]


class LpipsObjective(Fields):
    target_generator: TargetGenerator
    lpips: LpipsScorer


class SampleBlock(Fields):
    seeds: Annotated[list[Seed], Distinct]
    noise_sha256: Annotated[list[Digest], Distinct]


class ReferenceBlock(Fields):
    dataset_sha256: Digest
    indices: Annotated[list[Annotated[int, Field(ge=0)]], Distinct]


class Target(Fields):
    seed: Seed
    class_id: int | None
    noise_sha256: Digest
    image_sha256: Digest


class ImageRow(Fields):
    image_objective: dict[str, Any]
    backbone_binding: dict[str, Any]
    panel_id: Text
    class_id: int | None = Field(None, ge=0, lt=IMAGENET_CLASSES)


class KidRow(ImageRow):
    sample_block: SampleBlock
    reference_block: ReferenceBlock


class LpipsRow(ImageRow):
    ensemble_size: Literal[1]
    target: Target


def check_objective(objective: dict[str, Any], place: str) -> None:
    checked(LpipsObjective if is_lpips(objective) else KidObjective, objective, place)


class ImageRows:
    """Checks each row as it comes, and against those that came before."""

    def __init__(self) -> None:
        self._first: dict[tuple[object, ...], tuple[object, str]] = {}

    def add_all(self, rows: list[Row]) -> None:
        for row in rows:
            with naming(row.label):
                self.add(row)

    def add(self, row: Row) -> list[int]:
        """Returns its images' seeds."""
        fields = checked(ImageRow, row, "Its fields")
        objective, label = fields.image_objective, fields.class_id
        check_objective(objective, "image_objective")
        if (label is None) != (row["task"] == "cifar10"):
            raise InputError(f"class_id is {label}.", "An imagenet64 row has one, and a cifar10 row has none.")
        require_same("measurement_protocol", row["measurement_protocol"], objective["protocol"], "its objective's")
        seeds, owned = self._add_lpips(row) if is_lpips(objective) else self._add_kid(row)
        require_same("seed", row["seed"], seeds[0], "its first image's")
        require_same("sample_seeds", row.get("sample_seeds") or seeds, seeds, "its images' seeds")
        self._keep(row, ("image_objective",), objective, "image_objective differs")
        for field, *identity in [("panel_id", row["panel_id"]), *owned]:
            self._keep(row, (field, *identity), row["split"], f"{field} has {identity[0]!r}, and split differs")
        place = row["split"], row["panel_id"], label
        self._keep(
            row, ("context_id", row["context_id"]), place, "Its context_id's split, panel_id or class_id differs"
        )
        return seeds

    def _add_kid(self, row: Row) -> tuple[list[int], list[tuple[Any, ...]]]:
        fields, binding = checked(KidRow, row, "Its fields"), row["image_objective"]["generator"]
        samples, reference = fields.sample_block, fields.reference_block
        if "target" in row or "lpips" in row.get("metrics", ()):
            raise InputError("A KID row has target or metrics.lpips.", "Keep KID and LPIPS evidence apart.")
        require_same("backbone", row["backbone"], binding.get("backbone"), "its objective's")
        require_same("backbone_binding", row["backbone_binding"], binding, "its objective's generator")
        for name, values in (("seeds", samples.seeds), ("noise_sha256", samples.noise_sha256)):
            require_same(f"The count of sample_block.{name}", len(values), row["ensemble_size"], "ensemble_size")
        for name in ("sample_block", "reference_block"):
            require_same(f"{name}.class_id", row[name].get("class_id"), fields.class_id, "the row's")
            self._keep(row, (name, row["context_id"], row["seed"]), row[name], f"{name} differs, at one seed,")
        require_same("reference_id", row["reference_id"], kid_reference_id(row["reference_block"]), "its block's")
        return samples.seeds, [
            *(("sample_block.seeds", seed) for seed in samples.seeds),
            *(("sample_block.noise_sha256", digest) for digest in samples.noise_sha256),
            *(("reference_block.indices", index, reference.dataset_sha256) for index in reference.indices),
        ]

    def _add_lpips(self, row: Row) -> tuple[list[int], list[tuple[Any, ...]]]:
        target, generator = checked(LpipsRow, row, "Its fields").target, row["image_objective"]["target_generator"]
        require_same("backbone", row["backbone"], generator["backbone"], "its objective's")
        require_same("target.class_id", target.class_id, row.get("class_id"), "the row's")
        require_same("reference_id", row["reference_id"], lpips_reference_id(row["target"], generator), "its target's")
        self._keep(row, ("target", target.seed, target.class_id), row["target"], "target differs, at one seed,")
        owned = {"target.seed": target.seed, "target.noise_sha256": target.noise_sha256}
        return [target.seed], [(field, value, target.class_id) for field, value in owned.items()]

    def _keep(self, row: Row, key: tuple[object, ...], value: object, problem: str) -> None:
        first, label = self._first.setdefault(key, (value, row.label))
        if first != value:
            raise IntegrityError(f"{problem} from that of {label}.", f"Splits must share nothing. {SAME_FILES}")
