"""Our batches against each library's own call, one sample at a time."""

import shutil
from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from PIL import Image
from safetensors.torch import load_file, save_file

from runner.contract.errors import IntegrityError
from tasks.metrics.image_reward import BARE_PACKAGES
from tasks.metrics.packages import import_alone
from tasks.metrics.vqa import MODELS
from tests.pictures import picture
from tests.scorer.peers import tensor_of
from tests.scorer.scoring import assets_in, listed, run_score

pytestmark = pytest.mark.filterwarnings("ignore")
PROMPTS = ["a cat", 'a sign that says "{open}/closed"', "屋根の上の猫 🐈", "a very long prompt, " * 50]
SIZES = [(64, 64), (97, 48), (40, 75), (64, 64)]


@pytest.fixture
def images(tmp_path):
    for name, offset in (("a", 0), ("b", 10)):
        (tmp_path / name).mkdir()
        for index, size in enumerate(SIZES):
            picture(index + offset, *size).save(tmp_path / name / f"{index}.png")
    return tmp_path / "a"


def assert_same(ours, theirs, tolerance):
    print(f"largest gap {np.abs(np.array(ours) / theirs - 1).max():.0e}")
    assert ours == pytest.approx(theirs, rel=tolerance)
    assert np.ptp(theirs) > 10 * tolerance * np.abs(theirs).max(), "the scores must differ for this to prove anything"


def test_every_clip_rule(stand_ins, make_stage, images):
    assets = assets_in(stand_ins)

    def cosines(name, prefix=""):
        model, processor = (
            c.from_pretrained(assets[name]) for c in (transformers.CLIPModel, transformers.CLIPProcessor)
        )
        pairs = zip(PROMPTS, sorted(images.iterdir()), strict=True)
        inputs = (
            processor(text=prefix + p, images=Image.open(f), truncation=True, return_tensors="pt") for p, f in pairs
        )
        return np.array([(model(**one).logits_per_image / model.logit_scale.exp()).item() for one in inputs])

    large = cosines("clip-l14")
    expected = {
        "clip": 100 * large.mean(),
        "clip_torchmetrics": max(0, 100 * large.mean()),
        "clip_original": 2.5 * cosines("clip-b32", "A photo depicts ").clip(0).mean(),
        "clip_pixelmodel": 100 * cosines("clip-b32").clip(0).mean(),
        "clip_flowsat": 100 * cosines("clip-b16").mean(),
    }
    assert 0 not in (expected["clip_original"], expected["clip_pixelmodel"])
    outputs = run_score(make_stage, assets, expected, listed(images, PROMPTS))
    assert {name: metric.value for name, metric in outputs.metrics.items()} == pytest.approx(expected, abs=1e-4)
    assert_same(outputs.metrics["clip"].per_sample, 100 * large, 1e-4)
    assert outputs.truncated["clip-l14-text"] == 1


@pytest.mark.parametrize(("clamp", "expected"), [("never", 10), ("mean", 10), ("each", 15)])
def test_clamp_rules(clamp, expected):
    from tasks.metrics import Evidence, Features, clip_score

    rows = np.array([[1.0, 0]] * 2), np.array([[c, (1 - c * c) ** 0.5] for c in (0.3, -0.1)])
    features = [Features(part, torch.device("cpu")) for part in rows]
    evidence = Evidence(features, None, {"scale": 100, "clamp": clamp}, True, None, {})
    assert clip_score.measure(evidence).value == pytest.approx(expected)


def test_long_prompts_and_special_tokens_stay_text(stand_ins, make_stage, images):
    for file in images.iterdir():
        picture(0).save(file)
    prompts = ["dog " * 200, "cat " * 200, "<image><pad></s><|endoftext|> dog", "<image><pad></s><|endoftext|> cat"]
    outputs = run_score(make_stage, assets_in(stand_ins), ["clip", "vqa"], listed(images, prompts))
    assert [len(set(metric.per_sample)) for metric in outputs.metrics.values()] == [4, 4]


def test_image_reward(stand_ins, make_stage, images):
    assets = assets_in(stand_ins)
    outputs = run_score(make_stage, assets, ["image_reward"], listed(images, PROMPTS))
    package, blip, vit = (
        import_alone(f"ImageReward.{name}", skipping=BARE_PACKAGES)
        for name in ("ImageReward", "models.BLIP.blip", "models.BLIP.vit")
    )
    tokenizer = transformers.BertTokenizer.from_pretrained(assets["bert-tokenizer"])
    with (
        patch.object(blip, "BertTokenizer", Mock(from_pretrained=lambda _: tokenizer)),
        patch.object(vit, "trunc_normal_"),
    ):
        model = package.ImageReward(assets["image-reward"] / "med_config.json").eval()
    model.load_state_dict(torch.load(assets["image-reward"] / "ImageReward.pt"))
    theirs = [model.score(prompt, str(file)) for prompt, file in zip(PROMPTS, sorted(images.iterdir()), strict=True)]
    assert_same(outputs.metrics["image_reward"].per_sample, theirs, 1e-4)
    assert outputs.truncated == {"image-reward": 1}


