"""Notice in every step, at almost no cost, that the loss is not the one that a technique was checked on.

The guard's checks are far apart, and a term may start at any step. So each loss's autograd graph is looked at before
its backward pass. If it is new, the forward pass is taken back, the technique checks again, and the step starts over.
"""

from __future__ import annotations

import itertools
import traceback
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist

from trainperf._utils import torch_internals
from trainperf._utils.rng import RNGState
from trainperf._utils.snapshot import Snapshot
from trainperf._utils.step import Step, contents_of, copy_batch, loss_of
from trainperf.errors import TrainperfError, describe_error

if TYPE_CHECKING:
    from trainperf.core.run import Run

Forward = Callable[[Any], Any]
# Only so many nodes are read, the nearest to the loss first.
_MAX_NODES = 48
# A weight that ramps up is checked again at so many times its size, since a small term can hide in the rounding.
_GROWTH = 10
# Where layers are dropped at random, or a loop follows the data, more variants of the model's graph say nothing.
_MAX_VARIANTS = 6
# The terms may be others in every step. After the first restarts, there is at most one in so many steps.
_FREE_RESTARTS, _STEPS_FOR_A_RESTART = 24, 100
_FACTORS = {"MulBackward0": ("self", "other"), "WhereBackward0": ("condition",)}


class LossForm(NamedTuple):
    terms: tuple[Any, ...]  # the kinds of the nodes that give scalars, and of their inputs
    weights: list[float]  # the sizes of the scalars by which the nodes near the loss multiply
    variant: tuple[Any, ...]  # the kinds of those nodes, and the number of all, which shows a change deep in the model


def loss_form(loss: torch.Tensor, size: int) -> LossForm:
    scalars = _nearest(loss.grad_fn, lambda node, slot: torch_internals.input_size(node, slot) == 1)
    terms = [
        (type(node), torch_internals.saved_option(node, "reduction", None), type(node.next_functions[0][0]))
        for node in scalars
        if node.next_functions
    ]
    nodes = _nearest(loss.grad_fn, lambda *_: True)
    weights: list[float] = []
    for node in nodes:
        for name in _FACTORS.get(type(node).__name__, ()):
            factor = torch_internals.saved_operand(node, name)
            if type(factor) is torch.Tensor and (factor.numel() == 1 or _weighs_a_stack(node, factor)):
                with torch_internals.without_dispatch_modes():  # one would turn a saved number back into Python's
                    weights += map(abs, factor.reshape(-1).tolist())
    return LossForm(tuple(terms), weights, (*map(type, nodes), size))


def _nearest(root: Any, follows: Callable[[Any, int], bool]) -> list[Any]:
    nodes = [root]
    for node in nodes:
        if (room := _MAX_NODES - len(nodes)) <= 0:
            break
        for slot, (child, _) in enumerate(node.next_functions[:room]):
            if child is not None and child not in nodes and follows(node, slot):
                nodes.append(child)
    return nodes


def _weighs_a_stack(node: Any, factor: torch.Tensor) -> bool:
    """As in `(weights * torch.stack(terms)).sum()`."""
    stacks = (child for child, _ in node.next_functions if type(child).__name__ == "StackBackward0")
    return any(factor.numel() == len(stack.next_functions) for stack in stacks)


class CheckedForms:
    """The forms on which a technique has been checked."""

    def __init__(self) -> None:
        self._checked: dict[tuple[Any, ...], tuple[list[float], set[Any]]] = {}  # weights and variants, by terms

    def add(self, form: LossForm) -> None:
        weights, variants = self._checked.get(form.terms, ([], set()))
        largest = map(max, itertools.zip_longest(weights, form.weights, fillvalue=0.0))
        self._checked[form.terms] = list(largest), variants | {form.variant}

    def has_new_terms(self, form: LossForm) -> bool:
        """Or larger weights."""
        weights, variants = self._checked.get(form.terms, ([], set()))
        pairs = itertools.zip_longest(form.weights, weights, fillvalue=0.0)
        return not variants or any(now > _GROWTH * checked for now, checked in pairs)

    def is_new(self, form: LossForm) -> bool:
        _, variants = self._checked.get(form.terms, ([], set()))
        return self.has_new_terms(form) or (form.variant not in variants and len(variants) < _MAX_VARIANTS)


class _NewLoss(BaseException):
    """Not an Exception, since it must pass through other techniques."""


