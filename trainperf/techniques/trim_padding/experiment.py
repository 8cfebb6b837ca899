"""Find out whether a step reads its padding, by replaying it on a few samples with the padding and without."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from trainperf._utils import torch_internals
from trainperf._utils.no_randomness import DisableRandomness
from trainperf._utils.step import Step
from trainperf.measure.sketch import relative_error
from trainperf.techniques.fsdp import RanksDiverged
from trainperf.techniques.micro_batches.slicing import slice_by_shape
from trainperf.techniques.trim_padding.masks import MULTIPLE, Plan, find_masks, kept_lengths, likely_plans, trimmed

if TYPE_CHECKING:
    from trainperf.core.run import Run

Values = dict[str, np.ndarray]
_SAMPLES = 4
# Gradients and outputs carry the rounding of more operations than a loss does, and of sums that cancel.
_MARGIN = 20
_MAX_DEPTH = 6


@dataclass
class Outcome:
    """A plan that leaves the step's results as they are, or else why there is none. Empty: this batch cannot tell."""

    plan: Plan | None = None
    problem: str | None = None  # of the step without its padding
    failure: str | None = None  # of the step with its padding, for which trimming is not to blame
    changed_figure: str | None = None  # one that training logs or keeps, but does not learn from


@dataclass
class _Results:
    """All that one replay computed, by name."""

    loss: float | None
    gradients: Values
    returned: Values
    last_output: Values  # of a layer, since an accuracy hides small changes
    replaced: set[str]  # the submodules that the step replaced
    logged: Values = field(default_factory=dict)
    collected: Values = field(default_factory=dict)  # in the model's lists, which the epoch's end may concatenate
    kept: Values = field(default_factory=dict)  # in its other attributes, such as a metric's counts


@dataclass
class PaddingExperiment:
    """Every rank must run it, and all get the same outcome: a pass may hold collectives."""

    run: Run
    step: Step

    def on(self, batch: Any) -> Outcome:
        gather, plans = self.run.world.gather, likely_plans(batch)
        if not any(gather(bool(plans and kept_lengths(batch, plans[0], MULTIPLE)))):
            return Outcome()
        few = self._shortest_samples(batch)
        # Without autocast if the step allows, so that rounding hides nothing. Some steps need their whole batch.
        attempts = [(few, False), (few, True)] + ([] if self.run.loaders.uses_micro_batches else [(batch, True)])
        for samples, autocast in attempts:
            plans_by_rank = gather(likely_plans(samples))
            if not all(plans_by_rank):
                return Outcome()
            whole = self._replay(samples, autocast)
            failures = [failure for failure in gather(whole if isinstance(whole, str) else None) if failure]
            if not failures:
                assert isinstance(whole, _Results)
                has_loss = self.step.stage != "train" or (whole.loss is not None and math.isfinite(whole.loss))
                if not all(gather(has_loss)):
                    return Outcome()
                return self._first_exact(plans_by_rank[0], samples, whole, autocast)
        return Outcome(failure=failures[0])

    def _shortest_samples(self, batch: Any) -> Any:
        if not (masks := find_masks(batch)):
            return batch
        ends = masks[0].ends()
        count = min(len(ends), _SAMPLES, max(2, self.run.loaders.micro_batch_size or _SAMPLES))
        start = int(ends.unfold(0, count, 1).amax(1).argmin())
        return slice_by_shape(batch, len(ends), (start, start + count))

    def _first_exact(self, plans: list[Plan], samples: Any, whole: _Results, autocast: bool) -> Outcome:
        tolerance, failures, differences = self._tolerance(autocast), [], []
        for plan in plans:
            # Right up to the last token, since a step may read just one column beyond it.
            cut = self._replay(trimmed(samples, plan, kept_lengths(samples, plan, 1)), autocast)
            problem = cut if isinstance(cut, str) else self._difference(whole, cut, tolerance)
            found = self.run.world.gather((problem, isinstance(cut, _Results)))
            if not any(problem for problem, _ in found):
                assert isinstance(cut, _Results)
                figures = whole.logged | whole.collected, cut.logged | cut.collected
                return Outcome(plan, changed_figure=_other_value(*figures, tolerance))
            differences += [problem for problem, ran in found if problem and ran]
            failures += [problem for problem, ran in found if not ran]
        return Outcome(problem=[*differences, *failures][0])

    def _replay(self, samples: Any, autocast: bool) -> _Results | str:
        """The results, or how the step failed."""
        training, last_output = self.step.stage == "train", [None]
        with contextlib.ExitStack() as undo:
            undo.enter_context(torch.compiler.set_stance("force_eager"))
            for layer in () if training else self.run.model.modules():
                if isinstance(layer, nn.Linear):
                    undo.enter_context(layer.register_forward_hook(lambda *call: last_output.__setitem__(0, call[-1])))
            within = DisableRandomness() if training else None  # dropout's masks follow the shape
            try:
                result = self.run.replay(self.step, samples, backward=training, autocast=autocast, within=within)
            except RanksDiverged:
                raise
            except Exception as error:
                return f"it fails with {type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
        results = _Results(
            loss=result.loss,
            gradients={name: np.nan_to_num(value, posinf=0, neginf=0) for name, value in result.gradients.items()},
            returned=_values("the output", result.output),
            last_output=_values("the last layer's output", last_output[0]),
            replaced={name for name, value in result.changes.items() if isinstance(value, nn.Module)},
        )
        for name, call in result.logged.items():
            results.logged |= _values(name, call["value"])
        for name, value in result.changes.items():
            (results.collected if isinstance(value, list) else results.kept).update(_values(name, value))
        return results

    def _difference(self, whole: _Results, cut: _Results, tolerance: float) -> str | None:
        stage = self.step.stage
        if stage == "train" and (change := _change_in_training(whole, cut, tolerance)):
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
        name = _other_value(before, after, tolerance)
        return name and f"{name} changes"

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


def _change_in_training(whole: _Results, cut: _Results, tolerance: float) -> str | None:
    """The gradients count too, since the loss says nothing while a head is still all zeros."""
    if whole.loss is None or cut.loss is None or not math.isclose(whole.loss, cut.loss, rel_tol=tolerance):
        return f"the loss goes from {whole.loss:.6g} to {math.nan if cut.loss is None else cut.loss:.6g}"
    if whole.gradients.keys() != cut.gradients.keys():
        return "other weights get a gradient"
    error = relative_error(cut.gradients, whole.gradients)
    return f"the gradients change by {error:.2g} of their size" if error > min(0.1, _MARGIN * tolerance) else None


def _other_shape(whole: Values, cut: Values) -> str | None:
    """The name of a value that runs along the sequence."""
    return next((name for name in whole if name not in cut or whole[name].shape != cut[name].shape), None)


def _other_value(whole: Values, cut: Values, tolerance: float) -> str | None:
    """The name of a value that keeps its shape and changes."""
    alike = (name for name in whole if name in cut and whole[name].shape == cut[name].shape)
    errors = ((name, relative_error({name: cut[name]}, {name: whole[name]})) for name in alike)
    return next((name for name, error in errors if error > _MARGIN * tolerance), None)
