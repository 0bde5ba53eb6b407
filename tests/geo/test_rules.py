import hashlib
import time
import zipfile

import numpy as np
import pytest
import rasterio
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from rasterio.enums import ColorInterp

from runner.contract.errors import InputError, IntegrityError
from runner.contract.samples import Content, Sample
from runner.contract.stages import Decoding, PrepareSettings
from runner.digests import digest_file
from tasks.data.stretch import percentiles, to_bytes
from tasks.geo import prepare
from tests.flowsat import UPSTREAM
from tests.geo.stand_ins import scene, write_raster

pytestmark = pytest.mark.filterwarnings("ignore")
RAMP = np.arange(100, dtype=np.uint16).reshape(1, 10, 10)


def prepared(folder, path, content=None, **settings):
    """The picture and its treatment; or why the file is dropped."""
    sample = Sample(path.name, content=content or Content(str(path), digest_file(path)))
    if error := prepare.prepare_one(PrepareSettings(**settings), folder / "prepared", sample):
        return error
    [file] = (folder / "prepared").glob(f"{sample.content.digest}.*")
    pixels = np.asarray(Image.open(file)) if file.stat().st_size else None
    file.unlink()
    return pixels, file.name.split(".")[1]


def test_reference_pixels_equal_upstreams(stand_ins, tmp_path):
    treatments = set()
    for id, expected in UPSTREAM["pixels"].items():
        pixels, treatment = prepared(tmp_path, stand_ins / "test" / f"{id}.tif", square=64)
        assert hashlib.sha256(pixels.tobytes()).hexdigest()[:16] == expected, id
        treatments.add(treatment)
    assert treatments == {"8_bit", "unit_float", "stretch"}


@given(st.integers(1, 300), st.integers(1, 300), st.sampled_from([2, 300, 2048, 65536]), st.integers(0, 99))
def test_percentiles_and_bytes_are_numpys(height, width, top, seed):
    band = np.random.default_rng(seed).integers(0, top, (height, width)).astype(np.uint16)
    low, high = (np.percentile(band.astype(np.float32), share) for share in (2.0, 98.0))
    assert percentiles(band) == (low, high)
    expected = (np.clip((band.astype(np.float32) - low) / np.maximum(high - low, 1e-6), 0, 1) * 255).astype(np.uint8)
    assert (to_bytes(band, low, high, truncate=True) == expected).all()


@pytest.mark.parametrize(("dtype", "gap"), [(np.uint16, 65535), (np.float32, -3.4e38), (np.float32, np.nan)])
def test_nodata_and_nan_are_black_and_move_no_percentile(dtype, gap, tmp_path):
    padded = np.concatenate([RAMP.astype(dtype), np.full_like(RAMP, gap, dtype)], 2)
    nodata = None if np.isnan(gap) else float(dtype(gap))
    files = write_raster(tmp_path / "a.tif", RAMP), write_raster(tmp_path / "b.tif", padded, nodata=nodata)
    plain, gapped = (prepared(tmp_path, file, decoding=Decoding(stretch="percentile"))[0] for file in files)
    assert (gapped[:, :10] == plain).all() and not gapped[:, 10:].any()
    assert np.ptp(plain) == 255


def test_bands_follow_the_option_or_else_their_tags(tmp_path):
    bands = np.concatenate([RAMP, RAMP // 2, RAMP // 3, RAMP // 4])
    path, unit = write_raster(tmp_path / "a.tif", bands), {"stretch": (0, 255)}
    with pytest.raises(InputError, match="--bands"):
        prepared(tmp_path, path, decoding=Decoding(**unit))
    assert prepared(tmp_path, path, decoding=Decoding(bands=(4, 1, 2), **unit))[0][-1, -1].tolist() == [24, 99, 49]
    with rasterio.open(path, "r+") as raster:
        raster.colorinterp = [ColorInterp.blue, ColorInterp.green, ColorInterp.red, ColorInterp.undefined]
    assert prepared(tmp_path, path, decoding=Decoding(**unit))[0][-1, -1].tolist() == [33, 49, 99]


def test_an_ordinary_picture_is_left_to_the_scorers_decoder(tmp_path):
    path = write_raster(tmp_path / "a.tif", scene(1))
    assert prepared(tmp_path, path, decoding=Decoding(stretch="percentile")) == (None, "plain")


def test_what_rasterio_cannot_read_is_dropped_and_never_left_to_pillow(tmp_path):
    whole = write_raster(tmp_path / "whole.tif", scene(0))
    (tmp_path / "cut.tif").write_bytes(whole.read_bytes()[:9000])
    Image.new("RGB", (40, 40)).save(tmp_path / "gif.tif", "GIF")
    source = f"<SimpleSource><SourceFilename>{whole}</SourceFilename></SimpleSource>"
    band = f'<VRTRasterBand dataType="Byte" band="1">{source}</VRTRasterBand>'
    (tmp_path / "vrt.tif").write_text(f'<VRTDataset rasterXSize="9" rasterYSize="9">{band}</VRTDataset>')
    write_raster(tmp_path / "nan.tif", np.full((1, 4, 4), np.nan, np.float32))
    reasons = [prepared(tmp_path, tmp_path / f"{name}.tif", square=32) for name in ("cut", "gif", "vrt", "nan")]
    assert "failed" in reasons[0]
    assert reasons[1:] == ["not a TIFF, JPEG or PNG file"] * 2 + ["it holds NaN or infinity"]


def test_a_sample_that_misleads_moves_no_percentile():
    band = np.random.default_rng(0).normal(size=(99, 502)).astype(np.float32)
    band[:, 0], band[:, 251] = -9, 9
    assert percentiles(band) == tuple(np.percentile(band, share) for share in (2.0, 98.0))


def test_a_raster_that_changes_after_it_was_hashed_is_refused(tmp_path):
    path, listed = write_raster(tmp_path / "a.tif", RAMP), time.time()
    content = Content(str(path), digest_file(path))
    with pytest.raises(IntegrityError, match="changed"):
        prepared(tmp_path, write_raster(path, RAMP + 1), content, square=8, listed_after=listed)


def test_a_raster_inside_an_archive(tmp_path):
    path = write_raster(tmp_path / "a.tif", scene(0))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(path, "a.tif")
    member = Content(str(tmp_path / "a.zip"), digest_file(path), 30 + len("a.tif"), path.stat().st_size)
    assert (prepared(tmp_path, path, member, square=32)[0] == prepared(tmp_path, path, square=32)[0]).all()


def test_every_public_geotiff_gives_a_picture_or_a_named_refusal(shared_files, tmp_path):
    files = sorted((shared_files / "geotiff").iterdir())
    results = {
        f.name: prepared(
            tmp_path, f, decoding=Decoding(stretch="percentile", bands=(1, 2, 3) if "all-" in f.name else None)
        )
        for f in files
    }
    assert results.pop("all-nodata.tif") == "every pixel is nodata or NaN"
    assert "all but one value" in results.pop("RGBA.uint16.tif")
    assert len(results) == 8
    assert all(np.ptp(pixels) > 150 for pixels, _ in results.values())
