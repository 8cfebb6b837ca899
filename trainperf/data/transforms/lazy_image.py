"""Stand-ins for Pillow images on their way to a transform, which can then do with less decoding and copying."""

import contextlib
import functools
import io
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from trainperf._utils.optional import Image, JpegImagePlugin, np
from trainperf._utils.patch import override
from trainperf.data.transforms.call_sites import CallSites
from trainperf.data.transforms.intercept import Placeholder
from trainperf.data.transforms.jpeg import Jpeg

_MODES = {(): "L", (3,): "RGB"}


class UnloadedImage(Placeholder):
    """Only code that `CallSites.only_transforms` has cleared gets one, and that code may call `convert`."""

    __slots__ = ()

    def real(self) -> Image.Image:
        """The image that it stands for."""
        raise NotImplementedError

    def convert(self, *args: Any, **kwargs: Any) -> Any:
        return self.real().convert(*args, **kwargs)

    def __enter__(self) -> "UnloadedImage":
        return self

    def __exit__(self, *_: object) -> None:
        pass


class LazyImage(UnloadedImage):
    """A grey or RGB image. `photo` identifies the JPEG file that it came from, if any."""

    __slots__ = ("info", "is_shared", "photo", "source")

    def __init__(self, source: Jpeg | np.ndarray, photo: Any = None, info: Callable[[], Any] = dict) -> None:
        self.source, self.photo, self.info = source, photo, info
        self.is_shared = False  # whether `source` is the user's own array, so that a write to it shows in the image

    def real(self) -> Image.Image:
        if isinstance(self.source, Jpeg):
            with Image.open(io.BytesIO(self.source.data)) as file:
                return Image.Image.convert(file, "RGB")
        mode, (height, width) = _MODES[self.source.shape[2:]], self.source.shape[:2]
        image = Image.frombytes(mode, (width, height), self.source.tobytes())
        image.info = self.info()
        return image

    def convert(self, *args: Any, **kwargs: Any) -> Any:
        mode = "RGB" if isinstance(self.source, Jpeg) else _MODES[self.source.shape[2:]]
        if args != (mode,) or kwargs:
            return super().convert(*args, **kwargs)
        return LazyImage(np.array(self.source)) if self.is_shared else self


def real_image(value: Any) -> Any:
    return value.real() if issubclass(type(value), UnloadedImage) else value


def is_image_array(array: Any) -> bool:
    """Whether it is an array of grey or RGB pixels."""
    return type(array) is np.ndarray and array.dtype == np.uint8 and array.ndim > 1 and array.shape[2:] in _MODES


def undecoded_jpeg(image: Any, modes: tuple[str, ...] = ("RGB",)) -> LazyImage | None:
    """The file behind a JPEG that is open, and neither loaded nor drafted, as an RGB image."""
    if type(image) is not JpegImagePlugin.JpegImageFile or image.mode not in modes:
        return None
    if not image.tile or image.decoderconfig or not image.fp:
        return None
    image.fp.seek(0)
    data = image.fp.read()
    return LazyImage(Jpeg(data, (image.height, image.width)), photo=data)


class _ThreadHooks(threading.local):
    def __init__(self) -> None:
        self.functions: dict[tuple[Any, str], Callable[..., Any]] = {}


_hooks, _lock = _ThreadHooks(), threading.Lock()
_installed: dict[tuple[Any, str], list[Any]] = {}  # the number of users of each patch, and its undo


@contextlib.contextmanager
def hook_calls(owner: Any, name: str, hook: Callable[..., Any]) -> Iterator[None]:
    """In this thread, calls of a library's function go to `hook(original, caller's frame, *args, **kwargs)`."""
    key = owner, name
    with _lock:
        if key not in _installed:
            _installed[key] = [0, override(owner, name, _dispatcher(key, getattr(owner, name)))]
        _installed[key][0] += 1
    functions = _hooks.functions
    _hooks.functions = functions | {key: hook}
    try:
        yield
    finally:
        _hooks.functions = functions
        with _lock:
            _installed[key][0] -= 1
            if not _installed[key][0]:
                _installed.pop(key)[1]()


def _dispatcher(key: tuple[Any, str], original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        hook = _hooks.functions.get(key)
        return hook(original, sys._getframe(1), *args, **kwargs) if hook else original(*args, **kwargs)

    return dispatch


@contextlib.contextmanager
def lazy_decoding(sites: CallSites, jpegs: bool = True) -> Iterator[None]:
    """`Image.fromarray`, and a JPEG's `convert("RGB")`, return a LazyImage to code that cannot tell."""

    def from_array(original: Any, caller: Any, obj: Any, *args: Any, **kwargs: Any) -> Any:
        if is_image_array(obj) and obj.size and sites.only_transforms(caller):
            options = (*args, *kwargs.values())
            if not options or options == (_MODES[obj.shape[2:]],):
                is_shared = obj.ndim == 2 and obj.flags.c_contiguous  # as in Pillow
                image = LazyImage(obj if is_shared else obj.copy())
                image.is_shared = is_shared
                return image
        return original(obj, *args, **kwargs)

    def convert(original: Any, caller: Any, image: Any, *args: Any, **kwargs: Any) -> Any:
        is_safe = jpegs and args == ("RGB",) and not kwargs and sites.only_transforms(caller)
        lazy = undecoded_jpeg(image, ("RGB", "L")) if is_safe else None
        return original(image, *args, **kwargs) if lazy is None else lazy

    with hook_calls(Image, "fromarray", from_array), hook_calls(JpegImagePlugin.JpegImageFile, "convert", convert):
        yield
