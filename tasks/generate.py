"""The generate stage: fixed slices of the sample list through one generator, each under the guards."""

from contextlib import closing
from importlib import import_module
from typing import Any

from runner.contract.errors import IntegrityError, some_of
from runner.contract.samples import Sample
from runner.contract.stages import Dropped, GenerateOutputs, GenerateSettings
from tasks.data.decoding import is_blank
from tasks.data.writing import BatchRecord, Writer
from tasks.generators import Generator
from tasks.stage import Stage


def run(stage: Stage) -> dict[str, Any]:
    settings = GenerateSettings.model_validate(stage.request.settings)
    samples = stage.samples("samples")
    generator: Generator | None = None
    outputs = GenerateOutputs()
    with closing(Writer(stage.folder)) as writer:
        for index, start in enumerate(range(0, len(samples), settings.batch_size)):
            batch = samples[start : start + settings.batch_size]
            if (record := writer.finished(index)) is None:
                generator = generator or import_module(settings.generator).load(stage, settings)
                stage.progress("Generating", start, len(samples))
                record = _generate(generator, batch, index, writer)
            outputs.resolved = record.resolved
            outputs.dropped += record.dropped
            for mark, ids in record.marks.items():
                outputs.marks.setdefault(mark, []).extend(ids)
            _guard(outputs, settings, len(samples))
    return outputs.model_dump()


def _generate(generator: Generator, samples: list[Sample], index: int, writer: Writer) -> BatchRecord:
    batch = generator(samples)
    record = BatchRecord(resolved=generator.resolved, marks={mark: [] for mark in ("blank", *batch.marks)})
    images = {}
    for position, (sample, pixels) in enumerate(zip(samples, batch.images, strict=True)):
        if broken := [place for place, finite in batch.finite.items() if not finite[position]]:
            record.dropped.append(Dropped(id=sample.id, reason=f"non-finite {broken[0]}"))
            continue
        images[str(sample.image)] = pixels
        marks = [mark for mark, flags in batch.marks.items() if flags[position]]
        # A frame that the safety checker blanked is counted as flagged instead.
        for mark in marks + ["blank"] * ("flagged" not in marks and is_blank(pixels)):
            record.marks[mark].append(sample.id)
    writer.write(index, images, record)
    return record


def _guard(outputs: GenerateOutputs, settings: GenerateSettings, total: int) -> None:
    if len(outputs.dropped) > settings.max_nonfinite:
        raise IntegrityError(
            f"The model gave NaN or infinity for {some_of([f'{d.id} ({d.reason})' for d in outputs.dropped])}.",
            "Try another --dtype in a new folder. Or resume with --max-nonfinite N, which lists up to N such "
            "samples and goes on; finished batches are kept.",
        )
    if len(blank := outputs.marks["blank"]) > settings.max_blank * total:
        raise IntegrityError(
            f"{len(blank)} of {total} images are a single colour: {some_of(blank)}.",
            "The model or its precision is probably broken. If that is expected, resume with a higher --max-blank.",
        )
