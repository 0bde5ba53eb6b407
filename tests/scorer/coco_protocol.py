"""PixelModel's four steps, directly on pytorch-fid and transformers, on the files in the working folder."""

import json
import runpy
import sys
from pathlib import Path

import numpy as np
import scipy.linalg
import torch
from PIL import Image
from pytorch_fid import fid_score
from transformers import CLIPModel, CLIPProcessor

from tests.scorer.peers import downloading

assets, captions = Path(sys.argv[1]), Path("captions.txt").read_text().splitlines()
real, generated = (
    [f"{kind}_{n:03d}.{suffix}" for n in range(len(captions))] for kind, suffix in (("real", "jpg"), ("gen", "png"))
)
torch.set_grad_enabled(False)

for index, name in enumerate(real):
    Image.open(f"{index}.jpg").convert("RGB").save(name, quality=90)

model = runpy.run_path("model.py")
for caption, name in zip(captions, generated, strict=True):
    image = model["forward"](model["load_model"]("model.png"), caption).numpy()
    Image.fromarray(np.floor(np.clip(255 * image, 0, 255)).astype(np.uint8)).save(name)

with downloading(assets / "inception.pth"):
    inception = fid_score.InceptionV3()
moments = [
    m
    for files in (real, generated)
    for m in fid_score.calculate_activation_statistics(files, inception, 1, num_workers=0)
]

clip, processor = (c.from_pretrained(assets / "clip-b32") for c in (CLIPModel, CLIPProcessor))
scores = []
for caption, name in zip(captions, generated, strict=True):
    output = clip(**processor(text=caption, images=Image.open(name), truncation=True, return_tensors="pt"))
    scores.append(max(0, 100 * torch.cosine_similarity(output.image_embeds, output.text_embeds).item()))

# Unlike pytorch-fid's own function, the protocol adds no epsilon. The root is taken in the span of the
# covariances, which leaves its trace alone and saves half a minute.
mean, covariance, other_mean, other = moments
span = np.linalg.eigh(covariance + other).eigenvectors[:, -2 * (len(captions) - 1) :]
root = scipy.linalg.sqrtm(span.T @ covariance @ other @ span)
fid = np.square(mean - other_mean).sum() + covariance.trace() + other.trace() - 2 * root.real.trace()
print(json.dumps({"fid": fid, "clip": np.mean(scores)}))
