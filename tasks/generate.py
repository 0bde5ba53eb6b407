"""The generate stage: fixed slices of the sample list through one generator, each under the guards."""

from contextlib import closing
from importlib import import_module
from typing import Any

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
        for start in range(0, len(samples), settings.batch_size):
            batch = samples[start : start + settings.batch_size]
            if (record := writer.finished(batch)) is None:
                generator = generator or import_module(settings.generator).load(stage, settings)
                stage.progress("Generating", start, len(samples))
                record = _generate(generator, batch, writer)
            outputs.add(record)
            outputs.guard(settings, settings.total or len(samples))
    return outputs.model_dump()


def _generate(generator: Generator, samples: list[Sample], writer: Writer) -> BatchRecord:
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
    writer.write(samples, images, record)
    return record
