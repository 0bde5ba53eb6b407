import io
import sys
import tempfile
import time
from pathlib import Path

from runner.contract.messages import MountedAsset, Request
from runner.contract.samples import Sample
from runner.contract.stages import GenerateSettings
from tasks.generators import rfpp
from tasks.stage import Stage
from tests.genode import image_models

STEPS = 2


def images_per_second(stage, count, batch, precision):
    options = {"network": "cifar10_ve_aug.json", "steps": STEPS}
    generator = rfpp.load(stage, GenerateSettings(generator="", batch_size=batch, options=options, precision=precision))
    samples = [Sample(str(index), seed=index) for index in range(batch)]
    generator(samples)
    started = time.perf_counter()
    for _ in range(count // batch):
        generator(samples)
    return count / (time.perf_counter() - started)


def main(checkout, device, batch):
    with tempfile.TemporaryDirectory() as name:
        (weights := Path(name, "model")).mkdir()
        Path(name, "rfpp").symlink_to(Path(checkout).absolute())
        image_models.native(Path(name), weights, "cifar10")
        assets = {role: MountedAsset(folder=str(f), digest="") for role, f in (("model", weights), ("base", checkout))}
        stage = Stage(Request(entry="", device=device, assets=assets), Path(name), io.StringIO(), {})
        single, batched = images_per_second(stage, batch, 1, "exact"), images_per_second(stage, batch, batch, "auto")
    print(f"{STEPS} steps on {device}: {single:.2f} images/s singly, {batched:.2f} in batches of {batch}")
    print(f"{batched / single:.1f}×")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
