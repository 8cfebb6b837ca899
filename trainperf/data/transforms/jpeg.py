"""Decode no more of a JPEG than an operation needs: only the rows down to a crop, and at a reduced size."""

import contextlib
import io
from dataclasses import dataclass

import torch

from trainperf._utils.optional import Image, np
from trainperf.data.transforms.operations import Box, Resampling, Size

try:
    import simplejpeg  # the same pixels as Pillow's, straight into an array
except ImportError:
    simplejpeg = None

# A JPEG is decoded at a reduced size only if each side stays this many times as long as the output's.
_OVERSAMPLING = 1.2
_MIN_SIDE_TO_DOWNSCALE = 128  # pixels on the longer side. Smaller images gain too little to be worth the error.
# Rows below a box that are decoded too: colour is interpolated from the next block, and a filter reaches further.
_MARGIN = 32
_BASELINE, _START_OF_SCAN, _END = 0xC0, 0xDA, b"\xff\xd9"


class ImageSource:
    """An image that is decoded on demand."""

    size: Size

    def read_region(self, box: Box, output_size: Size | None = None) -> np.ndarray:
        """Height x width x channels. With `output_size`, it may be downscaled as far as that size allows."""
        raise NotImplementedError

    def resized(self, operation: Resampling, box: Box, size: Size) -> torch.Tensor:
        return operation.resize(as_batch(self.read_region(box, size)), size)

    def encoded(self) -> np.ndarray | None:
        """The file's bytes, if DALI can decode them."""
        return None


@dataclass
class Jpeg(ImageSource):
    """A file that Pillow has opened, to be read as RGB."""

    data: bytes
    size: Size
    may_downscale: bool = True

    def read_region(self, box: Box, output_size: Size | None = None) -> np.ndarray:
        top, left, height, width = box
        return decode_jpeg(self.data, 1, top + height)[top : top + height, left : left + width]

    def resized(self, operation: Resampling, box: Box, size: Size) -> torch.Tensor:
        top, left, height, width = box
        downscale = downscale_up_to(min(height / size[0], width / size[1]) / _OVERSAMPLING)
        may_downscale = self.may_downscale and operation.antialias and not operation.with_pillow
        if downscale == 1 or not may_downscale or max(self.size) < _MIN_SIDE_TO_DOWNSCALE:
            return super().resized(operation, box, size)
        if (height, width) == self.size:
            return operation.resize(as_batch(decode_jpeg(self.data, downscale)), size)
        # The box now lies between pixels, which only Pillow's resize accepts.
        pixels = decode_jpeg(self.data, downscale, top + height, "RGBX")
        image = Image.frombuffer("RGBX", pixels.shape[1::-1], pixels, "raw", "RGBX", 0, 1)
        edges = left / downscale, top / downscale, (left + width) / downscale, (top + height) / downscale
        resized = image.resize((size[1], size[0]), Image.Resampling[operation.mode.upper()], edges)
        return as_batch(np.frombuffer(bytearray(resized.tobytes("raw", "RGB")), np.uint8).reshape(*size, 3))

    def encoded(self) -> np.ndarray:
        return np.frombuffer(self.data, np.uint8)


def downscale_up_to(limit: float) -> int:
    """The largest factor within the limit by which libjpeg can reduce an image as it decodes."""
    return next((factor for factor in (8, 4, 2) if factor <= limit), 1)


def as_batch(pixels: np.ndarray) -> torch.Tensor:
    """One image as a batch that is channels-last in memory, for which torch's uint8 resize has a vector kernel."""
    # NumPy would give the new axis a stride of 0, which torch does not take for channels-last.
    return torch.from_numpy(np.atleast_3d(pixels)).unsqueeze(0).permute(0, 3, 1, 2)


def decode_jpeg(data: bytes, downscale: int = 1, rows: int | None = None, mode: str = "RGB") -> np.ndarray:
    """At least the first `rows` of the full-sized image, with each side divided by `downscale` and rounded up."""
    if simplejpeg:
        with contextlib.suppress(ValueError):  # Pillow is more lenient
            height, width = simplejpeg.decode_jpeg_header(data)[:2]
            needed = min(height, (rows or height) + _MARGIN)
            truncated = _with_height(data, needed) if needed < height else None
            wanted = -(-(needed if truncated else height) // downscale), -(-width // downscale)
            pixels = simplejpeg.decode_jpeg(
                truncated or data, mode, min_height=wanted[0], min_width=wanted[1], strict=not truncated
            )
            if pixels.shape[:2] == wanted:
                return pixels
    with Image.open(io.BytesIO(data)) as image:
        whole = Image.Image.convert(image, "RGB")
        return np.array((whole.reduce(downscale) if downscale > 1 else whole).convert(mode))


def _with_height(data: bytes, height: int) -> bytes | None:
    """A complete baseline JPEG with another height in its header. The decoder then skips the rest."""
    at = 2
    while data.endswith(_END) and at + 7 < len(data) and data[at] == 0xFF and data[at + 1] != _START_OF_SCAN:
        if data[at + 1] == _BASELINE:
            view = memoryview(data)
            return b"".join((view[: at + 5], height.to_bytes(2), view[at + 7 :]))
        at += 2 + int.from_bytes(data[at + 2 : at + 4])
    return None
