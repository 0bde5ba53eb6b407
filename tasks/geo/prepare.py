"""The prepare stage: rasters to RGB files, in parallel. What rasterio cannot read is reported, and never retried."""

import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import rasterio

from runner.contract.errors import RunnerError
from runner.contract.files import atomic
from runner.contract.samples import Content, Sample
from runner.contract.stages import PREPARED_NAME, PrepareOutputs, PrepareSettings
from runner.digests import digest_file
from tasks.data.decoding import check_unchanged, read_bytes
from tasks.data.deep import check_size
from tasks.data.loading import available_cores
from tasks.geo import rules
from tasks.stage import Stage

# Not VRT and its like, which name other files. Files beside a raster are ignored: they are not in its digest.
DRIVERS = ["GTiff", "JPEG", "PNG"]
GDAL = {
    "GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR",
    "GDAL_PAM_ENABLED": "NO",
    "GDAL_ERROR_ON_LIBJPEG_WARNING": "TRUE",
    "GDAL_CACHEMAX": 64 << 20,
}
# Scenes above this take turns, so that memory does not grow with the number of processes.
LARGE_PIXELS = 40_000_000
CLOCK_SLACK_SECONDS = 2

_turn_for_large: AbstractContextManager[Any] = nullcontext()


def run(stage: Stage) -> dict[str, Any]:
    settings = PrepareSettings.model_validate(stage.request.settings)
    workers = settings.workers or available_cores()
    samples, outputs = stage.samples("rasters"), PrepareOutputs()
    work = partial(prepare_one, settings, stage.folder / PREPARED_NAME)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    pool = ProcessPoolExecutor(min(workers, len(samples)), context, _share_lock, (context.Lock(),))
    try:
        for done, (sample, error) in enumerate(zip(samples, pool.map(work, samples), strict=True)):
            stage.progress("Preparing rasters", done, len(samples))
            if error and sample.content:
                outputs.errors[sample.content.digest] = error
    finally:
        pool.shutdown(cancel_futures=True)
    return outputs.model_dump()


def _share_lock(lock: AbstractContextManager[Any]) -> None:
    global _turn_for_large
    _turn_for_large = lock


def prepare_one(settings: PrepareSettings, folder: Path, sample: Sample) -> str | None:
    assert sample.content
    warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
    with ExitStack() as stack:
        try:
            stack.enter_context(rasterio.Env(**GDAL))
            raster = _open(sample.content, settings.listed_after, stack)
            check_size(raster.width, raster.height)
            if raster.width * raster.height > LARGE_PIXELS:
                stack.enter_context(_turn_for_large)
            rule = (
                rules.flowsat(raster, settings.square) if settings.square else rules.general(raster, settings.decoding)
            )
        except RunnerError as error:
            raise type(error)(f"The image {sample.id} cannot be scored: {error.cause}", error.remedy) from None
        except (rasterio.errors.RasterioError, ValueError, TypeError) as error:
            said = str(error.__cause__ or error)
            return (
                "not a TIFF, JPEG or PNG file" if "not recognized" in said else said.replace(sample.content.file, "it")
            )
        picture, treatment = rule
        # PPM has no compression, so it is quick, and its digest is that of the pixels.
        with atomic(folder / f"{sample.content.digest}.{treatment}.ppm") as path:
            picture.save(path, "PPM") if picture else path.touch()
    return None


def _open(content: Content, listed_after: float, stack: ExitStack) -> Any:
    if content.size is None:
        # Hashing takes a fifth of the time, so it is repeated only for a file that may have changed since.
        if Path(content.file).stat().st_ctime > listed_after - CLOCK_SLACK_SECONDS:
            check_unchanged(content, digest_file(content.file))
        path = content.file
    else:
        path = stack.enter_context(rasterio.MemoryFile(read_bytes(content))).name
    return stack.enter_context(rasterio.io.DatasetReader(path, driver=DRIVERS))
