"""The global random generators."""

import random
from collections.abc import Callable

import numpy as np
import torch


def global_random_state(device: torch.device) -> Callable[[], None]:
    """Record the global generators of torch (the CPU's and the device's), NumPy and `random`. Returns the way back."""
    cpu, numpy, python = torch.get_rng_state(), np.random.get_state(legacy=False), random.getstate()
    backend = None if device.type in ("cpu", "meta") else torch.get_device_module(device)
    on_device = backend.get_rng_state(device) if backend else None

    def restore() -> None:
        torch.set_rng_state(cpu)
        np.random.set_state(numpy)
        random.setstate(python)
        if backend:
            backend.set_rng_state(on_device, device)

    return restore
