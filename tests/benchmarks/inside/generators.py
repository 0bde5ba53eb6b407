"""Images a second from prompt to bytes. A GPU runs 20 steps and several batch sizes, compiled too.

A CPU runs one image of 256 px, with one of Gemma's 26 layers: enough to check the script and the trend.
"""

import os
import sys
import time

import diffusers
import torch
import transformers

from runner.contract.samples import Sample
from tasks.generators.diffusion import lay_out
from tasks.generators.sana import FastSana
from tasks.generators.stock_pipeline import StockPipeline
from tests.generator import stand_ins

DEVICE = torch.device(sys.argv[1])
ON_GPU = DEVICE.type == "cuda"
STEPS, SIZE, BATCHES = (20, 512, (8, 16, 32)) if ON_GPU else (4, 256, (1,))
PROMPT = "a fox on a log"


class WordPieces:
    """The stand-in tokenizer gives a token for each byte. Real ones give about one for every four."""

    def __init__(self, tokenizer):
        self.tokenizer, self.pad_token_id = tokenizer, tokenizer.pad_token_id

    def __call__(self, texts, **options):
        return self.tokenizer([self._shortened(text) for text in texts], **options)

    def encode(self, text):
        return self.tokenizer.encode(self._shortened(text))

    def _shortened(self, text):
        return "x" * (len(text) // 5)


def sana():
    text = transformers.Gemma2Config(
        num_hidden_layers=26 if ON_GPU else 1, vocab_size=1000, attn_implementation="eager"
    )
    blocks = ("ResBlock",) * 3 + ("EfficientViTBlock",) * 3
    vae = diffusers.AutoencoderDC(
        encoder_layers_per_block=(1,) * 6,
        decoder_block_types=blocks,
        upsample_block_type="interpolate",
        downsample_block_type="Conv",
    )
    heads = {"num_attention_heads": 36, "num_cross_attention_heads": 16, "cross_attention_head_dim": 72}
    transformer = diffusers.SanaTransformer2DModel(num_layers=28, cross_attention_dim=1152, sample_size=16, **heads)
    scheduler = diffusers.DPMSolverMultistepScheduler(**stand_ins.SANA_SCHEDULER)
    pipeline = diffusers.SanaPipeline(
        stand_ins.gemma_tokenizer(), transformers.Gemma2Model(text), vae, transformer, scheduler
    )
    pipeline.__dict__["tokenizer"] = WordPieces(pipeline.tokenizer)
    return pipeline.to(DEVICE, torch.bfloat16 if ON_GPU else torch.float32)


def sd15():
    text = transformers.CLIPTextConfig(hidden_size=768, intermediate_size=3072, num_attention_heads=12)
    vae = diffusers.AutoencoderKL(
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
    )
    unet = diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
    scheduler = diffusers.PNDMScheduler(skip_prk_steps=True, **stand_ins.SD15_SCHEDULER)
    parts = vae, transformers.CLIPTextModel(text), stand_ins.clip_tokenizer(), unet, scheduler
    pipeline = diffusers.StableDiffusionPipeline(*parts, None, None, requires_safety_checker=False)
    return pipeline.to(DEVICE, torch.float16 if ON_GPU else torch.float32)


def best_rate(generate, batches=BATCHES):
    """Both sides end by copying the images to the CPU, which waits for the GPU."""
    rates = []
    for batch in batches:
        for _ in range(2 if ON_GPU else 1):
            started = time.perf_counter()
            generate(batch)
        rates.append(batch / (time.perf_counter() - started))
    return max(rates)


def compare(name, build, generator_class, **arguments):
    with torch.device(DEVICE):
        pipeline = build()
    pipeline.set_progress_bar_config(disable=True)
    denoiser = getattr(pipeline, "transformer", None) or pipeline.unet

    def stock(batch):
        pipeline([PROMPT * 4] * batch, num_inference_steps=STEPS, height=SIZE, width=SIZE, **arguments)

    def ours(batch):
        generator([Sample(str(index), PROMPT * 4, seed=index) for index in range(batch)])

    rates = {"stock": best_rate(stock)}
    if ON_GPU:
        denoiser.compile()
        pipeline.vae.decoder.compile()
        rates["stock, compiled"] = best_rate(stock, BATCHES[-1:])
        denoiser._compiled_call_impl = pipeline.vae.decoder._compiled_call_impl = None
    lay_out(getattr(pipeline, "unet", None), pipeline.vae)
    generator = generator_class(pipeline, {"steps": STEPS, "size": SIZE, "negative_prompt": ""}, DEVICE)
    rates["runner"] = best_rate(ours)
    if ON_GPU:
        generator.compile()
        rates["runner, compiled"] = best_rate(ours, BATCHES[-1:])
    for tool, rate in rates.items():
        print(
            f"{name}, {SIZE} px, {STEPS} steps, {tool}: {1000 / rate:.0f} ms an image, {rate / rates['stock']:.2f}×",
            flush=True,
        )


torch.set_grad_enabled(False)
if "sd15" not in os.environ.get("BENCH_INPUT", ""):
    compare("SANA 600M", sana, FastSana, use_resolution_binning=False)
if "sana" not in os.environ.get("BENCH_INPUT", ""):
    compare("SD1.5", sd15, StockPipeline)
