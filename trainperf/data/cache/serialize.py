"""A sample as bytes: a pickle in which arrays and tensors keep their layout."""

import io
import pickle
from typing import Any

import torch

from trainperf._utils.optional import Image, np


def _tensor(array: np.ndarray, kind: type[torch.Tensor], attributes: dict[str, Any]) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    if kind is not torch.Tensor:  # such as torchvision's masks and boxes
        tensor = tensor.as_subclass(kind)
    vars(tensor).update(attributes)
    return tensor


class _Writer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, Image.Image) and kind is not Image.Image:
            raise pickle.PicklingError("an open image file")
        if kind is np.ndarray and not value.flags.c_contiguous:
            order = np.argsort(np.negative(np.abs(value.strides)), kind="stable")
            return np.transpose, (np.ascontiguousarray(value.transpose(order)), np.argsort(order).tolist())
        is_dense_tensor = issubclass(kind, torch.Tensor) and value.layout == torch.strided
        if is_dense_tensor and value.is_cpu and not value.requires_grad:  # torch would store all that it is a view of
            if value.dtype == torch.bfloat16:
                return torch.Tensor.view, (value.view(torch.int16), torch.bfloat16)
            return _tensor, (value.numpy(), kind, vars(value))
        return NotImplemented


def serialize(sample: Any) -> bytes:
    file = io.BytesIO()
    _Writer(file, 5).dump(sample)
    return file.getvalue()


def deserialize(record: Any) -> Any:
    return pickle.loads(record)
