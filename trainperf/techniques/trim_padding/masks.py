"""Find the padding in the arguments of a call, and the dimensions that run along the samples and the sequences.

All of this is guessed from names, shapes and values. A wrong guess fails the experiment, and costs only speed.
"""

import dataclasses
import enum
import functools
import re
from collections import UserDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from trainperf._utils.tree import children

# The keys, positions and attribute names that lead to an argument, or to a member of a batch.
Path = tuple[Any, ...]
Span = tuple[int, int]  # the start and the end, as of a slice

CONSTANTS = (type(None), bool, int, float, str, enum.Enum, torch.dtype, torch.device)
_CONTAINERS = (dict, UserDict, list, tuple)
_MAX_DEPTH, _MAX_MEMBERS = 5, 64
_IGNORED_LABEL = -100
# A mask that is added to the attention scores hides a position with a number below this.
_HIDING_SCORE = -1000
_OTHER_MASKS = re.compile("global|special|head_|loss|causal|perm|masked")
_PADDING_MASKS = re.compile("pad|attention_mask")


def leaves(node: Any, path: Path = ()) -> dict[Path, Any]:
    """What lies in plain containers and dataclasses. Any other object, such as a key-value cache, is a leaf."""
    if not (isinstance(node, _CONTAINERS) or dataclasses.is_dataclass(node)) or len(path) == _MAX_DEPTH:
        return {path: node}
    if len(members := children(node)) > _MAX_MEMBERS:
        return {path: node}
    return {at: leaf for key, member in members.items() for at, leaf in leaves(member, (*path, key)).items()}


def _name(path: Path) -> str:
    return next((key.lower() for key in reversed(path) if isinstance(key, str)), "")


class Mask:
    """A tensor that may tell tokens from padding. Its values are read once, since on a GPU that is a wait."""

    def __init__(self, tensor: torch.Tensor, name: str) -> None:
        self.tensor, self.name, self.is_labels = tensor, name, "label" in name and "mask" not in name
        self.samples, self.length = tensor.shape[0], tensor.shape[-1]

    @functools.cached_property
    def real(self) -> torch.Tensor | None:
        """On the host, True at each sample's tokens. None if the values are not those of a mask."""
        values = self.tensor.detach()
        if self.is_labels:
            return values.cpu() != _IGNORED_LABEL
        if values.dim() > 2:  # in a mask of queries and keys, a padded key is the same for every query
            values = torch.stack(values.reshape(self.samples, -1, self.length).aminmax(dim=1))
        values = values.cpu().float().reshape(-1, self.samples, self.length)
        lowest, highest = values[0], values[-1]
        if values.min() < _HIDING_SCORE:
            return highest > _HIDING_SCORE
        if not torch.equal(values, values.sign().abs()):
            return None
        return lowest == 0 if self._marks_padding(highest == 1) else highest == 1

    def _marks_padding(self, ones: torch.Tensor) -> bool:
        """As torch's own masks do. In a column that is alike in all samples, they all have a token, or none has."""
        if "key_padding" in self.name or "attention_mask" in self.name:
            return "key_padding" in self.name and self.tensor.dtype == torch.bool
        first, last = ones[:, 0], ones[:, -1]
        return not (last if first.any() != first.all() else first).any()

    @functools.cached_property
    def spans(self) -> list[Span]:
        """From each sample's first token to its last. Attention over no token at all spreads over the whole row."""
        assert self.real is not None
        real = self.real.byte()
        starts, ends = real.argmax(1).tolist(), (self.length - real.flip(1).argmax(1)).tolist()
        spans = zip(starts, ends, self.real.any(1).tolist(), strict=True)
        return [(start, end) if has_any or not self.is_labels else (self.length, 1) for start, end, has_any in spans]


class Arguments:
    """Of a call that is under way, or the batch of a step."""

    def __init__(self, node: Any) -> None:
        self.node = node

    @functools.cached_property
    def leaves(self) -> dict[Path, Any]:
        return leaves(self.node)

    @functools.cached_property
    def tensors(self) -> dict[Path, torch.Tensor]:
        found = {path: leaf for path, leaf in self.leaves.items() if isinstance(leaf, torch.Tensor)}
        return {path: t for path, t in found.items() if t.layout == torch.strided and not t.is_nested and t.numel()}

    @functools.cached_property
    def candidates(self) -> list[Mask]:
        """Those that are named masks or labels. Without a named mask, every matrix of integers."""
        plain = {path: t for path, t in self.tensors.items() if type(t) is torch.Tensor and not t.is_meta}
        found = [Mask(t, _name(path)) for path, t in plain.items() if _has_shape_of_mask(t, _name(path))]
        has_named = any("mask" in each.name for each in found)
        return [each for each in found if "mask" in each.name or each.is_labels or not has_named]


