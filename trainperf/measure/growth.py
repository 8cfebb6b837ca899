"""What a training holds on to, for telling a leak."""

from typing import Any

import torch

from trainperf.measure.memory import heap_bytes


def container_sizes(trainer: Any) -> dict[str, int]:
    """The length of each list, dict and set on the module's layers and on the project's callbacks."""
    callbacks = [callback for callback in trainer.callbacks if not type(callback).__module__.startswith("trainperf.")]
    owners = [*trainer.lightning_module.named_modules(), *((type(owner).__name__, owner) for owner in callbacks)]
    return {
        f"{path}.{name}".lstrip("."): len(value)
        for path, owner in owners
        for name, value in vars(owner).items()
        if isinstance(value, list | dict | set)
    }


def held_bytes(device: torch.device) -> int:
    return heap_bytes() + (torch.cuda.memory_allocated(device) if device.type == "cuda" else 0)
