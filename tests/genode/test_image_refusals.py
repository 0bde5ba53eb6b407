"""What the image runtimes refuse before any stage starts. No weights here are ever opened."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import runner
from runner.contract.errors import InputError, IntegrityError
from runner.contract.measurements import MeasureOutputs, Outcome
from runner.digests import digest_file, digest_json
from runner.genode import identities, text
from runner.genode.calibration import read_evidence
from runner.genode.collector import Collector
from runner.genode.configs import CollectorConfig
from runner.genode.runtime import Measurer
from runner.genode.runtimes import open_runtime
from runner.options import Setup
from runner.running.model import Model
from runner.session import Session
from tests.genode import image_study
from tests.genode.image_study import DETECTOR, OPAQUE, SEEDS, git, signed_manifest

ABSENT = ...  # Its text, unlike an object's, gives a test the same id in every process.
ROW = "1-uniform"
OTHER = digest_json("other")


@pytest.fixture(scope="module")
def checkouts(tmp_path_factory):
    return image_study.make_checkouts(tmp_path_factory.mktemp("checkouts"))


@pytest.fixture
def study_of(checkouts, tmp_path, home):
    def make(kind):
        if kind in ("sana", "sd15"):
            (tmp_path / "model_index.json").write_text("{}")
            return image_study.text_study(tmp_path, kind, tmp_path, tmp_path, "euler" if kind == "sana" else "ipndm")
        own, models = shutil.copytree(checkouts, tmp_path / "checkouts"), image_study.unopened_models(tmp_path)
        if kind == "bezier":
            return image_study.bezier_study(tmp_path, own, models)
        task = "cifar10" if kind == "cifar10" else "imagenet64"
        return image_study.native_study(tmp_path, own, models, task, "lpips" if kind == "lpips" else "kid")

    return make


def put(table, path, value):
    *parents, last = path.split("/")
    for parent in parents:
        table = table[parent]
    table[last] = value
    if value is ABSENT:
        del table[last]


def refusal(study, error=(InputError, IntegrityError)):
    config = study.write()
    with pytest.raises(error) as caught:
        runner.collect(config, plan=study.folder / "plan.json", backend="local", offline=True)
    assert not Path(config["output"]).exists() and caught.value.remedy
    return caught.value.cause


def accepted(study):
    collector = Collector(CollectorConfig.read(study.write()), Setup())
    return [collector.accept(request) for request in study.requests]


def test_the_identities_match_their_vectors():
    recipes = {
        "kid_reference_id": identities.kid_reference_id,
        "lpips_reference_id": lambda given: identities.lpips_reference_id(**given),
        "prompt_reference_id": lambda given: identities.prompt_reference_id(given["prompt_id"], given),
        "text_measurement_protocol": lambda given: identities.text_protocol(given["backbone_binding"], given["scorer"]),
        "context_embedding_sha256": digest_json,
    }
    cases = json.loads((Path(__file__).parent.parent / "vectors/reference_identities.json").read_text())["cases"]
    assert [recipes[case["kind"]](case["input"]) for case in cases] == [case["expected"] for case in cases]


@pytest.mark.parametrize("path", ["/data", "\\data", "~/data", "~\\data", "C:/data", "c:\\data"])
def test_an_identity_holds_no_absolute_path(path):
    with pytest.raises(InputError, match=r"kid-reference\.sources\.0 is the absolute path"):
        identities.kid_reference_id({"sources": [path]})


@pytest.mark.parametrize("kind", ["cifar10", "imagenet64", "lpips", "bezier", "sana", "sd15"])
def test_an_unchanged_study_is_accepted(study_of, kind):
    study = study_of(kind)
    assert [trial.measurement.seeds for _, trial in accepted(study)] == [r["sample_seeds"] for r in study.requests]


@pytest.mark.parametrize(
    ("kind", "checkout", "field"),
    [
        ("cifar10", "rfpp", "source_root"),
        ("bezier", "bezierflow", "bezier.bezier_source"),
        ("bezier", "rectified-flow", "bezier.reflow_source"),
    ],
)
def test_a_checkout_must_be_clean_and_at_its_commit(study_of, kind, checkout, field):
    study = study_of(kind)
    root = study.folder / "checkouts" / checkout
    (root / "notes.txt").write_text("")
    assert f"runtime.json: {field}: {root} is dirty: notes.txt" in refusal(study, IntegrityError)
    git(root, "add", ".")
    git(root, "commit", "-m", "Move on")
    assert f"{field}: {root} is at the commit" in refusal(study, IntegrityError)
    git(root, "reset", "--hard", "HEAD~")
    (root / "torch_utils/detector.py").write_text("")
    assert "is dirty: torch_utils/detector.py" in refusal(study, IntegrityError)
    shutil.rmtree(root / ".git")
    assert f"{field}: {root} is not" in refusal(study, InputError)


def test_ignored_files_of_a_checkout_reach_no_stage(study_of):
    study = study_of("cifar10")
    root = study.folder / "checkouts/rfpp"
    (root / ".git/info").mkdir(exist_ok=True)
    (root / ".git/info/exclude").write_text("extra.py\n")
    (root / "torch_utils/extra.py").write_text("")
    mounted = open_runtime(Path(study.write()["runtime"])).sources["base"].include
    assert "torch_utils/detector.py" in mounted and "torch_utils/extra.py" not in mounted


@pytest.mark.parametrize(
    ("kind", "file", "field"),
    [
        ("cifar10", "cifar-configG.pth", "runtime.json: checkpoint"),
        ("cifar10", DETECTOR, "runtime.json: feature_checkpoint"),
        ("lpips", "lpips.pth", "runtime.json: lpips_checkpoint"),
        ("bezier", "reflow_1.pth", "bezier.asset_sha256.reflow_1.pth"),
        ("bezier", DETECTOR, f"bezier.asset_sha256.{DETECTOR}"),
        ("bezier", "best.pt", "bezier.frozen_bezier"),
    ],
)
def test_changed_or_missing_weights_are_refused(study_of, kind, file, field):
    study = study_of(kind)
    (study.folder / file).write_text(file[::-1])
    assert f"{field}: {study.folder / file} has the digest" in refusal(study, IntegrityError)
    (study.folder / file).unlink()
    assert f"{field}: there is no file" in refusal(study, InputError)


def test_a_linked_or_renamed_checkpoint_is_refused(study_of):
    study = study_of("cifar10")
    (path := Path(study.runtime["checkpoint"])).rename(other := study.folder / "other.pth")
    path.symlink_to(other)
    assert f"checkpoint: {path} is a link" in refusal(study)
    study.runtime["checkpoint"] = str(other)
    assert "The name of checkpoint is 'other.pth'" in refusal(study)


@pytest.mark.parametrize(
    ("field", "value", "said"),
    [
        ("extra", 1, "extra: Extra inputs"),
        ("schema_version", "v2", "schema_version"),
        ("backbone/key", "other", "There is no backbone.key 'other'"),
        ("backbone/key", "imagenet64_rfpp_config_e", "The task of backbone.key is 'imagenet64'"),
        ("checkpoint/filename", "other.pth", "checkpoint.filename is 'other.pth'"),
        ("checkpoint/size_bytes", 1, "its manifest's size_bytes is 1"),
        ("time_adapter/native_time_epsilon", 0.5, "time_adapter.native_time_epsilon"),
        ("time_adapter/native_time_epsilon", 0.1, "Request 0-uniform: backbone_binding.protocol_sha256"),
    ],
)
def test_a_wrong_backbone_manifest_is_refused(study_of, field, value, said):
    study = study_of("cifar10")
    put(study.files["manifest.json"], field, value)
    study.files["manifest.json"] = signed_manifest(study.files["manifest.json"])
    assert said in refusal(study)


def test_a_manifest_must_match_its_own_digest(study_of):
    (study := study_of("cifar10")).files["manifest.json"]["evaluation"] = {"solver": "heun"}
    assert "manifest.json: protocol_sha256 is" in refusal(study, IntegrityError)


@pytest.mark.parametrize(
    ("kind", "field", "value", "said"),
    [
        ("cifar10", "objective/features/estimator", "biased", "objective: features.estimator"),
        ("cifar10", "objective", ABSENT, "objective: Field required"),
        ("cifar10", "objective/protocol", "paired-cifar-kid-v1", "bezier: Field required"),
        ("lpips", "objective/target_generator/rtol", 0, "target_generator.rtol"),
        ("lpips", "objective/target_generator/time_range", [1, 1.0], "target_generator.time_range"),
        ("lpips", "objective/target_generator/checkpoint_sha256", OTHER, "target_generator.checkpoint_sha256 is"),
        ("lpips", "objective/lpips/network", "alex", "lpips.network"),
        ("bezier", "task", "imagenet64", "task: Input should be 'cifar10'"),
        ("bezier", "bezier/scope/nfe", 5, "bezier.scope.nfe"),
        ("bezier", "bezier/scope/nfe", 6, "objective.generator.backbone is"),
        ("bezier", "bezier/frozen_bezier_sha256", OTHER, "objective.generator.transform_sha256 is"),
        ("sana", "scorer/asset_manifest_sha256", OTHER, "scorer.asset_manifest_sha256 is"),
        ("sana", "scorer/versions/vqa_model", "llava", "scorer.versions.vqa_model"),
    ],
)
def test_a_wrong_runtime_is_refused(study_of, kind, field, value, said):
    put((study := study_of(kind)).runtime, field, value)
    assert "runtime.json" in (cause := refusal(study)) and said in cause


@pytest.mark.parametrize(
    ("kind", "field", "value", "said"),
    [
        ("cifar10", "image_objective/features/implementation_sha256", OTHER, "image_objective.features.implem"),
        ("cifar10", "image_objective", ABSENT, "image_objective is None"),
        ("cifar10", "backbone_binding/checkpoint_sha256", OTHER, "backbone_binding.checkpoint_sha256 is"),
        ("cifar10", "measurement_protocol", "mine", "measurement_protocol is 'mine'"),
        ("cifar10", "panel_id", ABSENT, "panel_id: Field required"),
        ("cifar10", "panel_id", "p0", "panel_id has 'p0', and split differs from that of Request 0-uniform"),
        ("cifar10", "class_id", 3, "class_id is 3"),
        ("cifar10", "target", {}, "A KID row has target"),
        ("cifar10", "reference_id", "mine", "reference_id is 'mine'"),
        ("cifar10", "sample_block/noise_sha256", [OTHER] * 3, "sample_block.noise_sha256"),
        ("cifar10", "sample_block/noise_sha256", [OTHER, OPAQUE], "The count of sample_block.noise_sha256 is 2"),
        ("cifar10", "reference_block/indices", [1], "reference_block.indices"),
        ("cifar10", "reference_block/indices", [-1, 2], "reference_block.indices.0"),
        ("imagenet64", "sample_block/class_id", 0, "sample_block.class_id is 0"),
        ("imagenet64", "reference_block/class_id", ABSENT, "reference_block.class_id is None"),
        ("lpips", "class_id", 1000, "class_id: Input should be less than 1000"),
        ("lpips", "class_id", ABSENT, "class_id is None"),
        ("lpips", "target/class_id", 0, "target.class_id is 0"),
        ("lpips", "target/image_sha256", OTHER, "reference_id is"),
        ("lpips", "backbone_binding/model_key", "other", "backbone_binding.model_key is 'other'"),
        ("sana", "reference_id", "mine", "reference_id is 'mine'"),
    ],
)
def test_a_wrong_template_is_refused(study_of, kind, field, value, said):
    put((study := study_of(kind)).templates[ROW], field, value)
    assert (cause := refusal(study)).startswith(f"Request {ROW}: ") and said in cause


@pytest.mark.parametrize(
    ("kind", "changes", "said"),
    [
        ("cifar10", {"backbone": "other"}, "backbone is 'other'"),
        ("cifar10", {"solver": "heun"}, "solver is 'heun'"),
        ("cifar10", {"seed": 5}, "seed is 5"),
        ("cifar10", {"context_id": "context-0"}, "Its context_id's split, panel_id or class_id differs"),
        ("lpips", {"seed": 5}, "seed is 5"),
        ("bezier", {"nfe": 2, "time_grid": [0, 0.5, 1]}, "nfe is 2, and bezier.scope.nfe is 4"),
        ("sd15", {"solver": "ipndm_v"}, "solver is 'ipndm_v', and the one that generator_config runs is 'ipndm'"),
        ("sana", {"seed": -1}, "seed: Input should be greater"),
    ],
)
def test_a_wrong_request_is_refused(study_of, kind, changes, said):
    (study := study_of(kind)).requests[-1] |= changes
    assert (cause := refusal(study)).startswith(f"Request {ROW}: ") and said in cause


def test_a_text_row_has_one_image(study_of):
    (study := study_of("sana")).requests[-1]["sample_count"] = study.templates[ROW]["ensemble_size"] = 2
    assert f"Request {ROW}: Its fields: ensemble_size" in refusal(study)


@pytest.mark.parametrize(
    ("kind", "field", "value", "said"),
    [
        ("cifar10", "reference_features_sha256", OTHER, "reference_features_sha256 is"),
        ("cifar10", "reference_features", "nowhere.npy", "reference_features: there is no file"),
        ("cifar10", "reference_block/indices", [9, 8, 7, 6, 5], "reference_block.indices is"),
        ("lpips", "target", "target-0.npy", "target.image_sha256 is"),
        ("lpips", "target", "plan.json", "cannot be used"),
        ("sana", "prompt", "Another", "reference_id is"),
        ("sana", "image_id", "101", "reference_id is"),
        ("sana", "reference_id", "mine", "The case's reference_id is 'mine'"),
    ],
)
def test_a_wrong_case_is_refused(study_of, kind, field, value, said):
    put((study := study_of(kind)).cases[ROW], field, value)
    assert (cause := refusal(study)).startswith(f"Request {ROW}: ") and said in cause


@pytest.mark.parametrize(
    ("kind", "array", "said"),
    [
        ("cifar10", np.ones((4, 16)), "reference_features have the shape (4, 16)"),
        ("cifar10", np.full((5, 16), np.nan), "does not hold finite floats"),
        ("cifar10", np.array([{}]), "allow_pickle"),
        ("lpips", np.ones((1, 3, 64, 64)), "target is float64"),
        ("lpips", np.ones((3, 64, 64), np.float32), "target is float32 (3, 64, 64)"),
    ],
)
def test_a_wrong_array_is_refused(study_of, kind, array, said):
    case = (study := study_of(kind)).cases[ROW]
    np.save(path := case.get("target") or case["reference_features"], array)
    case["reference_features_sha256"] = digest_file(path)
    assert (cause := refusal(study)).startswith(f"Request {ROW}: ") and said in cause


def evidence_refusal(study, spoil):
    rows = json.loads(json.dumps([row | {"metrics": {metric_of(row): 1.0}} for row, _ in accepted(study)]))
    spoil(*rows)
    for row in rows:
        if "target" in row:
            generator = row["image_objective"]["target_generator"]
            row["reference_id"] = identities.lpips_reference_id(row["target"], generator)
        else:
            row["reference_id"] = identities.kid_reference_id(row["reference_block"])
    (study.folder / "rows.json").write_text(json.dumps(rows))
    with pytest.raises(IntegrityError) as caught:
        read_evidence(study.folder / "rows.json")
    return caught.value.cause


def metric_of(row):
    return "lpips" if "target" in row else "kid"


@pytest.mark.parametrize("field", ["sample_block.seeds", "sample_block.noise_sha256", "reference_block.indices"])
def test_two_splits_share_no_seed_noise_or_real_image(study_of, field):
    block, name = field.split(".")

    def share(train, _, validation):
        validation[block][name][-1] = train[block][name][-1]
        del validation["sample_seeds"]

    assert f"row 3: {field} has" in evidence_refusal(study_of("cifar10"), share)


@pytest.mark.parametrize(
    ("kind", "field", "value", "said"),
    [
        ("cifar10", "reference_block/indices", [50, 51], "row 2: reference_block differs"),
        ("lpips", "target/image_sha256", OTHER, "row 2: target differs"),
    ],
)
def test_one_seed_keeps_its_blocks_and_its_target(study_of, kind, field, value, said):
    assert said in evidence_refusal(study_of(kind), lambda _, second, __: put(second, field, value))


def test_a_target_stands_in_one_split(study_of):
    def share(train, _, validation):
        validation |= {field: train[field] for field in ("target", "class_id", "seed", "sample_seeds")}

    assert f"row 3: target.seed has {SEEDS[0]}, and split differs" in evidence_refusal(study_of("lpips"), share)


@pytest.mark.parametrize(
    ("changes", "said"), [({"solver": "ddim"}, "solver is 'ddim'"), ({"backbone": "sana"}, "backbone is 'sana'")]
)
def test_a_wrong_generator_config_is_refused(study_of, changes, said):
    (study := study_of("sd15")).files["generator.json"] |= changes
    assert f"generator.json: {said}" in refusal(study)


def test_a_text_snapshot_may_be_genodes_single_checkpoint(study_of):
    study = study_of("sd15")
    (study.folder / "model_index.json").unlink()
    assert "assets.json: sd15.snapshot" in refusal(study, InputError)
    (checkpoint := study.folder / "v1-5-pruned-emaonly.ckpt").touch()
    assert open_runtime(study.folder / "runtime.json").sources["model"].path == checkpoint


@pytest.fixture
def collect_text(study_of, monkeypatch):
    """Renews a text study, lets the test spoil it, and collects it again. Both stages give fixed answers."""

    @contextmanager
    def staged(session, output, environment, *_, **__):
        is_scorer = environment.name == "scorer"
        outcome = Outcome(metrics={"preference": -1, "alignment": 0.5}, context=[] if is_scorer else [0.25])
        loaded = {"fingerprints": dict.fromkeys(outcome.metrics if is_scorer else ["vae"], OTHER), "facts": {}}
        yield Measurer(lambda asked: MeasureOutputs(outcomes=[outcome] * len(asked), **loaded))

    monkeypatch.setattr(text, "staged", staged)
    monkeypatch.setattr(Session, "provide", lambda _, names, __: dict.fromkeys(names))
    monkeypatch.setattr(Model, "assets", lambda *_: {})
    study = study_of("sana")
    study.requests, new = study.requests[-1:], study.folder / "renewed"
    options = {"plan": study.folder / "plan.json", "backend": "local"}
    runner.collect(study.write(), again=True, output=new, **options)
    [row] = json.loads((new / "collection.json").read_text())["rows"]
    study.templates[ROW] = {field: value for field, value in row.items() if field != "metrics"}
    study.runtime, study.contexts = json.loads((new / "runtime.json").read_text()), {"context-1": [0.25]}

    def collect(spoil):
        spoil(study)
        return runner.collect(study.write(), **options)

    return collect


def test_a_renewed_text_study_needs_no_more_renewing(collect_text):
    done = collect_text(lambda _: None)
    assert done["rows"] == 1 and not Path(done["output"], "runtime.json").exists()


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda s: put(s.runtime, "scorer/versions/t2v_metrics", "3.0"), "scorer.versions.t2v_metrics is '3.0'"),
        (lambda s: put(s.runtime, "scorer/weight_fingerprints", [OTHER, OPAQUE]), "scorer.weight_fingerprints is"),
        (lambda s: put(s.templates[ROW], "backbone_binding/weights/vae", OPAQUE), "backbone_binding.weights.vae is"),
        (lambda s: put(s.templates[ROW], "backbone_binding", ABSENT), "backbone_binding is None"),
        (lambda s: put(s.templates[ROW], "measurement_protocol", "mine"), "measurement_protocol is 'mine'"),
        (lambda s: put(s.templates[ROW], "context_embedding_sha256", OPAQUE), "context_embedding_sha256 is"),
        (lambda s: put(s.contexts, "context-1", [0.26]), "The context of context_id 'context-1' differs"),
    ],
)
def test_other_text_identities_are_refused(collect_text, spoil, said):
    with pytest.raises(IntegrityError) as caught:
        collect_text(spoil)
    assert caught.value.cause.startswith(f"Request {ROW}: ") and said in caught.value.cause
    assert "--again --output" in caught.value.remedy


def test_run_names_what_a_task_lacks(cli, home):
    (cli.folder / "reflow_1.pth").touch()
    assert "has no default model" in cli("run", "--task=imagenet64", expect=2).stderr
    assert "needs --transform" in cli("run", "--task=bezier", "--model=reflow_1.pth", expect=2).stderr


def test_run_fetches_the_datasets_archive_only_where_it_is_the_reference(cli, home):
    np.save(cli.folder / "real.npy", np.zeros((3, 32, 32, 3), np.uint8))
    (cli.folder / "cifar-configG.pth").touch()

    def downloads(*options):
        plan = cli.json("run", "--task=cifar10", "--dry-run", "--offline", "--backend=local", *options)
        return {download["name"] for download in plan["downloads"]} - {"inception"}

    assert downloads() == {"cifar10-archive", "ddpm-cifar10"}
    assert downloads("--reference=real.npy", "--model=cifar-configG.pth") == {"rfpp"}
    assert downloads("--metrics=is") == {"ddpm-cifar10"}
