"""The stages of the image runtimes, on stand-in checkouts and random weights."""

import json
import os
import pickle
import shutil
import sys

import numpy as np
import pytest
import torch

from runner.contract.errors import InputError, IntegrityError
from runner.contract.measurements import Measurement, tensor_digest
from runner.contract.samples import Sample
from runner.contract.stages import GenerateSettings
from runner.digests import digest_file
from tasks import frozen, measure
from tasks.generators import bezier, reflow, rfpp
from tasks.metrics.kid import block_estimate
from tasks.paired.native import native_noise
from tasks.paired.pixels import truncated_bytes
from tasks.paired.text_images import TextImages
from tasks.sampling.bezier import Transform, solve_bezier
from tasks.sampling.tensors import to_pixels
from tests.genode import image_models
from tests.genode.image_study import DETECTOR, NATIVE, OPAQUE, SEEDS, make_checkouts
from tests.vectors import cases

CPU = torch.device("cpu")
UNIFORM, LATE = [0, 0.25, 0.5, 0.75, 1], [0, 0.4, 0.7, 0.9, 1]


@pytest.mark.parametrize(("given", "expected"), cases("image_noise"))
def test_native_noise(given, expected):
    noise = native_noise(given["seed"], tuple(expected["shape"]))
    assert (tensor_digest(noise), noise.flatten()[:4].tolist()) == (expected["noise_sha256"], expected["first_4"])


@pytest.mark.parametrize(("given", "expected"), cases("kid"))
def test_kid_over_whole_blocks(given, expected):
    blocks = (torch.tensor(given[side]) for side in ("generated", "reference"))
    assert block_estimate(*blocks) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(("given", "expected"), cases("pixel_conversion"))
def test_kid_truncates_and_the_png_rounds(given, expected):
    values = torch.tensor(given)
    assert truncated_bytes(values).tolist() == expected["edm_uint8"]
    assert to_pixels(values.view(1, 1, 1, -1) * 0.5 + 0.5)[0][0, :, 0].tolist() == expected["png_uint8"]


@pytest.mark.parametrize(("given", "expected"), cases("bezier"))
def test_bezier_curves_grids_and_solve(given, expected):
    tensors = {name: torch.tensor(value) for name, value in given.items()}
    transform = Transform(tensors | {"scheduler_params": tensors})
    first, second = transform.warped(given["time_grid"])
    found = dict(zip(("alpha", "sigma", "dalpha", "dsigma"), transform.curves(first), strict=True))
    for name, values in (found | {"warped_grid1": first, "warped_grid2": second}).items():
        assert values.tolist() == pytest.approx(expected[name], abs=1e-4), name
    times = []

    def network(x, time):
        times.append(time)
        return -given["a"] * x + given["b"] * torch.sin(3 * torch.tensor(time) / 1000) + given["c"] * torch.tanh(x)

    final = solve_bezier(network, tensors["x0"], *transform.steps(given["time_grid"]), len(first) - 1)
    assert times == pytest.approx(expected["network_times"], abs=1e-2)
    assert final.tolist() == pytest.approx(expected["final"], abs=1e-4)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"grid1": None}, "grid1 is missing"),
        ({"grid2": torch.tensor([1e-4, 0.5, 0.9999])}, "grid2 is not NFE"),
        ({"grid1": torch.linspace(0, 1, 5)}, "grid1 is not NFE"),
        ({"grid1": torch.tensor([1e-4, 0.5, 0.5, 0.7, 0.9999])}, "grid1 does not increase"),
        ({"grid2": torch.tensor([1e-4, 0.5, 0.4, 0.7, 0.9999])}, "grid2 does not increase"),
        ({"scheduler_params": {"alpha_ctrl": torch.ones(16)}}, "alpha_ctrl has 16"),
        ({"scheduler_params": {"alpha_ctrl": torch.ones(32) / 0}}, "alpha_ctrl is missing, or is no finite"),
    ],
)
def test_a_wrong_transform_is_refused(changes, said):
    with pytest.raises(IntegrityError, match=said):
        Transform(image_models.transform_state() | changes)


