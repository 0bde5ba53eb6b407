"""Saving generated images while the next batch runs, with a record of each finished batch for resuming."""

import io
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from PIL import Image

from runner.contract.files import write_whole
from runner.contract.samples import Sample
from runner.contract.stages import BATCHES_NAME, IMAGES_NAME, GenerateOutputs
from runner.digests import digest_bytes, digest_file, digest_json
from tasks.data.decoding import Pixels
from tasks.data.loading import available_cores

BATCHES_IN_FLIGHT = 2


class BatchRecord(GenerateOutputs):
    digests: dict[str, str] = {}


class Writer:
    def __init__(self, folder: Path) -> None:
        self._images, self._records = folder / IMAGES_NAME, folder / BATCHES_NAME
        self._images.mkdir(exist_ok=True)
        self._encoders = ThreadPoolExecutor(min(available_cores(), 16))
        self._recorder = ThreadPoolExecutor(1)
        self._pending: deque[Future[None]] = deque()

    def finished(self, batch: list[Sample]) -> BatchRecord | None:
        """The batch's record, if an earlier attempt wrote it and its images are whole."""
        try:
            record = BatchRecord.model_validate_json(self._record_path(batch).read_bytes())
            whole = all(digest_file(self._images / name) == digest for name, digest in record.digests.items())
        except (OSError, ValueError):
            return None
        return record if whole else None

    def write(self, batch: list[Sample], images: dict[str, Pixels], record: BatchRecord) -> None:
        while len(self._pending) >= BATCHES_IN_FLIGHT:
            self._pending.popleft().result()
        saving = {name: self._encoders.submit(self._save, name, pixels) for name, pixels in images.items()}
        self._pending.append(self._recorder.submit(self._record, batch, saving, record))

    def close(self) -> None:
        self._recorder.shutdown()
        self._encoders.shutdown()
        for future in self._pending:
            future.result()

    def _save(self, name: str, pixels: Pixels) -> str:
        encoded = io.BytesIO()
        if name.endswith(".jpg"):
            Image.fromarray(pixels).save(encoded, "JPEG")
        else:
            Image.fromarray(pixels).save(encoded, "PNG", compress_level=3)
        write_whole(self._images / name, encoded.getvalue())
        return digest_bytes(encoded.getvalue())

    def _record(self, batch: list[Sample], saving: dict[str, Future[str]], record: BatchRecord) -> None:
        digests = {name: future.result() for name, future in saving.items()}
        write_whole(self._record_path(batch), record.model_copy(update={"digests": digests}).model_dump_json())

    def _record_path(self, batch: list[Sample]) -> Path:
        """Named by its samples, whichever shard has them."""
        return self._records / f"{digest_json([sample.id for sample in batch])[:24]}.json"
