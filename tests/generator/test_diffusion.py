"""Our images against the stock pipelines', from the same noise."""

import re
import shutil

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from runner.contract.errors import IntegrityError
from runner.contract.samples import Sample
from runner.contract.stages import GenerateSettings
from tasks.generators import diffusion
from tests.generator import stand_ins as build

pytestmark = pytest.mark.filterwarnings("ignore")
PROMPTS = ["A red Boat ", "屋根の上の猫", 'a sign: "{<image>}/"', "very long " * 60]
SAMPLES = [Sample(str(index), prompt, seed=100 + index) for index, prompt in enumerate(PROMPTS)]
OPTIONS = {"steps": 3, "guidance": 4.5, "size": 32, "negative_prompt": ""}


@pytest.fixture
def ours(make_stage):
    def load(model, precision="auto", compile=False, assets=None, **options):
        settings = GenerateSettings(
            generator="", options=OPTIONS | options, batch_size=4, precision=precision, compile=compile
        )
        return diffusion.load(make_stage({"model": model, **(assets or {})}), settings)

    return load


def pixels(generator, samples=SAMPLES):
    return np.stack(generator(samples).images).astype(int)


def stock(pipeline, **arguments):
    """One image at a time, as the library's README does it."""
    pipeline.set_progress_bar_config(disable=True)
    arguments = {"num_inference_steps": 3, "guidance_scale": 4.5, "height": 32, "width": 32} | arguments
    if isinstance(pipeline, diffusers.SanaPipeline):
        pipeline.text_encoder.set_attn_implementation("eager")
        arguments["use_resolution_binning"] = False
    else:
        pipeline.safety_checker = None
    made = [pipeline(s.prompt, generator=torch.Generator().manual_seed(s.seed), **arguments).images[0] for s in SAMPLES]
    return np.stack(made).astype(int)


def assert_equal_images(first, second):
    """Up to float32 rounding, which now and then tips a value over to the next level."""
    assert np.abs(first - second).max() <= 1
    assert (first != second).mean() < 0.002
    assert first.std() > 10


def opened(folder, **options):
    return diffusers.DiffusionPipeline.from_pretrained(folder, **options)


@pytest.mark.parametrize("precision", ["auto", "exact"])
@pytest.mark.parametrize("model", ["sana", "sd15"])
def test_images_equal_the_stock_pipeline_at_any_batch_size(model, precision, ours, stand_ins):
    generator = ours(stand_ins / model, precision)
    together = pixels(generator)
    assert_equal_images(together, stock(opened(stand_ins / model)))
    assert_equal_images(together, np.concatenate([pixels(generator, [sample]) for sample in SAMPLES]))
    assert generator(SAMPLES).marks["truncated"] == [False, False, False, True]
    for other in (Sample("", "a dog", seed=100), Sample("", PROMPTS[0], seed=7)):
        assert (pixels(generator, [other])[0] != together[0]).mean() > 0.05


@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ({"negative_prompt": "Blurry"}, {"negative_prompt": "Blurry"}),
        ({"guidance": 1.0}, {"guidance_scale": 1.0}),
        ({"instruction": False}, {"complex_human_instruction": None}),
        ({"size": 64, "steps": 2}, {"height": 64, "width": 64, "num_inference_steps": 2}),
    ],
)
def test_sana_options(options, arguments, ours, stand_ins):
    assert_equal_images(pixels(ours(stand_ins / "sana", **options)), stock(opened(stand_ins / "sana"), **arguments))


def test_other_sana_architectures(ours, tmp_path):
    pipeline = build.sana(qk_norm="rms_norm_across_heads", attention_bias=True, out_channels=8, timestep_scale=0.001)
    pipeline.save_pretrained(tmp_path / "other")
    assert_equal_images(pixels(ours(tmp_path / "other")), stock(opened(tmp_path / "other")))


