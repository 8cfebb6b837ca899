"""The ranks of a run."""

import time
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from trainperf._utils import torch_internals


@dataclass(frozen=True)
class World:
    size: int = 1
    tensor_parallel: int = 1
    # If the settings changed the ranks, the number that the script was written for. The new ranks then share the
    # batch that those would have seen. None if the ranks are the script's own.
    original_ranks: int | None = None

    @property
    def ranks(self) -> int:
        """The data-parallel ranks. Those of one tensor-parallel group see the same data, and count as one."""
        return self.size // self.tensor_parallel

    @property
    def rank(self) -> int:
        return dist.get_rank() // self.tensor_parallel if self.size > 1 and dist.is_initialized() else 0

    @property
    def overrides_ranks(self) -> bool:
        return self.original_ranks is not None

    @property
    def script_ranks(self) -> int:
        """The ranks that each take one of the script's batches in a step, as the script was written."""
        return self.original_ranks or self.ranks

    def gather(self, value: Any) -> list[Any]:
        """The value that each process passed. All of them must call this."""
        values = [value] * self.size
        if self.size > 1:
            with torch.inference_mode(False):
                dist.all_gather_object(values, value)
        return values

    def all_arrive(self, place: str, seconds: float) -> bool:
        """Whether every process calls this in time. It uses no collective, since the others may be waiting in one."""
        store, key, deadline = torch_internals.default_store(), f"trainperf/{place}", time.monotonic() + seconds
        complete = -(-store.add(key, 1) // self.size) * self.size
        while store.add(key, 0) < complete:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        return True
