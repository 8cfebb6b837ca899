"""Images whose pixels are yet to be read, so that no more of them is decoded than an operation needs."""

import contextlib
import io
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from trainperf.data.transforms.operations import Box, Resampling, Size

try:
    import simplejpeg  # the same pixels as Pillow's, straight into an array
except ImportError:
    simplejpeg = None

# A JPEG shrinks as it is decoded only while it keeps this many times the output's pixels on each side.
_OVERSAMPLING = 1.2
_LEAST_TO_SHRINK = 128  # pixels on the longer side. A smaller image would gain too little for the error.
# Rows below a box that are decoded too: colour is interpolated from the next block, and a filter reaches further.
_MARGIN = 32
_BASELINE, _START_OF_SCAN, _END = 0xC0, 0xDA, b"\xff\xd9"


class Picture:
    size: Size

    def region(self, box: Box, wanted: Size | None = None) -> np.ndarray:
        """Height x width x channels. With `wanted`, there may be fewer pixels, but enough for a result of that size."""
        raise NotImplementedError

    def resized(self, operation: Resampling, box: Box, size: Size) -> torch.Tensor:
        return operation.resize(as_batch(self.region(box, size)), size)

    def encoded(self) -> np.ndarray | None:
        """The bytes of a file that DALI can decode."""
        return None


@dataclass
class Jpeg(Picture):
    """A file that Pillow has opened as RGB."""

    data: bytes
    size: Size
    may_shrink: bool = True

    def region(self, box: Box, wanted: Size | None = None) -> np.ndarray:
        top, left, height, width = box
        return decode_jpeg(self.data, 1, top + height)[top : top + height, left : left + width]

    def resized(self, operation: Resampling, box: Box, size: Size) -> torch.Tensor:
        top, left, height, width = box
        spare = min(height / size[0], width / size[1]) / _OVERSAMPLING
        shrink = next((factor for factor in (8, 4, 2) if factor <= spare), 1)
        if shrink == 1 or max(self.size) < _LEAST_TO_SHRINK or not (self.may_shrink and operation.antialias):
            return super().resized(operation, box, size)
        if (height, width) == self.size:
            return operation.resize(as_batch(decode_jpeg(self.data, shrink)), size)
        # The box now lies between pixels, which only Pillow's resize can take.
        pixels = decode_jpeg(self.data, shrink, top + height, "RGBX")
        image = Image.frombuffer("RGBX", pixels.shape[1::-1], pixels, "raw", "RGBX", 0, 1)
        edges = left / shrink, top / shrink, (left + width) / shrink, (top + height) / shrink
        resized = image.resize((size[1], size[0]), Image.Resampling[operation.mode.upper()], edges)
        return as_batch(np.frombuffer(bytearray(resized.tobytes("raw", "RGB")), np.uint8).reshape(*size, 3))

    def encoded(self) -> np.ndarray:
        return np.frombuffer(self.data, np.uint8)


def as_batch(pixels: np.ndarray) -> torch.Tensor:
    """One image as a batch that is channels-last in memory, for which torch's uint8 resize has a vector kernel."""
    # NumPy would give the new axis a stride of 0, which torch does not take for channels-last.
    return torch.from_numpy(np.atleast_3d(pixels)).unsqueeze(0).permute(0, 3, 1, 2)


def decode_jpeg(data: bytes, shrink: int = 1, rows: int | None = None, mode: str = "RGB") -> np.ndarray:
    """At least the first `rows` of the full-sized image, with each side divided by `shrink` and rounded up."""
    if simplejpeg:
        with contextlib.suppress(ValueError):  # Pillow is more lenient
            height, width = simplejpeg.decode_jpeg_header(data)[:2]
            needed = min(height, (rows or height) + _MARGIN)
            shortened = _shortened(data, needed) if needed < height else None
            wanted = -(-(needed if shortened else height) // shrink), -(-width // shrink)
            pixels = simplejpeg.decode_jpeg(
                shortened or data, mode, min_height=wanted[0], min_width=wanted[1], strict=not shortened
            )
            if pixels.shape[:2] == wanted:
                return pixels
    with Image.open(io.BytesIO(data)) as image:
        whole = image.convert("RGB")
        return np.array((whole.reduce(shrink) if shrink > 1 else whole).convert(mode))


def _shortened(data: bytes, height: int) -> bytes | None:
    """A complete baseline JPEG with another height in its header. The decoder then skips the rest."""
    at = 2
    while data.endswith(_END) and at + 7 < len(data) and data[at] == 0xFF and data[at + 1] != _START_OF_SCAN:
        if data[at + 1] == _BASELINE:
            view = memoryview(data)
            return b"".join((view[: at + 5], height.to_bytes(2), view[at + 7 :]))
        at += 2 + int.from_bytes(data[at + 2 : at + 4])
    return None
