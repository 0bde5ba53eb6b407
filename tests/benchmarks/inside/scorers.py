"""Milliseconds for a 512 px image, from its file to its score, with models loaded. Weights are random.

CLIP is ViT-B/32, ImageReward's image tower is full size, and VQAScore's T5 is xl on a GPU and small on a CPU.
"""

import io
import os
import sys
import tempfile
import time
import warnings
from pathlib import Path
from unittest.mock import Mock, patch

import lpips
import transformers
from PIL import Image
from torchmetrics.functional.image import structural_similarity_index_measure

from runner.contract.messages import MountedAsset, Request
from runner.contract.stages import Decoding, ScoreSettings
from tasks.extraction.one_pass import OnePass
from tasks.metrics.image_reward import BARE_PACKAGES
from tasks.metrics.packages import import_alone
from tasks.metrics.vqa import MODELS
from tasks.stage import Stage
from tests.pictures import picture_folder
from tests.scorer import stand_ins
from tests.scorer.peers import tensor_of
from tests.scorer.scoring import assets_in, extraction, listed


def ours(extractors, assets, first, second, prompts, kept):
    mounted = {name: MountedAsset(folder=str(path), digest=str(time.time())) for name, path in assets.items()}
    stage = Stage(Request(entry="", device=sys.argv[1], assets=mounted), Path("output"), io.StringIO(), kept)
    specs, decoding = (
        {name: extraction(name) for name in extractors},
        dict.fromkeys(("generated", "reference"), Decoding()),
    )
    pairs = listed(second) if specs[extractors[0]].reads == "pair" else []
    settings = ScoreSettings(extractors=specs, metrics={}, decoding=decoding)
    OnePass(stage, settings, {"generated": listed(first, prompts), "reference": pairs}).run()


def peers(assets, device):
    """By name: our extractors, and a function that loads the library's call for one sample."""

    def clip():
        model = transformers.CLIPModel.from_pretrained(assets["clip-b32"]).to(device)
        processor = transformers.CLIPProcessor.from_pretrained(assets["clip-b32"])
        return lambda a, _, prompt: model(
            **processor(prompt, Image.open(a), return_tensors="pt").to(device)
        ).logits_per_image.item()

    def ssim():
        return lambda a, b, _: structural_similarity_index_measure(
            *(tensor_of(f).to(device) / 255 for f in (a, b)), data_range=1.0
        ).item()

    def perceptual():
        model = lpips.LPIPS(net="alex", pnet_rand=True, verbose=False).to(device)
        return lambda a, b, _: model(*(tensor_of(f).to(device) / 127.5 - 1 for f in (a, b))).item()

    def image_reward():
        package, blip = (
            import_alone(f"ImageReward.{n}", skipping=BARE_PACKAGES) for n in ("ImageReward", "models.BLIP.blip")
        )
        tokenizer = transformers.BertTokenizer.from_pretrained(assets["bert-tokenizer"])
        with patch.object(blip, "BertTokenizer", Mock(from_pretrained=lambda _: tokenizer)):
            model = package.ImageReward(assets["image-reward"] / "med_config.json", device).to(device).eval()
        return lambda a, _, prompt: model.score(prompt, str(a))

    def vqa():
        package = import_alone(f"{MODELS}.clip_t5_model", skipping=("t2v_metrics", MODELS))
        for part, name in (("model", "clip-flant5-xl"), ("tokenizer", "flan-t5-xl-tokenizer")):
            package.CLIP_T5_MODELS["clip-flant5-xl"][part]["path"] = str(assets[name])
        model = package.CLIPT5Model("clip-flant5-xl", device, ".")
        if device == "cpu":
            model.model.float()
        return lambda a, _, prompt: model.forward([str(a)], [prompt])

    return {
        "SSIM": (["ssim"], ssim, 24),
        "LPIPS, AlexNet": (["lpips-alex"], perceptual, 24),
        "CLIP": (["clip-b32", "clip-b32-text"], clip, 24),
        "ImageReward": (["image-reward"], image_reward, 6),
        "VQAScore": (["clip-flant5-xl"], vqa, 6),
    }


def main(device):
    assets = assets_in(Path(os.environ["STAND_INS"]))
    Path("alexnet").mkdir()
    Path("alexnet/weights.pth").symlink_to(assets["alexnet"])
    tower = Path("openai/clip-vit-large-patch14-336").absolute()
    tower.parent.mkdir()
    base = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
    large = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
    stand_ins.clip(
        Path("clip"), 0, 224, 32, base, base | {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8}
    )
    stand_ins.clip(tower, 0, 336, 14, large if device == "cuda" else large | {"num_hidden_layers": 3})
    xl = {"d_model": 2048, "d_ff": 5120, "num_layers": 24, "num_heads": 32, "feed_forward_proj": "gated-gelu"}
    stand_ins.clip_flant5(Path("t5"), tower, xl if device == "cuda" else {})
    assets |= {
        "alexnet": Path("alexnet"),
        "clip-b32": Path("clip"),
        "clip-l14-336": tower,
        "clip-flant5-xl": Path("t5"),
    }
    for name, (extractors, load, count) in peers(assets, device).items():
        count = 512 if device == "cuda" else count
        first, second = (
            picture_folder(Path(f"{side}{count}"), range(n, n + count), 512) for side, n in (("a", 0), ("b", 999))
        )
        prompts, kept, theirs = [f"a photo of {n} red boats" for n in range(count)], {}, load()
        warm_up = picture_folder(Path("warm"), [5000], 512)
        ours(extractors, assets, warm_up, warm_up, prompts[:1], kept)
        theirs(warm_up / "000.png", warm_up / "000.png", "warm")
        started = time.perf_counter()
        ours(extractors, assets, first, second, prompts, kept)
        middle = time.perf_counter()
        for file, prompt in zip(sorted(first.iterdir()), prompts, strict=True):
            theirs(file, second / file.name, prompt)
        mine, library = (1000 * seconds / count for seconds in (middle - started, time.perf_counter() - middle))
        print(f"{name}: runner {mine:.1f} ms, library {library:.1f} ms, {library / mine:.2f}×", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main(sys.argv[1])