def test_model_times_may_tie_but_not_integration_times():
    transform = Transform(image_models.transform_state() | {"grid2": torch.tensor([1e-4, 0.5, 0.5, 0.7, 0.9999])})
    steps = transform.steps(UNIFORM)[1]
    assert steps[1].time == steps[2].time
    with pytest.raises(IntegrityError, match="time_grid puts two nodes"):
        transform.steps([0, 0.5, 0.5 + 1e-12, 0.7, 1])
    transform.grid2[2] = 0.4
    with pytest.raises(IntegrityError, match="the network's times fall"):
        transform.steps(UNIFORM)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = make_checkouts(tmp_path_factory.mktemp("image-models"))
    image_models.make(folder, folder)
    return folder


def assets_of(files, kind):
    if kind == "bezier":
        names = {
            "model": "reflow_1.pth",
            "transform": "best.pt",
            "reflow": "rectified-flow",
            "bezierflow": "bezierflow",
        }
    else:
        names = {"model": NATIVE[kind][1], "base": "rfpp"}
    return {role: files / name for role, name in (names | {"scorer": DETECTOR}).items()}


class Job:
    """One KID measurement of two images. A test may change any attribute before it runs."""

    def __init__(self, make_stage, files, kind):
        self.make_stage, self.kind, self.assets = make_stage, kind, assets_of(files, kind)
        facts = json.loads((files / "facts.json").read_text())
        self.features = {"weights_sha256": digest_file(files / DETECTOR)}
        self.options = {"objective": {"features": self.features}, "nfe": 4, "ema_sha256": facts["ema"]}
        self.options |= {"network": NATIVE["cifar10"][2], "epsilon": 1e-5, "metric": "kid"}
        self.noise = [tensor_digest(native_noise(seed, (3, 32, 32))) for seed in SEEDS[:2]]
        self.noise = facts["torch_noise"][:2] if kind == "bezier" else self.noise
        self.binding = {"context_table_sha256": facts["cifar10"], "context_shape": [1, 1]}
        self.row = {"nfe": 4, "backbone_binding": self.binding, "sample_block": {"noise_sha256": self.noise}}
        self.reference, self.grids = np.random.default_rng(0).normal(size=(5, 16)), [UNIFORM, UNIFORM]

    def run(self):
        own = {"row": self.row, "case": {"array": "reference.npy"}, "seeds": SEEDS[:2], "grids": self.grids}
        settings = {"runtime": f"tasks.paired.{'bezier' if self.kind == 'bezier' else 'native'}"}
        settings |= {"options": self.options, "measurements": [{"label": "Row 7", "folder": "own"} | own]}
        stage = self.make_stage(self.assets, settings)
        np.save("output/reference.npy", self.reference)
        [outcome] = measure.run(stage)["outcomes"]
        return outcome, np.load("output/own/images.npy")


@pytest.fixture(params=["cifar10", "bezier"])
def job(request, make_stage, files):
    return Job(make_stage, files, request.param)


def test_each_member_follows_its_own_clock(job):
    before, uniform = job.run()
    job.grids[1] = LATE
    after, mixed = job.run()
    assert (uniform.shape, uniform.dtype, before["context"]) == ((2, 3, 32, 32), np.float32, [0.0])
    assert np.array_equal(uniform[0], mixed[0]) and not np.allclose(uniform[1], mixed[1], atol=1e-3)
    assert before["metrics"]["kid"] != after["metrics"]["kid"]
    assert not {"torch_utils", "models", "network_edm", "op"} & sys.modules.keys()


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda job: job.noise.reverse(), r"Row 7: sample_block.noise_sha256 .* seed 576460752303423488"),
        (lambda job: job.row.update(nfe=5), "Row 7: nfe is 5, and the solver called the network 4 times"),
        (lambda job: setattr(job, "reference", np.ones((5, 9))), "Row 7: The case's reference_features are 9 wide"),
    ],
)
def test_a_row_that_the_stage_contradicts_is_refused(job, spoil, said):
    spoil(job)
    with pytest.raises(IntegrityError, match=said):
        job.run()


