"""`runner.run`: from a task and a model to a run folder."""

import json
import shutil
from collections.abc import Iterator
from contextlib import closing
from itertools import product
from pathlib import Path
from typing import Any

from runner.catalog import load_task
from runner.contract.files import write_whole
from runner.contract.stages import BATCHES_NAME, IMAGES_NAME
from runner.digests import digest_json
from runner.progress import say
from runner.report import SOURCES_NAME, add_report
from runner.results import DroppedSample, Evaluation
from runner.results.folder import RunFolder, folder_for
from runner.running.generation import Generated, Generation
from runner.running.job import Job
from runner.running.jobs import new_job
from runner.running.published import published_rows
from runner.sets.model import ImageSet
from runner.sets.runs import REFERENCE_NAME
from runner.store import Store, require_space

UNWANTED_NAME = ".unwanted.json"


def run(task: str | Path, *, output: str | Path | None = None, **options: Any) -> Evaluation:
    """Generate a task's samples and score them.

    Every option of `runner run` is a keyword, with `_` for `-`. Failures raise `runner.RunnerError`.
    """
    if load_task(str(task)).measures:
        from runner.running import self_measured

        return self_measured.run(str(task), output, options)
    with closing(Store()) as store:
        job = new_job(store, str(task), options)
        if output:
            RunFolder(Path(output)).check({"settings": job.settings})
        job.check_gpu_memory()
        job.provide()
        generation = Generation(job)
        plan = {"settings": job.settings, "generation": generation.plan(), "scoring": job.scoring_plan()}
        folder = folder_for(job.task.name, plan, output, fresh=job.session.setup.no_cache)
        with folder.claim(plan):
            if folder.is_finished:
                say(f"{folder.path} holds this run already; this is its result.")
                _wrap_up(folder, job.finished_images)
            else:
                _evaluate(job, generation, folder)
        return folder.result()


def _evaluate(job: Job, generation: Generation, folder: RunFolder) -> None:
    from runner.scoring.summary import summarise

    if job.finished_images is None:
        require_space(folder.path, generation.bytes_to_write(folder), "the images")
        job.scorer.rehearse(job.reference, folder.stage("rehearse"), job.options.get("size"))
    generated = generation.run(folder)
    reference = generated.reference or job.reference
    job.scorer.fit_reference_to(generated.outputs.resolved.get("size"))
    scored = job.scorer.measure(generated.images, reference, folder.stage("score"), **job.score_settings)
    evaluation, rows = summarise(job.scorer, scored, generated.images, reference)
    _add_generation(evaluation, job, generated)
    files = [] if job.finished_images else [str(sample.image) for sample in generated.images.samples]
    kept = files[: job.generating.keep_images]
    (folder.path / UNWANTED_NAME).unlink(missing_ok=True)
    if len(kept) < len(files):
        write_whole(folder.path / UNWANTED_NAME, json.dumps(files[len(kept) :]))
    folder.finish(evaluation, _with_images(rows, kept))
    _wrap_up(folder, generated.images if len(kept) < generated.images.count else None)


def _wrap_up(folder: RunFolder, images: ImageSet | None) -> None:
    """What follows the result. Where it is cut short, the same command does the rest."""
    # Before any image goes, so that the report shows the best and worst of them all.
    add_report(folder.path, images)
    if (unwanted := folder.path / UNWANTED_NAME).exists():
        (folder.path / SOURCES_NAME).unlink(missing_ok=True)
        for name, place in product(json.loads(unwanted.read_bytes()), (IMAGES_NAME, REFERENCE_NAME)):
            if ".." not in Path(name).parts and not Path(name).is_absolute():
                (folder.path / place / name).unlink(missing_ok=True)
        unwanted.unlink()
    for subfolder in ("", REFERENCE_NAME):
        shutil.rmtree(folder.stage("generate") / subfolder / BATCHES_NAME, ignore_errors=True)


def _with_images(rows: Iterator[dict[str, Any]], files: list[str]) -> Iterator[dict[str, Any]]:
    for index, row in enumerate(rows):
        yield row | {"image": f"{IMAGES_NAME}/{files[index]}" if index < len(files) else None}


def _add_generation(evaluation: Evaluation, job: Job, generated: Generated) -> None:
    outputs, counts = generated.outputs, evaluation.counts
    evaluation.task = job.task.name
    evaluation.protocol["samples"] = job.describe_samples()
    counts.requested = len(job.samples)
    if generated.provenance:
        evaluation.protocol["sampler"] = outputs.resolved | {"image_format": job.image_format}
        evaluation.subject = {role: asset.describe() for role, asset in job.model.assets(job.session).items()}
        evaluation.provenance["stages"] = {"generate": generated.provenance} | evaluation.provenance["stages"]
        evaluation.subject["images"] = {"digest": generated.images.digest}
    if generated.reference and evaluation.protocol["reference"]:
        # It is the subject's own output, so its settings say what it is on any device.
        evaluation.protocol["reference"] = {"generated_with": job.reference_options}
    job.annotate(evaluation)
    evaluation.protocol_hash = digest_json(evaluation.protocol)
    counts.dropped += [DroppedSample(id=drop.id, reason=drop.reason) for drop in outputs.dropped]
    counts.flagged = outputs.marks.get("flagged")
    if "truncated" in outputs.marks:
        counts.truncated_prompts["generator"] = len(outputs.marks["truncated"])
    remarks = {
        "{} samples were left out because the model gave NaN or infinity.": outputs.dropped,
        "The safety checker replaced {} images with black frames, which were scored.": counts.flagged,
        "The generator read only the start of {} long prompts.": outputs.marks.get("truncated"),
    }
    evaluation.warnings += [text.format(len(found)) for text, found in remarks.items() if found]
    evaluation.published = published_rows(job, outputs.resolved, evaluation)
