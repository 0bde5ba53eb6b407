"""Feeding one extractor: batches, precision, and rows that are kept as each batch ends."""

from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager
from importlib import import_module
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from runner.contract.errors import IntegrityError, some_of
from runner.contract.stages import Extraction, ScoreSettings
from tasks.device import open_device
from tasks.extraction.extractor import Extractor, Item
from tasks.extraction.tables import Table
from tasks.stage import Stage

# Inception in float16 is about 4e-3 from float32, and moves FID by less than 0.1%.
PROBE_TOLERANCE = 6e-3
GPU_BATCHES_IN_FLIGHT = 2
PRECISIONS = ("float32", "float16", "bfloat16")


class Launched(NamedTuple):
    keys: Sequence[bytes]
    ids: list[str]
    values: torch.Tensor
    truncated: list[bool]
    copied: "torch.cuda.Event | None"


class Feeder:
    def __init__(self, stage: Stage, name: str, spec: Extraction, settings: ScoreSettings, table: Table) -> None:
        self._name, self._table, self._device = name, table, open_device(stage)
        self.extractor: Extractor = stage.keep(
            spec.model_dump_json(), lambda: import_module(spec.entry).load(stage, spec, self._device)
        )
        on_gpu = self._device.type != "cpu"
        self._size = settings.batch_size or (self.extractor.gpu_batch if on_gpu else self.extractor.cpu_batch)
        self._byte_limit = self.extractor.batch_bytes if on_gpu else self.extractor.batch_bytes // 8
        may_try = self._device.type == "cuda" and settings.precision == "auto" and self.extractor.may_use_half
        self._half = may_try and agrees_in(torch.float16, self.extractor)
        self._precision = PRECISIONS.index(self.extractor.fixed_precision or PRECISIONS[self._half])
        self._waiting: list[tuple[bytes, Item]] = []
        self._waiting_bytes = 0
        self._in_flight: deque[Launched] = deque()

    def feed(self, key: bytes, item: Item) -> None:
        self._waiting.append((key, item))
        self._waiting_bytes += sum(image.nbytes for image in item.images)
        if len(self._waiting) >= self._size or self._waiting_bytes >= self._byte_limit:
            self.close_batch()

    def finish(self) -> None:
        self.close_batch()
        self._collect(leaving=0)
        self._table.save()

    def close_batch(self) -> None:
        waiting, self._waiting, self._waiting_bytes = self._waiting, [], 0
        while waiting:
            keys, items = zip(*waiting[: self._size], strict=True)
            try:
                with _autocast(self._device, torch.float16 if self._half else None):
                    values = self.extractor(items).float().reshape(len(items), -1)
            except torch.OutOfMemoryError:
                if len(items) == 1:
                    raise
                self._size = len(items) // 2  # A row does not depend on its batch.
                continue
            # Waiting for the copy now would leave the GPU idle while the next batch is put together.
            copied = torch.cuda.Event() if self._device.type == "cuda" else None
            values = values.to("cpu", non_blocking=copied is not None)
            if copied is not None:
                copied.record()
            truncated = self.extractor.truncated([item.prompt for item in items])
            self._in_flight.append(Launched(keys, [item.id for item in items], values, truncated, copied))
            self._collect(leaving=0 if copied is None else GPU_BATCHES_IN_FLIGHT)
            waiting = waiting[len(items) :]

    def _collect(self, leaving: int) -> None:
        while len(self._in_flight) > leaving:
            batch = self._in_flight.popleft()
            if batch.copied is not None:
                batch.copied.synchronize()
            values = batch.values.numpy().copy()
            if broken := [batch.ids[row] for row in np.flatnonzero(~np.isfinite(values).all(1))]:
                raise IntegrityError(
                    f"{self._name} gave NaN or infinity for {some_of(broken)}.",
                    "Check its weights, and try --precision exact.",
                )
            precision = np.full(len(values), self._precision, np.uint8)
            self._table.add(
                batch.keys, {"values": values, "truncated": np.array(batch.truncated), "precision": precision}
            )


def agrees_in(dtype: torch.dtype, extractor: Extractor) -> bool:
    """Whether a fixed probe gives nearly the same rows in `dtype` as in float32."""
    random = np.random.default_rng(0)
    pictures = [
        np.asarray(Image.fromarray(random.integers(0, 256, (side, side, 3), np.uint8)).resize((256, 256)))
        for side in (4, 8, 16, 32, 64, 128)
    ]
    views = [extractor.view(picture) for picture in pictures]
    count = {"prompt": 0, "pair": 2}.get(extractor.spec.reads, 1)
    items = [Item("probe", (views[i], views[i - 1])[:count], f"a photo of {i} red boats") for i in range(len(views))]
    exact = extractor(items).float()
    with _autocast(extractor.device, dtype):
        reduced = extractor(items).float()
    return bool((reduced - exact).norm() <= PROBE_TOLERANCE * exact.norm())


def _autocast(device: torch.device, dtype: torch.dtype | None) -> AbstractContextManager[object]:
    return torch.autocast(device.type, dtype, enabled=dtype is not None)
