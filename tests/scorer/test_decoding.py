import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from runner.contract.errors import InputError, IntegrityError
from runner.contract.samples import Content
from runner.contract.stages import Decoding
from tasks.data import loading
from tasks.data.decoding import decode, read_bytes
from tasks.data.views import Cropped, Whole
from tests.pictures import picture, picture_folder
from tests.scorer.scoring import listed

RAMP = np.linspace(0, 65535, 256).round().astype(np.uint16).reshape(16, 16)
BYTES = np.arange(256).reshape(16, 16)


def decoded(data, **decoding):
    return decode(bytes(data), Content("", ""), Decoding(**decoding))


def saved(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    "data",
    [
        imagecodecs.png_encode(RAMP),
        imagecodecs.png_encode(np.dstack([RAMP] * 3)),
        tiff(RAMP),
        tiff(RAMP, byteorder=">"),
        tiff(~RAMP, photometric="miniswhite"),
        tiff(np.dstack([RAMP] * 3), photometric="rgb", compression="lzw"),
        tiff(np.stack([RAMP] * 3), photometric="rgb", planarconfig="separate"),
        saved(Image.fromarray(RAMP), "PPM"),
    ],
    ids=range(8),
)
def test_16_bits_are_scaled_and_never_clipped(data):
    pixels, conversions = decoded(data)
    assert (pixels == BYTES[..., None]).all()
    assert "16_bit" in conversions


@pytest.mark.parametrize("bands", [1, 3])
@pytest.mark.parametrize("encode", [imagecodecs.png_encode, tiff])
def test_deep_data_that_would_be_near_black_needs_a_stretch(bands, encode):
    data = encode(np.dstack([np.rint(BYTES / 255 * 3000).astype(np.uint16)] * bands).squeeze())
    with pytest.raises(InputError, match=r"(?s)0 to 3000.*--stretch.*--bands"):
        decoded(data)
    assert (decoded(data, stretch=(0, 3000))[0] == BYTES[..., None]).all()
    assert np.ptp(decoded(data, stretch="percentile")[0]) == 255


def test_floats_and_extra_bands_are_ambiguous():
    floats = (BYTES / 127.5 - 1).astype(np.float32)
    with pytest.raises(InputError, match="--stretch"):
        decoded(tiff(floats))
    assert (decoded(tiff(floats), stretch=(-1, 1))[0][..., 0] == BYTES).all()
    for count in (4, 6):
        bands = np.dstack([BYTES // (band + 1) for band in range(count)]).astype(np.uint8)
        data = tiff(bands, photometric="minisblack", planarconfig="contig")
        with pytest.raises(InputError, match="--bands"):
            decoded(data)
    layout = Content("", "", shape=bands.shape, dtype="u1")
    assert (decode(bands.tobytes(), layout, Decoding(bands=(3, 2, 1)))[0] == bands[..., [2, 1, 0]]).all()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", [3, 6, 8])
def test_exif_orientation_is_applied_once(format, orientation):
    upright, exif = picture(0, 48, 32), Image.Exif()
    exif[274] = orientation
    stored = upright.rotate({3: 180, 6: 90, 8: 270}[orientation], expand=True)
    pixels, _ = decoded(
        saved(stored, format, exif=exif, quality=100) if format != "TIFF" else saved(stored, format, exif=exif)
    )
    assert np.abs(pixels - np.asarray(upright, int)).mean() < 8


def test_alpha_goes_over_white_unless_the_older_tools_pixels_are_asked_for():
    data = saved(Image.new("RGBA", (4, 4), (0, 100, 0, 0)), "PNG")
    assert decoded(data)[0][0, 0].tolist() == [255, 255, 255]
    assert decoded(data)[1] == ["alpha"]
    assert decoded(data, rule="pillow")[0][0, 0].tolist() == [0, 100, 0]
    assert decoded(saved(picture(0).convert("RGBA"), "PNG"))[1] == []


@pytest.mark.parametrize(
    ("mode", "format", "name"), [("P", "GIF", "palette"), ("CMYK", "JPEG", "cmyk"), ("L", "BMP", "grey")]
)
def test_conversions_are_named(mode, format, name):
    data = saved(picture(0).convert(mode), format)
    pixels, conversions = decoded(data)
    assert conversions == [name]
    assert (pixels == np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))).all()


def test_an_animation_gives_its_first_frame():
    pixels, conversions = decoded(saved(picture(0), "PNG", save_all=True, append_images=[picture(1)]))
    assert conversions == ["first_frame"]
    assert (pixels == np.asarray(picture(0))).all()


def test_an_oversized_image_is_refused_from_its_header():
    with pytest.raises(ValueError, match="500 megapixels"):
        decoded(b"P6 30000 30000 255 ")


def test_every_public_file_gives_what_a_viewer_shows_or_names_its_cause(shared_files):
    files, refused = sorted((shared_files / "images").iterdir()), []
    for file in files:
        try:
            pixels, _ = decoded(file.read_bytes())
        except InputError as error:
            refused.append(file.name)
            assert "--stretch" in error.remedy
            continue
        image = ImageOps.exif_transpose(Image.open(file))
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)) if image.mode == "I;16" else image
        expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
        assert np.abs(pixels - np.asarray(expected, int)).max() <= 1, file.name
    assert len(files) > 30
    assert refused == ["16bit.cropped.tif"]


@given(st.integers(20, 90), st.integers(20, 90))
def test_crops_equal_torchvision_and_transformers(width, height):
    from torchvision import transforms
    from transformers import CLIPImageProcessor

    image = picture(0, width, height)
    bicubic = transforms.Resize(32, transforms.InterpolationMode.BICUBIC)
    assert (Cropped(32, 32, rounded=True)(np.asarray(image)) == transforms.CenterCrop(32)(bicubic(image))).all()
    theirs = CLIPImageProcessor(size=32, crop_size=32, do_rescale=False, do_normalize=False)(image).pixel_values[0]
    assert (Cropped(32, 32)(np.asarray(image)) == theirs.transpose(1, 2, 0)).all()


def test_a_file_that_changes_after_it_was_hashed_is_refused(tmp_path):
    [sample] = listed(picture_folder(tmp_path, [0]))
    picture_folder(tmp_path, [1])
    with pytest.raises(IntegrityError, match="changed"):
        read_bytes(sample.content)


def test_the_loader_keeps_the_order_when_large_images_cut_a_chunk_short(tmp_path):
    sides = [8] * 6 + [3000] * 4 + [8] * 20
    for index, side in enumerate(sides):
        Image.new("RGB", (side, side), (index, 0, 0)).save(tmp_path / f"{index:02d}.png", compress_level=1)
    jobs = [loading.Job(sample.id, sample.content, Decoding(), (Whole(),)) for sample in listed(tmp_path)]
    seen = [(len(item.views[0]), item.views[0][-1, -1, 0]) for item in loading.Loader(2).load(jobs)]
    assert seen == [(side, index) for index, side in enumerate(sides)]
