"""Decode an image file of any common format to 8-bit RGB, with EXIF rotation applied."""

import warnings
from enum import IntEnum

from trainperf._utils.optional import Image, ImageOps, np
from trainperf.data.transforms.jpeg import decode_jpeg
from trainperf.errors import TrainperfError

MAX_PIXELS = 120_000_000
# Pillow would warn from 89 million on; the index has applied our own limit by then.
if Image:
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module="PIL")


class ImageKind(IntEnum):
    """How a file is decoded. DALI decodes the first three kinds itself, and Pillow the rest. The index stores these."""

    JPEG = 0
    ROTATED_JPEG = 1
    PNG = 2
    OTHER = 3
    UNREADABLE = 4
    # Grey images of 16 or 32 bits, by the number of bits that their values use.
    USES_8_OF_16, USES_12_OF_16, USES_16_OF_16 = 5, 6, 7
    USES_8_OF_32, USES_12_OF_32, USES_16_OF_32 = 8, 9, 10


_OF_16 = {ImageKind.USES_8_OF_16: 8, ImageKind.USES_12_OF_16: 12, ImageKind.USES_16_OF_16: 16}
_OF_32 = {ImageKind.USES_8_OF_32: 8, ImageKind.USES_12_OF_32: 12, ImageKind.USES_16_OF_32: 16}
HIGH_DEPTH_KINDS = list(_OF_16), list(_OF_32)
# Resampling leaves floats a little outside their range.
_OVERSHOOT = 0.1
# A float image whose maximum is below this is taken to run from 0 to 1. On a scale of 255 it would be nearly black.
_MIN_PEAK_FOR_255 = 16


def decode(path: str, kind: int, downscale: int = 1, rows: int | None = None) -> np.ndarray:
    """Height x width x 3. A JPEG may be reduced by up to `downscale`, and may end soon after the first `rows`."""
    try:
        if kind == ImageKind.JPEG:
            with open(path, "rb", buffering=0) as file:
                return decode_jpeg(file.readall(), downscale, rows)
        with Image.open(path) as image:
            if downscale > 1:
                image.draft("RGB", (max(1, image.width // downscale), max(1, image.height // downscale)))
            return to_rgb(image, kind)
    except (OSError, RuntimeError, SyntaxError, ValueError) as error:
        raise TrainperfError(f"Cannot decode {path}: {error}. Repair or remove it.") from None


def kind_of(image: Image.Image) -> ImageKind:
    """For a file that only Pillow decodes."""
    if not image.mode.startswith("I"):
        return ImageKind.OTHER
    values = np.asarray(image)
    low, high = int(values.min()), int(values.max())
    for kind, bits in (_OF_32 if image.mode == "I" else _OF_16).items():
        if low >= 0 and high < 1 << bits:
            return kind
    raise ValueError(f"its values run from {low} to {high}, and not within 0 to 65535")


def to_rgb(image: Image.Image, kind: int) -> np.ndarray:
    if kind != ImageKind.JPEG:
        ImageOps.exif_transpose(image, in_place=True)
    # Pillow's own conversion would clip 16-bit values at 255, and round floats from 0 to 1 to black.
    if image.mode.startswith("I"):
        bits = (_OF_16 | _OF_32).get(ImageKind(kind), 16)
        image = Image.fromarray((np.asarray(image) >> (bits - 8)).clip(0, 255).astype(np.uint8))
    elif image.mode == "F":
        image = Image.fromarray(_floats_to_uint8(np.asarray(image)))
    elif image.mode == "P":
        image = image.convert("RGBA")
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def _floats_to_uint8(values: np.ndarray) -> np.ndarray:
    low, high = float(values.min()), float(values.max())
    white = 1 if high < _MIN_PEAK_FOR_255 else 255
    if not -_OVERSHOOT * white <= low <= high <= (1 + _OVERSHOOT) * white:
        raise ValueError(f"its values run from {low:.4g} to {high:.4g}, and neither from 0 to 1 nor from 0 to 255")
    return (values * (255 / white)).round().clip(0, 255).astype(np.uint8)
