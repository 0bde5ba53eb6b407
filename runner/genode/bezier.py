"""The frozen BézierFlow runtime: two checkouts, RectifiedFlow's checkpoint and a learned transform."""

from pathlib import Path
from typing import Any, Literal

from pydantic import ConfigDict, Field

from runner.contract.measurements import naming
from runner.genode.checkouts import pinned_checkout
from runner.genode.files import Digest, Fields, Place, Text, checked, require_same
from runner.genode.pixels import PixelRuntime
from runner.genode.rows import Row

BEZIER_PROTOCOL = "paired-cifar-kid-v1"
CHECKPOINT = "reflow_1.pth"
DETECTOR = "inception-2015-12-05.pkl"


class Scope(Fields):
    nfe: Literal[4, 6, 8, 10]


class Revisions(Fields):
    bezier: Text
    reflow: Text


class AssetDigests(Fields):
    model_config = ConfigDict(extra="allow")

    checkpoint: Digest = Field(alias="reflow_1.pth")
    detector: Digest = Field(alias="inception-2015-12-05.pkl")


class Settings(Fields):
    scope: Scope
    assets: Place
    bezier_source: Place
    reflow_source: Place
    source_revisions: Revisions
    asset_sha256: AssetDigests
    frozen_bezier: Place
    frozen_bezier_sha256: Digest
    ema_sha256: Digest


class BezierFiles(Fields):
    task: Literal["cifar10"]
    bezier: Settings


class BezierRuntime(PixelRuntime):
    environment = "bezier"
    entry = "tasks.paired.bezier"

    def __init__(self, config: dict[str, Any], path: Path) -> None:
        super().__init__(config, path)
        own = checked(BezierFiles, config, path).bezier
        self.options |= {"nfe": own.scope.nfe, "ema_sha256": own.ema_sha256}
        binding = {
            "backbone": f"reflow1-frozen-bezier-n{own.scope.nfe}",
            "checkpoint_sha256": own.asset_sha256.checkpoint,
            "transform_sha256": own.frozen_bezier_sha256,
            "clock_protocol": "frozen-two-grid-index-warp-v1",
        }
        features = self.objective["features"] | {"weights_sha256": own.asset_sha256.detector}
        with naming(path):
            rebuilt = {"protocol": BEZIER_PROTOCOL, "generator": binding, "features": features}
            require_same("objective", self.objective, rebuilt, "what `bezier` gives")
            for number, (name, digest) in enumerate(config["bezier"]["asset_sha256"].items()):
                role = {CHECKPOINT: "model", DETECTOR: "scorer"}.get(name, f"other-{number}")
                self.pin(role, f"bezier.asset_sha256.{name}", own.assets / name, digest)
            self.pin("transform", "bezier.frozen_bezier", own.frozen_bezier, own.frozen_bezier_sha256)
            commits = own.source_revisions
            self.sources |= {
                "bezierflow": pinned_checkout("bezier.bezier_source", own.bezier_source, commits.bezier, "bezierflow"),
                "reflow": pinned_checkout("bezier.reflow_source", own.reflow_source, commits.reflow, "rectified-flow"),
            }

    def check_row(self, row: Row) -> None:
        require_same("nfe", row["nfe"], self.options["nfe"], "bezier.scope.nfe")
