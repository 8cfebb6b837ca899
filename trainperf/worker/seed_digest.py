"""A digest of what the seed decided. It shows when a project overrides our seeds with its own."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch

from trainperf._utils.fingerprint import fingerprint, tensor_bytes
from trainperf._utils.rng import RNGState
from trainperf._utils.torch_internals import local
from trainperf._utils.tree import tensors_in
from trainperf.core.run import Run

# Evenly spaced values of each tensor. A large model's weights would take seconds to read whole.
_VALUES_OF_WEIGHT, _VALUES_OF_INPUT = 64, 8192


class SeedDigest:
    """Covers the first batch, each random generator that the first step draws from, and the first weights."""

    def __init__(self) -> None:
        self.digest: str | None = None
        self._parts: list[Any] = []
        self._state_before: RNGState | None = None

    def before_batch(self, run: Run, batch: Any, weights: Iterable[torch.Tensor]) -> None:
        if self._state_before is not None:
            return
        self._state_before = RNGState(run.device)
        self._parts = [_sample(tensor, _VALUES_OF_WEIGHT) for tensor in weights]
        with contextlib.suppress(Exception):  # a batch may be anything
            self._parts += [_sample(tensor, _VALUES_OF_INPUT) for tensor in tensors_in(batch)] or [repr(batch)]

    def after_step(self) -> None:
        if self.digest or self._state_before is None:
            return
        states = self._state_before.state_dict()
        self.digest = fingerprint([self._parts, [states[name] for name in self._state_before.changed()]])
        self._parts = []


def _sample(tensor: torch.Tensor, count: int) -> bytes:
    with contextlib.suppress(Exception):  # lazy, sparse and quantised tensors cannot be read so
        values = local(tensor).detach().contiguous().view(-1)  # `flatten` would take a weight out of NHWC
        with tensor_bytes(values[:: max(1, len(values) // count) | 1].cpu().double()) as data:
            return bytes(data)
    return b""
