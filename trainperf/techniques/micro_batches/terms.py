"""Read a loss as a sum of terms, from the scalar end of its autograd graph, and weight each term's gradient.

A term is a sum over samples, divided by something. Its gradient with respect to that sum is therefore one over the
count that it is a mean of, whether the count was a tensor, a Python number or cross-entropy's own.
"""

import functools
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from trainperf._utils import torch_internals

Node = Any  # of the autograd graph
Number = float | torch.Tensor

WHOLE_LOSS = "loss"
_DDP_OUTPUT = "_DDPSink"
_ADDS = ("AddBackward", "SubBackward", "StackBackward")
_SCALES = ("MulBackward", "DivBackward", "NegBackward", "RsubBackward")
_RESHAPES = ("ToCopy", "Clone", "ViewBackward", "ReshapeAlias", "Squeeze", "Unsqueeze", "Alias", _DDP_OUTPUT)
_STEPS_TO_A_MASK = 4
_ONE = 1.001  # with an epsilon that was added to it


class Reduction(Enum):
    SUM = "a sum over the samples"
    COUNTED = "a mean over a count that can differ between micro-batches, such as the valid tokens"
    SAMPLES = "a mean over the samples, or a term that does not depend on them"


class ScalarValues(TorchFunctionMode):
    """Keeps the value of each scalar that a step computes, by its node. The graph itself holds no values."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[Node, torch.Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **kwargs or {})
        if (
            not torch.compiler.is_compiling()
            and type(output) is torch.Tensor
            and output.grad_fn
            and output.numel() == 1
        ):
            self.values[output.grad_fn] = output.detach().reshape(()).clone()
        return output


@dataclass
class Term:
    """What flows from `parent` into its input number `slot`."""

    parent: Node
    slot: int
    node: Node
    gradient: torch.Tensor  # of the loss with respect to this term
    value: torch.Tensor  # its contribution to the loss
    divisor: torch.Tensor | None  # of the nearest division between it and the loss
    key: str = WHOLE_LOSS

    def __post_init__(self) -> None:
        reductions = list(_reductions(self.node, self.gradient))
        # Label smoothing adds a second sum, over the same targets.
        chosen = [pair for pair in reductions if pair[0].name().startswith("NllLoss")] or reductions
        self._reduction: Node | None = chosen[0][0] if len(chosen) == 1 else None
        self._slope = chosen[0][1] if len(chosen) == 1 else self.gradient  # the loss's gradient at the reduction
        self._reductions = [node for node, _ in reductions]

    @property
    def likely_reduction(self) -> Reduction | None:
        """As far as the graph tells. None where it hides its reductions, as compiled code does."""
        if not self._reductions or any(torch_internals.reduction_divisor(node) is None for node in self._reductions):
            return None
        if self.divisor is None and not any(map(torch_internals.is_mean, self._reductions)):
            return Reduction.SUM
        return Reduction.SAMPLES if self._reduction is None else Reduction.COUNTED

    @property
    def addends(self) -> int:
        """How many numbers a plain sum adds up. 0 for any other term."""
        sums = self._reductions if self.likely_reduction is Reduction.SUM else []
        return sum(torch_internals.input_size(node, 0) for node in sums)

    def count(self) -> torch.Tensor | None:
        """Proportional to the number of things that the term is a mean of."""
        if self._reduction is None or (divisor := torch_internals.reduction_divisor(self._reduction)) is None:
            return None
        slope = self._slope.float().abs().reshape(())
        is_sum = not torch_internals.is_mean(self._reduction)
        if is_sum and (scaling := self._scaling()):  # as in (losses * mask / mask.sum()).sum()
            with torch.no_grad():
                spread = _backward(self._reduction, 0, self._slope)[0]
                slope = _backward(scaling, 0, spread)[next(iter(_inputs(scaling)))].abs().max().float()
            slope = torch.where(slope.isnan() & self._slope.isfinite(), torch.inf, slope).reshape(())  # 0 / 0
        # A count that is not a number stays so: the loss has diverged, and that must show.
        count = torch.where(slope == 0, 0, divisor / slope)
        if self.divisor is not None:
            count = torch.where(self.divisor.reshape(()) == 0, 0, count)
        # A mean over nothing is often written with `clamp(min=1)`, which would count as one.
        may_be_clamped = is_sum and self.divisor is not None and bool(self.divisor <= _ONE)
        return torch.zeros_like(count) if may_be_clamped and _sums_nothing(self._reduction, self._slope) else count

    def _scaling(self) -> Node | None:
        """The product or quotient that an undivided sum adds up, which may be where its mean is taken."""
        if self.divisor is not None or self._reduction is None or not self._reduction.name().startswith("SumBackward"):
            return None
        node = _inputs(self._reduction)[0]
        is_scaling = node.name().startswith(("MulBackward", "DivBackward")) and len(_inputs(node)) == 1
        return node if is_scaling and torch_internals.input_size(self._reduction, 0) else None

    def weigh(self, weight: Number, hooks: ExitStack) -> None:
        """Scale this term's gradient in backward passes, until `hooks` closes."""
        hooks.enter_context(self.parent.register_hook(functools.partial(_scale, self.slot, weight)))
        if isinstance(weight, torch.Tensor) and (scaling := self._scaling()):  # it may divide by zero
            slot = next(iter(_inputs(scaling)))
            hooks.enter_context(scaling.register_hook(functools.partial(_scale, slot, (weight != 0).float())))


