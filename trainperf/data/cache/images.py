"""Cache what Pillow and OpenCV decode, and torchvision's first steps on it. All of `__getitem__` still runs.

Only functions of a file's content are cached, and the file's version is looked up at each read. An image in memory, as
from LMDB or an archive, is known by a hash of its bytes. So nothing that the dataset draws, counts or reads elsewhere
can be frozen, and no image can be stale.
"""

import contextlib
import functools
import hashlib
import io
import os
import pickle
import struct
import sys
import tarfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from trainperf._utils.fingerprint import digest
from trainperf._utils.optional import Image, ImageFile, JpegImagePlugin, PngImagePlugin, np
from trainperf.data.cache.log import FileVersion, Records, file_version, is_settled
from trainperf.data.cache.serialize import deserialize, serialize
from trainperf.data.transforms.call_sites import CallSites
from trainperf.data.transforms.lazy_image import LazyImage, UnloadedImage, hook_calls
from trainperf.data.transforms.parse import call_steps, torchvision_name

_FIXED_STEPS = ("Resize", "CenterCrop", "Grayscale")
_STEPS_THAT_CALL_OTHERS = (None, "Lambda", "RandomApply", "RandomChoice", "RandomOrder")
_RAW_MODES = ("RGB", "RGBA", "L", "LA", "P", "1", "I;16", "CMYK")  # `tobytes` loses nothing of these
_IMAGE = struct.Struct("<III?3x")  # the height, width and channels, and whether it is an RGB image from a JPEG
_DECODER = "trainperf_cache"


