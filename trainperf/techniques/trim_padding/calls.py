"""Run one call of a module group by group, and join the outputs into those of the whole batch."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from trainperf._utils.patch import override
from trainperf._utils.source import is_library
from trainperf._utils.tree import children, with_children
from trainperf.techniques.trim_padding.groups import LengthGroup
from trainperf.techniques.trim_padding.lazy import LazyPadding
from trainperf.techniques.trim_padding.masks import Arguments, Dims, Padding, Path, leaves
from trainperf.techniques.trim_padding.packed import Packed, pick, to_device

_LARGE_TABLE = 1 << 20


class CutPlan(NamedTuple):
    """How a module's calls are cut. The experiment tries the likely ones."""

    splits: bool  # False leaves the samples together, as a module needs that compares them or returns a loss
    # For padding on the left, the positions before the first token that are computed too: a language model predicts
    # that token from the one before. None cuts nothing on the left.
    margin: int | None = None
    passes_positions: bool = False  # as `position_ids`, since a cut on the left would move them


class PaddedCall(NamedTuple):
    forward: Callable[[dict[Any, Any]], Any]  # takes the arguments by name
    arguments: Arguments
    padding: Padding
    device: torch.device  # of the module

    def cut(
        self, group: LengthGroup, plan: CutPlan, fill: Callable[[Packed], torch.Tensor] = Packed.filled
    ) -> dict[Any, Any]:
        """The group's arguments. Of a lazy one, the padding is filled in."""
        rows: dict[torch.device, torch.Tensor] = {}
        new = {}
        for path, dims in self.padding.dims.items():
            tensor = self.arguments.tensors[path]
            if isinstance(tensor, LazyPadding):
                tensor = fill(tensor.value.packed) if tensor.value.packed else tensor.value.whole()
            for dim, sequence in dims.sequences:
                start, end = group.windows[sequence]
                tensor = tensor.narrow(dim, start, end - start)
            if dims.samples is not None:
                if tensor.device not in rows:
                    rows[tensor.device] = to_device(torch.tensor(group.rows, device="cpu"), tensor)
                tensor = tensor.index_select(dims.samples, rows[tensor.device])
            new[path] = tensor.contiguous() if dims.sequences else tensor  # modules call `.view`
        arguments: dict[Any, Any] = replace(self.arguments.node, new)
        if plan.passes_positions:
            positions = torch.arange(*group.windows[0], device=self.device)
            arguments = arguments | {"position_ids": positions.expand(len(group.rows), -1)}
        return arguments


def replace(node: Any, new: dict[Path, Any]) -> Any:
    """A copy of the node, of its own type, with these leaves."""
    if () in new:
        return new[()]
    members = children(node)
    below = {key: {path[1:]: leaf for path, leaf in new.items() if path[0] == key} for key, *_ in new}
    return with_children(node, {key: replace(members[key], each) for key, each in below.items()})


def join(outputs: list[Any], groups: list[LengthGroup], padding: Padding, dims: dict[Path, Dims]) -> dict[Path, Any]:
    """The tensors of the whole output. Those that run along a sequence are Packed."""
    parts = [leaves(output) for output in outputs]
    if any({path for path, leaf in part.items() if torch.is_tensor(leaf)} != dims.keys() for part in parts):
        raise ValueError("it returns other tensors than it did")
    order = torch.tensor([row for group in groups for row in group.rows], device="cpu").argsort()
    numbers = functools.cache(functools.partial(_token_numbers, groups, padding, order))
    joined: dict[Path, Any] = {}
    same: dict[int, Any] = {}  # the last of the hidden states is also the output itself
    for path, (of_samples, sequences) in dims.items():
        tensors = [part[path] for part in parts]
        if id(tensors[0]) in same:
            joined[path] = same[id(tensors[0])]
        elif of_samples is None:
            (joined[path],) = tensors
        elif not sequences:
            if [tensor.shape[of_samples] for tensor in tensors] != [len(group.rows) for group in groups]:
                raise ValueError("it returns other shapes than it did")
            joined[path] = _cat(tensors, of_samples).index_select(of_samples, to_device(order, tensors[0]))
        else:
            ((_, sequence),) = sequences
            tensors = [tensor.transpose(0, 1) if of_samples else tensor for tensor in tensors]
            if [tensor.shape[:2] for tensor in tensors] != [_shape(group, sequence) for group in groups]:
                raise ValueError("it returns other shapes than it did")
            rows = _cat([tensor.flatten(0, 1) for tensor in tensors], 0)
            positions = numbers(sequence).T.contiguous() if of_samples else numbers(sequence)
            joined[path] = pick(rows, positions, 2 if rows.dim() == 2 else None)
        same[id(parts[0][path])] = joined[path]
    return joined


def _cat(tensors: list[torch.Tensor], dim: int) -> torch.Tensor:
    return torch.cat(tensors, dim) if len(tensors) > 1 else tensors[0]


def _shape(group: LengthGroup, sequence: int) -> tuple[int, int]:
    start, end = group.windows[sequence]
    return len(group.rows), end - start


def _token_numbers(groups: list[LengthGroup], padding: Padding, order: torch.Tensor, sequence: int) -> torch.Tensor:
    """For each position of the batch, its place among the groups' positions, or -1 for padding."""
    offsets, total = [], 0
    for group in groups:
        count, size = _shape(group, sequence)
        offsets += [total + row * size - group.windows[sequence][0] for row in range(count)]
        total += count * size
    numbers = torch.tensor(offsets, device="cpu")[order, None] + torch.arange(padding.lengths[sequence], device="cpu")
    return numbers.masked_fill(~_within_spans(padding, sequence), -1)


def _within_spans(padding: Padding, sequence: int) -> torch.Tensor:
    spans = torch.tensor(padding.spans[sequence], device="cpu")
    columns = torch.arange(padding.lengths[sequence], device="cpu")
    return (spans[:, :1] <= columns) & (columns < spans[:, 1:])


def split_whole(output: Any, padding: Padding, dims: dict[Path, Dims]) -> dict[Path, Any]:
    """What `join` would have given, from the output of the whole batch."""
    tensors: dict[Path, Any] = {path: leaf for path, leaf in leaves(output).items() if torch.is_tensor(leaf)}
    for path, (of_samples, sequences) in dims.items():
        if sequences and not (known := _within_spans(padding, sequences[0][1])).all():
            tensor, known = tensors[path], known.T.contiguous() if of_samples else known
            tensors[path] = Packed(tensor[to_device(known, tensor)], known, 2 if tensor.dim() == 3 else None)
    return tensors


@contextlib.contextmanager
def shared_table_gradients(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Within this, the groups' gradients of an embedding are added up as sparse ones, and made dense once.

    Otherwise each group would cost a pass over the whole table, which on a CPU can take longer than its tokens do.
    """
    with contextlib.ExitStack() as undo:
        for layer in modules if torch.is_grad_enabled() else ():
            if isinstance(layer, nn.Embedding) and _is_large_and_plain(layer):
                undo.callback(override(layer, "weight", _DenseGradient.apply(layer.weight)))
                undo.callback(override(layer, "sparse", True))
        yield


def _is_large_and_plain(layer: nn.Embedding) -> bool:
    if not is_library(type(layer).__module__) or layer.sparse or layer.max_norm or layer.scale_grad_by_freq:
        return False
    weight = layer.weight
    return type(weight) is nn.Parameter and weight.requires_grad and weight.is_cpu and weight.numel() > _LARGE_TABLE


class _DenseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor) -> torch.Tensor:
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient.to_dense()
