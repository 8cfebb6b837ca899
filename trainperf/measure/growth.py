"""What a training holds on to, for telling a leak."""

from collections.abc import Iterable
from typing import Any

import torch

from trainperf.measure.memory import heap_bytes


def container_sizes(model: torch.nn.Module, others: Iterable[Any]) -> dict[str, int]:
    """The length of each list, dict and set on the model's layers, and on other objects such as callbacks."""
    users = [owner for owner in others if not type(owner).__module__.startswith("trainperf.")]
    owners = [*model.named_modules(), *((type(owner).__name__, owner) for owner in users)]
    return {
        f"{path}.{name}".lstrip("."): len(value)
        for path, owner in owners
        for name, value in vars(owner).items()
        if isinstance(value, list | dict | set)
    }


def held_bytes(device: torch.device) -> int:
    return heap_bytes() + (torch.cuda.memory_allocated(device) if device.type == "cuda" else 0)
