"""Cut a batch of any structure into micro-batches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from trainperf._utils.optional import np
from trainperf._utils.snapshot_entries import same
from trainperf._utils.tree import children, with_children
from trainperf.data.batching import Span
from trainperf.data.loader.interceptor import BatchInfo
from trainperf.errors import Unsupported

# The path to a member of a batch, and the dimension along which its samples lie; None if all samples share it.
Path = tuple[Any, ...]
SampleDims = dict[Path, int | None]
_MAX_DEPTH = 8


@dataclass
class BatchSlicer:
    """Slicing keeps what the collate function and the hooks did to the whole batch, such as padding and mixing.

    Where a batch cannot be sliced, as with graphs, the micro-batches that the loader collated separately are used.
    """

    transfer: Callable[[Any], Any]
    dims: SampleDims | None = None
    can_slice: bool = True

    def cut(self, batch: Any, info: BatchInfo, samples: int, span: Span) -> Any:
        if span == (0, samples):
            return batch
        if (sliced := self._sliced(batch, info, samples, span)) is not batch:
            return sliced
        if span in info.parts:  # also where the collate function has left a sample out
            return self.transfer(info.parts[span])
        raise Unsupported(
            f"A batch of {samples} samples, a {type(batch).__name__}, cannot be cut into micro-batches. "
            "Leave micro_batch_size out."
        )

    def can_cut(self, batch: Any, info: BatchInfo, samples: int, spans: list[Span]) -> bool:
        if len(spans) == 1 or all(span in info.parts for span in spans):
            return True
        return self._sliced(batch, info, samples, spans[0]) is not batch

    def _sliced(self, batch: Any, info: BatchInfo, samples: int, span: Span) -> Any:
        if self.dims is None and info.parts:
            (start, stop), part = next(iter(info.parts.items()))
            self.dims = {}
            self.can_slice &= _find_dims(info.batch, samples, part, stop - start, self.dims, ())
        return _slice(batch, samples, span, self.dims or {}, ()) if self.can_slice else batch


def slice_by_shape(batch: Any, samples: int, span: Span) -> Any:
    """Of a batch that has `samples` of them, cut by its shapes alone."""
    return _slice(batch, samples, span, {}, ())


def _members(node: Any) -> dict[Any, Any]:
    return {} if callable(node) else children(node)  # a batch of graphs is callable, and slicing would corrupt it


def _find_dims(whole: Any, samples: int, part: Any, fewer: int, dims: SampleDims, path: Path) -> bool:
    """Fill `dims` by comparing a batch with one of `fewer` samples. False if slicing cannot give the latter."""
    if type(whole) is not type(part) or len(path) > _MAX_DEPTH:
        return False
    if isinstance(whole, torch.Tensor | np.ndarray):
        shrunk = [
            dim for dim, sizes in enumerate(zip(whole.shape, part.shape, strict=False)) if sizes == (samples, fewer)
        ]
        dims[path] = shrunk[0] if shrunk else None
        is_dense = not isinstance(whole, torch.Tensor) or whole.layout == torch.strided
        return is_dense and whole.ndim == part.ndim and (len(shrunk) == 1 or same(whole, part))
    if isinstance(whole, list | tuple):
        dims[path] = 0 if (len(whole), len(part)) == (samples, fewer) else None
        if dims[path] == 0:
            return True
    members, others = _members(whole), _members(part)
    if not members:
        return not isinstance(whole, int | float) or whole == part
    return members.keys() == others.keys() and all(
        _find_dims(members[key], samples, others[key], fewer, dims, (*path, key)) for key in members
    )


def _slice(node: Any, samples: int, span: Span, dims: SampleDims, path: Path) -> Any:
    dim = dims[path] if path in dims else _likely_dim(node, samples)
    if isinstance(node, torch.Tensor | np.ndarray):
        if dim is None or node.ndim <= dim or node.shape[dim] != samples:  # a transfer hook may have reshaped it
            dim = None if dim is None else _likely_dim(node, samples)
        if dim is None:
            return node
        sliced = node[(slice(None),) * dim + (slice(*span),)]
        return sliced.contiguous() if dim and isinstance(sliced, torch.Tensor) else sliced
    if isinstance(node, list | tuple) and dim == 0 and len(node) == samples:
        return node[slice(*span)]
    members = _members(node) if len(path) < _MAX_DEPTH else {}
    return with_children(
        node, {key: _slice(member, samples, span, dims, (*path, key)) for key, member in members.items()}
    )


def _likely_dim(node: Any, samples: int) -> int | None:
    """For torch's default collation, and for what a transfer hook adds."""
    if isinstance(node, torch.Tensor | np.ndarray):
        return next((dim for dim, size in enumerate(node.shape) if size == samples), None)
    if not isinstance(node, list | tuple) or len(node) != samples:
        return None
    # With two samples, `[images, labels]` has that length too.
    return None if all(_holds_samples(member, samples) for member in node) else 0


def _holds_samples(node: Any, samples: int, depth: int = _MAX_DEPTH) -> bool:
    if isinstance(node, torch.Tensor | np.ndarray):
        return node.shape[:1] == (samples,)
    if isinstance(node, list | tuple) and len(node) == samples:
        return True
    return depth > 0 and any(_holds_samples(member, samples, depth - 1) for member in _members(node).values())
