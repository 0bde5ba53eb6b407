# /// script
# dependencies = []
#
# [tool.runner.assets.weights]
# hub = "google/ddpm-cifar10-32"
# licence = "Apache-2.0"
# ///
"""Your own model: `runner run --task sana --model examples/my_model.py --steps 4 --samples 8`.

This one is small enough for a CPU, and ignores its prompts. Yours would read `sample.prompt`.
"""

from functools import cache
from typing import Any

import torch
from diffusers import DDIMPipeline


@cache
def load(context: Any) -> Any:
    return DDIMPipeline.from_pretrained(context.assets["weights"]).to(context.device)


def generate(samples: list[Any], context: Any) -> Any:
    """One image for each sample, in order. A sample has `id`, `prompt`, `seed` and `metadata`."""
    noise = [torch.Generator().manual_seed(sample.seed) for sample in samples]
    steps = context.options["steps"] or 20
    return load(context)(batch_size=len(samples), generator=noise, num_inference_steps=steps).images
