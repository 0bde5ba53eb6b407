"""The stage of `runner run`: examples and their members in one batch, with each history encoded once."""

from collections.abc import Sequence
from typing import Any

import torch
from pydantic import TypeAdapter

from runner.contract.errors import InputError
from runner.contract.files import write_whole
from runner.contract.measurements import MeasuredSample, SelfMeasuredOutputs, SelfMeasuredSettings
from runner.contract.stages import BATCHES_NAME
from runner.digests import sample_seed
from tasks.sequences import Floats
from tasks.sequences.problem import Problem, draw_noise, solve
from tasks.stage import Stage

BATCH = TypeAdapter(list[MeasuredSample])
# On the CPU, so that the device does not change a sample's noise.
NOISE_DEVICE = torch.device("cpu")


def evaluate(family: type[Problem[Any]], stage: Stage) -> dict[str, Any]:
    settings = SelfMeasuredSettings.model_validate(stage.request.settings)
    problem = family(stage, settings.options, fused=True)
    # torch's fused encoder layer builds the whole masked score matrix; its plain one uses flash attention.
    torch.backends.mha.set_fastpath_enabled(False)
    if (count := settings.samples or problem.count) > problem.count:
        raise InputError(f"--samples is {count:,}, and the data has {problem.count:,} examples.", "Ask for fewer.")
    chosen = [position * problem.count // count for position in range(count)]
    samples: dict[str, MeasuredSample] = {}
    starts = range(0, count, settings.batch_size)
    starts = starts[settings.shard.index :: settings.shard.count] if settings.shard else starts
    for done, start in enumerate(starts):
        stage.progress("Measuring", done * settings.batch_size, min(len(starts) * settings.batch_size, count))
        record = stage.folder / BATCHES_NAME / f"{start}.json"
        try:
            batch = BATCH.validate_json(record.read_bytes())
        except (FileNotFoundError, ValueError):
            batch = _batch(problem, chosen[start : start + settings.batch_size], settings)
            write_whole(record, BATCH.dump_json(batch))
        for sample in batch:
            if samples.setdefault(sample.id, sample) is not sample:
                raise InputError(f"Two examples have the id {sample.id!r}.", "Give each series a name of its own.")
    outputs = SelfMeasuredOutputs(resolved=problem.resolved, samples=[*samples.values()], warnings=problem.warnings)
    return outputs.model_dump()


def _batch(problem: Problem[Any], indices: list[int], settings: SelfMeasuredSettings) -> list[MeasuredSample]:
    backbone, options = problem.backbone, settings.options

    def sample(histories: Floats, seeds: Sequence[Sequence[int]]) -> Floats:
        noise = torch.cat([draw_noise(seed, backbone.state_dim, NOISE_DEVICE) for own in seeds for seed in own])
        field = backbone.field(problem.on_device(histories), len(seeds[0]))
        states = solve(field, noise.to(backbone.device), options["time_grid"], options["solver"], options["steps"])
        return states.reshape(len(histories), -1, backbone.state_dim)

    windows = [problem.window(index) for index in indices]
    firsts = [sample_seed(settings.seed, window.id) for window in windows]
    scores = problem.measure(windows, [list(range(first, first + options["ensemble"])) for first in firsts], sample)
    return [
        MeasuredSample(id=window.id, seed=first, group=window.group, values=values)
        for window, first, values in zip(windows, firsts, scores, strict=True)
    ]