def test_vqa(stand_ins, make_stage, images, tmp_path):
    assets = assets_in(stand_ins)
    outputs = run_score(make_stage, assets, ["vqa"], listed(images, PROMPTS))
    package = import_alone(f"{MODELS}.clip_t5_model", skipping=("t2v_metrics", MODELS))
    # The package looks the tower up by its Hub name, which a folder of that name answers too.
    shutil.copytree(assets["clip-l14-336"], tmp_path / "openai" / "clip-vit-large-patch14-336")
    for part, name in (("model", "clip-flant5-xl"), ("tokenizer", "flan-t5-xl-tokenizer")):
        package.CLIP_T5_MODELS["clip-flant5-xl"][part]["path"] = str(assets[name])
    model = package.CLIPT5Model("clip-flant5-xl", "cpu", str(tmp_path))
    model.model.float()
    pairs = zip(PROMPTS, sorted(images.iterdir()), strict=True)
    assert_same(outputs.metrics["vqa"].per_sample, [model.forward([str(f)], [p]).item() for p, f in pairs], 1e-4)


@pytest.mark.parametrize(("metric", "net"), [("lpips", "alex"), ("lpips_vgg", "vgg")])
def test_lpips(metric, net, stand_ins, make_stage, images):
    import lpips
    import torchvision

    vgg = (
        snapshot_download("timm/vgg16.tv_in1k", revision="b8d8aa2dd860af9233c8c67385a8097fd6c35d3f")
        + "/model.safetensors"
    )
    assets = assets_in(stand_ins) | {"vgg16": images.joinpath(vgg)}
    outputs = run_score(make_stage, assets, [metric], listed(images), listed(images.with_name("b")))
    trunk = torchvision.models.get_model("vgg16", init_weights=False) if net == "vgg" else torchvision.models.alexnet()
    trunk.load_state_dict(load_file(vgg) if net == "vgg" else torch.load(assets["alexnet"]), strict=False)
    with patch.object(lpips.pretrained_networks, "tv", Mock(vgg16=lambda **_: trunk, alexnet=lambda **_: trunk)):
        model = lpips.LPIPS(net=net, verbose=False)
    pairs = ((file, images.with_name("b") / file.name) for file in sorted(images.iterdir()))
    theirs = [model(*(tensor_of(file) / 255 for file in pair), normalize=True).item() for pair in pairs]
    assert_same(outputs.metrics[metric].per_sample, theirs, 1e-5)


def test_an_empty_image_reward_checkpoint_is_refused(stand_ins, make_stage, images, tmp_path):
    assets = assets_in(stand_ins)
    (empty := tmp_path / "empty").mkdir()
    shutil.copy(assets["image-reward"] / "med_config.json", empty)
    torch.save({}, empty / "ImageReward.pt")
    with pytest.raises(IntegrityError, match=r"image-reward.*missing: blip\."):
        run_score(make_stage, assets | {"image-reward": empty}, ["image_reward"], listed(images, PROMPTS))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("text_projection.weight"), "missing: text_projection.weight"),
        (lambda state: state.update(stray=torch.ones(1)), "unexpected: stray"),
        (lambda state: state.update({"text_projection.weight": torch.ones(2, 2)}), "mismatch"),
        (lambda state: state["text_projection.weight"].fill_(torch.nan), "NaN"),
    ],
)
def test_wrong_weights_are_refused_by_name(change, message, stand_ins, make_stage, images, tmp_path):
    folder = shutil.copytree(assets_in(stand_ins)["clip-l14"], tmp_path / "clip")
    change(state := {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()})
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(IntegrityError, match=message):
        run_score(make_stage, {"clip-l14": folder}, ["clip"], listed(images, PROMPTS))


def test_a_weights_file_cut_in_half_or_holding_code_is_refused(stand_ins, make_stage, images, tmp_path):
    whole = assets_in(stand_ins)["alexnet"].read_bytes()
    (tmp_path / "cut.pth").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "code.pth").write_bytes(b"cos\nmkdir\n(S'ran'\ntR.")
    for name in ("cut.pth", "code.pth"):
        with pytest.raises(IntegrityError, match="alexnet cannot be loaded"):
            run_score(make_stage, {"alexnet": tmp_path / name}, ["lpips"], listed(images), listed(images))
    assert not (tmp_path / "ran").exists()
