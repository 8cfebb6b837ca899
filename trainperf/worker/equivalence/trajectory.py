"""What one short fit did, in a form that is small enough to keep and to send between ranks."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from trainperf.integrations.lightning.checkpoints import gathered
from trainperf.measure.sketch import Sketches, sketches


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
    # What helps to name a cause.
    has_batch_norm: bool = False
    has_generator: bool = False
    has_plateau: bool = False
    remarks: list[str] = field(default_factory=list)


def whole_sketches(tensors: Iterable[tuple[str, Any]]) -> Sketches:
    """Each rank must call this, since a sharded tensor is gathered."""
    return sketches((name, gathered(tensor.detach())) for name, tensor in tensors if not nn.parameter.is_lazy(tensor))
