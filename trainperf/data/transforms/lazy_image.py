"""Pillow images that are decoded only when their pixels are used. A fused pipeline takes their source instead."""

import contextlib
import io
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from trainperf.data.transforms.jpeg import Jpeg

_MODES = {(): "L", (3,): "RGB"}


class LazyImage(Image.Image):
    """Like an image that was just opened, it loads itself before any use of its pixels."""

    source: Jpeg | np.ndarray | None = None

    def __init__(self, source: Jpeg | np.ndarray) -> None:
        super().__init__()
        self.source = source
        # Pillow's plugins set these two in the same way.
        if isinstance(source, Jpeg):
            self._mode, self._size = "RGB", source.size[::-1]
        else:
            self._mode, self._size = _MODES[source.shape[2:]], (source.shape[1], source.shape[0])

    def load(self) -> Any:
        if isinstance(self.source, Jpeg):
            image = Image.open(io.BytesIO(self.source.data))
            image.load()
            self.im, self.source = image.im, None
        elif self.source is not None:
            self.im, self.source = Image.frombytes(self.mode, self.size, self.source.tobytes()).im, None
        return super().load()

    def convert(self, mode: str | None = None, *args: Any, **kwargs: Any) -> Image.Image:
        if self.source is None or mode != self.mode or args or kwargs:
            return super().convert(mode, *args, **kwargs)
        return _with_info(self.source, self.info)


def _with_info(source: Jpeg | np.ndarray, info: dict[Any, Any]) -> LazyImage:
    image = LazyImage(source)
    image.info = dict(info)
    return image


def is_image_array(array: Any) -> bool:
    """Whether it is an array of grey or RGB pixels."""
    return type(array) is np.ndarray and array.dtype == np.uint8 and array.ndim > 1 and array.shape[2:] in _MODES


class _ThreadState(threading.local):
    is_lazy = False


_thread, _lock, _users = _ThreadState(), threading.Lock(), 0
_fromarray, _convert = Image.fromarray, Image.Image.convert


def _from_array(obj: Any, mode: str | None = None) -> Image.Image:
    if _thread.is_lazy and is_image_array(obj) and mode in (None, _MODES[obj.shape[2:]]):
        return LazyImage(obj.copy())
    return _fromarray(obj) if mode is None else _fromarray(obj, mode)


def _convert_jpeg(image: JpegImageFile, mode: str | None = None, *args: Any, **kwargs: Any) -> Image.Image:
    jpeg = undecoded_jpeg(image) if _thread.is_lazy and mode == "RGB" and not args and not kwargs else None
    return _with_info(jpeg, image.info) if jpeg else _convert(image, mode, *args, **kwargs)


def undecoded_jpeg(image: Any) -> Jpeg | None:
    """The file behind an RGB JPEG that is open, and neither loaded nor drafted."""
    if type(image) is not JpegImageFile or image.mode != "RGB" or not image.tile or image.decoderconfig or not image.fp:
        return None
    image.fp.seek(0)
    return Jpeg(image.fp.read(), (image.height, image.width))


@contextlib.contextmanager
def lazy_decoding() -> Iterator[None]:
    """In this thread, `Image.fromarray` and a JPEG's `convert("RGB")` return a LazyImage."""
    global _users, _fromarray
    with _lock:
        _users += 1
        if _users == 1:
            _fromarray = Image.fromarray
            Image.fromarray = _from_array
            JpegImageFile.convert = _convert_jpeg  # type: ignore[method-assign,assignment]
    before, _thread.is_lazy = _thread.is_lazy, True
    try:
        yield
    finally:
        _thread.is_lazy = before
        with _lock:
            _users -= 1
            if not _users:
                Image.fromarray = _fromarray
                del JpegImageFile.convert
