"""Find the padding at the end of a batch's sequences, and cut it off.

A plan says which tensors run along the sequence. Shapes only suggest that, so `likely_plans` gives several, and
`experiment.py` finds the right one by running the step.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from trainperf._utils.tree import children, with_children

# The keys, positions and attribute names that lead to a member of a batch.
Path = tuple[Any, ...]
Tensors = dict[Path, torch.Tensor]

# Tensor cores and the fused attention kernels work on multiples of this.
MULTIPLE = 8
_MAX_DEPTH = 6
_MAX_MEMBERS = 256
_MAX_PLANS = 12
_MAX_UNDECIDED = 8
_IGNORED_LABEL = -100
# A mask that is added to the attention scores hides a position with a number below this.
_HIDING_SCORE = -1000


@dataclass(frozen=True)
class Cut:
    """How one tensor is cut. If its padding is one value, `pad_value`, a column that holds any other is always kept."""

    dims: tuple[int, ...]
    pad_value: float | None = None


Plan = dict[Path, Cut]


@dataclass(frozen=True)
class Mask:
    path: Path
    real: torch.Tensor  # True at each token, with the sequence last
    pad_value: float

    @property
    def length(self) -> int:
        return self.real.shape[-1]

    def ends(self) -> torch.Tensor:
        """For each sample, the columns up to its last token."""
        positions = torch.arange(1, self.length + 1, device=self.real.device)
        return (self.real * positions).flatten(1).amax(1)


def padding_share(batch: Any) -> float | None:
    """The share of a batch's token positions that `trim_padding` would cut. None if it has no attention mask."""
    masks = find_masks(batch)
    if not masks:
        return None
    plan = next(iter(likely_plans(batch)), None)
    if not plan:
        return 0.0
    kept = kept_lengths(batch, plan, MULTIPLE)
    cut = sum(mask.real.numel() * (1 - kept.get(mask.length, mask.length) / mask.length) for mask in masks)
    return cut / sum(mask.real.numel() for mask in masks)


def tensors_by_path(node: Any, path: Path = ()) -> Tensors:
    if isinstance(node, torch.Tensor):
        is_dense = node.layout == torch.strided and not node.is_nested
        return {path: node} if is_dense and node.dim() and node.numel() else {}
    if len(path) >= _MAX_DEPTH or callable(node) or (isinstance(node, list | tuple) and len(node) > _MAX_MEMBERS):
        return {}
    found: Tensors = {}
    for key, member in children(node).items():
        found |= tensors_by_path(member, (*path, key))
    return found


def find_masks(batch: Any) -> list[Mask]:
    tensors = tensors_by_path(batch)
    return [mask for path in tensors if (mask := _as_mask(path, tensors))]


def _name(path: Path) -> str:
    return next((key.lower() for key in reversed(path) if isinstance(key, str)), "")


def _as_mask(path: Path, tensors: Tensors) -> Mask | None:
    """Its name or its values must show it: each row has tokens and then padding, as another tensor's rows do."""
    tensor, name = tensors[path], _name(path)
    if tensor.dim() < 2 or tensor.is_complex() or (tensor.is_floating_point() and tensor.dim() > 2 and not name):
        return None
    is_named = "mask" in name
    if is_named and tensor.is_floating_point() and (lowest := tensor.min().item()) < _HIDING_SCORE:
        return Mask(path, tensor > _HIDING_SCORE, lowest)
    if not _is_binary(tensor[:1]) or not _is_binary(tensor):
        return None
    if is_named and any(word in name for word in ("attention", "attn")) and "pad" not in name:
        return Mask(path, tensor != 0, 0)
    others = [other for other in tensors.values() if other is not tensor and _lines_up(other, tensor)]
    tokens = [other for other in others if other.shape == tensor.shape and _holds_tokens(other)]
    # torch's own layers take a mask that is True at the padding.
    for pad_value in (0, 1) if tensor.dtype == torch.bool or "pad" in name else (0,):
        real = tensor != pad_value
        if not others or not real[..., 0].any() or (real[..., 1:] > real[..., :-1]).any():
            continue
        if real.all():
            if is_named or (tokens and not pad_value):
                return Mask(path, real, pad_value)
        elif (is_named and not pad_value) or not tokens or any(_is_uniform(other[~real]) for other in tokens):
            return Mask(path, real, pad_value)
    return None


def _is_binary(tensor: torch.Tensor) -> bool:
    return tensor.dtype == torch.bool or bool(((tensor == 0) | (tensor == 1)).all())


def _is_uniform(values: torch.Tensor) -> bool:
    return bool((values == values.flatten()[0]).all())


def _holds_tokens(tensor: torch.Tensor) -> bool:
    return not tensor.is_floating_point() and not tensor.is_complex() and not _is_binary(tensor)


def _lines_up(tensor: torch.Tensor, mask: torch.Tensor) -> bool:
    """With the samples first, or with time first."""
    return tensor.shape[: mask.dim()] == mask.shape or tensor.shape[:2] in (
        (len(mask), mask.shape[-1]),
        mask.shape[::-1],
    )


