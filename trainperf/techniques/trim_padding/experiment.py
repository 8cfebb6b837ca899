"""Find out whether a step reads its padding, by replaying it on a few samples with the padding and without."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from trainperf._utils import torch_internals
from trainperf._utils.no_randomness import DisableRandomness
from trainperf._utils.step import Step, copy_batch
from trainperf.data.batching import micro_spans
from trainperf.measure.sketch import minus, relative_error, total_norm
from trainperf.techniques.fsdp import RanksDiverged
from trainperf.techniques.micro_batches.experiment import ROUNDING_FLOOR, may_copy_frozen
from trainperf.techniques.micro_batches.slicing import slice_by_shape
from trainperf.techniques.trim_padding.masks import MULTIPLE, Plan, find_masks, kept_lengths, likely_plans, trimmed

if TYPE_CHECKING:
    from trainperf.core.run import Run

Values = dict[str, np.ndarray]
_SAMPLES, _SAMPLES_LATER = 4, 2  # the first experiment must also tell the samples' dimension from others
# Gradients and outputs carry the rounding of more operations than a loss does, and of sums that cancel.
_MARGIN = 20
_MAX_DEPTH = 6


@dataclass
class Outcome:
    """A plan that leaves the step's results as they are, or else why there is none. Empty: this batch cannot tell."""

    plan: Plan | None = None
    problem: str | None = None  # of the step without its padding
    failure: str | None = None  # of the step with its padding, for which trimming is not to blame
    changed_figure: str | None = None  # one that training logs, but does not learn from
    state: Collection[str] = ()  # the names of what the step changes in the model


@dataclass
class _Results:
    """All that one replay computed, by name."""

    loss: float | None
    gradients: Values
    returned: Values
    last_output: Values  # of a layer, since an accuracy hides small changes
    changed: set[str]  # the names of the model's state that the step changed
    replaced: set[str]  # the submodules among them
    logged: Values = field(default_factory=dict)
    collected: Values = field(default_factory=dict)  # in the model's lists, which the epoch's end may concatenate
    kept: Values = field(default_factory=dict)  # in its other attributes, such as a metric's counts


@dataclass
class Largest:
    """The largest loss and gradient in a loader's experiments so far, by which rounding is judged."""

    loss: float = 0.0
    gradient: float = 0.0


