"""From deep or float bands to bytes. Arrays, 16-bit pictures and GeoTIFFs all come through here."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runner.contract.errors import InputError
from runner.contract.stages import Decoding

Band = NDArray[Any]
PERCENTILES = (2.0, 98.0)
# 16-bit data counts as near black when 99% of it lies in the lowest quarter of the range.
NEAR_BLACK = 16384
# Work on large bands goes block by block, which keeps it in the processor's cache.
BLOCK_VALUES = 1 << 17
SAMPLE_STRIDE = 251


def choose_bands(count: int, decoding: Decoding) -> tuple[int, ...]:
    """Numbered from 1."""
    if decoding.bands and count > 1:
        if max(decoding.bands) > count:
            raise InputError(f"it has {count} bands, so there is no band {max(decoding.bands)}.", "Correct --bands.")
        return decoding.bands
    if count not in (1, 3):
        raise InputError(
            f"it has {count} bands, and does not say which are red, green and blue.",
            "Pass --bands (such as 3,2,1), and for deep data --stretch percentile or --stretch LOW:HIGH.",
        )
    return tuple(range(1, count + 1))


def scaled_bands(bands: Band, decoding: Decoding, valid: NDArray[np.bool_] | None = None) -> Iterator[Band]:
    """Each band as bytes. Pixels that are not valid or not finite take no part, and come out black."""
    if bands.dtype.kind == "f":
        finite = np.asarray(np.isfinite(bands).all(0))
        valid = finite if valid is None else valid & finite
    if valid is not None and not valid.any():
        raise ValueError("every pixel is nodata or NaN")
    if bands.dtype == np.uint8:
        scaled = iter(bands)
    elif decoding.stretch == "percentile":
        limits = [percentiles(band, valid) for band in bands]
        if all(low == high for low, high in limits):
            raise ValueError("it is all but one value, so percentiles cannot stretch it; give --stretch LOW:HIGH")
        scaled = (to_bytes(band, *pair) for band, pair in zip(bands, limits, strict=True))
    else:
        low, high = decoding.stretch or _whole_range(bands, valid)
        scaled = (to_bytes(band, low, high) for band in bands)
    return scaled if valid is None else (band * valid for band in scaled)


def _whole_range(bands: Band, valid: NDArray[np.bool_] | None) -> tuple[float, float]:
    """Without a stretch, only 16-bit data that uses its range has a clear meaning."""
    values = bands if valid is None else bands[:, valid]
    if _is_16_bit(bands) and (not values.any() or np.count_nonzero(values >= NEAR_BLACK) > values.size / 100):
        return 0, 65535
    outcome = "would come out near black" if _is_16_bit(bands) else "has no agreed black and white"
    raise InputError(
        f"it holds {bands.dtype.name} from {values.min():g} to {values.max():g}, which {outcome}.",
        "Pass --stretch LOW:HIGH (such as 0:1, -1:1 or 0:4095) or --stretch percentile; --bands picks bands.",
    )


def percentiles(band: Band, valid: NDArray[np.bool_] | None = None) -> tuple[float, float]:
    """NumPy's 2nd and 98th percentiles of the band as float32."""
    values = band if valid is None else band[valid][:, None]
    sample = np.sort(values.flat[::SAMPLE_STRIDE])
    low, high = (_percentile(values, share, sample) for share in PERCENTILES)
    return low, high


def _percentile(values: Band, share: float, sample: Band) -> float:
    """Exact, from only the tail that holds it. The sample says where to cut, and a wrong cut is noticed."""
    position = (values.size - 1) * share / 100
    ranks, is_low = np.array([np.floor(position), np.ceil(position)], np.intp), share < 50
    cut = sample[len(sample) // 20 if is_low else -1 - len(sample) // 20]
    blocks = (values[rows] for rows in _blocks(values))
    tail = np.concatenate([block[block <= cut if is_low else block >= cut] for block in blocks])
    in_tail = ranks if is_low else ranks - (values.size - len(tail))
    if in_tail[0] >= 0 and in_tail[1] < len(tail):
        ranks = in_tail
    else:
        tail = values.flatten()
    tail.partition(ranks)
    return float(np.quantile(tail[ranks].astype(np.float32), float(position % 1)))


def to_bytes(band: Band, low: float, high: float, *, truncate: bool = False) -> NDArray[np.uint8]:
    """255 × clip((x − low) / (high − low), 0, 1) in float32, rounded or truncated."""
    span = max(np.float32(high) - np.float32(low), np.float32(1e-6))
    scaled = np.empty(band.shape, np.uint8)
    for rows in _blocks(band):
        with np.errstate(over="ignore", invalid="ignore"):
            values = band[rows].astype(np.float32)
            values -= np.float32(low)
            values /= span
            values.clip(0, 1, out=values)
            values *= 255
            scaled[rows] = values if truncate else np.rint(values, out=values)
    return scaled


def _is_16_bit(values: Band) -> bool:
    return values.dtype.kind == "u" and values.dtype.itemsize == 2


def _blocks(band: Band) -> Iterator[slice]:
    step = max(1, BLOCK_VALUES // band.shape[1])
    return (slice(start, start + step) for start in range(0, len(band), step))
