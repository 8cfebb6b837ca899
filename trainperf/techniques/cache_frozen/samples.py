"""Tell the samples in a chain's inputs apart, and give each a key that nothing else in the batch affects."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import secrets
from collections.abc import Sequence
from typing import Any

import torch

from trainperf._utils.tree import tree_map
from trainperf.techniques.cache_frozen.calls import ChainInput

# A larger input is hashed on its GPU. Two samples get the same sum in one lane with a chance of at most 2**-32.
_LARGE_BYTES, _LANES = 2**20, 4
_WORDS_AT_ONCE = 2**23
_LIKE_LENGTH, _TOKENS_FOR_A_CALL = 0.7, 256


def cut(tensor: torch.Tensor, dims: Sequence[int], length: int | None) -> torch.Tensor:
    for dim in () if length is None else dims:
        tensor = tensor.narrow(dim, 0, length or 0)
    return tensor


def rows_of(tensor: torch.Tensor, rows: list[int]) -> torch.Tensor:
    """A tensor of indices would have to be sent to the GPU, which waits for it."""
    return torch.cat([tensor[row : row + 1] for row in rows])


class Samples:
    """An input whose first dimension is the batch's size has a row for each sample. Any other is shared by all."""

    def __init__(self, roots: list[ChainInput], count: int, ignores_padding: bool) -> None:
        self.roots, self.count = roots, count
        self.is_batched = tuple(root.tensor.shape[:1] == (count,) for root in roots)
        masks = (root for root, batched in zip(roots, self.is_batched, strict=True) if batched and root.is_mask)
        self.mask = next((root for root in masks if 2 <= root.tensor.dim() <= 4 and root.tensor.numel()), None)
        self.has_mask = self.mask is not None
        self.mask = self.mask if ignores_padding else None
        self.width = self.mask.tensor.shape[-1] if self.mask else 0
        self.token_dims = tuple(map(self._token_dims, roots, self.is_batched))
        self.lengths: list[int | None] = [None] * count
        self.keys: list[bytes] = []

    @property
    def layout(self) -> tuple[Any, ...]:
        """In a batch of one, nothing shows which inputs are shared, or whether samples are mixed."""
        return self.is_batched, self.token_dims, self.count == 1

    def guess_padding_mark(self) -> torch.Tensor | None:
        return _padding_mark(self.mask.tensor) if self.mask else None

    def read(self, others: Any, padding_mark: Any) -> Any:
        """Find the lengths and the keys. Returns `others` on the host, so that a GPU is waited for only once."""
        inputs = [
            _reduced(root.tensor.detach(), self.count if batched else 1) if not dims else root.tensor.detach()
            for root, batched, dims in zip(self.roots, self.is_batched, self.token_dims, strict=True)
        ]
        lengths = _lengths(self.mask.tensor, padding_mark) if self.mask else None
        inputs, lengths, others = _to_host((inputs, lengths, others))
        self.lengths = self.lengths if lengths is None else lengths.tolist()
        parts = list(zip(self.roots, inputs, self.is_batched, self.token_dims, strict=True))

        @functools.cache
        def shared(length: int | None) -> Any:
            digest = hashlib.sha256()
            for root, tensor, batched, dims in parts:
                digest.update(repr(cut(root.tensor, dims, length).shape[batched:]).encode())
                if not batched:
                    _add(digest, cut(tensor, dims, length))
            return digest

        batched = [(tensor.unbind(), [dim - 1 for dim in dims]) for _, tensor, is_batched, dims in parts if is_batched]
        for row, length in enumerate(self.lengths):
            digest = shared(length).copy()
            for rows, dims in batched:
                _add(digest, cut(rows[row], dims, length))
            self.keys.append(digest.digest())
        return others

    def groups(self, rows: list[int]) -> list[list[int]]:
        """Rows of like length, to be run with less padding. A GPU would lose more by the further calls."""
        if not (self.mask and self.mask.tensor.is_cpu):
            return [rows]
        groups: list[list[int]] = []
        longest = 0
        for length, row in sorted(((self.lengths[row] or 0, row) for row in rows), reverse=True):
            if not groups or (length < _LIKE_LENGTH * longest and len(groups[-1]) * longest >= _TOKENS_FOR_A_CALL):
                groups.append([])
                longest = length
            groups[-1].append(row)
        return groups

    def select(self, rows: list[int], length: int | None = None) -> dict[ChainInput, torch.Tensor]:
        selected = {}
        for root, batched, dims in zip(self.roots, self.is_batched, self.token_dims, strict=True):
            tensor = cut(root.tensor, dims, length)
            selected[root] = rows_of(tensor, rows) if batched else tensor.contiguous()
        return selected

    def _token_dims(self, root: ChainInput, batched: bool) -> tuple[int, ...]:
        dims = [
            dim for dim, size in enumerate(root.tensor.shape) if self.mask and size == self.width and dim >= batched
        ]
        return tuple(dims[-2:] if root.is_mask else dims[:1])


