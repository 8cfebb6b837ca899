"""Compare a replayed step under some settings with the original: its loss, its gradients and its update."""

import contextlib
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from trainperf._utils import torch_internals
from trainperf._utils.no_randomness import DisableRandomness
from trainperf.core.replay import StepResult, sketch_gradient
from trainperf.core.run import Run
from trainperf.core.tolerance import Tolerance, gross_difference, overflow
from trainperf.measure.sketch import Sketches, minus, relative_error, sketches, total_norm
from trainperf.worker.replays.recording import RecordedBatch
from trainperf.worker.replays.steps import prepare_step, training

# Adam divides by a gradient's size, and so magnifies the rounding of a small one.
_UPDATE_FACTOR = 5
# An update below this share of the weights drowns in their own rounding.
_SMALLEST_UPDATE = 1e-5
# Two draws of dropout differ by about as much as any other two.
_OTHER_DRAW_FACTOR = 1.5
_MOST_GUARD_CHECKS = 3


class Differs(Exception):
    """The settings change what a step computes."""


@dataclass
class Outcome:
    result: StepResult
    weights: Sketches  # after the update


@dataclass
class OriginalStep:
    outcome: Outcome
    weights_before: Sketches
    tolerance: Tolerance

    def is_matched(self, tried: Outcome) -> bool:
        """Whether nothing differs by more than rounding. Raises Differs where no rounding could explain it."""
        original, allowed = self.outcome, self.tolerance.gradient
        before = self.weights_before
        update = max(total_norm(minus(original.weights, before)), _SMALLEST_UPDATE * total_norm(before))
        if (
            original.result.gradients
            and _has_same_loss(tried, original, self.tolerance)
            and relative_error(tried.result.gradients, original.result.gradients) <= allowed
            and total_norm(minus(tried.weights, original.weights)) <= _UPDATE_FACTOR * allowed * update
        ):
            return True
        if reason := self.clear_difference(tried):
            raise Differs(reason)
        return False

    def clear_difference(self, tried: Outcome) -> str | None:
        result, original = tried.result, self.outcome.result
        if not math.isfinite(total_norm(original.gradients) + (original.loss or 0)):
            return None
        if self.tolerance is Tolerance.EXACT and not _has_same_loss(tried, self.outcome, Tolerance.ROUNDED):
            return f"the loss is {result.loss:.4g}, and {original.loss:.4g} without it"
        return overflow(result, original) or gross_difference(result, original)


def outcome_of(run: Run, recorded: RecordedBatch, within: Any = None) -> Outcome:
    """By default uncompiled and without randomness, which settings may draw in another order."""
    result, names = StepResult(), {weight: name for name, weight in run.model.named_parameters()}

    def keep_gradients(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        with torch_internals.without_dispatch_modes():
            for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
                if weight.grad is not None and weight in names:
                    result.gradients[names[weight]] = sketch_gradient(torch_internals.local(weight.grad))

    with training(run), contextlib.ExitStack() as stack:
        step = prepare_step(run, recorded)
        stack.enter_context(register_optimizer_step_pre_hook(keep_gradients))
        for context in (within,) if within else (torch.compiler.set_stance("force_eager"), DisableRandomness()):
            stack.enter_context(context)
        loss = step()
        stack.close()
        result.loss = 0.0 if loss is None else loss.item()
        return Outcome(result, trained_weights(run))


def trained_weights(run: Run) -> Sketches:
    weights = run.model.named_parameters()
    return sketches((name, torch_internals.local(weight)) for name, weight in weights if weight.requires_grad)


def tolerance_for(run: Run) -> Tolerance:
    """cuDNN's convolutions use TF32."""
    with run.autocast():
        is_rounded = torch.is_autocast_enabled(run.device.type) or run.ledger.applied.precision != "fp32"
    return Tolerance.ROUNDED if is_rounded or run.device.type != "cpu" else Tolerance.EXACT


def compiled_agrees(run: Run, recorded: RecordedBatch) -> bool:
    """Compiled code draws its own dropout masks, so it may differ by as much as another draw does."""
    eager = outcome_of(run, recorded, torch.compiler.set_stance("force_eager")).result.gradients
    torch.rand(64), torch.rand(64, device=run.device)
    other_draw = outcome_of(run, recorded, torch.compiler.set_stance("force_eager")).result.gradients
    compiled = outcome_of(run, recorded, contextlib.nullcontext()).result.gradients
    allowed = max(tolerance_for(run).gradient, _OTHER_DRAW_FACTOR * relative_error(other_draw, eager))
    return bool(eager) and relative_error(compiled, eager) <= allowed


def run_guard(run: Run, batches: list[RecordedBatch], compares: bool) -> None:
    """The checks that the real run begins with. Without `compares`, only those that techniques make themselves."""
    run.guard.is_periodic = compares
    for number in range(_MOST_GUARD_CHECKS):
        recorded = batches[number % len(batches)]
        run.guard.check(recorded.step, recorded.feed(run))
        if not run.guard.wants_another_check:
            return


def _has_same_loss(tried: Outcome, original: Outcome, tolerance: Tolerance) -> bool:
    return math.isclose(tried.result.loss or 0, original.result.loss or 0, rel_tol=tolerance.loss, abs_tol=1e-5)
