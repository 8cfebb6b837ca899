"""A sample as bytes, with the calls of its random tail left open until it is read back."""

import io
import operator
import pickle
import struct
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from trainperf.data.loader.slots import Placeholder
from trainperf.data.transforms.unread import UnreadImage

_ALIGN = 64
_HEADER = struct.Struct("<Q")  # where the pickle begins, after the arrays


class Call(Placeholder):
    """The result of a call to the tail with this number, or with `tail` None, a member of another Call's."""

    __slots__ = ("args", "kwargs", "tail")

    def __init__(self, touches: list[bool], tail: int | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.touches, self.tail, self.args, self.kwargs = touches, tail, args, kwargs

    def __getitem__(self, key: Any) -> "Call":
        """As in albumentations' `transform(image=image)["image"]`."""
        return Call(self.touches, None, (self, key), {})

    def __iter__(self) -> Iterator["Call"]:
        """As in `image, mask = transform(image, mask)`."""
        if self.tail is None or len(self.args) < 2:
            self.touch()
        return (self[position] for position in range(len(self.args)))


def _array(offset: int, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    raise NotImplementedError  # `_Reader` supplies this, and the next


def _call(tail: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    raise NotImplementedError


def _image(pixels: np.ndarray, attributes: dict[str, Any]) -> Image.Image:
    image = UnreadImage(pixels)
    vars(image).update(attributes)
    return image


def _other_image(image: Image.Image, attributes: dict[str, Any]) -> Image.Image:
    vars(image).update(attributes)
    return image


def _copy(array: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """A transform may work in place."""
    return array.copy().transpose(axes)


def _tensor(array: np.ndarray, kind: type[torch.Tensor], attributes: dict[str, Any]) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    if kind is not torch.Tensor:  # such as torchvision's masks and boxes
        tensor = tensor.as_subclass(kind)
        vars(tensor).update(attributes)
    return tensor


class _Raw:
    """An array that is read back as a view of the cache."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, 5)
        self.arrays = bytearray(_ALIGN)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is Call:
            return (
                (operator.getitem, value.args)
                if value.tail is None
                else (_call, (value.tail, value.args, value.kwargs))
            )
        if kind is _Raw:
            offset = len(self.arrays)
            self.arrays += value.array.tobytes() + bytes(-value.array.nbytes % _ALIGN)
            return _array, (offset, value.array.shape, value.array.dtype.str)
        if issubclass(kind, Image.Image):
            value.load()
            # `info` holds the EXIF data.
            kept = {name: getattr(value, name) for name in ("info", "format", "filename") if hasattr(value, name)}
            if value.mode in ("RGB", "L"):
                return _image, (_Raw(np.asarray(value)), kept)
            return NotImplemented if kind is Image.Image else (_other_image, (value.copy(), kept))
        if kind is np.ndarray and value.dtype.kind in "biufc":
            order = np.argsort(np.negative(value.strides), kind="stable")  # the layout is kept
            return _copy, (_Raw(value.transpose(order)), tuple(np.argsort(order).tolist()))
        if (
            issubclass(kind, torch.Tensor)
            and value.layout == torch.strided
            and value.is_cpu
            and not value.requires_grad
        ):
            if value.dtype == torch.bfloat16:
                return torch.Tensor.view, (value.view(torch.int16), torch.bfloat16)
            return _tensor, (value.numpy(), kind, vars(value))
        return NotImplemented


def to_bytes(calls: list[Call], sample: Any) -> bytes:
    """The calls come first, so that they are made again in their order."""
    file = io.BytesIO()
    writer = _Writer(file)
    writer.dump((calls, sample))
    _HEADER.pack_into(writer.arrays, 0, len(writer.arrays))
    return b"".join((writer.arrays, file.getbuffer()))


class _Reader(pickle.Unpickler):
    def __init__(self, record: np.ndarray, tails: Mapping[int, Callable[..., Any]]) -> None:
        super().__init__(io.BytesIO(record[_HEADER.unpack_from(record.data)[0] :].data))
        self.supplied = {
            "_array": lambda offset, shape, dtype: np.ndarray(shape, dtype, record, offset),
            "_call": lambda tail, args, kwargs: tails[tail](*args, **kwargs),
        }

    def find_class(self, module: str, name: str) -> Any:
        return self.supplied[name] if module == __name__ and name in self.supplied else super().find_class(module, name)


def from_bytes(record: np.ndarray, tails: Mapping[int, Callable[..., Any]]) -> Any:
    return _Reader(record, tails).load()[1]


class _Open(dict[str, Any]):
    def __missing__(self, key: Any) -> "_Open":
        return _Open(member=key)


def fixed_part(record: np.ndarray, tails: list[int]) -> Any:
    """What is stored, with each call as its arguments."""
    return _Reader(record, dict.fromkeys(tails, lambda *args, **kwargs: _Open(args=args, kwargs=kwargs))).load()
