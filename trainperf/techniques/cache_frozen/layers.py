"""What is known of each module, and which weights train."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from trainperf._utils.tree import tensors_in
from trainperf.techniques.cache_frozen.calls import FrozenOutput, Signature
from trainperf.techniques.cache_frozen.state import LayerState

if TYPE_CHECKING:
    from trainperf.core.run import Run

# A layer's output that is still around after so many more calls is being collected, as for the end of an epoch.
_CALLS_TO_OUTLIVE = 2


class Layer:
    def __init__(self, name: str, module: nn.Module) -> None:
        self.name, self.module = f"`{name}`" if name else "the model", module
        self.states: list[LayerState] = []  # the latest first
        self.signatures: dict[Any, Signature] = {}
        self.trained_weight: torch.Tensor | None = None  # the one that was last found within it
        self.has_run_with_grad = self.has_run_in_training = False
        self.changes_in_training = False  # as BatchNorm does. No evaluation is then like the one before
        self.is_ruled_out = False
        self.stopped: set[bool] = set()  # True for training, False for evaluation
        self.weight_changes = 0
        self._recent: deque[list[weakref.ref[FrozenOutput]]] = deque()

    def state(self) -> LayerState | None:
        """One that it has been in before, such as `eval`."""
        for place, state in enumerate(self.states):
            if state.holds():
                self.states.insert(0, self.states.pop(place))
                return state
        return None

    def masks_in(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> set[int]:
        """The ids of the tensors that are passed under a name such as `attention_mask`."""
        named = [*zip(self._argument_names, args, strict=False), *kwargs.items()]
        named += [item for _, value in named if hasattr(value, "items") for item in value.items()]
        return {id(value) for name, value in named if "mask" in str(name) and isinstance(value, torch.Tensor)}

    def remember(self, outputs: Any) -> None:
        """What is collected is computed now, while the weights are still the same."""
        self._recent.append([weakref.ref(each) for each in tensors_in(outputs) if isinstance(each, FrozenOutput)])
        for reference in self._recent.popleft() if len(self._recent) > _CALLS_TO_OUTLIVE else ():
            if (output := reference()) is not None:
                output.value()

    @functools.cached_property
    def _argument_names(self) -> list[str]:
        try:
            return list(inspect.signature(type(self.module).forward).parameters)[1:]
        except (TypeError, ValueError):
            return []


class TrainedWeights:
    """A weight is frozen if it needs no gradient, is in no optimizer, or has only been used under `no_grad`."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.changing: set[torch.Tensor] = set()  # whatever they say of themselves
        self._used_with_grad: set[torch.Tensor] = set()
        self._optimized: set[torch.Tensor] = set()
        self._count = 0
        self.module: nn.Module | None = None  # one that trains, whose mode tells training from evaluation

    def note_call(self, layer: Layer) -> None:
        if not layer.has_run_with_grad and torch.is_grad_enabled():
            layer.has_run_with_grad = True
            self._used_with_grad.update(own := list(layer.module.parameters(recurse=False)))
            self.module = layer.module if layer.module.training and self.first_in(own) is not None else self.module

    def first_in(self, weights: Iterable[torch.Tensor]) -> torch.Tensor | None:
        for weight in weights:
            if self.changing and weight in self.changing:
                return weight
            gets_gradient = weight.requires_grad and (torch.is_grad_enabled() or weight in self._used_with_grad)
            if gets_gradient and (not self.run.optimizers or self.is_optimized(weight)):
                return weight
        return None

    def is_optimized(self, weight: torch.Tensor) -> bool:
        if weight not in self._optimized:
            groups = [group["params"] for optimizer in self.run.optimizers for group in optimizer.param_groups]
            if self._count != (count := sum(map(len, groups))):
                self._optimized, self._count = {each for group in groups for each in group}, count
        return weight in self._optimized