def _has_shape_of_mask(tensor: torch.Tensor, name: str) -> bool:
    if tensor.dim() < 2 or tensor.requires_grad or tensor.is_complex() or _OTHER_MASKS.search(name):
        return False
    if "mask" not in name:
        return tensor.dim() == 2 and not tensor.is_floating_point() and "ids" not in name and "type" not in name
    if tensor.dim() == 2:  # a square one may be a causal mask, which all samples share
        is_square = tensor.shape[0] == tensor.shape[1] and not _PADDING_MASKS.search(name)
        return not (is_square and (tensor.is_floating_point() or re.search("tgt|src|attn", name)))
    return tensor.dim() <= 4


class Dims(NamedTuple):
    """Of one tensor."""

    samples: int | None
    sequences: tuple[tuple[int, int], ...]  # each a dimension, and the number of the sequence that runs along it


@dataclass
class Padding:
    """Of one call. Sequences that are padded to the same length may have to stay equal, and so count as one."""

    samples: int
    lengths: list[int]  # by sequence, with the padding
    spans: list[list[Span]]  # by sequence and sample
    dims: dict[Path, Dims]
    masks: list[Mask]

    @property
    def is_on_the_left(self) -> bool:
        return any(start for spans in self.spans for start, _ in spans)

    def with_starts(self, margin: int | None) -> "Padding":
        """Each span starts so many positions earlier, or with None at the first."""
        spans = [[(0 if margin is None else max(0, a - margin), b) for a, b in each] for each in self.spans]
        return dataclasses.replace(self, spans=spans)


def find_padding(own: Arguments, enclosing: Sequence[Arguments]) -> Padding | None:
    """A sequence's mask is the call's own, or else that of the nearest enclosing call or of the step's batch."""
    by_length: dict[int, list[Mask]] = {}
    samples = 0
    for arguments in (own, *reversed(enclosing)):
        taken = {length for length, masks in by_length.items() if not all(mask.is_labels for mask in masks)}
        for mask in arguments.candidates:
            is_wanted = mask.is_labels or mask.length not in taken
            if is_wanted and samples in (0, mask.samples) and _lines_up(mask, own) and mask.real is not None:
                samples = mask.samples
                by_length.setdefault(mask.length, []).append(mask)
                taken |= set() if "mask" in mask.name or mask.is_labels else {mask.length}  # the rest are segments
    if not by_length:
        return None
    lengths, masks = list(by_length), [mask for each in by_length.values() for mask in each]
    dims = {path: _dims(t, _name(path), samples, lengths, masks) for path, t in own.tensors.items()}
    return Padding(samples, lengths, [list(_joined(each)) for each in by_length.values()], dims, masks)


def _lines_up(mask: Mask, own: Arguments) -> bool:
    """With the samples first, or with time first."""
    shapes = (mask.samples, mask.length), (mask.length, mask.samples)
    return any(t.shape[:2] in shapes and t is not mask.tensor for t in own.tensors.values())


def _joined(masks: list[Mask]) -> Iterator[Span]:
    """A decoder's targets often have no mask but their labels. The tokens before the first label then count too."""
    has_mask = not all(mask.is_labels for mask in masks)
    for spans in zip(*(mask.spans for mask in masks), strict=True):
        yield min(start for start, _ in spans) if has_mask else 0, max(end for _, end in spans)


def _dims(tensor: torch.Tensor, name: str, samples: int, lengths: list[int], masks: list[Mask]) -> Dims:
    shape, is_mask = tensor.shape, "mask" in name or "bias" in name
    of_samples = next((dim for dim, size in enumerate(shape[:2]) if size == samples), None)
    is_shared = is_mask and len(shape) == 2 and not any(tensor is mask.tensor for mask in masks)
    if (is_shared and set(shape) <= set(lengths) and not _OTHER_MASKS.search(name.replace("causal", ""))) or (
        len(shape) == 1 and "position" in name and shape[0] in lengths
    ):
        of_samples = None
    fitting = [dim for dim, size in enumerate(shape) if size in lengths and dim != of_samples]
    along = fitting[-2:] if is_mask else [dim for dim in fitting if dim < 2][:1]
    return Dims(of_samples, tuple((dim, lengths.index(shape[dim])) for dim in along))
