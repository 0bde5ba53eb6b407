"""Stand-ins for the scorers' weights, as assets/NAME. None of them gives a publishable number.

Inception is torchvision's ImageNet network in the FID network's shape. The others are the real
classes in their real layout, small, with seeded random weights.
"""

import json
import shutil
import sys
from pathlib import Path
from unittest.mock import Mock, patch

import torch
import torchvision
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from tokenizers.pre_tokenizers import ByteLevel

from tasks.metrics.packages import import_alone
from tests.pictures import picture

TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
T5 = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2}


def download(repository, revision, names, folder):
    folder.mkdir(exist_ok=True)
    return [shutil.copyfile(hf_hub_download(repository, n, revision=revision), folder / n) for n in names]


def inception(path):
    source = hf_hub_download(
        "timm/inception_v3.tv_in1k", "model.safetensors", revision="393d84cc85c467d8fbc0dc81a65c04e87a32572c"
    )
    state = {key: value for key, value in load_file(source).items() if not key.startswith("AuxLogits")}
    torch.save(state | {key: torch.cat([state[key], state[key][:8] / 2]) for key in ("fc.weight", "fc.bias")}, path)


def clip(folder, seed, size=64, patch_size=16, vision=TOWER, text=TOWER, width=16):
    torch.manual_seed(seed)
    folder.mkdir(exist_ok=True)
    letters = sorted(ByteLevel.alphabet())
    pieces = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    (folder / "vocab.json").write_text(json.dumps({piece: index for index, piece in enumerate(pieces)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    tokenizer = transformers.CLIPTokenizerFast(folder / "vocab.json", folder / "merges.txt", model_max_length=77)
    text = text | {"vocab_size": len(pieces), "bos_token_id": len(pieces) - 2, "eos_token_id": len(pieces) - 1}
    vision = vision | {"image_size": size, "patch_size": patch_size}
    config = transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=width)
    images = transformers.CLIPImageProcessor(size={"shortest_edge": size}, crop_size=size)
    model, processor = transformers.CLIPModel(config), transformers.CLIPProcessor(images, tokenizer)
    # Random towers give cosines of one sign. They must be positive to outlive a clamp.
    if model(**processor(text="a caption", images=picture(0), return_tensors="pt")).logits_per_image < 0:
        model.text_projection.weight.data.neg_()
    for part in (model, processor):
        part.save_pretrained(folder)


def image_reward(folder, vocabulary):
    """The package fixes a ViT-L. Its 24 blocks share one block's tensors here, which keeps the file small."""
    torch.manual_seed(0)
    folder.mkdir(exist_ok=True)
    config = transformers.BertConfig(vocab_size=30524, num_hidden_layers=1, add_cross_attention=True)
    config.to_json_file(folder / "med_config.json", use_diff=False)
    bare = ("ImageReward", "ImageReward.models")
    package, blip = (import_alone(f"ImageReward.{n}", skipping=bare) for n in ("ImageReward", "models.BLIP.blip"))
    tokenizer = transformers.BertTokenizer.from_pretrained(vocabulary)
    with patch.object(blip, "BertTokenizer", Mock(from_pretrained=lambda _: tokenizer)):
        model = package.ImageReward(folder / "med_config.json")
    blocks = model.blip.visual_encoder.blocks
    model.blip.visual_encoder.blocks = torch.nn.ModuleList([blocks[0]] * len(blocks))
    for layer in model.mlp.modules():
        if isinstance(layer, torch.nn.Linear):
            torch.nn.init.normal_(layer.weight, std=layer.in_features**-0.5)
    torch.save(model.state_dict(), folder / "ImageReward.pt")


def clip_flant5(folder, tower, shape=T5):
    torch.manual_seed(0)
    models = "t2v_metrics.models.vqascore_models"
    model_class = import_alone(
        f"{models}.clip_t5_model", skipping=("t2v_metrics", models)
    ).CLIPT5ForConditionalGeneration
    config = model_class.config_class(decoder_start_token_id=0, **shape)
    seen = transformers.CLIPVisionConfig.from_pretrained(tower).hidden_size
    vision = {"mm_vision_tower": str(tower), "mm_hidden_size": seen, "mm_vision_select_layer": -2}
    config.update(vision | {"mm_projector_type": "mlp2x_gelu"})
    model = model_class(config)
    model.config.mm_vision_tower = "openai/clip-vit-large-patch14-336"
    model.save_pretrained(folder, safe_serialization=False)


def main(root):
    assets = root / "assets"
    assets.mkdir(exist_ok=True)
    inception(assets / "inception.pth")
    torch.manual_seed(0)
    torch.save(
        {f"features.{k}": v for k, v in torchvision.models.alexnet().features.state_dict().items()},
        assets / "alexnet.pth",
    )
    for seed, name in enumerate(("clip-l14", "clip-b32", "clip-b16", "clip-l14-336")):
        clip(assets / name, seed)
    # As many features as Inception has, for almost no work.
    clip(root / "clip-wide", 0, size=32, width=2048)
    bert = ["vocab.txt", "tokenizer_config.json"]
    download("google-bert/bert-base-uncased", "86b5e0934494bd15c9632b12f734a8a67f723594", bert, root / "bert")
    image_reward(assets / "image-reward", root / "bert")
    t5 = ["spiece.model", "tokenizer_config.json", "special_tokens_map.json"]
    download("google/flan-t5-small", "0fc9ddf78a1e988dac52e2dac162b0ede4fd74ab", t5, assets / "flan-t5-xl-tokenizer")
    clip_flant5(assets / "clip-flant5-xl", assets / "clip-l14-336")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