@pytest.mark.parametrize(
    ("model", "name", "make"),
    [
        ("sana", "euler", lambda _: diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)),
        ("sana", "unipc", lambda _: diffusers.UniPCMultistepScheduler(**build.SANA_SCHEDULER)),
        ("sd15", "euler-a", diffusers.EulerAncestralDiscreteScheduler.from_config),
        ("sd15", "dpm++", diffusers.DPMSolverMultistepScheduler.from_config),
    ],
)
def test_schedulers(model, name, make, ours, stand_ins):
    pipeline, generator = opened(stand_ins / model), ours(stand_ins / model, scheduler=name)
    pipeline.scheduler = make(pipeline.scheduler.config)
    assert_equal_images(pixels(generator), stock(pipeline))
    assert generator.resolved["scheduler"]["class"] == type(pipeline.scheduler).__name__


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_the_fast_path_is_as_close_to_float32_as_stock_is(dtype, ours, stand_ins):
    exact = pixels(ours(stand_ins / "sana", "exact"))
    fast, plain = (np.abs(pixels(ours(stand_ins / "sana", p, dtype=dtype)) - exact).mean() for p in ("auto", "exact"))
    print(f"{dtype}: {fast / plain:.2f} times the stock distance")
    assert 0 < fast <= 1.5 * plain


@pytest.mark.parametrize("grid", [[0, 0.25, 0.5, 0.75, 1], [0, 0.5, 0.8, 0.95, 1]])
def test_sana_under_a_clock_is_euler_on_its_noise_levels(grid, ours, stand_ins):
    pipeline, generator = opened(stand_ins / "sana"), ours(stand_ins / "sana", steps=4, time_grid=grid)
    pipeline.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=1.0)
    assert_equal_images(pixels(generator), stock(pipeline, num_inference_steps=4, sigmas=[1.0 - u for u in grid[:-1]]))
    assert (generator.resolved["clock"], generator.resolved["solver"]) == (grid, "euler")


def test_sd15_under_a_clock_is_ddim_at_first_order(ours, stand_ins):
    pipeline, grid = opened(stand_ins / "sd15"), [0, 1 / 3, 2 / 3, 1]
    pipeline.scheduler = diffusers.DDIMScheduler(
        clip_sample=False, set_alpha_to_one=False, timestep_spacing="linspace", **build.SD15_SCHEDULER
    )
    pipeline.scheduler.set_timesteps(3)
    pipeline.scheduler.timesteps, pipeline.scheduler.set_timesteps = (
        torch.tensor([999, 666, 333]),
        lambda *_, **__: None,
    )
    first_order = pixels(ours(stand_ins / "sd15", time_grid=grid, solver="ddim"))
    assert_equal_images(first_order, stock(pipeline))
    assert (pixels(ours(stand_ins / "sd15", time_grid=grid)) != first_order).mean() > 0.05


def test_gemma_gets_eager_attention(ours, stand_ins):
    assert ours(stand_ins / "sana").pipeline.text_encoder.config._attn_implementation == "eager"


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_compiled_images_are_the_same_and_the_compilation_is_kept(ours, stand_ins, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    # The decoder is compiled by the same call, and would only add a minute.
    monkeypatch.setattr(diffusion.StockPipeline, "_compile_decoder", lambda _: None)
    expected, compiled = pixels(ours(stand_ins / "sana")), ours(stand_ins / "sana", compile=True)
    assert_equal_images(pixels(compiled), expected)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_equal_images(pixels(compiled, SAMPLES[:3]), expected[:3])
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "a-later-run"))
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    assert_equal_images(pixels(ours(stand_ins / "sana", compile=True)), expected)
    assert counters["inductor"]["fxgraph_cache_hit"] > 0 == counters["inductor"]["fxgraph_cache_miss"]


def changed_copy(folder, target, part, change):
    [file] = (shutil.copytree(folder, target) / part).glob("*.safetensors")
    change(state := {key: value.clone() for key, value in load_file(file).items()})
    save_file(state, file, {"format": "pt"})
    return target


@pytest.mark.parametrize(("model", "part"), [("sana", "transformer"), ("sana", "text_encoder"), ("sd15", "vae")])
def test_missing_and_unexpected_weights_are_named(model, part, ours, stand_ins, tmp_path):
    removed = []
    lacking = changed_copy(stand_ins / model, tmp_path / "less", part, lambda state: removed.append(state.popitem()[0]))
    with pytest.raises(IntegrityError, match=removed[0]):
        ours(lacking)
    extra = changed_copy(stand_ins / model, tmp_path / "more", part, lambda state: state.update(stray=torch.ones(1)))
    with pytest.raises(IntegrityError, match="unexpected: stray"):
        ours(extra)