def _padding_mark(mask: torch.Tensor) -> torch.Tensor:
    """A guess: what the shortest row ends with. A mask may be boolean or additive, either way up."""
    marks = mask.reshape(len(mask), -1, mask.shape[-1])
    shortest = (marks == marks[:, :1, :1]).any(1).sum(1).argmin()
    return marks[:, 0, -1].index_select(0, shortest[None])


def _lengths(mask: torch.Tensor, padding_mark: torch.Tensor) -> torch.Tensor:
    """Up to the last position that is not marked as padding. Attention over no token spreads over the whole row."""
    positions = torch.arange(1, mask.shape[-1] + 1, device=mask.device)
    lengths = ((mask.reshape(len(mask), -1, mask.shape[-1]) != padding_mark).any(1) * positions).amax(1)
    return lengths.masked_fill(lengths == 0, mask.shape[-1])


def _add(digest: Any, tensor: torch.Tensor) -> None:
    if tensor.dim() == 3 and tensor.stride(0) == 1 and len(tensor) > 1:  # channels last, which a copy would reorder
        digest.update(b"last")
        tensor = tensor.permute(1, 2, 0)
    tensor = tensor.resolve_conj().resolve_neg().contiguous()
    if tensor.numel():
        digest.update((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))


def _to_host(tree: Any) -> Any:
    devices = set()

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        devices.add(tensor.device)
        return tensor.to("cpu", non_blocking=tensor.is_cuda)

    tree = tree_map(tree, torch.Tensor, copy)
    for device in devices:
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()
    return tree


def _reduced(tensor: torch.Tensor, rows: int) -> torch.Tensor:
    return device_hash(tensor, rows) if tensor.is_cuda and tensor.nbytes > _LARGE_BYTES else tensor


def device_hash(tensor: torch.Tensor, rows: int) -> torch.Tensor:
    """For each row, sums of its 32-bit words times random 64-bit factors: a universal hash."""
    data = tensor.contiguous().view(rows, -1).view(torch.uint8)
    words = (torch.nn.functional.pad(data, (0, -data.shape[1] % 4)) if data.shape[1] % 4 else data).view(torch.int32)
    factors = _factors(1 << (words.shape[1] - 1).bit_length(), tensor.device)[:, : words.shape[1]]
    parts = words.split(max(1, _WORDS_AT_ONCE // words.shape[1]))
    return torch.cat([torch.stack([(part * lane).sum(1) for lane in factors], 1) for part in parts])


_SEED = secrets.randbits(63)


@functools.lru_cache(maxsize=8)
def _factors(count: int, device: torch.device) -> torch.Tensor:
    generator = torch.Generator(device).manual_seed(_SEED)
    return torch.empty(_LANES, count, dtype=torch.int64, device=device).random_(-(2**63), None, generator=generator)
