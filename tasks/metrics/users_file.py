"""A user's Python file with `score(samples, context)`. docs/extending.md describes it."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from runner.contract.errors import InputError, some_of
from runner.contract.stages import Extraction
from tasks.data.decoding import Pixels
from tasks.extraction.extractor import Extractor, Item
from tasks.stage import Stage
from tasks.users_code import Context, call_with, file_or_folder, import_file


class Shown:
    """What the file declared that it reads, and no more: scores are cached by that content."""

    def __init__(self, item: Item, reads: str) -> None:
        # Copies, since other metrics read the same pixels.
        self.image: Pixels = item.images[0].copy()
        if reads == "pair":
            self.reference: Pixels = item.images[1].copy()
        if reads == "image+prompt":
            self.prompt = item.prompt

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f'a sample has no {name}. It has `image`; with reads = "image+prompt" in the script block also '
            '`prompt`, and with reads = "pair" also `reference`'
        )


class UsersMetric(Extractor):
    may_use_half = False

    def __init__(self, stage: Stage, spec: Extraction, device: torch.device) -> None:
        super().__init__(stage, spec, device)
        assets, self._file = dict(spec.assets), spec.options["file"]
        folder = stage.asset(assets.pop(self._file)).absolute()
        self._score = import_file(folder / self._file, "score", kind="metric").score
        paths = {role: file_or_folder(stage.asset(name)) for role, name in assets.items()}
        self._context = Context(stage.request.device, folder, paths, {})

    def __call__(self, items: Sequence[Item]) -> torch.Tensor:
        returned = call_with(self._score, [Shown(item, self.spec.reads) for item in items], self._context, "metric")
        scores = np.array([_as_number(value) for value in returned])
        if wrong := [item.id for item, score in zip(items, scores, strict=True) if not np.isfinite(score)]:
            raise InputError(f"{self._file} gave no finite number for {some_of(wrong)}.", "Return one for each sample.")
        return torch.from_numpy(scores)


def _as_number(value: Any) -> float:
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        return float("nan")


load = UsersMetric