def _scale(slot: int, weight: Number, gradients: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
    return tuple(weighted(g, weight) if i == slot and g is not None else g for i, g in enumerate(gradients))


def weighted(value: torch.Tensor, weight: Number) -> torch.Tensor:
    """With no weight it is zero, even where it is a mean over nothing and so not a number."""
    if isinstance(weight, torch.Tensor):
        return torch.where(weight != 0, value * weight, 0).to(value.dtype)
    return value * weight if weight else torch.zeros_like(value)


def read_terms(loss: torch.Tensor, values: dict[Node, torch.Tensor] | None) -> tuple[torch.Tensor, list[Term]]:
    """A copy of the loss to go back from, and its terms. Without `values` the whole loss is one term."""
    loss = loss.clone()
    terms: dict[tuple[Node, int], Term] = {}

    # Not a recursive closure: that is a reference cycle, and would keep a graph that has no backward pass alive.
    paths: list[tuple[Node, int, torch.Tensor, torch.Tensor, torch.Tensor | None]] = [
        (loss.grad_fn, 0, torch.ones_like(loss), loss.detach().reshape(()).clone(), None)
    ]
    with torch.no_grad():
        while paths:
            parent, slot, gradient, value, divisor = paths.pop()
            node, output = parent.next_functions[slot]
            if values and (known := _value_of(node, values)) is not None:
                value = gradient.reshape(()) * known
            if slots := _linear_inputs(node, output, values):
                gradients = _backward(node, output, gradient)
                if node.name().startswith("DivBackward"):
                    divisor = 1 / _backward(node, output, torch.ones_like(gradient))[0]
                paths += [(node, inner, gradients[inner], value, divisor) for inner in reversed(slots)]
                continue
            if earlier := terms.get((parent, slot)):  # it was reached by another path too
                gradient, value = earlier.gradient + gradient, earlier.value + value
            terms[parent, slot] = Term(parent, slot, node, gradient, value, divisor)
    seen: Counter[str] = Counter()
    for term in terms.values() if values else ():
        term.key = f"{term.node.name()} {seen[term.node.name()]}"
        seen[term.node.name()] += 1
    return loss, list(terms.values())


def _value_of(node: Node, values: dict[Node, torch.Tensor]) -> torch.Tensor | None:
    weight = getattr(node, "variable", None)  # a learned scalar, such as the weight of a task
    return values.get(node) if weight is None else weight.detach().reshape(())


def _inputs(node: Node) -> dict[int, Node]:
    return {slot: child for slot, (child, _) in enumerate(node.next_functions) if child is not None}


def _is_scalar(node: Node, slot: int) -> bool:
    return torch_internals.input_size(node, slot) == 1


def _linear_inputs(node: Node, output: int, values: dict[Node, torch.Tensor] | None) -> list[int]:
    """The inputs of a node that only adds or scales scalars. Nothing for any other, which is then a term."""
    name, inputs = node.name(), _inputs(node)
    if name.startswith(_DDP_OUTPUT):
        return [output]
    if name.startswith(("SumBackward", "MeanBackward")):  # as in torch.stack(losses).sum()
        is_stack = bool(values) and inputs[0].name().startswith("StackBackward")
        return [0] if is_stack and _linear_inputs(inputs[0], 0, values) else []
    if not name.startswith(_ADDS + _SCALES + _RESHAPES) or not all(_is_scalar(node, slot) for slot in inputs):
        return []
    if len(inputs) == 1:
        return [] if name.startswith("DivBackward") and 0 not in inputs else list(inputs)
    # What a library function adds up inside has no values here, and stays one term.
    are_known = values is not None and all(_value_of(child, values) is not None for child in inputs.values())
    return list(inputs) if name.startswith(_ADDS) and are_known else []


def _backward(node: Node, output: int, gradient: torch.Tensor) -> dict[int, torch.Tensor]:
    """One node's gradients. Called outside autograd's engine, it runs no hook and frees nothing."""
    if node.name().startswith(_DDP_OUTPUT):
        return {output: gradient}
    gradients = node(gradient)
    return dict(enumerate(gradients if isinstance(gradients, tuple) else [gradients]))


def _reductions(node: Node, gradient: torch.Tensor, depth: int = 12) -> Iterator[tuple[Node, torch.Tensor]]:
    """The nodes under this one that turn many numbers into one, each with the loss's gradient there."""
    inputs = _inputs(node)
    is_opaque = isinstance(node, torch.autograd.function.BackwardCFunction) or not depth
    if is_opaque or torch_internals.reduction_divisor(node) is not None or not all(_is_scalar(node, s) for s in inputs):
        yield node, gradient
    elif inputs:
        gradients = _backward(node, 0, gradient)
        for slot, child in inputs.items():
            yield from _reductions(child, gradients[slot], depth - 1)


@torch.no_grad()
def _sums_nothing(node: Node, slope: torch.Tensor) -> bool:
    """Whether a mask keeps every gradient from passing through a sum."""
    gradient = torch.ones_like(slope)
    for _ in range(_STEPS_TO_A_MASK):
        inputs = _inputs(node)
        is_masking = node.name().startswith(("Sum", "Mul", "Where", "MaskedFill", "NllLoss", *_RESHAPES[:-1]))
        if len(inputs) != 1 or not is_masking:
            return False
        ((slot, child),) = inputs.items()
        node, gradient = child, _backward(node, 0, gradient)[slot]
        if not gradient.any():
            return True
    return False
