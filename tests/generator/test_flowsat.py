import pytest
import torch
from diffusers import SanaTransformer2DModel
from safetensors.torch import load_file, save_file

from runner.contract.errors import IntegrityError
from runner.contract.samples import Sample
from tasks import weights
from tasks.generators.flowsat import FlowSat
from tasks.generators.flowsat_model import FlowSatModel, metadata_features
from tests.flowsat import UPSTREAM

pytestmark = pytest.mark.filterwarnings("ignore")
SAMPLING = {"steps": 2, "guidance": 2.5, "size": 64, "dtype": "fp32", "noise_group": 8, "no_satclip": False}
OPTIONS = SAMPLING | {"uncond_metadata": "zero", "text_encoder": "fp32-eager", "max_caption_len": 256}


@pytest.fixture
def flowsat(make_stage, stand_ins, tmp_path):
    def load(change=None, name="model.pt", **options):
        state = torch.load(stand_ins / "flowsat/checkpoint/model_0.pt")
        if options.get("no_satclip"):
            state = {key: value for key, value in state.items() if not key.startswith("external")}
        (save_file if name.endswith("safetensors") else torch.save)(change(state) if change else state, tmp_path / name)
        return FlowSat(make_stage({"model": tmp_path / name, "base": stand_ins / "flowsat/base"}), OPTIONS | options)

    return load


def test_the_check_values_in_bf16():
    vector = torch.tensor([[500, 500, 512.3, 70, 300, 7000 / 12, 15000 / 31]])
    assert vector.bfloat16()[0].tolist() == [500, 500, 512, 70, 300, 584, 484]
    features = metadata_features(vector.bfloat16())[0].float()
    expected = {0: 0.5508, 1: -0.4980, 2: 0.6719, 3: 0.5234, 4: 0.8919, 35: -0.4777, 99: 0.8521, 198: -0.9998}
    expected |= {246: -0.0221, 295: 0.0795, 311: -0.9968, 328: 0.7739, 344: 0.6333}
    assert features[list(expected)].tolist() == pytest.approx(list(expected.values()), abs=2**-9 + 5e-5)
    assert ((metadata_features(vector)[0] - features).abs() > 0.1).sum() > 240


def test_the_real_size_has_the_published_tensors_and_parameters():
    heads = {"num_attention_heads": 36, "num_cross_attention_heads": 16, "cross_attention_head_dim": 72}
    with torch.device("meta"):
        config = SanaTransformer2DModel(num_layers=28, cross_attention_dim=1152, sample_size=16, **heads).config
        state = FlowSatModel(dict(config), geographic=True).state_dict()
    assert (len(state), sum(tensor.numel() for tensor in state.values())) == (583, 612_119_200)


@pytest.mark.parametrize("case", UPSTREAM["velocities"], ids=lambda case: str(case["options"]))
def test_velocities_equal_upstreams(case, flowsat):
    generator, inputs = flowsat(**case["options"]), UPSTREAM["velocity_inputs"]
    samples = [Sample("", given["caption"], metadata={"vector": given["vector"]}) for given in inputs]
    field = generator.field(samples, generator.condition([sample.prompt for sample in samples]))
    ours, theirs = field(torch.linspace(-1, 1, 32).reshape(2, 4, 2, 2), 0.75).flatten(), torch.tensor(case["values"])
    gap = (ours - theirs).norm() / theirs.norm()
    print(f"velocity gap {gap:.0e}")
    assert gap < (0.02 if case["options"].get("dtype") == "bf16" else 1e-5)


def without(part):
    return lambda state: {key: value for key, value in state.items() if part not in key}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without("metadata_mod"), "missing: metadata_mod.weight"),
        (without("external_metadata_encoder"), r"(?s)missing: external_metadata_encoder.*--no-satclip"),
        (without("proj_out.bias"), "missing: transformer.proj_out.bias"),
        (lambda state: state | {"ema.decay": torch.ones(1)}, "unexpected: ema.decay"),
        (lambda state: state | {"metadata_mod.weight": torch.ones(2, 2)}, "misshapen: metadata_mod.weight"),
        (lambda state: state | {"transformer.proj_out.bias": torch.full((4,), torch.nan)}, "NaN"),
    ],
)
def test_a_checkpoint_must_have_exactly_the_keys_and_shapes(change, message, flowsat):
    with pytest.raises(IntegrityError, match=message):
        flowsat(change)


def test_wrapped_and_safetensors_checkpoints_give_the_same_images_and_a_clock_others(flowsat, monkeypatch):
    samples = [Sample("", "a port", 42, {"vector": [500] * 7, "noise_row": [1, 8]})]
    [expected] = flowsat()(samples).images
    wrapped = flowsat(lambda state: {"state_dict": {f"module.{key}": value for key, value in state.items()}})
    # Tensors mapped from a safetensors file are not aligned to 64 bytes, where the CPU's kernels round another way.
    assert abs(flowsat(name="model.safetensors")(samples).images[0].astype(int) - expected).max() <= 1
    monkeypatch.setattr(weights, "load_file", lambda path: {k: v.clone() for k, v in load_file(path).items()})
    for same in (wrapped, flowsat(name="model.safetensors"), flowsat(time_grid=[0, 0.5, 1])):
        assert (same(samples).images[0] == expected).all()
    assert (flowsat(time_grid=[0, 0.8, 1])(samples).images[0] != expected).mean() > 0.3
