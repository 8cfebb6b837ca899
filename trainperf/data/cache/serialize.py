"""A sample as bytes: its arrays, aligned, and then a pickle. Loading it calls the random tails of its transforms."""

import io
import operator
import pickle
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from trainperf.data.transforms.intercept import Placeholder
from trainperf.data.transforms.lazy_image import LazyImage

_ALIGN = 64
_HEADER = struct.Struct("<Q")  # where the pickle begins, after the arrays


class TailCall(Placeholder):
    """The future result of the tail with this number. With `tail` None, it is an item of another call's result."""

    __slots__ = ("args", "kwargs", "tail")

    def __init__(self, uses: list[bool], tail: int | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.uses, self.tail, self.args, self.kwargs = uses, tail, args, kwargs

    def __getitem__(self, key: Any) -> "TailCall":
        """As in albumentations' `transform(image=image)["image"]`."""
        return TailCall(self.uses, None, (self, key), {})

    def __iter__(self) -> Iterator["TailCall"]:
        """As in `image, mask = transform(image, mask)`."""
        if self.tail is None or len(self.args) < 2:
            self.refuse()
        return (self[position] for position in range(len(self.args)))


def _array(offset: int, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    raise NotImplementedError  # only a name in the pickle: `_Reader` supplies the function


def _call(tail: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    raise NotImplementedError  # likewise


def _image(content: np.ndarray | Image.Image, attributes: dict[str, Any]) -> Image.Image:
    image = LazyImage(content) if type(content) is np.ndarray else content
    vars(image).update(attributes)
    return image  # type: ignore[return-value]


def _copy(array: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """A copy, since a transform may work in place."""
    return array.copy().transpose(axes)


def _tensor(array: np.ndarray, kind: type[torch.Tensor], attributes: dict[str, Any]) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    if kind is not torch.Tensor:  # such as torchvision's masks and boxes
        tensor = tensor.as_subclass(kind)
        vars(tensor).update(attributes)
    return tensor


class _ArrayView:
    """An array that is read back as a view of the cache."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, 5)
        self.arrays = bytearray(_ALIGN)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is TailCall and value.tail is None:
            return operator.getitem, value.args
        if kind is TailCall:
            return _call, (value.tail, value.args, value.kwargs)
        if kind is _ArrayView:
            offset = len(self.arrays)
            self.arrays += value.array.tobytes() + bytes(-value.array.nbytes % _ALIGN)
            return _array, (offset, value.array.shape, value.array.dtype.str)
        if issubclass(kind, Image.Image):
            value.load()
            # `info` holds the EXIF data.
            kept = {name: getattr(value, name) for name in ("info", "format", "filename") if hasattr(value, name)}
            if value.mode in ("RGB", "L"):
                return _image, (_ArrayView(np.asarray(value)), kept)
            return NotImplemented if kind is Image.Image else (_image, (value.copy(), kept))
        if kind is np.ndarray and value.dtype.kind in "biufc":
            order = np.argsort(np.negative(value.strides), kind="stable")  # the layout is kept
            return _copy, (_ArrayView(value.transpose(order)), tuple(np.argsort(order).tolist()))
        is_dense_tensor = issubclass(kind, torch.Tensor) and value.layout == torch.strided
        if is_dense_tensor and value.is_cpu and not value.requires_grad:
            if value.dtype == torch.bfloat16:
                return torch.Tensor.view, (value.view(torch.int16), torch.bfloat16)
            return _tensor, (value.numpy(), kind, vars(value))
        return NotImplemented


def serialize(sample: Any, calls: Sequence[TailCall] = ()) -> bytes:
    """`calls` are pickled first, so that loading makes them in their original order."""
    file = io.BytesIO()
    writer = _Writer(file)
    writer.dump((calls, sample))
    _HEADER.pack_into(writer.arrays, 0, len(writer.arrays))
    return b"".join((writer.arrays, file.getbuffer()))


class _Reader(pickle.Unpickler):
    def __init__(self, record: Any, tails: Mapping[int, Callable[..., Any]]) -> None:
        super().__init__(io.BytesIO(memoryview(record)[_HEADER.unpack_from(record)[0] :]))
        self.supplied = {
            "_array": lambda offset, shape, dtype: np.ndarray(shape, dtype, record, offset),
            "_call": lambda tail, args, kwargs: tails[tail](*args, **kwargs),
        }

    def find_class(self, module: str, name: str) -> Any:
        return self.supplied[name] if module == __name__ and name in self.supplied else super().find_class(module, name)


def deserialize(record: bytes | np.ndarray, tails: Mapping[int, Callable[..., Any]] | None = None) -> Any:
    return _Reader(record, tails or {}).load()[1]


class _Uncalled(dict[str, Any]):
    def __missing__(self, key: Any) -> "_Uncalled":
        return _Uncalled(item=key)


def deserialize_without_tails(record: bytes | np.ndarray, tails: Iterable[int]) -> Any:
    """For comparing records: each call is represented by its arguments."""
    return _Reader(record, dict.fromkeys(tails, lambda *args, **kwargs: _Uncalled(args=args, kwargs=kwargs))).load()
