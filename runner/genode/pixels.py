"""What the native and BézierFlow runtimes share on the host: the objective, pinned files, and the cases' arrays."""

import io
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from runner.catalog.models import AssetSource
from runner.contract.errors import InputError, IntegrityError
from runner.contract.files import atomic
from runner.contract.measurements import Measurement, naming, tensor_digest
from runner.digests import digest_bytes
from runner.genode.files import SAME_FILES, Digest, Fields, Place, checked, require_file, require_same
from runner.genode.image_rows import ImageRows, check_objective
from runner.genode.objectives import is_lpips
from runner.genode.rows import Row
from runner.genode.runtime import STAGES_NAME, Measure, Runtime, staged
from runner.session import Session

SIDES = {"cifar10": 32, "imagenet64": 64}


class WithObjective(Fields):
    objective: dict[str, Any]


class KidCase(Fields):
    reference_features: Place
    reference_features_sha256: Digest
    reference_block: dict[str, Any]


class LpipsCase(Fields):
    target: Place


class PixelRuntime(Runtime):
    environment: str
    entry: str

    def __init__(self, config: dict[str, Any], path: Path) -> None:
        super().__init__(config, path)
        self.objective = checked(WithObjective, config, path).objective
        check_objective(self.objective, f"{path}, objective")
        self.options: dict[str, Any] = {
            "objective": self.objective,
            "metric": "lpips" if is_lpips(self.objective) else "kid",
        }
        self._rows = ImageRows()
        # By role: the field that pins the file, and its digest.
        self._pins: dict[str, tuple[str, str]] = {}
        # By reference_id and case: the array's place in the output, once it has been checked.
        self._arrays: dict[tuple[str, str], str] = {}

    def pin(self, role: str, field: str, path: Path, digest: str) -> None:
        self.sources[role], self._pins[role] = AssetSource(path=require_file(field, path)), (field, digest)

    def check_row(self, row: Row) -> None:
        """Refuse a row that was made for another backbone."""

    def member_seeds(self, row: Row, case: Any) -> list[int]:
        require_same("image_objective", row.get("image_objective"), self.objective, "the runtime's objective")
        seeds = self._rows.add(row)
        self.check_row(row)
        if (key := _key(row, case)) not in self._arrays:
            self._read_array(row, case)
            self._arrays[key] = f"{STAGES_NAME}/arrays/{len(self._arrays)}.npy"
        return seeds

    def _read_array(self, row: dict[str, Any], case: Any) -> Any:
        """The case's reference features, or its target."""
        if is_lpips(self.objective):
            _, target = _read_npy("target", checked(LpipsCase, case, "Its case").target)
            shape = (1, 3, SIDES[self.task], SIDES[self.task])
            if target.shape != shape or target.dtype != np.float32:
                raise InputError(f"The case's target is {target.dtype} {target.shape}.", f"Give float32 {shape}.")
            require_same("target.image_sha256", row["target"]["image_sha256"], tensor_digest(target), "its file's")
            return target
        fields = checked(KidCase, case, "Its case")
        require_same("reference_block", row["reference_block"], fields.reference_block, "its case's")
        digest, features = _read_npy("reference_features", fields.reference_features)
        require_same("The case's reference_features_sha256", fields.reference_features_sha256, digest, "its file's")
        if features.ndim != 2 or len(features) != len(fields.reference_block["indices"]):
            raise IntegrityError(
                f"The case's reference_features have the shape {features.shape}.",
                "They need a row for each of reference_block.indices.",
            )
        return features.astype(np.float64)

    def start(self, session: Session, output: Path) -> AbstractContextManager[Measure]:
        assets = session.assets.require(self.sources)
        for role, (field, digest) in self._pins.items():
            if (found := assets[role].digest) != digest:
                raise IntegrityError(
                    f"{self.path}: {field}: {self.sources[role].path} has the digest {found}, not {digest}.",
                    f"It was not opened. {SAME_FILES}",
                )
        session.provide([], [environment := session.environment(self.environment)])
        return self._with_arrays(staged(session, output, environment, assets, self.entry, self.options), output)

    @contextmanager
    def _with_arrays(self, stage: AbstractContextManager[Measure], output: Path) -> Iterator[Measure]:
        """Cases may arrive after the stage's mounts are fixed, so their arrays reach it through the output."""

        def delivered(measurement: Measurement) -> Measurement:
            name = self._arrays[_key(measurement.row, measurement.case)]
            if not (output / name).exists():
                with naming(measurement.label), atomic(output / name) as partial, partial.open("wb") as file:
                    np.save(file, self._read_array(measurement.row, measurement.case))
            return measurement.model_copy(update={"case": {"array": name}})

        with stage as measure:
            yield lambda measurements: measure(list(map(delivered, measurements)))


def _key(row: dict[str, Any], case: Any) -> tuple[str, str]:
    return row["reference_id"], repr(case)


def _read_npy(field: str, path: Path) -> tuple[str, Any]:
    """The file's digest, and its array."""
    try:
        content = require_file(f"The case's {field}", path).read_bytes()
        array = np.lib.format.read_array(io.BytesIO(content))
        if array.dtype.kind != "f" or not np.isfinite(array).all():
            raise ValueError("it does not hold finite floats")
    except (OSError, ValueError, EOFError, MemoryError) as error:
        raise InputError(
            f"The case's {field}, {path}, cannot be used: {str(error)[:200]}.", "Give an .npy file without pickles."
        ) from None
    return digest_bytes(content), array
