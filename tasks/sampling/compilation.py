"""torch.compile, with its artifacts kept in the cache so that only a first run pays for it."""

from collections.abc import Callable
from dataclasses import replace

import torch

from runner.contract.samples import Sample
from runner.contract.stages import GenerateSettings
from runner.digests import digest_json
from tasks.generators import Batch, Generator
from tasks.stage import Stage

GROUP = "compiled"


class Compiled:
    """A generator whose networks are compiled. Every batch has the same size, so they compile once."""

    def __init__(self, stage: Stage, settings: GenerateSettings, inner: Generator, compile: Callable[[], None]) -> None:
        self._stage, self._inner, self._size = stage, inner, settings.batch_size
        self.resolved = inner.resolved
        shapes = {key: inner.resolved.get(key) for key in ("generator", "size", "dtype")}
        self._name = digest_json([stage.request.assets["model"].digest, shapes, self._size])[:32]
        kept = stage.cache.load(GROUP, self._name)
        self._is_cached = bool(kept and torch.compiler.load_cache_artifacts(kept))
        compile()

    def __call__(self, samples: list[Sample]) -> Batch:
        batch = self._inner(samples + samples[-1:] * (self._size - len(samples)))
        if not self._is_cached and (artifacts := torch.compiler.save_cache_artifacts()):
            self._stage.cache.save(GROUP, self._name, artifacts[0])
            self._is_cached = True
        return replace(batch, images=batch.images[: len(samples)])