@dataclass
class PaddingExperiment:
    """Every rank must run it, and all get the same outcome: a pass may hold collectives."""

    run: Run
    step: Step
    largest: Largest
    plan: Plan | None = None  # the one in use, if this is not the first experiment

    randomness: DisableRandomness = field(default_factory=DisableRandomness)

    def on(self, batch: Any, all_samples: bool = False) -> Outcome:
        """`all_samples` takes as many as a forward pass of the run does, for a term that only some samples have."""
        outcome = self._on(batch, all_samples)
        if outcome.plan and any(self.run.world.gather(self.randomness.drew_one_number)):
            # A term that applies by chance, as after `if torch.rand(1) < 0.1`, shows at one of the extremes.
            for chance in (0.001, 0.999):
                extreme = replace(self, plan=outcome.plan, randomness=DisableRandomness(chance))
                if (found := extreme._on(batch, all_samples)).problem:
                    return found
                outcome.state = {*outcome.state, *found.state}
        return outcome

    def _on(self, batch: Any, all_samples: bool) -> Outcome:
        gather, plans = self.run.world.gather, self._plans(batch)
        if not any(gather(bool(plans and kept_lengths(batch, plans[0], MULTIPLE)))):
            return Outcome()
        few, most = self._shortest_samples(batch), self._first_micro_batch(batch)
        # Without autocast if the step allows, so that rounding hides nothing; there is room for that on a few samples.
        # Some steps need their whole batch.
        attempts = [(most, "16" in self.run.ledger.applied.precision)] if all_samples else []
        for samples, autocast in [*attempts, (few, False), (few, True), (most, True)]:
            plans_by_rank = gather(self._plans(samples))
            if not all(plans_by_rank):
                return Outcome()
            whole = self._replay(samples, autocast)
            failures = [failure for failure in gather(whole if isinstance(whole, str) else None) if failure]
            if not failures:
                assert isinstance(whole, _Results)
                has_loss = self.step.stage != "train" or (whole.loss is not None and math.isfinite(whole.loss))
                if not all(gather(has_loss)):
                    return Outcome()
                outcome = self._first_exact(plans_by_rank[0], samples, whole, autocast)
                if not (all_samples and autocast and samples is most and outcome.plan):
                    return outcome
                return self._on(batch, False)  # autocast's rounding hides a small term
        return Outcome(failure=failures[0])

    def _plans(self, samples: Any) -> list[Plan]:
        return [self.plan] if self.plan else likely_plans(samples)

    def _first_micro_batch(self, batch: Any) -> Any:
        samples, loaders = self.run.share.samples, self.run.loaders
        if self.step.stage != "train" or not (samples and loaders.uses_micro_batches):
            return batch
        return slice_by_shape(batch, samples, micro_spans(samples, loaders.micro_batch_size)[0])

    def _shortest_samples(self, batch: Any) -> Any:
        if not (masks := find_masks(batch)):
            return batch
        ends = masks[0].ends()
        count = min(len(ends), _SAMPLES_LATER if self.plan else _SAMPLES, self.run.loaders.micro_batch_size or _SAMPLES)
        start = int(ends.unfold(0, count, 1).amax(1).argmin())
        return slice_by_shape(batch, len(ends), (start, start + count))

    def _first_exact(self, plans: list[Plan], samples: Any, whole: _Results, autocast: bool) -> Outcome:
        tolerance, failures, differences = self._tolerance(autocast), [], []
        for plan in plans:
            # Right up to the last token, since a step may read just one column beyond it.
            shorter = trimmed(samples, plan, kept_lengths(samples, plan, 1))
            cut = self._replay(shorter, autocast)
            problem = cut if isinstance(cut, str) else self._difference(whole, cut, tolerance)
            found = self.run.world.gather((problem, isinstance(cut, _Results)))
            if not any(problem for problem, _ in found):
                assert isinstance(cut, _Results)
                if self.step.stage == "train" and (lasting := self._lasting(samples, shorter, whole, cut, autocast)):
                    return Outcome(problem=lasting)
                self.largest.loss = max(self.largest.loss, abs(whole.loss or 0))
                self.largest.gradient = max(self.largest.gradient, total_norm(whole.gradients))
                figure = None if self.plan else _other_value(whole.logged, cut.logged, tolerance)
                return Outcome(plan, changed_figure=figure, state=whole.changed | cut.changed)
            differences += [problem for problem, ran in found if problem and ran]
            failures += [problem for problem, ran in found if not ran]
        return Outcome(problem=[*differences, *failures][0])

    def _lasting(self, samples: Any, shorter: Any, whole: _Results, cut: _Results, autocast: bool) -> str | None:
        """How the padding reaches later steps, through a buffer or an attribute, if it does."""
        tolerance, gather, problem = self._tolerance(autocast), self.run.world.gather, None
        before, after = whole.kept | whole.collected, cut.kept | cut.collected
        if any(gather(_other_value(before, after, tolerance, self._noise(tolerance)))):
            # What differs between two equal runs, as a timer does, owes nothing to the padding.
            again = self._replay(samples, autocast)
            repeated = before if isinstance(again, str) else again.kept | again.collected
            steady = {
                name: value for name, value in before.items() if not _other_value({name: value}, repeated, tolerance)
            }
            if name := _other_value(steady, after, tolerance, self._noise(tolerance)):
                problem = f"{name}, which it keeps, changes"
        # A tensor that runs along the sequence is mostly a cache, or kept to be looked at. The next step can tell.
        if any(gather(reshaped := _other_shape(before, after))):
            first, second = (self._replay(samples, autocast, after=each) for each in (samples, shorter))
            if not isinstance(first, str) and (
                isinstance(second, str) or self._change_in_training(first, second, tolerance)
            ):
                problem = problem or (reshaped and f"{reshaped}, which the next step reads, changes")
        return next(filter(None, gather(problem)), None)

    def _replay(self, samples: Any, autocast: bool, after: Any = None) -> _Results | str:
        """The results, or how the step failed. With `after`, the step runs on those samples first."""

        def in_turn(second: Any) -> Any:
            self.step.function(copy_batch(after))
            return self.step.function(second)

        step = self.step if after is None else self.step._replace(function=in_turn)
        training, last_output = self.step.stage == "train", [None]
        with contextlib.ExitStack() as undo:
            undo.enter_context(torch.compiler.set_stance("force_eager"))
            for layer in () if training else self.run.model.modules():
                if isinstance(layer, nn.Linear):
                    undo.enter_context(layer.register_forward_hook(lambda *call: last_output.__setitem__(0, call[-1])))
            within = self.randomness if training else None  # dropout's masks follow the shape
            try:
                result = self.run.replay(
                    step,
                    samples,
                    backward=training,
                    autocast=autocast,
                    within=within,
                    frozen_weights=may_copy_frozen(self.run.model),
                )
            except RanksDiverged:
                raise
            except Exception as error:
                return f"it fails with {type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
        results = _Results(
            loss=result.loss,
            gradients={name: np.nan_to_num(value, posinf=0, neginf=0) for name, value in result.gradients.items()},
            returned=_values("the output", result.output),
            last_output=_values("the last layer's output", last_output[0]),
            changed=set(result.changes),
            replaced={name for name, value in result.changes.items() if isinstance(value, nn.Module)},
        )
        for name, call in result.logged.items():
            results.logged |= _values(name, call["value"])
        for name, value in result.changes.items():
            (results.collected if isinstance(value, list) else results.kept).update(_values(name, value))
        return results

    def _difference(self, whole: _Results, cut: _Results, tolerance: float) -> str | None:
        stage = self.step.stage
        if stage == "train" and (change := self._change_in_training(whole, cut, tolerance)):
            return change
        if replaced := cut.replaced - whole.replaced:  # as BigBird turns to full attention, for good
            return f"it replaces the layer {min(replaced)}"
        if name := _other_shape(whole.collected, cut.collected):
            return f"{name}, which it collects, gets another shape"
        if self.run.adapter.uses_output(stage) and (name := _other_shape(whole.returned, cut.returned)):
            return f"{name}, which it returns, gets another shape"
        if stage == "train":
            return None
        before, after = (r.logged | r.returned | r.collected | r.kept | r.last_output for r in (whole, cut))
        name = _other_value(before, after, tolerance, self._noise(tolerance))
        return name and f"{name} changes"

    def _change_in_training(self, whole: _Results, cut: _Results, tolerance: float) -> str | None:
        """The gradients count too, since the loss says nothing while a head is still all zeros."""
        before, after = (math.nan if each.loss is None else each.loss for each in (whole, cut))
        if not math.isclose(before, after, rel_tol=tolerance, abs_tol=tolerance * ROUNDING_FLOOR * self.largest.loss):
            return f"the loss goes from {before:.6g} to {after:.6g}"
        if whole.gradients.keys() != cut.gradients.keys():
            return "other weights get a gradient"
        size = max(total_norm(whole.gradients), ROUNDING_FLOOR * self.largest.gradient) or 1
        error = total_norm(minus(cut.gradients, whole.gradients)) / size
        return f"the gradients change by {error:.2g} of their size" if error > min(0.1, _MARGIN * tolerance) else None

    def _noise(self, tolerance: float) -> float:
        """In a figure, which may be a loss that has come near zero since the first experiment."""
        return tolerance * ROUNDING_FLOOR if self.plan else 0.0

    def _tolerance(self, autocast: bool) -> float:
        """The relative change in a loss that rounding explains. A GPU picks kernels by size, and may use TF32."""
        weights = self.run.model.parameters()
        is_half = any(weight.is_floating_point() and weight.element_size() < 4 for weight in weights)
        if is_half or (autocast and "16" in self.run.ledger.applied.precision):
            return 5e-3
        return 2e-5 if self.run.device.type == "cpu" else 5e-4


