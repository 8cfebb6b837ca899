"""Fetch a batch from an in-memory dataset with one indexing operation, instead of one per sample and a collate."""

import ast
import functools
import numbers
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset, default_collate

from trainperf._utils.optional import np
from trainperf.data.transforms.call_sites import function_source

# The names that `__getitem__` may use besides its own arrays and numbers. All are elementwise, so they give for a batch
# what they give for its rows. A branch on the data raises for a batch, and a wrong axis fails the comparison.
_ELEMENTWISE = {"numpy", "tensor", "as_tensor", "from_numpy", "array", "asarray", "astype", "to"}
_ELEMENTWISE |= {"float", "double", "half", "long", "int", "bool", "clone", "copy", "detach", "is_tensor", "tolist"}
_ELEMENTWISE |= {"float16", "float32", "float64", "int32", "int64", "uint8", "FloatTensor"}
# Left out: `try`, which would hide that error; `+=`, which changes a row in place; and what is not exact, as `**` is.
_ELEMENTWISE_SYNTAX = (
    *(ast.Assign, ast.Return, ast.Expr, ast.If, ast.IfExp, ast.Compare, ast.Is, ast.IsNot),
    *(ast.Name, ast.Attribute, ast.Subscript, ast.Slice, ast.Constant, ast.Call, ast.keyword, ast.Load, ast.Store),
    *(ast.Tuple, ast.List, ast.Dict, ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod),
    *(ast.UnaryOp, ast.USub, ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE),
)


def is_in_memory(dataset: Any) -> bool:
    """Whether `fetch_batch` may work. Its result must still be compared with the dataset's."""
    if _is_unmodified(dataset, Subset):
        return is_in_memory(dataset.dataset)
    if _is_unmodified(dataset, ConcatDataset):
        return all(map(is_in_memory, dataset.datasets))
    return _is_unmodified(dataset, TensorDataset) or _is_hugging_face_dataset(dataset) or _only_indexes_arrays(dataset)


def fetch_batch(dataset: Any, keys: Sequence[int] | np.ndarray) -> Any:
    """What `default_collate` would make of these samples. Raises if that is in doubt."""
    if _is_unmodified(dataset, Subset):
        indices = dataset.indices
        is_array = isinstance(indices, np.ndarray | torch.Tensor)
        return fetch_batch(dataset.dataset, _as_rows(indices)[keys] if is_array else [indices[key] for key in keys])
    rows = _as_rows(keys)
    if rows.ndim != 1 or rows.min() < 0:
        raise IndexError("The keys are not row numbers.")
    if _is_unmodified(dataset, ConcatDataset):
        return _fetch_from_concat(dataset, rows)
    if _is_unmodified(dataset, TensorDataset):
        return [
            tensor.index_select(0, torch.as_tensor(rows, device=tensor.device)).contiguous()
            for tensor in dataset.tensors
        ]
    if _is_hugging_face_dataset(dataset):
        return {name: _column(values, len(rows)) for name, values in dataset[rows.tolist()].items()}
    if len(rows) == 1:  # a branch on one row's data would not raise
        return default_collate([dataset[keys[0]]])
    read = type(dataset).__getitem__
    batched = types.FunctionType(read.__code__, read.__globals__ | _BATCHED_BUILTINS, closure=read.__closure__)
    return _as_collated(batched(dataset, rows), len(rows))


def _as_rows(keys: Any) -> Any:
    """Integers as an array, which indexes arrays and tensors alike. Without NumPy there are only tensors."""
    rows = np.asarray(keys) if np else torch.as_tensor(keys, device="cpu")
    if "int" not in str(rows.dtype):
        raise IndexError("The keys are not row numbers.")
    return rows.astype(np.int64, copy=False) if isinstance(rows, np.ndarray) else rows.long()


