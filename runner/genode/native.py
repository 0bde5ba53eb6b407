"""The native CIFAR-10 and ImageNet-64 runtime: rfpp's networks, as a backbone manifest binds them."""

from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import ConfigDict, Field

from runner.catalog import look_up
from runner.contract.errors import InputError
from runner.contract.measurements import naming
from runner.genode.checkouts import pinned_checkout
from runner.genode.files import Digest, Fields, Place, Text, checked, read_object, require_same
from runner.genode.identities import namespaced_digest
from runner.genode.objectives import is_lpips
from runner.genode.pixels import PixelRuntime
from runner.genode.rows import Row

MANIFEST_NAMESPACE = "genode-image-backbone-protocol-v1"
CONFIGS = {"cifar10": "cifar10_ve_aug.json", "imagenet64": "imagenet64.json"}
# Only the stage can tell these, from the loaded weights.
TABLE_FIELDS = ("context_table_sha256", "context_shape")


class Published(NamedTuple):
    task: str
    filename: str


BACKBONES = {
    "cifar10_rfpp_config_g": Published("cifar10", "cifar-configG.pth"),
    "cifar10_edm_ve_as_1rf": Published("cifar10", "edm_cifar_ve_uncond.pth"),
    "imagenet64_rfpp_config_e": Published("imagenet64", "imagenet-configE.pth"),
    "imagenet64_edm_ve_as_1rf": Published("imagenet64", "edm_imagenet64_ve_cond.pth"),
}


class NativeFiles(Fields):
    backbone_manifest: Place
    checkpoint: Place
    source_root: Place


class KidFiles(NativeFiles):
    scorer: Place = Field(alias="feature_checkpoint")


class LpipsFiles(NativeFiles):
    scorer: Place = Field(alias="lpips_checkpoint")


class Backbone(Fields):
    key: Text
    source_revision: Text


class Checkpoint(Fields):
    filename: Text
    sha256: Digest
    size_bytes: int


class TimeAdapter(Fields):
    native_time_epsilon: float = Field(1e-5, gt=0, lt=0.5)


class Manifest(Fields):
    model_config = ConfigDict(extra="forbid")

    schema_version: Literal["genode_image_backbone_protocol_v1"]
    backbone: Backbone
    dataset: dict[str, Any]
    checkpoint: Checkpoint
    time_adapter: TimeAdapter
    evaluation: dict[str, Any]
    protocol_sha256: Digest


class NativeRuntime(PixelRuntime):
    entry = "tasks.paired.native"

    def __init__(self, config: dict[str, Any], path: Path) -> None:
        super().__init__(config, path)
        for_lpips = is_lpips(self.objective)
        files = checked(LpipsFiles, config, path) if for_lpips else checked(KidFiles, config, path)
        manifest = _read_manifest(files.backbone_manifest, self.task)
        key, checkpoint = manifest.backbone.key, manifest.checkpoint
        self.environment = "scorer" if for_lpips else "generator"
        self.options |= {"network": CONFIGS[self.task], "epsilon": manifest.time_adapter.native_time_epsilon}
        self._binding = {
            "model_key": key,
            "protocol_sha256": manifest.protocol_sha256,
            "checkpoint_sha256": checkpoint.sha256,
            "context_source": "zero" if self.task == "cifar10" else "native_class_embedding",
        } | ({} if for_lpips else {"backbone": key, "clock_protocol": "density64-euler"})
        with naming(path):
            if files.checkpoint.is_symlink():
                raise InputError(f"checkpoint: {files.checkpoint} is a link.", "Give the file itself, as GenODE asks.")
            self.pin("model", "checkpoint", files.checkpoint, checkpoint.sha256)
            require_same("The name of checkpoint", files.checkpoint.name, checkpoint.filename, "its manifest's")
            size = files.checkpoint.stat().st_size
            require_same("The size of checkpoint", size, checkpoint.size_bytes, "its manifest's size_bytes")
            field, scorer = ("lpips_checkpoint", "lpips") if for_lpips else ("feature_checkpoint", "features")
            self.pin("scorer", field, files.scorer, self.objective[scorer]["weights_sha256"])
            if for_lpips:
                stated = self.objective["target_generator"]
                found = stated | {"backbone": key, "checkpoint_sha256": checkpoint.sha256}
                require_same("objective.target_generator", stated, found, "the backbone manifest's")
            revision = manifest.backbone.source_revision
            self.sources["base"] = pinned_checkout("source_root", files.source_root, revision, "rfpp")

    def check_row(self, row: Row) -> None:
        stated = {field: value for field, value in row["backbone_binding"].items() if field not in TABLE_FIELDS}
        require_same("backbone_binding", stated, self._binding, "the backbone manifest's")


def _read_manifest(path: Path, task: str) -> Manifest:
    content = read_object(path)
    manifest = checked(Manifest, content, path)
    with naming(path):
        bound = {field: value for field, value in content.items() if field != "protocol_sha256"}
        digest = namespaced_digest(MANIFEST_NAMESPACE, bound).removeprefix(f"{MANIFEST_NAMESPACE}:")
        require_same("protocol_sha256", manifest.protocol_sha256, digest, "the digest of its other fields")
        published = look_up("backbone.key", manifest.backbone.key, BACKBONES)
        require_same("The task of backbone.key", published.task, task, "the runtime's")
        require_same("checkpoint.filename", manifest.checkpoint.filename, published.filename, "the published one")
    return manifest