def test_another_context_table_is_refused(make_stage, files):
    (job := Job(make_stage, files, "cifar10")).binding["context_table_sha256"] = OPAQUE
    with pytest.raises(IntegrityError, match=r"Row 7: backbone_binding\.context_table_sha256"):
        job.run()


@pytest.mark.parametrize(
    ("changes", "error", "said"),
    [({"ema_sha256": OPAQUE}, IntegrityError, "bezier.ema_sha256"), ({"nfe": 6}, InputError, "bezier.scope.nfe is 6")],
)
def test_bezier_settings_that_its_files_contradict_are_refused(make_stage, files, changes, error, said):
    (job := Job(make_stage, files, "bezier")).options |= changes
    with pytest.raises(error, match=said):
        job.run()


@pytest.mark.parametrize(
    ("kind", "spoil", "said"),
    [
        ("cifar10", lambda state: state["model.mix.bias"].fill_(torch.nan), "Row 7: There is NaN or infinity"),
        ("cifar10", lambda state: state.pop("model.mix.bias"), "missing: model.mix.bias"),
        ("bezier", lambda state: state["ema"]["shadow_params"].pop(), "ema.shadow_params"),
        ("bezier", lambda state: state["ema"]["shadow_params"][0].fill_(torch.inf), "ema.shadow_params"),
        ("bezier", lambda state: state["model"].update(extra=torch.ones(1)), "unexpected: extra"),
    ],
)
def test_broken_weights_are_refused(make_stage, files, tmp_path, kind, spoil, said):
    job = Job(make_stage, files, kind)
    spoil(state := torch.load(job.assets["model"]))
    job.assets["model"] = tmp_path / "spoilt.pth"
    torch.save(state, job.assets["model"])
    with pytest.raises(IntegrityError, match=said):
        job.run()


class Marker:
    def __reduce__(self):
        return os.mkdir, ("opened",)


def test_the_detector_is_not_opened_before_its_digest_matches(job, tmp_path):
    job.assets["scorer"] = tmp_path / DETECTOR
    job.assets["scorer"].write_bytes(pickle.dumps(Marker()))
    with pytest.raises(IntegrityError, match=f"{DETECTOR} has the digest"):
        job.run()
    assert not (tmp_path / "opened").exists()


def test_only_the_published_checkpoint_is_unpickled_in_full(make_stage, files, tmp_path, monkeypatch):
    torch.save(torch.load(files / "reflow_1.pth") | {"optimizer": Marker()}, path := tmp_path / "reflow_1.pth")
    stage = make_stage(assets_of(files, "bezier") | {"model": path})
    with pytest.raises(IntegrityError, match="model cannot be loaded"):
        reflow.load_reflow(stage, CPU)
    assert not (tmp_path / "opened").exists()
    stage.request.assets["model"].digest = digest_file(path)
    monkeypatch.setattr(reflow, "PUBLISHED_DIGEST", digest_file(path))
    assert "module.mix.bias" in reflow.load_reflow(stage, CPU).state_dict() and (tmp_path / "opened").exists()


def test_a_config_that_needs_the_cuda_operators_is_refused(make_stage, files, tmp_path):
    config = shutil.copytree(files / "bezierflow", tmp_path / "checkout") / reflow.CONFIG
    config.write_text(config.read_text().replace("fir: false", "fir: true"))
    with pytest.raises(IntegrityError, match=r"model\.fir"):
        reflow.load_reflow(make_stage(assets_of(files, "bezier") | {"bezierflow": tmp_path / "checkout"}), CPU)


def test_the_native_solve_is_euler_on_the_reversed_field(make_stage, files):
    flow = rfpp.Rfpp(make_stage(assets_of(files, "imagenet64")), "imagenet64.json", CPU)
    noise = expected = native_noise(1, (1, 3, 64, 64))
    grid, one_hot = torch.tensor(LATE), torch.eye(1000)[[7]]
    for start, step in zip(grid[:-1], grid.diff(), strict=True):
        expected = expected - step * flow.network(expected, (1 - start[None]).clamp(max=1 - 1e-5), one_hot)
    assert torch.equal(flow.sample(noise, [7], LATE, 4), expected)
    assert not torch.allclose(flow.sample(noise, [8], LATE, 4), expected, atol=1e-3)


