"""Sum up what the seed decided, so that the supervisor can tell one seed that ran twice from two."""

import contextlib
import hashlib
import pickle
from typing import Any

import torch
from lightning.pytorch import Callback

from trainperf._utils.torch_internals import local
from trainperf._utils.tree import tensors_in
from trainperf.worker.seeds import random_state

# Evenly spaced values of each tensor. A large model's weights would take seconds to read whole.
_VALUES_OF_WEIGHT, _VALUES_OF_INPUT = 64, 8192


class SeedDigest(Callback):
    """Of the first weights, the first batch, and each random generator that the first step draws from."""

    def __init__(self) -> None:
        self.digest: str | None = None
        self._parts: list[Any] = []
        self._state_before: dict[str, bytes] | None = None

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._state_before is not None:
            return
        self._state_before = _generators(pl_module.device)
        weights = [*pl_module.parameters(), *pl_module.buffers()]
        self._parts = [_sample(tensor, _VALUES_OF_WEIGHT) for tensor in weights]
        with contextlib.suppress(Exception):  # a batch may be anything
            self._parts += [_sample(tensor, _VALUES_OF_INPUT) for tensor in tensors_in(batch)] or [repr(batch)]

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        if self.digest or self._state_before is None:
            return
        after = _generators(pl_module.device)
        drawn_from = [state for name, state in self._state_before.items() if state != after[name]]
        self.digest = hashlib.sha256(repr([self._parts, drawn_from]).encode()).hexdigest()[:16]
        self._parts = []


def _sample(tensor: torch.Tensor, count: int) -> bytes:
    with contextlib.suppress(Exception):  # lazy, sparse and quantised tensors cannot be read so
        values = local(tensor).detach().flatten()
        return values[:: max(1, len(values) // count) | 1].cpu().double().numpy().tobytes()
    return b""


def _generators(device: torch.device) -> dict[str, bytes]:
    state = random_state(include_cuda=False)
    tensors = {"torch": state["torch"]} | ({"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {})
    plain = {name: pickle.dumps(state[name]) for name in ("python", "numpy")}
    return plain | {name: tensor.numpy().tobytes() for name, tensor in tensors.items()}