class UnopenedImage(UnloadedImage):
    """An image file, and the modes to which it is converted in turn."""

    __slots__ = ("modes", "open", "path", "version")

    def __init__(self, open_file: Callable[[str], Any], path: str, version: FileVersion, modes: tuple[str, ...] = ()):
        self.open, self.path, self.version, self.modes = open_file, path, version, modes

    def real(self) -> Image.Image:
        return functools.reduce(Image.Image.convert, self.modes, self.opened())

    def opened(self) -> Image.Image:
        if _identify(self.path) != (self.path, self.version):  # a temporary file, which the dataset has used again
            self.refuse()
        return self.open(self.path)

    def convert(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or type(args[0]) is not str:
            return super().convert(*args, **kwargs)
        return UnopenedImage(self.open, self.path, self.version, self.modes + args)


class ImageCache:
    def __init__(self, records: Records) -> None:
        self.records = records
        self.misses = 0
        self._encodes = False  # as an augmentation that compresses does. Its bytes would be new each time

    def refresh(self) -> None:
        self.records.refresh()

    @contextlib.contextmanager
    def serving(self, sites: CallSites) -> Iterator[None]:
        """Within the block, this thread's images come from the cache, or go into it."""

        def open_image(original: Any, caller: Any, *args: Any, **kwargs: Any) -> Any:
            file = _identify(args[0]) if len(args) == 1 and not kwargs and sites.only_transforms(caller) else None
            return UnopenedImage(original, *file) if file else original(*args, **kwargs)

        with contextlib.ExitStack() as undo:
            undo.enter_context(hook_calls(Image, "open", open_image))
            undo.enter_context(hook_calls(ImageFile.ImageFile, "load", self._decode))
            undo.enter_context(hook_calls(Image.Image, "save", self._encode))
            if hasattr(cv2 := sys.modules.get("cv2"), "imread"):
                undo.enter_context(hook_calls(cv2, "imread", self._imread))
                undo.enter_context(hook_calls(cv2, "imdecode", self._imdecode))
                undo.enter_context(hook_calls(cv2, "imencode", self._encode))
            yield

    def loader_for(self, steps: Sequence[Any]) -> Callable[[UnopenedImage], tuple[Any, int]]:
        """A function that gives the image after the first of these steps that are not random, and their number."""
        head = fixed_steps(steps)
        description = digest(describe_steps(head).encode())  # short, since it is hashed for each image
        # Without a conversion, a step of the user's might be given the open file itself.
        hides_file = all(torchvision_name(step) not in _STEPS_THAT_CALL_OTHERS for step in steps)

        def load(file: UnopenedImage) -> tuple[Any, int]:
            if not file.modes and not hides_file:
                return file.real(), 0
            key = file.path, file.modes, description, ImageFile.LOAD_TRUNCATED_IMAGES
            record = self.records.get(key, file.version)
            if record is None:
                return self._load_and_store(file, head, key)
            height, width, channels, is_photo = _IMAGE.unpack_from(record.data)
            end = _IMAGE.size + height * width * channels
            pixels = record[_IMAGE.size : end].reshape((height, width, 3) if channels == 3 else (height, width))
            info = functools.partial(pickle.loads, record[end:].data)
            return LazyImage(pixels, (file.path, file.version) if is_photo else None, info), len(head)

        return load

    def _load_and_store(self, file: UnopenedImage, head: Sequence[Any], key: Any) -> tuple[Any, int]:
        may_store, image = is_settled(file.version), file.opened()
        is_photo, mode = image.format == "JPEG", file.modes[-1] if file.modes else image.mode
        if mode not in ("RGB", "L"):
            return functools.reduce(Image.Image.convert, file.modes, image), 0
        self.misses += 1
        with hook_calls(ImageFile.ImageFile, "load", lambda original, _, image: original(image)), image:
            image = functools.reduce(Image.Image.convert, file.modes or (mode,), image)
        image = call_steps(head, image)
        pixels, is_photo = np.array(image), is_photo and image.mode == "RGB"
        if may_store and _identify(file.path) == (file.path, file.version):
            with contextlib.suppress(pickle.PicklingError, TypeError):
                header = _IMAGE.pack(image.height, image.width, len(image.getbands()), is_photo)
                self.records.put(key, file.version, header, pixels.tobytes(), pickle.dumps(image.info))
        return LazyImage(pixels, (file.path, file.version) if is_photo else None, image.info.copy), len(head)

    def _decode(self, original: Any, _: Any, image: Any) -> Any:
        """Pillow opens and loads the file as ever, but with a decoder that only copies the cached pixels."""
        is_simple = (
            type(image) in (JpegImagePlugin.JpegImageFile, PngImagePlugin.PngImageFile)
            and len(image.tile) == 1
            and image.tile[0].extents in (None, (0, 0, *image.size))  # Pillow 13 says None for the whole image
            and image.mode in _RAW_MODES
        )
        if not is_simple or getattr(image, "is_animated", False):
            return original(image)
        file = _identify(image.fp, at_start=False)
        name, version = file or (self._hash(_bytes_in_memory(image.fp)), None)
        if name is None:
            return original(image)
        (tile,), options = image.tile, (image.decoderconfig, image.info.get("interlace"))
        key = name, tuple(tile), image.mode, options, ImageFile.LOAD_TRUNCATED_IMAGES
        if (record := self.records.get(key, version)) is not None:
            image.tile = [tile._replace(codec_name=_DECODER, args=(_Pixels(record),))]
            return original(image)
        self.misses += 1
        may_store, loaded = version is None or is_settled(version), original(image)
        if may_store and (file is None or _identify(name) == file):
            self.records.put(key, version, image.tobytes())
        return loaded

    def _encode(self, original: Any, _: Any, *args: Any, **kwargs: Any) -> Any:
        self._encodes = True
        return original(*args, **kwargs)

    def _hash(self, data: Any) -> str | None:
        return None if data is None or self._encodes else hashlib.sha256(data).hexdigest()

    def _imdecode(self, original: Any, _: Any, *args: Any, **kwargs: Any) -> Any:
        data, options = args[0] if args else None, [*args[1:], *kwargs.values()]
        is_bytes = type(data) is np.ndarray and data.dtype == np.uint8 and data.ndim == 1 and data.flags.c_contiguous
        if not is_bytes or not all(type(one) is int for one in options) or not (name := self._hash(data)):
            return original(*args, **kwargs)
        key = "imdecode", sys.modules["cv2"].__version__, name, options
        if (record := self.records.get(key, None)) is not None:
            return deserialize(record)
        if (pixels := original(*args, **kwargs)) is not None:
            self.misses += 1
            self.records.put(key, None, serialize(pixels))
        return pixels

    def _imread(self, original: Any, _: Any, *args: Any, **kwargs: Any) -> Any:
        options = [*args[1:], *kwargs.values()]
        is_simple = args and isinstance(args[0], str | os.PathLike) and all(type(one) is int for one in options)
        if not is_simple or (file := _identify(args[0])) is None:
            return original(*args, **kwargs)
        path, version = file
        key = "imread", sys.modules["cv2"].__version__, path, options
        if (record := self.records.get(key, version)) is not None:
            return deserialize(record)
        may_store, pixels = is_settled(version), original(*args, **kwargs)
        self.misses += pixels is not None
        if pixels is not None and may_store and _identify(path) == file:
            self.records.put(key, version, serialize(pixels))
        return pixels


def fixed_steps(steps: Sequence[Any]) -> Sequence[Any]:
    """The leading steps whose result depends on nothing but the image and their options."""
    count = next((i for i, step in enumerate(steps) if torchvision_name(step) not in _FIXED_STEPS), len(steps))
    return steps[:count]


def describe_steps(steps: Sequence[Any]) -> str:
    def options(step: Any) -> list[tuple[str, Any]]:
        return [(name, value) for name, value in vars(step).items() if name[0] != "_" and name != "training"]

    return repr([(type(step), options(step)) for step in steps])


def _identify(file: Any, at_start: bool = True) -> tuple[str, FileVersion] | None:
    """The name and version of a file that is given by its path, or is open. None if it is not an ordinary one."""
    try:
        if type(file) is io.BufferedReader:
            if not isinstance(file.name, str | os.PathLike) or (at_start and file.tell()):
                return None
            named = _identify(file.name)
            return named if named and named[1] == file_version(os.fstat(file.fileno())) else None
        if not isinstance(file, str | os.PathLike):
            return None
        path = os.fsdecode(file)
        stat = os.stat(path)
    except (OSError, ValueError):
        return None
    return (path, file_version(stat)) if stat.st_size else None


def _bytes_in_memory(file: Any) -> bytes | None:
    """All of a file that is in memory or in an archive. Its position stays."""
    if type(file) is io.BytesIO:
        return file.getvalue()
    if type(file) not in (zipfile.ZipExtFile, tarfile.ExFileObject) or not file.seekable():
        return None
    position = file.tell()
    file.seek(0)
    data = file.read()
    file.seek(position)
    return data


class _Pixels:
    """Pillow compares the arguments of tiles, which an array would not allow."""

    def __init__(self, data: np.ndarray) -> None:
        self.data = data


class _CopyingDecoder(ImageFile.PyDecoder):
    _pulls_fd = True

    def decode(self, buffer: Any) -> tuple[int, int]:
        self.set_as_raw(self.args[0].data.tobytes())
        return -1, 0


if Image:
    Image.register_decoder(_DECODER, _CopyingDecoder)