@pytest.mark.parametrize(
    ("model", "part", "key", "value", "place"),
    [
        ("sana", "text_encoder", "norm.weight", torch.nan, "conditioning"),
        ("sana", "transformer", "proj_out.bias", torch.nan, "latents"),
        ("sana", "vae", "decoder.conv_out.bias", torch.inf, "pixels"),
        ("sd15", "unet", "conv_out.bias", torch.nan, "latents"),
        ("sd15", "vae", "decoder.conv_out.bias", torch.inf, "pixels"),
    ],
)
def test_non_finite_values_are_seen_before_any_clamp(model, part, key, value, place, ours, stand_ins, tmp_path):
    broken = changed_copy(stand_ins / model, tmp_path / "broken", part, lambda state: state[key].fill_(value))
    finite = ours(broken)(SAMPLES[:1]).finite
    assert next(name for name, rows in finite.items() if not rows[0]) == place


def test_the_safety_checker_is_off_unless_asked_for_and_is_then_counted(ours, stand_ins):
    checked = ours(stand_ins / "sd15", safety_checker=True)
    assert checked(SAMPLES[:2]).marks["flagged"] == [True, True]
    assert (checked.resolved["safety_checker"], ours(stand_ins / "sd15").resolved["safety_checker"]) == (True, False)


def test_half_precision_variants_load(ours, stand_ins, tmp_path):
    opened(stand_ins / "sd15", torch_dtype=torch.float16).save_pretrained(tmp_path / "half", variant="fp16")
    assert np.abs(pixels(ours(tmp_path / "half")) - pixels(ours(stand_ins / "sd15"))).mean() < 1


LORA_TARGETS = {
    "sana": "transformer.transformer_blocks.0.attn2.to_v",
    "sd15": "unet.down_blocks.0.attentions.0.transformer_blocks.0.attn2.to_v",
}


def lora(target):
    torch.manual_seed(len(target))
    return {f"{target}.lora_A.weight": torch.randn(2, 32), f"{target}.lora_B.weight": torch.randn(32, 2) / 4}


@pytest.mark.parametrize("model", ["sana", "sd15"])
def test_a_lora_is_merged_as_stock_applies_it(model, ours, stand_ins, tmp_path):
    save_file(lora(LORA_TARGETS[model]), path := tmp_path / "lora.safetensors")
    pipeline = opened(stand_ins / model)
    pipeline.load_lora_weights(path, adapter_name="it")
    pipeline.set_adapters("it", 0.5)
    merged = pixels(ours(stand_ins / model, assets={"lora": path}, lora_scale=0.5))
    assert_equal_images(merged, stock(pipeline))
    assert (merged != pixels(ours(stand_ins / model))).mean() > 0.05


@pytest.mark.parametrize("model", ["sana", "sd15"])
@pytest.mark.parametrize("fault", ["other model", "stray layer", "half"])
def test_a_lora_that_is_not_applied_whole_is_refused(model, fault, ours, stand_ins, tmp_path):
    target = LORA_TARGETS[model]
    tensors = {
        "other model": lora(LORA_TARGETS["sd15" if model == "sana" else "sana"]),
        "stray layer": lora(target) | lora(target.replace("blocks.0.attn2", "blocks.77.attn2")),
        "half": lora(target) | dict([lora(target.replace("to_v", "to_k")).popitem()]),
    }[fault]
    save_file(tensors, path := tmp_path / "lora.safetensors")
    with pytest.raises(IntegrityError, match="blocks.77" if fault == "stray layer" else "lora"):
        ours(stand_ins / model, assets={"lora": path})


def test_a_single_sana_checkpoint_replaces_the_transformer(ours, stand_ins, tmp_path):
    state = load_file(stand_ins / "sana" / "transformer" / "diffusion_pytorch_model.safetensors")
    state["proj_out.bias"] = state["proj_out.bias"] + 0.5
    save_file(state, path := tmp_path / "tuned.safetensors")
    pipeline = opened(stand_ins / "sana")
    pipeline.transformer.load_state_dict(state)
    assert_equal_images(pixels(ours(path, assets={"base": stand_ins / "sana"})), stock(pipeline))
    del state["proj_out.bias"]
    save_file(state, path := tmp_path / "cut.safetensors")
    with pytest.raises(IntegrityError):
        ours(path, assets={"base": stand_ins / "sana"})


