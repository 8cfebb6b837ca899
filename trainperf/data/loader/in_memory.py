"""Fetch a whole batch from data in memory with one indexing, in place of one for each sample and a collation."""

import dis
import functools
import numbers
import types
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset, default_collate

# All that a `__getitem__` may name besides its own arrays and numbers. Each treats every value by itself, so a batch
# gives what its rows give. A branch on the data raises for a batch, and a wrong axis shows in the check.
_ELEMENTWISE = {"torch", "np", "numpy", "tensor", "as_tensor", "from_numpy", "array", "asarray", "astype", "to"}
_ELEMENTWISE |= {"float", "double", "half", "long", "int", "bool", "clone", "copy", "detach", "is_tensor", "tolist"}
_ELEMENTWISE |= {"float16", "float32", "float64", "int32", "int64", "uint8", "FloatTensor"}


def is_in_memory(dataset: Any) -> bool:
    """Whether `batch_of` is worth a try."""
    if _is_plain(dataset, Subset):
        return is_in_memory(dataset.dataset)
    if _is_plain(dataset, ConcatDataset):
        return all(map(is_in_memory, dataset.datasets))
    return _is_plain(dataset, TensorDataset) or _is_table(dataset) or _reads_rows(dataset)


def batch_of(dataset: Any, keys: Sequence[int] | np.ndarray) -> Any:
    """What `default_collate` makes of these samples. It raises where it is not sure."""
    if _is_plain(dataset, Subset):
        indices = dataset.indices
        is_array = isinstance(indices, np.ndarray | torch.Tensor)
        return batch_of(dataset.dataset, np.asarray(indices)[keys] if is_array else [indices[key] for key in keys])
    rows = np.asarray(keys)
    if rows.dtype.kind not in "iu" or rows.ndim != 1 or rows.min() < 0:
        raise IndexError("The keys are no positions.")
    rows = rows.astype(np.int64, copy=False)
    if _is_plain(dataset, ConcatDataset):
        return _from_parts(dataset, rows)
    if _is_plain(dataset, TensorDataset):
        return [
            tensor.index_select(0, torch.from_numpy(rows).to(tensor.device)).contiguous() for tensor in dataset.tensors
        ]
    if _is_table(dataset):
        return {name: _column(values, len(rows)) for name, values in dataset[rows.tolist()].items()}
    if len(rows) == 1:  # a branch on one row's data would not raise
        return default_collate([dataset[keys[0]]])
    read = type(dataset).__getitem__
    by_batch = types.FunctionType(read.__code__, read.__globals__ | _BATCH_NUMBERS, closure=read.__closure__)
    return _as_collated(by_batch(dataset, rows), len(rows))


def _is_plain(dataset: Any, kind: Any) -> bool:
    methods = ("__getitem__", "__getitems__")
    return isinstance(dataset, kind) and all(getattr(type(dataset), m, None) is getattr(kind, m, None) for m in methods)


def _is_table(dataset: Any) -> bool:
    """A data set of Hugging Face's that gives tensors or arrays."""
    return type(dataset).__module__ == "datasets.arrow_dataset" and dataset.format["type"] in ("torch", "numpy")


def _reads_rows(dataset: Any) -> bool:
    code = getattr(getattr(type(dataset), "__getitem__", None), "__code__", None)
    if code is None or code.co_freevars or hasattr(dataset, "__getitems__"):
        return False
    if not _only_reads(code):
        return False
    held = getattr(dataset, "__dict__", {})
    kinds = torch.Tensor | np.ndarray | numbers.Number | None
    return all(isinstance(held[name], kinds) if name in held else name in _ELEMENTWISE for name in code.co_names)


@functools.cache
def _only_reads(code: types.CodeType) -> bool:
    forbidden = ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "STORE_GLOBAL", "MAKE_FUNCTION", "FOR_ITER")
    return not any(instruction.opname in forbidden for instruction in dis.get_instructions(code))


# `int(row)` and `float(row)` for a batch, in the types that `default_collate` gives to Python's numbers.
_BATCH_NUMBERS = {
    "int": lambda values: torch.as_tensor(values).long(),
    "float": lambda values: torch.as_tensor(values).double(),
}


def _as_collated(value: Any, count: int) -> Any:
    if type(value) is dict:
        return {name: _as_collated(member, count) for name, member in value.items()}
    if type(value) in (tuple, list):
        return [_as_collated(member, count) for member in value]
    return _column(value, count)


def _column(values: Any, count: int) -> Any:
    if len(values) != count:
        raise ValueError("It is no column of the batch.")
    if type(values) is list:
        return default_collate(values)
    if isinstance(values, np.ndarray):
        return default_collate(list(values)) if values.dtype.kind in "OUS" else torch.from_numpy(np.array(values))
    return values.contiguous()


def _from_parts(dataset: Any, rows: np.ndarray) -> Any:
    starts = np.array([0, *dataset.cumulative_sizes])
    part_of = np.searchsorted(starts, rows, side="right") - 1
    parts = [batch_of(dataset.datasets[part], rows[part_of == part] - starts[part]) for part in np.unique(part_of)]
    return _merged(parts, torch.from_numpy(np.argsort(np.argsort(part_of, kind="stable"))))


def _merged(parts: list[Any], order: torch.Tensor) -> Any:
    if isinstance(parts[0], dict):
        return {name: _merged([part[name] for part in parts], order) for name in parts[0]}
    if isinstance(parts[0], list):
        return [_merged(list(column), order) for column in zip(*parts, strict=True)]
    return torch.cat(parts)[order]
