"""Shards as processes or containers on this machine."""

import os
from collections.abc import Sequence
from dataclasses import fields
from functools import cached_property, partial
from itertools import cycle, islice

from runner.backends.base import Backend
from runner.contract.errors import InputError, ResourceError
from runner.execution import Answers, Assignment, Executor, Show, perform, side_by_side
from runner.hardware import Hardware, choose_device, list_gpus
from runner.options import Spreading, flag_name, flag_of


class Here(Executor):
    def __init__(self, backend: Backend, device: str, options: Spreading) -> None:
        self._backend, self._device, self._options = backend, device, options
        # Otherwise the work would start on a login node. A variable may be set for good, and asks for nothing.
        for field in (field for field in fields(options) if field.name.startswith("slurm_")):
            if getattr(options, field.name) not in (field.default, os.environ.get(flag_of(field.type).variable or "")):
                raise InputError(f"{flag_name(field.name)} applies to Slurm's jobs.", "Pass --executor slurm too.")

    @cached_property
    def devices(self) -> list[Hardware]:
        """With more shards than GPUs, those of one GPU take turns."""
        options = self._options
        if options.gpus:
            found = _named_gpus(options.gpus, self._device)
        else:
            found = [choose_device(self._device, apple_gpu_reachable=self._backend.name == "local")]
            if (options.shards or 1) > 1 and found[0].kind == "cuda" and ":" not in self._device:
                found = [gpu for gpu in list_gpus() if gpu.name == found[0].name]
        return list(islice(cycle(found), options.shards or len(found)))

    def execute(self, assignments: Sequence[Assignment], show: Show) -> Answers:
        return side_by_side([partial(perform, self._backend, assignment) for assignment in assignments], show)


def _named_gpus(text: str, device: str) -> list[Hardware]:
    if device not in ("auto", "cuda"):
        raise InputError(f"--gpus and --device {device} both choose the device.", "Leave one out.")
    numbers = [] if text.strip().lower() == "all" else text.replace(",", " ").split() or [""]
    if not all(map(str.isdecimal, numbers)) or len(set(map(int, numbers))) < len(numbers):
        raise InputError(f"--gpus {text!r} is not understood.", "Give all, or different numbers such as 0,1.")
    gpus = list_gpus()
    if max(map(int, numbers), default=0) >= len(gpus):
        raise ResourceError(
            f"--gpus {text} was asked for, but this machine shows {len(gpus)} NVIDIA GPUs, numbered from 0.",
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES. For a number of GPUs rather than their names, use --shards.",
        )
    chosen = [gpus[int(number)] for number in numbers] or gpus
    if len(kinds := sorted({gpu.name for gpu in chosen})) > 1:
        raise InputError(
            f"These GPUs are of several kinds ({', '.join(kinds)}), which give slightly different numbers.",
            "Name those of one kind, such as --gpus 0,1.",
        )
    return chosen
