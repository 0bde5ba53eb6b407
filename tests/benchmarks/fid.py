"""The whole FID command beside pytorch-fid and torch-fidelity, on the same stand-in weights."""

import json
import os
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from tests import inside
from tests.benchmarks.timing import DEVICE, ON_GPU, RUNNER, size, stand_in_inception, timed
from tests.pictures import picture

INPUTS = {"32 px PNG": (32, "png", 50_000), "512 px JPEG": (512, "jpg", 10_000), "512 px PNG": (512, "png", 10_000)}
# pytorch-fid passes SciPy an argument that 1.18 removed; the locked SciPy still has it.
PYTORCH_FID = ["-m", "pytorch_fid", "--device", DEVICE.kind]


def write_image(folder, side, suffix, salt, index):
    """With grain, so that the files are as large as photographs'."""
    grain = np.random.default_rng(index).integers(-6, 7, (side, side, 3))
    pixels = (np.asarray(picture(salt + index, side)) + grain).clip(0, 255).astype(np.uint8)
    Image.fromarray(pixels).save(folder / f"{index:06d}.{suffix}", quality=90, compress_level=1)


def two_folders(root, side, suffix, count):
    """New images each time, so that no cache can know them."""
    folders = [root / "a", root / "b"]
    with ProcessPoolExecutor() as pool:
        for folder in folders:
            folder.mkdir()
            write = partial(write_image, folder, side, suffix, int.from_bytes(os.urandom(6)))
            list(pool.map(write, range(count), chunksize=50))
    return folders


def last_number(text):
    return float(re.findall(r"\d+\.\d+(?:e-?\d+)?", text)[-1])


def compare(name, root, count):
    side, suffix, _ = INPUTS[name]
    first, second = two_folders(root, side, suffix, count)
    weights, python = stand_in_inception(), inside.python_of("scorer")
    (root / "hub/checkpoints").mkdir(parents=True)
    (root / "hub/checkpoints/pt_inception-2015-12-05-6726825d.pth").symlink_to(weights)
    peer = {"env": inside.variables("scorer") | {"TORCH_HOME": str(root)}}
    fidelity = ["-m", "torch_fidelity.fidelity", "--fid", "--json", "--no-cache", "--input1", first, "--input2", second]
    fidelity += ["--feature-extractor-weights-path", weights, *(["--gpu", "0"] if ON_GPU else ["--cpu"])]
    ours = [*RUNNER, "score", first, second, "--metrics=fid", "--json", f"--asset=inception={weights}"]

    seconds = {}
    seconds["runner"], printed = timed(ours)
    repeat, _ = timed(ours)
    seconds["torch-fidelity"], _ = timed([python, *fidelity], **peer)
    seconds["pytorch-fid"], theirs = timed([python, *PYTORCH_FID, first, second], **peer)
    gap = abs(json.loads(printed)["metrics"]["fid"]["value"] / last_number(theirs) - 1)
    ratio = min(seconds["torch-fidelity"], seconds["pytorch-fid"]) / seconds["runner"]
    print(f"2 × {count:,}, {name}: " + ", ".join(f"{tool} {time:.1f} s" for tool, time in seconds.items()))
    print(f"  {ratio:.2f}× the faster peer; FID within {gap:.0e} of pytorch-fid's;", end=" ")
    print(f"repeat {repeat:.2f} s ({seconds['runner'] / repeat:.0f}×)", flush=True)


def main():
    print(DEVICE.name)
    with tempfile.TemporaryDirectory() as folder:
        warm_up = two_folders(Path(folder), 32, "png", 2)
        timed([*RUNNER, "score", *warm_up, "--metrics=fid", f"--asset=inception={stand_in_inception()}"])
    for name, (_, _, on_gpu) in INPUTS.items():
        if os.environ.get("BENCH_INPUT", "") in name:
            with tempfile.TemporaryDirectory() as folder:
                compare(name, Path(folder), size("IMAGES", 100, on_gpu))