def generate(module, stage, ids, **options):
    generator = module.load(stage, GenerateSettings(generator="", batch_size=1, options=options))
    return np.int16(generator([Sample(id, seed=int(id) % 2) for id in ids]).images)


def test_run_takes_the_classes_in_turn_and_a_batch_changes_no_image(make_stage, files):
    stage, options = make_stage(assets_of(files, "imagenet64")), {"network": "imagenet64.json", "steps": 2}
    together = generate(rfpp, stage, ["00000", "00002", "01000"], **options)
    assert abs(together[0] - together[2]).max() <= 1 < abs(together[0] - together[1]).max()
    assert abs(generate(rfpp, stage, ["00002"], **options)[0] - together[1]).max() <= 1


def test_best_pt_and_the_transform_file_give_the_same_images(make_stage, files):
    stages = [make_stage(assets_of(files, "bezier") | {"transform": files / n}) for n in ("best.pt", "transform.pt")]
    own, converted = (generate(bezier, stage, ["0", "1"]) for stage in stages)
    assert np.array_equal(own, converted)
    assert not np.array_equal(own, generate(bezier, stages[0], ["0", "1"], time_grid=LATE, steps=4))


def test_large_models_are_hashed_only_when_asked(monkeypatch):
    monkeypatch.setattr(frozen, "LARGE_BYTES", 8)
    watched = frozen.Frozen({"large": (model := torch.nn.Linear(4, 4).eval().requires_grad_(False))})
    model.bias.data += 1
    watched.verify(hash_large=False)
    with pytest.raises(IntegrityError, match="its weights changed"):
        watched.verify()


def text_runtime(make_stage, stand_ins, task, solver):
    return TextImages(make_stage({"model": stand_ins / task}), {"task": task, "solver": solver, "guidance": 4.5})


def text_outcome(runtime, prompt="a cat", seed=0, nfe=4):
    fields = {"row": {"nfe": nfe}, "case": {"prompt": prompt}, "seeds": [seed], "grids": [LATE]}
    context = runtime(Measurement(label="", folder="own", **fields)).context
    return context, digest_file("output/own/image.png")


@pytest.mark.parametrize(("task", "solver"), [("sana", "euler"), ("sd15", "ipndm")])
def test_the_text_context_pools_the_pipelines_own_states(make_stage, stand_ins, task, solver):
    runtime = text_runtime(make_stage, stand_ins, task, solver)
    (context, image), loop = text_outcome(runtime), runtime._loop
    if task == "sana":
        instruction = loop.arguments["complex_human_instruction"]
        states, mask, *_ = loop.pipeline.encode_prompt("a cat", complex_human_instruction=instruction)
        states = states[0, mask[0].bool()]
    else:
        states = loop.pipeline.encode_prompt("a cat", CPU, 1, False)[0][0]
    assert context == pytest.approx(states.mean(0).tolist(), abs=1e-5)
    assert text_outcome(runtime) == (context, image)
    assert text_outcome(runtime, seed=1)[1] != image and text_outcome(runtime, "a dog")[0] != context
    with pytest.raises(IntegrityError, match="nfe is 3, and the solver called the network 4 times"):
        text_outcome(runtime, nfe=3)


def test_the_two_ipndm_solvers_give_other_images(make_stage, stand_ins):
    fixed, variable = (text_outcome(text_runtime(make_stage, stand_ins, "sd15", s)) for s in ("ipndm", "ipndm_v"))
    assert fixed[0] == variable[0] and fixed[1] != variable[1]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_the_checksum_notices_one_value_a_sign_and_a_reordering(dtype):
    model = torch.nn.Linear(256, 128).to(dtype).requires_grad_(False)
    original, before = model.weight.clone(), frozen.module_checksum(model)
    for change in (
        lambda w: w[3, 5].add_(0.01),
        lambda w: w[-1, -1].add_(0.01),
        torch.Tensor.neg_,
        lambda w: w.copy_(w.flip(0)),
    ):
        change(model.weight.data)
        assert frozen.module_checksum(model) != before
        model.weight.copy_(original)
        assert frozen.module_checksum(model) == before
