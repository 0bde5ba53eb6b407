"""A SANA report beside GenODE's loop, which starts its scorers anew for every image. Both use the same stand-ins.

BENCH_ANCHORS is the report's size. The reloading loop does the same work for each image, so it runs for
BENCH_RELOADS of them, and their mean is scaled to the report.
"""

import statistics
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import runner
from runner.backends.worker import Worker
from runner.genode.bench import Trial
from runner.genode.configs import ReportConfig
from runner.genode.evaluator import Evaluator
from runner.options import Setup, take
from tests import inside
from tests.benchmarks.timing import DEVICE, RUNNER, size, timed
from tests.genode.image_study import text_study


def reloading_seconds(config, output, options, count):
    """For each image: generate it, start the scorers, fingerprint them, score, and fingerprint them again."""
    ask, seconds = Worker.ask, []

    def ask_and_end(worker, request, folder):
        result = ask(worker, request, folder)
        if request.settings["runtime"].endswith("text_scores"):
            worker._stop()
        return result

    with Evaluator(ReportConfig.read(config, output), take(Setup, dict(options))) as bench:
        bench.open()
        with patch.object(Worker, "ask", ask_and_end):
            bench.runtime.obstacle(anchor := bench.anchors[0])  # Loads the generator, which GenODE keeps too.
            for index in range(count):
                measurement = bench.prepare(anchor, bench.cases[0], f"image-{index}")
                started = time.perf_counter()
                bench.run([Trial(measurement, bench.contexts[anchor["context_id"]], anchor["metrics"])])
                seconds.append(time.perf_counter() - started)
    return seconds


def main():
    anchors, scorers = size("ANCHORS", 100, 100), inside.stand_ins("scorer") / "assets"
    assets = [f"{name}={scorers / name}" for name in ("clip-flant5-xl", "flan-t5-xl-tokenizer", "clip-l14-336")]
    options = {"backend": "local", "device": DEVICE.kind, "asset": assets}
    with tempfile.TemporaryDirectory() as name:
        folder, model = Path(name), inside.stand_ins("generator") / "sana"
        study = text_study(folder, "sana", model, scorers / "image-reward", contexts=anchors + 1)
        study.requests = [request for request in study.requests if request["split"] == "validation"]
        config = runner.collect(study.write(), plan=folder / "plan.json", again=True, **options)["report_config"]
        flags = ["--backend=local", f"--device={DEVICE.kind}", *(f"--asset={asset}" for asset in assets)]
        ours, _ = timed([*RUNNER, "measure", config, "--clock=late_p_2", *flags])
        each = reloading_seconds(config, folder / "reloading", options, size("RELOADS", 4, 4))
        stages = folder / "collected/report/stages"
        stamps = [(stages / name).stat().st_mtime for name in ("1/request.json", "score-4/result.json")]
    theirs = 2 * anchors * statistics.mean(each)
    print(f"{anchors} anchors, {2 * anchors} images, on {DEVICE.name}: runner {ours:.0f} s, the whole process")
    print(f"With the models loaded: {(stamps[1] - stamps[0]) / (2 * anchors):.2f} s an image")
    print(f"Reloading: {', '.join(f'{s:.1f}' for s in each)} s an image, so {theirs:.0f} s. {theirs / ours:.1f}×")