def likely_plans(batch: Any) -> list[Plan]:
    """The likeliest first. There is none unless some mask of this batch ends in a column of padding."""
    tensors, masks = tensors_by_path(batch), find_masks(batch)
    ends: dict[int, int] = defaultdict(int)  # by padded length: sequences of one length may have to stay so
    for mask in masks:
        ends[mask.length] = max(ends[mask.length], int(mask.ends().max()))
    if all(end == length for length, end in ends.items()):
        return []
    for path, tensor in tensors.items():
        # A decoder's targets often have no mask but this value.
        if "label" in _name(path) and tensor.dim() == 2 and tensor.shape[1] not in ends:
            used = int(_extent(tensor, 1, _IGNORED_LABEL))
            if 0 < used < tensor.shape[1]:
                ends[tensor.shape[1]] = used
    samples = len(masks[0].real)
    options = {path: _cuts(tensor, samples, ends) for path, tensor in tensors.items()}
    for mask in masks:
        last = mask.real.dim() - 1
        dims = tuple(dim for dim in range(1, last + 1) if mask.real.shape[dim] == mask.length)
        options[mask.path] = [Cut(dims[::-1], mask.pad_value)]
    # A plan that left the tokens whole could pass for a model that ignores the mask.
    for path in filter(None, (_tokens_of(mask, tensors, masks) for mask in masks)):
        options[path] = [cut for cut in options[path] if cut] or [None]
    return _combined(options)


def _tokens_of(mask: Mask, tensors: Tensors, masks: list[Mask]) -> Path | None:
    taken = [each.path for each in masks]
    paths = [path for path, tensor in tensors.items() if path not in taken and _lines_up(tensor, mask.real)]

    def likeness(path: Path) -> tuple[bool, ...]:
        return "input" in _name(path), "label" not in _name(path), _holds_tokens(tensors[path]), tensors[path].dim() > 2

    return max(paths, key=likeness, default=None)


def _cuts(tensor: torch.Tensor, samples: int, ends: dict[int, int]) -> list[Cut | None]:
    """The ways to treat a tensor, the likeliest first. A dimension of the right size may still be one of classes."""
    of_samples = next((dim for dim, size in enumerate(tensor.shape) if size == samples), None)
    dims = [dim for dim, size in enumerate(tensor.shape) if size in ends and dim != of_samples]
    if not dims:
        return [None]
    choices = dict.fromkeys([(dims[0],), tuple(dims), (dims[-1],)])
    cuts = [Cut(chosen, _pad_value(tensor, chosen[0], ends[tensor.shape[chosen[0]]])) for chosen in choices]
    is_likely = cuts[0].pad_value is not None or _counts_positions(tensor)
    return [*cuts, None] if is_likely else [None, *cuts]


def _pad_value(tensor: torch.Tensor, dim: int, end: int) -> float | None:
    """From the second half of the padding, since labels may go on after the mask has ended."""
    start = (end + tensor.shape[dim]) // 2
    tail = tensor.narrow(dim, start, tensor.shape[dim] - start)
    return tail.flatten()[0].item() if tail.numel() and _is_uniform(tail) else None


def _counts_positions(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64) and bool((tensor.diff() == 1).all())


def _combined(options: dict[Path, list[Cut | None]]) -> list[Plan]:
    """Each tensor's likeliest treatment, then a cut of them all, and then those that depart least from the first."""
    likeliest = {path: cuts[0] for path, cuts in options.items()}
    everything = {path: next(filter(None, cuts), None) for path, cuts in options.items()}
    undecided = [path for path, cuts in options.items() if len(cuts) > 1][:_MAX_UNDECIDED]

    def departures() -> Iterator[dict[Path, Cut | None]]:
        for count in range(1, len(undecided) + 1):
            for paths in itertools.combinations(undecided, count):
                for cuts in itertools.product(*(options[path][1:] for path in paths)):
                    if (plan := likeliest | dict(zip(paths, cuts, strict=True))) != everything:
                        yield plan

    first = [likeliest] if everything == likeliest else [likeliest, everything]
    plans = itertools.islice(itertools.chain(first, departures()), _MAX_PLANS)
    return [{path: cut for path, cut in plan.items() if cut} for plan in plans]


def _extent(tensor: torch.Tensor, dim: int, pad_value: float) -> torch.Tensor:
    """The columns up to the last that holds anything but the pad_value."""
    used = (tensor != pad_value).movedim(dim, 0).reshape(tensor.shape[dim], -1).any(1)
    return (used * torch.arange(1, len(used) + 1, device=used.device)).max()


def kept_lengths(batch: Any, plan: Plan, multiple: int) -> dict[int, int]:
    """For each padded length that can be shortened, the columns to keep. Empty if the plan is for other batches."""
    tensors = tensors_by_path(batch)
    if any(path not in tensors or tensors[path].dim() <= max(cut.dims) for path, cut in plan.items()):
        return {}
    extents = defaultdict(list)
    for path, cut in plan.items():
        if cut.pad_value is not None:
            extents[tensors[path].shape[cut.dims[0]]].append(_extent(tensors[path], cut.dims[0], cut.pad_value))
    kept = {}
    for length, found in extents.items():
        # One read for all of them, since on a GPU each is a wait. A single column could be squeezed away.
        needed = max(2, int(torch.stack([extent.to(found[0].device) for extent in found]).max()))
        if (rounded := -(-needed // multiple) * multiple) < length:
            kept[length] = rounded
    return kept


def trimmed(node: Any, plan: Plan, kept: dict[int, int], path: Path = ()) -> Any:
    """A copy of the batch, of its own type. The original is left as it is."""
    if path in plan:
        for dim in plan[path].dims:
            node = node.narrow(dim, 0, kept.get(node.shape[dim], node.shape[dim]))
        return node.contiguous()  # steps call `.view`
    ahead = {planned[len(path)] for planned in plan if planned[: len(path)] == path}
    members = children(node)
    return with_children(node, {key: trimmed(members[key], plan, kept, (*path, key)) for key in ahead})
