"""The files that a user of GenODE's image tasks holds, on stand-in checkouts and weights."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np

from runner.contract.measurements import tensor_digest
from runner.digests import digest_file, digest_json
from tests.genode.study import Study

UPSTREAM = Path(__file__).parent / "upstream"
NATIVE = {
    "cifar10": ("cifar10_rfpp_config_g", "cifar-configG.pth", "cifar10_ve_aug.json"),
    "imagenet64": ("imagenet64_rfpp_config_e", "imagenet-configE.pth", "imagenet64.json"),
}
SEEDS = range(2**59, 2**59 + 16)
DETECTOR = "inception-2015-12-05.pkl"
OPAQUE = digest_json("GenODE's source files")


def git(root, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    command = ["git", *identity, "-C", root, *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def make_checkouts(folder):
    for name in ("rfpp", "rectified-flow", "bezierflow"):
        for source, target in ((name, name), ("torch_utils", f"{name}/torch_utils")):
            shutil.copytree(UPSTREAM / source, folder / target, ignore=shutil.ignore_patterns("__pycache__"))
        for command in (["init"], ["add", "."], ["commit", "-m", "Stand in"]):
            git(folder / name, *command)
    return folder


def unopened_models(folder):
    """For checks that end before a stage starts."""
    for name in (*(file for _, file, _ in NATIVE.values()), DETECTOR, "lpips.pth", "reflow_1.pth", "best.pt"):
        (folder / name).write_text(name)
    facts = dict.fromkeys([*NATIVE, "ema"], OPAQUE) | {"torch_noise": list(map(digest_json, SEEDS))}
    (folder / "facts.json").write_text(json.dumps(facts))
    return folder


class ImageStudy(Study):
    """`files` holds further JSON files, by name. The first context is for training, and the others for validation."""

    def __init__(self, folder, task, backbone, solver="euler", nfe=4):
        self.folder, self.task, self.files = folder, task, {}
        self.setting = {"task": task, "backbone": backbone, "solver": solver, "nfe": nfe}
        self.requests, self.templates, self.cases, self.contexts = [], {}, {}, {}

    def add(self, index, seeds, template, case, **planned):
        from runner.clocks import load_clock

        self.contexts[f"context-{index}"] = [0.0]
        for name in ("uniform", "late_p_2") if index == 0 else ("uniform",):
            request = self.setting | planned | load_clock(name, self.setting["nfe"]) | {"schedule_key": name}
            request |= {"context_id": f"context-{index}", "split": "validation" if index else "train"}
            request |= {"seed": seeds[0], "collection_seed": 0, "sample_seeds": seeds, "sample_count": len(seeds)}
            self.requests.append(request | {"request_id": (key := f"{index}-{name}")})
            self.templates[key] = json.loads(json.dumps(template | {"ensemble_size": len(seeds)}))
            self.cases[key] = json.loads(json.dumps(case))

    def write(self):
        for name, content in self.files.items():
            (self.folder / name).write_text(json.dumps(content))
        return super().write()


def _with_blocks(study, objective, noise_digest, contexts, members):
    from runner.genode.identities import kid_reference_id

    for index in range(contexts):
        seeds = list(SEEDS[index * members : (index + 1) * members])
        label = {"class_id": 7 + index} if study.task == "imagenet64" else {}
        block = {"dataset_sha256": OPAQUE, "indices": list(range(5 * index, 5 * index + 5))} | label
        np.save(path := study.folder / f"features-{index}.npy", np.random.default_rng(index).normal(size=(5, 16)))
        template = {"image_objective": objective, "backbone_binding": objective["generator"], "panel_id": f"p{index}"}
        template |= {"measurement_protocol": objective["protocol"], "reference_id": kid_reference_id(block)}
        template |= {"reference_block": block}
        template |= {"sample_block": {"seeds": seeds, "noise_sha256": list(map(noise_digest, seeds))} | label}
        case = {"reference_features": str(path), "reference_features_sha256": digest_file(path)}
        study.add(index, seeds, template, case | {"reference_block": block}, **label)
    return study


def _kid_objective(protocol, binding, models):
    features = {"weights_sha256": digest_file(models / DETECTOR), "implementation_sha256": OPAQUE}
    features |= {"input_protocol": "edm-uint8", "estimator": "unbiased-cubic"}
    return {"protocol": protocol, "generator": binding, "features": features}


def signed_manifest(fields):
    from runner.genode.identities import namespaced_digest

    fields = {key: value for key, value in fields.items() if key != "protocol_sha256"}
    return fields | {"protocol_sha256": namespaced_digest("genode-image-backbone-protocol-v1", fields).split(":")[1]}


def native_study(folder, checkouts, models, task="cifar10", metric="kid", contexts=2, members=3, nfe=4):
    from runner.genode.identities import lpips_reference_id

    key, file, _ = NATIVE[task]
    study, side = ImageStudy(folder, task, key, nfe=nfe), 32 if task == "cifar10" else 64
    checkpoint = {"filename": file, "sha256": digest_file(models / file), "size_bytes": (models / file).stat().st_size}
    manifest = {"schema_version": "genode_image_backbone_protocol_v1", "dataset": {"key": task}, "evaluation": {}}
    manifest |= {"backbone": {"key": key, "source_revision": git(checkouts / "rfpp", "rev-parse", "HEAD")}}
    manifest = signed_manifest(manifest | {"checkpoint": checkpoint, "time_adapter": {"native_time_epsilon": 1e-5}})
    study.files["manifest.json"] = manifest
    study.runtime = {"task": task, "device": "cpu", "backbone_manifest": str(folder / "manifest.json")}
    study.runtime |= {"checkpoint": str(models / file), "source_root": str(checkouts / "rfpp")}
    shape, source = ([1, 1], "zero") if task == "cifar10" else ([1000, 768], "native_class_embedding")
    binding = {"model_key": key, "protocol_sha256": manifest["protocol_sha256"], "context_shape": shape}
    binding |= {"checkpoint_sha256": checkpoint["sha256"], "context_source": source}
    binding |= {"context_table_sha256": json.loads((models / "facts.json").read_text())[task]}

    def noise_digest(seed):
        return tensor_digest(np.random.default_rng(seed).standard_normal((3, side, side), np.float32))

    if metric == "kid":
        binding |= {"backbone": key, "clock_protocol": "density64-euler"}
        objective = _kid_objective("paired-image-kid-v1", binding, models)
        study.runtime |= {"objective": objective, "feature_checkpoint": str(models / DETECTOR)}
        return _with_blocks(study, objective, noise_digest, contexts, members)
    generator = {"backbone": key, "checkpoint_sha256": checkpoint["sha256"], "solver": "rk45", "rtol": 1e-5}
    generator |= {"atol": 1e-5, "time_range": [0, 1.0], "precision": "float32"}
    scorer = {"network": "vgg", "version": "0.1.4", "weights_sha256": digest_file(models / "lpips.pth")}
    scorer |= {"implementation_sha256": OPAQUE, "input_protocol": "decoded-float32-no-resize-no-clamp"}
    objective = {"protocol": "paired-lpips-v1", "target_generator": generator, "lpips": scorer}
    study.runtime |= {"objective": objective, "lpips_checkpoint": str(models / "lpips.pth")}
    for index, seed in enumerate(SEEDS[:contexts]):
        image = np.random.default_rng(index).standard_normal((1, 3, side, side), np.float32)
        np.save(path := folder / f"target-{index}.npy", image)
        label = 7 + index if task == "imagenet64" else None
        target = {"seed": seed, "class_id": label, "noise_sha256": noise_digest(seed)}
        target |= {"image_sha256": tensor_digest(image)}
        template = {"image_objective": objective, "backbone_binding": binding, "panel_id": f"p{index}"}
        template |= {"measurement_protocol": "paired-lpips-v1", "reference_id": lpips_reference_id(target, generator)}
        study.add(index, [seed], template | {"target": target, "class_id": label}, {"target": str(path)})
    return study


def bezier_study(folder, checkouts, models, contexts=2, members=3):
    study, facts = ImageStudy(folder, "cifar10", "reflow1-frozen-bezier-n4"), (models / "facts.json").read_text()
    facts, roots = json.loads(facts), {"bezier": checkouts / "bezierflow", "reflow": checkouts / "rectified-flow"}
    own = {f"{name}_source": str(root) for name, root in roots.items()} | {"scope": {"nfe": 4}, "assets": str(models)}
    own |= {"source_revisions": {name: git(root, "rev-parse", "HEAD") for name, root in roots.items()}}
    own |= {"asset_sha256": {name: digest_file(models / name) for name in (DETECTOR, "reflow_1.pth")}}
    own |= {"frozen_bezier": str(models / "best.pt"), "frozen_bezier_sha256": digest_file(models / "best.pt")}
    binding = {"backbone": study.setting["backbone"], "checkpoint_sha256": own["asset_sha256"]["reflow_1.pth"]}
    binding |= {"transform_sha256": own["frozen_bezier_sha256"], "clock_protocol": "frozen-two-grid-index-warp-v1"}
    objective = _kid_objective("paired-cifar-kid-v1", binding, models)
    own |= {"ema_sha256": facts["ema"]}
    study.runtime = {"task": "cifar10", "device": "cpu", "objective": objective, "bezier": own}
    return _with_blocks(study, objective, lambda seed: facts["torch_noise"][seed - SEEDS[0]], contexts, members)


def text_study(folder, task, snapshot, reward, solver="euler", contexts=2):
    """As GenODE leaves it: the binding, the scorers' identities and the contexts are not ours."""
    study, path = ImageStudy(folder, task, "stand-in", solver, nfe=3), folder / "assets.json"
    manifest = {task: {"snapshot": str(snapshot), "revision": "stand-in"}, "image_reward": {"snapshot": str(reward)}}
    path.write_text(json.dumps(manifest))
    generator = {"backbone": task, "source": "unused", "source_revision": "unused", "asset_manifest": str(path)}
    study.files["generator.json"] = generator | ({"solver": solver} if task == "sd15" else {})
    scorer = {"device": "cpu", "asset_manifest": str(path), "asset_manifest_sha256": digest_file(path)}
    scorer |= {"versions": {"ImageReward": "1.5", "t2v_metrics": "3.0", "vqa_model": "clip-flant5-xl"}}
    scorer |= {"weight_fingerprints": [OPAQUE, OPAQUE]}
    study.runtime = {"task": task, "generator_config": str(folder / "generator.json"), "scorer": scorer}
    binding = {"task": task, "solver": solver, "runtime": {"backbone": task, "implementation_sha256": OPAQUE}}
    for index in range(contexts):
        case = {"prompt": f"A naïve dog by {index} kites.", "image_id": 100 + index, "caption_id": index}
        reference = {"reference_id": digest_json(case | {"prompt_id": f"context-{index}"})}
        study.add(
            index, [0], reference | {"backbone_binding": binding, "measurement_protocol": OPAQUE}, case | reference
        )
    return study
