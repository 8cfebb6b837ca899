"""Aspect one short fit did, in a form that is small enough to keep and to send between ranks."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from trainperf.integrations.lightning.checkpoints import gathered

# Primes, so that they do not line up with the columns of a weight matrix.
_WIDTH, _PERIOD = 1021, 4099
Sketches = dict[str, np.ndarray]


class HookCall(NamedTuple):
    hook: str
    epoch: int
    step: int
    batch: int | None


@dataclass
class Trajectory:
    calls: list[HookCall] = field(default_factory=list)
    # At each optimizer step.
    gradients: list[Sketches] = field(default_factory=list)
    rates: list[list[float]] = field(default_factory=list)
    # The weights at the start, and how far they and the buffers had moved by the end.
    start: Sketches = field(default_factory=dict)
    weights: Sketches = field(default_factory=dict)
    buffers: Sketches = field(default_factory=dict)
    # The last two of these, for each further rank.
    other_ranks: list[tuple[Sketches, list[list[float]]]] = field(default_factory=list)
    batch: int | None = None
    flops_per_sample: float = 0.0
    overflowed: bool = False
    drew_random: bool = False
    # Aspect helps to name a cause.
    has_batch_norm: bool = False
    has_generator: bool = False
    has_plateau: bool = False
    remarks: list[str] = field(default_factory=list)


def sketches(tensors: Iterable[tuple[str, Any]]) -> Sketches:
    """Each rank must call this, since a sharded tensor is made whole."""
    return {name: sketch(gathered(tensor.detach())) for name, tensor in tensors if not nn.parameter.is_lazy(tensor)}


def sketch(tensor: torch.Tensor) -> np.ndarray:
    """A small tensor itself, and of a large one sums of its elements with random signs, which preserves distances."""
    tensor = tensor.to_dense()
    values = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1).float()
    if len(values) > _WIDTH:
        # Signs by row alone would let the rows of a low-rank matrix cancel in every column at once.
        scrambled = _rows(values, _PERIOD) * _signs(_PERIOD, values.device)
        rows = _rows(scrambled.view(-1), _WIDTH)
        values = (rows * _signs(len(rows), values.device)[:, None]).sum(0)
    return values.cpu().numpy().copy()


def _rows(values: torch.Tensor, width: int) -> torch.Tensor:
    return nn.functional.pad(values, (0, -len(values) % width)).view(-1, width)


def _signs(count: int, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(np.random.default_rng(count).choice(np.array([-1, 1], np.float32), count)).to(device)


def minus(first: Sketches, second: Sketches) -> Sketches:
    """A tensor that one of them lacks, or has in another size, counts as zero there."""
    shared = {name for name in first if name in second and first[name].shape == second[name].shape}
    rest = {name: -second[name] for name in second if name not in first}
    return rest | {name: value - second[name] if name in shared else value for name, value in first.items()}


def norms(tensors: Sketches) -> dict[str, float]:
    return {name: float(np.linalg.norm(value.astype(np.float64))) for name, value in tensors.items()}