class LossWatch:
    """A technique runs its training steps through `step`. With several ranks, they all start over if one does."""

    sees_micro_batches = True

    def __init__(self, run: Run, key: str) -> None:
        self.run, self.key = run, key
        self._checked = CheckedForms()
        self.has_new_terms = False  # or larger weights, in the loss that made the step start over
        self._state: set[str] = set()
        self.matters = True  # False while the technique leaves its batch as it is, so that any loss will do
        self._is_armed = self._wants_check = self._changes_batch = False
        self._is_checked = True  # whether the next loss is one that the technique has just checked
        self._steps = self._restarts = 0
        run.step_wrappers.insert(0, self)

    def add_state(self, names: Iterable[str]) -> None:
        """What a step changes in the model, as `Snapshot` names it. Saving everything in each step would be slow."""
        self._state.update(names)

    def check_soon(self) -> None:
        """Start over at the next chance, whatever the loss. One rank alone may ask."""
        self._wants_check = True

    def step(self, batch: Any, forward: Forward, check: Callable[[Any], bool], original: Forward | None) -> Any:
        """`forward(batch)`. For a new loss, `check(batch)` comes first, and says whether it could tell anything.

        The technique must have checked before its first call. If `forward` fails and `original` does not, the setting
        is switched off.
        """
        run, self._steps = self.run, self._steps + 1
        may_fall_back = original and run.guard.active and run.world.size == 1
        while True:
            is_checked, contents = self._is_checked, contents_of(batch) if self._is_checked else None
            spare = copy_batch(batch) if self._changes_batch or (is_checked and may_fall_back) else batch
            before = Snapshot(run.model, frozen_weights=True, only=self._state) if self._state else None
            random_state, logged, failure = RNGState(run.device), _AllCalls(), None
            self._is_armed = True
            try:
                with run.adapter.capture_logs(logged):
                    output = forward(batch)
            except _NewLoss as raised:
                if raised.args[0] is not self:
                    raise
            except Exception as error:
                if not may_fall_back or _is_for_the_guard(error):
                    raise
                failure = describe_error(error)
            else:
                self._changes_batch |= is_checked and contents_of(batch) != contents
                for name, arguments in logged.calls:
                    run.adapter.log(name, **arguments)
                return output
            finally:
                self._is_armed = self._is_checked = False
            if before:
                before.restore()
            random_state.restore()
            if failure and original:
                output = original(spare)
                run.ledger.switch_off(self.key, f"with it, the step failed with {failure}")
                return output
            batch, self._restarts, self._wants_check = spare, self._restarts + 1, False
            self._is_checked = check(batch)
            if not self._is_checked:
                return forward(batch)

    def __call__(self, step: Step, batch: Any) -> Any:
        """As an innermost step wrapper, it sees a step's first loss before any gradient is computed."""
        if not self._is_armed:
            return step.forward(batch)
        start = torch_internals.nodes_made()
        output = step.forward(batch)
        self._is_armed = False  # only now, since a watch further in may have started the step over
        loss, size = loss_of(output), torch_internals.nodes_made() - start
        has_graph = self.matters and loss is not None and loss.grad_fn is not None
        form = loss_form(loss, size) if loss is not None and has_graph else None
        if self._is_checked:
            if form:
                self._checked.add(form)
        elif self._on_any_rank(self._wants_check or (form is not None and self._may_restart() and self._is_new(form))):
            raise _NewLoss(self)
        return output

    def _is_new(self, form: LossForm) -> bool:
        self.has_new_terms = self._checked.has_new_terms(form)
        return self._checked.is_new(form)

    def _may_restart(self) -> bool:
        return self._restarts < _FREE_RESTARTS + self._steps // _STEPS_FOR_A_RESTART

    def _on_any_rank(self, holds: bool) -> bool:
        if self.run.world.size == 1:
            return holds
        dist.all_reduce(count := torch.tensor(int(holds), device=self.run.device))
        return bool(count)


class _AllCalls(dict[str, dict[str, Any]]):
    """For `capture_logs`. A step may log a name twice."""

    def __init__(self) -> None:
        self.calls: list[tuple[str, dict[str, Any]]] = []

    def __setitem__(self, name: str, arguments: dict[str, Any]) -> None:
        self.calls.append((name, arguments))


def _is_for_the_guard(error: Exception) -> bool:
    """Another forward pass would say nothing about an error of a backward pass."""
    in_backward = any(
        frame.f_code is torch.Tensor.backward.__code__ for frame, _ in traceback.walk_tb(error.__traceback__)
    )
    return in_backward or isinstance(error, TrainperfError | torch.OutOfMemoryError)