def _values(name: str, value: Any, depth: int = _MAX_DEPTH) -> Values:
    """The numbers in a value, as finite arrays with dotted names."""
    if isinstance(value, torch.Tensor):
        is_plain = value.layout == torch.strided and not value.is_nested and not torch_internals.is_sharded(value)
        return {name: value.detach().real.float().nan_to_num(0, 0, 0).cpu().numpy()} if is_plain else {}
    is_numbers = isinstance(value, list) and value and all(isinstance(member, int | float) for member in value)
    if is_numbers or isinstance(value, int | float | np.number | np.ndarray):
        return _values(name, torch.tensor(np.array(value, float))) if np.asarray(value).dtype.kind in "biuf" else {}
    found: Values = {}
    if depth and isinstance(value, Mapping | list | tuple):
        for key, member in value.items() if isinstance(value, Mapping) else enumerate(value):
            found |= _values(f"{name}.{key}", member, depth - 1)
    return found


def _other_shape(whole: Values, cut: Values) -> str | None:
    """The name of a value that runs along the sequence."""
    return next((name for name in whole if name not in cut or whole[name].shape != cut[name].shape), None)


def _other_value(whole: Values, cut: Values, tolerance: float, noise: float = 0.0) -> str | None:
    """The name of a value that keeps its shape and changes."""
    for name in whole:
        if name in cut and whole[name].shape == cut[name].shape:
            error = relative_error({name: cut[name]}, {name: whole[name]})
            if error > _MARGIN * tolerance and np.abs(cut[name] - whole[name]).max() > noise:
                return name
    return None
