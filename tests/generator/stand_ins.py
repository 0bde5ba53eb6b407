"""Small stand-ins for SANA, SD1.5 and FlowSat: the real classes and layout, with seeded random weights."""

import sys
import zlib
from pathlib import Path

import diffusers
import numpy as np
import torch
import transformers
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
from tokenizers.pre_tokenizers import ByteLevel

SANA_SCHEDULER = {"use_flow_sigmas": True, "flow_shift": 3.0, "prediction_type": "flow_prediction"}
SD15_SCHEDULER = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}


def gemma_tokenizer():
    pieces = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    return transformers.GemmaTokenizer(vocab={p: i for i, p in enumerate(pieces)}, merges=[], add_bos_token=True)


def clip_tokenizer():
    letters = sorted(ByteLevel.alphabet())
    pieces = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    return transformers.CLIPTokenizer(vocab={p: i for i, p in enumerate(pieces)}, merges=[], model_max_length=77)


def sana(stages=3, **changes):
    torch.manual_seed(0)
    tokenizer = gemma_tokenizer()
    text = transformers.Gemma2Config(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=16,
        initializer_range=0.2,
    )
    blocks = ("ResBlock",) * (stages - 1) + ("EfficientViTBlock",)
    coder = {"block_types": blocks, "block_out_channels": (16,) * stages, "layers_per_block": (1,) * stages}
    coder["qkv_multiscales"] = ((),) * (stages - 1) + ((5,),)
    vae = diffusers.AutoencoderDC(
        latent_channels=4,
        attention_head_dim=8,
        scaling_factor=0.41407,
        upsample_block_type="interpolate",
        downsample_block_type="Conv",
        **{f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in coder.items()},
    )
    shape = {"in_channels": 4, "out_channels": 4, "sample_size": 8, "caption_channels": 32, "num_layers": 2}
    heads = {"num_attention_heads": 4, "attention_head_dim": 8, "num_cross_attention_heads": 2}
    transformer = diffusers.SanaTransformer2DModel(
        cross_attention_head_dim=16, cross_attention_dim=32, **(shape | heads | changes)
    )
    scheduler = diffusers.DPMSolverMultistepScheduler(**SANA_SCHEDULER)
    return diffusers.SanaPipeline(tokenizer, transformers.Gemma2Model(text), vae, transformer, scheduler)


def sd15():
    """Its safety checker flags every image."""
    torch.manual_seed(0)
    tokenizer = clip_tokenizer()
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = transformers.CLIPTextConfig(
        vocab_size=len(tokenizer), bos_token_id=tokenizer.bos_token_id, eos_token_id=tokenizer.eos_token_id, **tower
    )
    unet = diffusers.UNet2DConditionModel(
        sample_size=16,
        block_out_channels=(32, 32),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=32,
    )
    vae = diffusers.AutoencoderKL(
        block_out_channels=(32, 32),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
    )
    vision = tower | {"image_size": 32, "patch_size": 16}
    checker = StableDiffusionSafetyChecker(transformers.CLIPConfig(vision_config=vision, projection_dim=8))
    checker.concept_embeds_weights.data.fill_(-1)
    processor = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    scheduler = diffusers.PNDMScheduler(skip_prk_steps=True, **SD15_SCHEDULER)
    encoder = transformers.CLIPTextModel(text)
    return diffusers.StableDiffusionPipeline(vae, encoder, tokenizer, unet, scheduler, checker, processor)


def drawn(key, shape):
    """Values that depend on nothing but the key, so that stored vectors outlive changes in the libraries."""
    values = np.random.RandomState(zlib.crc32(key.encode())).standard_normal(shape)
    scale = np.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.1
    return torch.tensor(scale * values + (key.endswith("weight") and len(shape) == 1), dtype=torch.float32)


def flowsat(folder):
    """A SANA that compresses 32 times, as the real one does, and a checkpoint under FlowSat's published keys."""
    base, width = sana(stages=6), 32
    for network in (base.text_encoder, base.vae):
        network.load_state_dict({key: drawn(key, value.shape) for key, value in network.state_dict().items()})
    base.vae.decoder.conv_out.weight.data /= 3
    base.save_pretrained(folder / "base")
    shapes = {
        f"transformer.{key.replace('time_embed.linear', 'time_embed.linear.linear')}": value.shape
        for key, value in base.transformer.state_dict().items()
    }
    layers = {
        f"external_metadata_encoder.projection.{n}": s for n, s in ((0, (512, 360)), (3, (512, 512)), (6, (width, 512)))
    }
    layers |= {f"metadata_embed.layers.{i}.{n}": (width, size) for i in range(7) for n, size in ((0, 256), (2, width))}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    shapes["metadata_mod.weight"] = (6 * width, width)
    (folder / "checkpoint").mkdir(exist_ok=True)
    torch.save({key: drawn(key, shape) for key, shape in shapes.items()}, folder / "checkpoint" / "model_0.pt")


if __name__ == "__main__":
    sana().save_pretrained(Path(sys.argv[1], "sana"))
    flowsat(Path(sys.argv[1], "flowsat"))
    sd15().save_pretrained(Path(sys.argv[1], "sd15"))