def _is_unmodified(dataset: Any, kind: Any) -> bool:
    """Whether it is of this class, or of a subclass that reads samples in the same way."""
    methods = ("__getitem__", "__getitems__")
    return isinstance(dataset, kind) and all(getattr(type(dataset), m, None) is getattr(kind, m, None) for m in methods)


def _is_hugging_face_dataset(dataset: Any) -> bool:
    """Only one whose format is tensors or arrays."""
    return type(dataset).__module__ == "datasets.arrow_dataset" and dataset.format["type"] in ("torch", "numpy")


def _only_indexes_arrays(dataset: Any) -> bool:
    read: Any = getattr(type(dataset), "__getitem__", None)
    if type(read) is not types.FunctionType or read.__closure__ or hasattr(dataset, "__getitems__"):
        return False
    names = _elementwise_names(read.__code__, read.__code__.co_filename)
    if names is None:
        return False
    own, used_globals = names
    attributes = getattr(dataset, "__dict__", {})
    has_plain_data = all(
        name in attributes and not hasattr(type(dataset), name) and _is_plain(attributes[name]) for name in own
    )
    return has_plain_data and all(_is_elementwise_global(name, read.__globals__) for name in used_globals)


def _is_plain(value: Any) -> bool:
    return type(value) in (torch.Tensor, np.ndarray, np.memmap) or isinstance(value, numbers.Number | None)


def _is_elementwise_global(name: str, namespace: dict[str, Any]) -> bool:
    if name not in namespace:
        return name in _BATCHED_BUILTINS
    value = namespace[name]
    return value is torch or value is np or (name in _ELEMENTWISE and value is getattr(torch, name, None))


@functools.cache
def _elementwise_names(code: types.CodeType, filename: str) -> tuple[set[str], set[str]] | None:
    """The attributes of `self` and the globals that it reads. None unless it treats a batch as it treats each row."""
    function = function_source(code)
    if function is None or code.co_argcount != 2:
        return None
    nodes = [node for statement in function.body for node in ast.walk(statement)]

    def is_own(node: Any) -> bool:
        return isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == code.co_varnames[0]

    for node in nodes:
        if not isinstance(node, _ELEMENTWISE_SYNTAX):
            return None
        # An index into a row would run along the batch instead.
        if isinstance(node, ast.Subscript) and not (is_own(node.value) and isinstance(node.ctx, ast.Load)):
            return None
        if isinstance(node, ast.Attribute) and not (
            isinstance(node.ctx, ast.Load) and (is_own(node) or node.attr in _ELEMENTWISE)
        ):
            return None
    own = {node.attr for node in nodes if isinstance(node, ast.Attribute) and is_own(node)}
    return own, {node.id for node in nodes if isinstance(node, ast.Name)} - set(code.co_varnames)


# `int(row)` and `float(row)` for a batch, in the types that `default_collate` gives to Python's numbers.
_BATCHED_BUILTINS = {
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
        raise ValueError("The value does not have one row for each sample.")
    if type(values) is list:
        return default_collate(values)
    if isinstance(values, np.ndarray):
        return default_collate(list(values)) if values.dtype.kind in "OUS" else torch.from_numpy(np.array(values))
    return values.contiguous()


def _fetch_from_concat(dataset: Any, rows: np.ndarray) -> Any:
    starts = np.array([0, *dataset.cumulative_sizes])
    part_of = np.searchsorted(starts, rows, side="right") - 1
    parts = [fetch_batch(dataset.datasets[part], rows[part_of == part] - starts[part]) for part in np.unique(part_of)]
    return _merged(parts, torch.from_numpy(np.argsort(np.argsort(part_of, kind="stable"))))


def _merged(parts: list[Any], order: torch.Tensor) -> Any:
    if isinstance(parts[0], dict):
        return {name: _merged([part[name] for part in parts], order) for name in parts[0]}
    if isinstance(parts[0], list):
        return [_merged(list(column), order) for column in zip(*parts, strict=True)]
    return torch.cat(parts)[order]
