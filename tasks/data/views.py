"""The resizes that networks expect. They run in the decoding processes; equal views are made once."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

MAX_RESIZED_SIDE = 100_000


class View(Protocol):
    def __call__(self, pixels: NDArray[np.uint8]) -> NDArray[Any]: ...


@dataclass(frozen=True)
class Whole:
    def __call__(self, pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
        return pixels


@dataclass(frozen=True)
class Stretched:
    """Bicubic to a square, whatever the shape."""

    size: int

    def __call__(self, pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
        return np.asarray(Image.fromarray(pixels).resize((self.size, self.size), Image.Resampling.BICUBIC))


@dataclass(frozen=True)
class StretchedUnrounded:
    """clean-fid's resize: each channel as float32, clipped but not rounded."""

    size: int

    def __call__(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        channels = (channel.convert("F") for channel in Image.fromarray(pixels).split())
        resized = [np.asarray(c.resize((self.size, self.size), Image.Resampling.BICUBIC)) for c in channels]
        return np.dstack(resized).clip(0, 255)


@dataclass(frozen=True)
class Cropped:
    """The short side resized, then the centre square."""

    short_side: int
    size: int
    resample: int = Image.Resampling.BICUBIC
    # Where the margin is odd, torchvision rounds half to even and transformers rounds down.
    rounded: bool = False
    # Pad to a square of this colour first.
    padding: tuple[int, ...] | None = None

    def __call__(self, pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
        image = Image.fromarray(pixels)
        short, long = sorted(image.size)
        if long * self.short_side > short * MAX_RESIZED_SIDE:
            raise ValueError(f"{image.width}×{image.height} is too narrow to crop")
        if self.padding and short != long:
            square = Image.new("RGB", (long, long), self.padding)
            square.paste(image, ((long - image.width) // 2, (long - image.height) // 2))
            image, short = square, long
        sides = (self.short_side, int(self.short_side * long / short))
        image = image.resize(sides if image.width <= image.height else sides[::-1], self.resample)
        left, top = (round((s - self.size) / 2) if self.rounded else (s - self.size) // 2 for s in image.size)
        return np.asarray(image.crop((left, top, left + self.size, top + self.size)))


@dataclass(frozen=True)
class Processor:
    """What a CLIP folder's preprocessor_config.json asks for."""

    view: Cropped
    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    @staticmethod
    def read(folder: Path) -> "Processor":
        config = json.loads((folder / "preprocessor_config.json").read_text())
        size, crop = config["size"], config["crop_size"]
        view = Cropped(
            size["shortest_edge"] if isinstance(size, dict) else size,
            crop["height"] if isinstance(crop, dict) else crop,
            config["resample"],
        )
        return Processor(view, tuple(config["image_mean"]), tuple(config["image_std"]))
