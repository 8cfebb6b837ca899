"""Turn an image file of any usual kind into upright 8-bit RGB."""

import warnings
from enum import IntEnum

import numpy as np
from PIL import Image, ImageOps

from trainperf.data.transforms.pictures import decode_jpeg
from trainperf.errors import TrainperfError

MAX_PIXELS = 120_000_000
# Pillow would warn from 89 million on; the index has applied our own limit by then.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module="PIL")


class Kind(IntEnum):
    """Who can decode a file. DALI takes the first three itself; Pillow converts the rest for both loaders."""

    JPEG = 0
    TURNED_JPEG = 1
    PNG = 2
    OTHER = 3
    UNREADABLE = 4


def decode(path: str, kind: int, shrink: int = 1, rows: int | None = None) -> np.ndarray:
    """Height x width x 3. A JPEG may come back smaller by up to `shrink`, and end soon after the first `rows`."""
    try:
        if kind == Kind.JPEG:
            with open(path, "rb", buffering=0) as file:
                return decode_jpeg(file.readall(), shrink, rows)
        with Image.open(path) as image:
            if shrink > 1:
                image.draft("RGB", (max(1, image.width // shrink), max(1, image.height // shrink)))
            return to_rgb(image, turn=kind != Kind.JPEG)
    except (OSError, RuntimeError, SyntaxError, ValueError) as error:
        raise TrainperfError(f"Cannot decode {path}: {error}. Repair or remove it.") from None


def to_rgb(image: Image.Image, turn: bool = True) -> np.ndarray:
    if turn:
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # Pillow would clip 16-bit values at 255
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    elif image.mode == "P":
        image = image.convert("RGBA")
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))
