"""A tensor of which only the real tokens are known, and how views and indexing move them."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class ReadsPadding(Exception):
    """The result depends on a padded position, or no rule here can tell."""


@dataclass(frozen=True, eq=False)
class Packed:
    """Tensor dimensions are those of `known`, and one of features that is inserted at `dim`, unless that is None."""

    rows: torch.Tensor  # one for each known position, in order
    known: torch.Tensor  # on the host, so that most questions need no wait for a GPU
    dim: int | None

    @property
    def shape(self) -> torch.Size:
        shape = list(self.known.shape)
        return torch.Size(shape if self.dim is None else [*shape[: self.dim], self.rows.shape[1], *shape[self.dim :]])

    @property
    def has_features_last(self) -> bool:
        return self.dim == self.known.dim()

    @functools.cached_property
    def positions(self) -> tuple[torch.Tensor, ...]:
        return tuple(to_device(each, self.rows) for each in self.known.nonzero(as_tuple=True))

    @functools.cached_property
    def numbers(self) -> torch.Tensor:
        """For each position, its row or -1."""
        return (self.known.flatten().cumsum(0).view(self.known.shape) - 1).masked_fill(~self.known, -1)

    def with_rows(self, rows: torch.Tensor) -> "Packed":
        if not rows.dim() or len(rows) != len(self.rows) or rows.dim() > self.rows.dim():
            raise ReadsPadding
        return Packed(rows, self.known, self.dim if rows.dim() == 2 else None)

    def rows_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Of a tensor that has the same positions."""
        return (tensor if self.dim is None else tensor.movedim(self.dim, -1))[self.positions]

    def filled(self, padding: torch.Tensor | None = None) -> torch.Tensor:
        """An ordinary tensor, with the padded positions of `padding`, or zeros."""
        if padding is None:
            filled = self.rows.new_zeros(self.known.shape + self.rows.shape[1:]).index_put_(self.positions, self.rows)
        else:
            moved = padding if self.dim is None else padding.movedim(self.dim, -1)
            filled = moved.index_put(self.positions, self.rows.to(padding.dtype))
        return filled if self.dim is None or self.has_features_last else filled.movedim(-1, self.dim)

    def holds_on_padding(self, condition: torch.Tensor) -> bool:
        known = self.known if self.dim is None else self.known.unsqueeze(self.dim)
        return bool((condition | to_device(known, condition)).all())


def to_device(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return tensor.to(like.device, non_blocking=True)


def pick(rows: torch.Tensor, numbers: torch.Tensor, dim: int | None) -> Packed | torch.Tensor:
    """The tensor with these rows at its positions, and -1 for padding. It is an ordinary one if there is none."""
    known = numbers >= 0
    if not (wanted := numbers[known]).numel():
        raise ReadsPadding
    if not torch.equal(wanted, torch.arange(len(rows), device="cpu")):
        rows = rows.index_select(0, to_device(wanted, rows))
    if len(wanted) < known.numel():
        return Packed(rows, known, dim)
    rows = rows.reshape(known.shape + rows.shape[1:])
    return rows if dim is None else rows.movedim(-1, dim)


def name_of(function: Function) -> str:
    name = getattr(function, "__name__", "")
    return name[2:-2] if name.startswith("__") else name


def rearranged(function: Function, tensor: Packed, args: Args, kwargs: Kwargs) -> Any:
    """The function is applied to the numbers of the rows and of the columns, which shows where each element goes."""
    name = name_of(function)
    if name in ("view_as", "reshape_as"):
        args = (args[0].shape,)
    on_host = _on_host(args), {key: _on_host(value) for key, value in kwargs.items()}

    def moved(numbers: torch.Tensor) -> Any:
        return (torch.Tensor.reshape if name.startswith(("view", "reshape")) else function)(
            numbers, *on_host[0], **on_host[1]
        )

    if tensor.dim is None:
        return _for_each(lambda numbers: pick(tensor.rows, numbers, None), moved(tensor.numbers))
    numbers = tensor.numbers.unsqueeze(tensor.dim)
    if name == "getitem" and tensor.has_features_last and _leaves_last_dim(args[0], numbers.dim()):
        numbers = moved(numbers)
        return pick(tensor.rows, numbers[..., 0], numbers.dim() - 1)
    columns = torch.arange(tensor.rows.shape[1], device="cpu").view(-1, *[1] * (tensor.known.dim() - tensor.dim))
    found = moved(numbers.expand(tensor.shape)), moved(columns.expand(tensor.shape))
    return _for_each(functools.partial(_picked, tensor.rows), *found)


def _picked(rows: torch.Tensor, numbers: torch.Tensor, columns: torch.Tensor) -> Packed | torch.Tensor:
    varying = [dim for dim, size in enumerate(columns.shape) if size > 1 and columns.stride(dim)]
    if len(varying) == 1 and columns.stride(dim := varying[0]) == 1 and not numbers.stride(dim):
        if columns.shape[dim] < rows.shape[1]:
            rows = rows.narrow(1, int(columns[(0,) * columns.dim()]), columns.shape[dim])
        return pick(rows, numbers.select(dim, 0), dim)
    return pick(rows.flatten(), (numbers * rows.shape[1] + columns).masked_fill(numbers < 0, -1), None)


def _for_each(function: Function, *results: Any) -> Any:
    return function(*results) if isinstance(results[0], torch.Tensor) else tuple(map(function, *results))


def _on_host(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_on_host, value))
    if isinstance(value, Packed):
        raise ReadsPadding
    return value.cpu() if isinstance(value, torch.Tensor) else value


def _leaves_last_dim(index: Any, dims: int) -> bool:
    items = index if isinstance(index, tuple) else (index,)
    if not all(isinstance(item, int | slice | torch.Tensor | range) or item is ... or item is None for item in items):
        return False
    is_bool = [isinstance(item, torch.Tensor) and item.dtype in (torch.bool, torch.uint8) for item in items]
    used = sum(item.dim() if flag else item is not None for item, flag in zip(items, is_bool, strict=True))
    ends_whole = isinstance(items[-1], slice) and items[-1] == slice(None)
    return ends_whole or (used < dims and not any(item is ... for item in items))


def joined(function: Function, tensors: Sequence[Packed], dim: int) -> Packed | torch.Tensor:
    """`torch.stack` or `torch.cat`, along any dimension but that of the features, which come last."""
    offsets = itertools.accumulate((len(tensor.rows) for tensor in tensors), initial=0)
    parts = [
        (each.numbers + offset).where(each.known, -1)[..., None] for each, offset in zip(tensors, offsets, strict=False)
    ]
    if (numbers := function(parts, dim)).shape[-1] != 1 or dim in (-1, numbers.dim() - 1):
        raise ReadsPadding
    return pick(torch.cat([tensor.rows for tensor in tensors]), numbers[..., 0], numbers.dim() - 1)
