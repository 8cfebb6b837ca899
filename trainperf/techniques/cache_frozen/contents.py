"""Notice that tensors have new values, without reading all of a large model in every step."""

import functools
import weakref
import zlib
from typing import Any

import torch
from torch import nn

from trainperf._utils import torch_internals
from trainperf._utils.fingerprint import tensor_bytes
from trainperf._utils.patch import Undo
from trainperf._utils.snapshot_entries import has_plain_memory
from trainperf._utils.weight_writes import before_weight_writes

_SAMPLED_WORDS = 64  # of each tensor
# Words are added up in so many columns. In a single sum, swapped rows or flipped signs would cancel.
_COLUMNS = 1021


class _Memory:
    """One tensor's, with what may have written to it. All who watch the tensor share this, and its views."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.touches = tensor, 0
        self.aliases: list[weakref.ref[torch.Tensor]] = []
        self._place: Any = None

    def mark(self) -> Any:
        """It stays the same for as long as nothing can have written to the tensor."""
        tensor = self.tensor
        if (place := (tensor.data_ptr(), tensor.shape, tensor.stride())) != self._place:
            self._place = place
            self._make_views()
        is_exposed = self._is_exposed()
        mark = torch_internals.version_of(tensor), place, self.touches + is_exposed
        self.touches += 2 * is_exposed  # the next mark differs too, even if the alias is gone by then
        return mark

    def parts(self) -> list[torch.Tensor]:
        """A few numbers that depend on all of its words."""
        return [self._rows.sum(0, dtype=torch.int32), self._rest] if self._has_rows else [self._rest]

    def _is_exposed(self) -> bool:
        """Only a parameter tells when its `.data` is taken, and an alias that is kept can be written to at any time."""
        self.aliases = self.aliases and [alias for alias in self.aliases if alias() is not None]
        if self.aliases or type(self.tensor) is not nn.Parameter:
            return True
        return self._is_whole_storage and torch_internals.memory_users(self.tensor) > _own_users()

    def _make_views(self) -> None:
        words = _as_words(self.tensor)
        end = len(words) - len(words) % _COLUMNS
        # As `.data`, each is one user of the memory, and has no base that would be another.
        views = words[:end].view(-1, _COLUMNS), words[end:], words[:: len(words) // _SAMPLED_WORDS | 1]
        self._rows, self._rest, self.sample = (view.data for view in views)
        self._has_rows, self._is_whole_storage = end > 0, words.nbytes == words.untyped_storage().nbytes()


_memories: weakref.WeakValueDictionary[int, _Memory] = weakref.WeakValueDictionary()


@functools.cache
def _own_users() -> int:
    """The weight and our views. Whether its storage object counts too depends on the version of torch."""
    memory = _Memory(nn.Parameter(torch.empty(1, device="cpu")))
    memory._make_views()
    return torch_internals.memory_users(memory.tensor)


def watch_data() -> Undo:
    """A write through `.data` leaves no mark on a weight, so taking `.data` has to."""

    def touch(weight: torch.Tensor, alias: torch.Tensor | None) -> None:
        if memory := _memories.get(id(weight)):
            memory.touches += 1
            if alias is not None:
                memory.aliases = [weakref.ref(alias), *(each for each in memory.aliases if each() is not None)]

    return before_weight_writes(touch)


class TensorContents:
    """Each look reads all of the tensors that may have been written to.

    For a write that bypasses torch, it also reads a few words of every tensor, and all of some others in turn.
    """

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        plain = (tensor for tensor in tensors if not _is_opaque(tensor) and tensor.numel())
        self._memories = [_memories.setdefault(id(tensor), _Memory(tensor)) for tensor in plain]
        self.is_complete = not any(map(_is_opaque, tensors))
        self._marks: dict[int, Any] = {}
        self._known: dict[Any, int] = {}
        self._turn, self._overspent = 0, 0.0

    def look(self, budget: float) -> list[tuple[dict[Any, int], torch.Tensor]]:
        """For `have_changed`, once it is on the host. `budget` is the bytes to read of unmarked tensors."""
        marks = {at: memory.mark() for at, memory in enumerate(self._memories)}
        chosen, self._marks = {at for at, mark in marks.items() if self._marks.get(at) != mark}, marks
        budget -= self._overspent  # a tensor is read whole, however large
        while budget > 0 and len(chosen) < len(marks):
            self._turn = (self._turn + 1) % len(marks)
            chosen.add(self._turn)
            budget -= self._memories[self._turn].tensor.nbytes
        self._overspent = max(0, -budget)
        by_device: dict[torch.device, dict[Any, list[torch.Tensor]]] = {}
        for at, memory in enumerate(self._memories):
            parts = by_device.setdefault(device := memory.sample.device, {})
            parts.setdefault(device, []).append(memory.sample)
            if at in chosen:
                parts[at] = memory.parts()
        return [
            (
                {key: sum(map(torch.Tensor.numel, each)) for key, each in parts.items()},
                torch.cat([part for each in parts.values() for part in each]).int(),
            )
            for parts in by_device.values()
        ]

    def have_changed(self, found: list[tuple[dict[Any, int], torch.Tensor]]) -> bool:
        now: dict[Any, int] = {}
        for sizes, words in found:
            with tensor_bytes(words) as data:
                start = 0
                for key, size in sizes.items():
                    now[key] = zlib.crc32(data[start : (start := start + size * words.element_size())])
        has_changed = any(self._known.get(key, value) != value for key, value in now.items())
        self._known |= now
        if has_changed:  # the sums that were not read this time may be out of date
            self._known, self._marks = now, {}
        return has_changed


def _is_opaque(tensor: torch.Tensor) -> bool:
    return type(tensor) not in (torch.Tensor, nn.Parameter) or not has_plain_memory(tensor)


def _as_words(tensor: torch.Tensor) -> torch.Tensor:
    """Its memory as a vector of integers, which follows later writes."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    with torch.inference_mode(tensor.is_inference()):
        flat = tensor.detach().as_strided((span,), (1,)).view(torch.uint8)
        return flat if len(flat) % 4 or flat.storage_offset() % 4 else flat.view(torch.int32)
