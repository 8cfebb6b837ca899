"""Weight micro-batches and ranks so that their gradients add up to that of the whole batch.

Lightning takes a plain mean of the pieces. That is wrong when they hold different numbers of samples or valid
tokens, when the last window of an epoch is short, and when the loss is a sum.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from trainperf.measure.memory import local

_MEAN, _SUM = 1, 2  # at::Reduction
_PASS_THROUGH = ("_DDPSink", "ToCopy", "Clone")
Number = float | torch.Tensor


def denominator(loss: torch.Tensor, samples: int) -> Number | None:
    """What the loss is a mean over, read from its autograd graph; None if it is a sum."""
    root: Any = loss.grad_fn
    output = loss.output_nr
    while root is not None and root.name().startswith(_PASS_THROUGH):
        root, output = root.next_functions[output]
    if getattr(root, "_saved_reduction", None) == _SUM:
        return None
    found, seen = [], set()
    nodes: list[Any] = [root] if root else []
    while nodes:
        node = nodes.pop()
        if node.name().startswith("NllLoss"):
            found += [node._saved_total_weight.float()] if node._saved_reduction == _MEAN else []
            continue
        for parent, output in node.next_functions:
            # Only the scalar arithmetic after the reduction is of interest.
            if parent is not None and parent not in seen and not parent._input_metadata[output].shape:
                seen.add(parent)
                nodes.append(parent)
    # Cross-entropy keeps its own count, which allows for ignored labels and class weights.
    return found[0] if len(found) == 1 else float(samples)


@dataclass
class Window:
    """One optimizer step. Its total weight is known only at the end, so the gradients are corrected then."""

    accumulate: int
    world_size: int
    device: torch.device
    _reference: Number | None = None
    _total: Number = 0.0

    def scale(self, weight: Number | None, real: bool, data_ranks: int) -> Number:
        """The factor for a loss that Lightning has divided by `accumulate`, and that ranks will average."""
        if weight is None:
            return self.accumulate * data_ranks * real
        weight = weight * real
        if self._reference is None:
            # Any positive number will do. One near the weights keeps fp16 gradients in range.
            self._reference = _positive(self._mean_over_ranks(weight))
        self._total = self._total + weight
        return weight / self._reference

    def close(self, parameters: Iterable[torch.Tensor]) -> None:
        reference, total, self._reference, self._total = self._reference, self._total, None, 0.0
        if reference is None or self.accumulate == 1:
            return
        factor: Any = reference * self.accumulate / _positive(self._mean_over_ranks(total))
        if self.device.type != "cpu" or float(factor) != 1:
            with torch.no_grad():
                torch._foreach_mul_([local(p.grad) for p in parameters if p.grad is not None], factor)

    def _mean_over_ranks(self, value: Number) -> Number:
        if self.world_size == 1:
            return value
        total = torch.zeros((), device=self.device) + value
        dist.all_reduce(total)
        return total / self.world_size


def _positive(value: Number) -> Number:
    return value + (value == 0)