# The stand-in's keys as the original Stable Diffusion code names them, applied in order.
UNET_NAMES = [
    (r"(resnets.\d).norm1", r"\1.in_layers.0"),
    (r"(resnets.\d).conv1", r"\1.in_layers.2"),
    (r"(resnets.\d).norm2", r"\1.out_layers.0"),
    (r"(resnets.\d).conv2", r"\1.out_layers.3"),
    ("time_emb_proj", "emb_layers.1"),
    ("conv_shortcut", "skip_connection"),
    (r"time_embedding.linear_(\d)", lambda m: f"time_embed.{2 * int(m[1]) - 2}"),
    ("^conv_in", "input_blocks.0.0"),
    ("^conv_norm_out", "out.0"),
    ("^conv_out", "out.2"),
    ("down_blocks.0.downsamplers.0.conv", "input_blocks.2.0.op"),
    ("up_blocks.0.upsamplers.0", "output_blocks.1.1"),
    (r"down_blocks.(\d).(\w)\w+.0", lambda m: f"input_blocks.{2 * int(m[1]) + 1}.{int(m[2] == 'a')}"),
    (r"up_blocks.(\d).(\w)\w+.(\d)", lambda m: f"output_blocks.{2 * int(m[1]) + int(m[3])}.{int(m[2] == 'a')}"),
    (r"mid_block.(\w)\w+.(\d)", lambda m: f"middle_block.{2 * int(m[2]) + (m[1] == 'a')}"),
]
VAE_NAMES = [
    (r"mid_block.resnets.(\d)", lambda m: f"mid.block_{int(m[1]) + 1}"),
    ("mid_block.attentions.0", "mid.attn_1"),
    (r"down_blocks.(\d)", r"down.\1"),
    (r"up_blocks.(\d)", lambda m: f"up.{1 - int(m[1])}"),
    ("resnets", "block"),
    ("samplers.0", "sample"),
    ("conv_norm_out", "norm_out"),
    ("group_norm", "norm"),
    ("to_out.0", "proj_out"),
    ("to_([qkv])", r"\1"),
]


def test_a_single_sd15_checkpoint_equals_its_snapshot(ours, stand_ins, tmp_path):
    pipeline, state = opened(stand_ins / "sd15"), {}
    for network, prefix, renames in (
        (pipeline.unet, "model.diffusion_model.", UNET_NAMES),
        (pipeline.vae, "first_stage_model.", VAE_NAMES),
        (pipeline.text_encoder, "cond_stage_model.transformer.text_model.", [("^text_model.", "")]),
    ):
        for key, value in network.state_dict().items():
            for pattern, name in renames:
                key = re.sub(pattern, name, key)
            state[prefix + key] = value[..., None, None] if "attn_1" in key and value.ndim == 2 else value
    base = {"base": shutil.copytree(stand_ins / "sd15", tmp_path / "b", ignore=shutil.ignore_patterns("*.safetensors"))}
    torch.save({"state_dict": state}, path := tmp_path / "whole.ckpt")
    assert_equal_images(pixels(ours(path, assets=base)), pixels(ours(stand_ins / "sd15")))
    del state["model.diffusion_model.middle_block.1.proj_in.bias"]
    save_file(state, path := tmp_path / "cut.safetensors")
    with pytest.raises(IntegrityError, match=r"missing: mid_block.*proj_in.bias"):
        ours(path, assets=base)


def test_any_other_pipeline_runs_with_its_own_defaults(ours, stand_ins, tmp_path):
    parts = opened(stand_ins / "sd15", safety_checker=None).components
    parts["scheduler"] = diffusers.LCMScheduler(**build.SD15_SCHEDULER)
    pipeline = diffusers.LatentConsistencyModelPipeline(**parts, requires_safety_checker=False)
    pipeline.unet = diffusers.UNet2DConditionModel.from_config(pipeline.unet.config, time_cond_proj_dim=32)
    pipeline.save_pretrained(tmp_path / "lcm")
    generator = ours(tmp_path / "lcm", steps=None, guidance=None, size=None)
    assert (generator.resolved["steps"], generator.resolved["guidance"]) == (4, 8.5)
    assert_equal_images(pixels(generator), stock(pipeline, num_inference_steps=4, guidance_scale=8.5))
