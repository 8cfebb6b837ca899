"""Find out whether a step reads its padding, by running it on a few samples with it and without."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from trainperf._utils.source import is_library
from trainperf.integrations.lightning.loaders import Loaders
from trainperf.integrations.lightning.partial_use import RanksDiverged
from trainperf.integrations.lightning.splitting.pieces import some_samples
from trainperf.integrations.lightning.trimming.reading import (
    Reading,
    change_in_training,
    other_shape,
    other_value,
    read_step,
)
from trainperf.techniques.padding import MULTIPLE, Plan, find_masks, kept_lengths, likely_plans, trimmed

_SAMPLES = 4


@dataclass
class Outcome:
    """A plan that leaves the step's results as they are, or else why there is none. Empty: this batch cannot tell."""

    plan: Plan | None = None
    problem: str | None = None  # of the step without its padding
    failure: str | None = None  # of the step with its padding, for which trimming is not to blame
    changed_figure: str | None = None  # one that training logs or keeps, and does not learn from


@dataclass
class Experiment:
    """Every rank must make it, and all get the same outcome: a pass may hold collectives."""

    loaders: Loaders
    stage: str  # train, validation, test or predict
    step: Callable[[Any], Any]

    def on(self, batch: Any) -> Outcome:
        gather, plans = self.loaders.world.gather, likely_plans(batch)
        if not any(gather(bool(plans and kept_lengths(batch, plans[0], MULTIPLE)))):
            return Outcome()
        few = self._shortest_samples(batch)
        # Without autocast if the step allows, so that rounding hides nothing. Some steps need their whole batch.
        ways = [(few, False), (few, True)] + ([] if self.loaders.splits_steps else [(batch, True)])
        for samples, autocasts in ways:
            plans_by_rank = gather(likely_plans(samples))
            if not all(plans_by_rank):
                return Outcome()
            whole = self._read(samples, autocasts)
            failures = [failure for failure in gather(None if isinstance(whole, Reading) else whole) if failure]
            if not failures:
                assert isinstance(whole, Reading)
                has_loss = self.stage != "train" or (whole.loss is not None and math.isfinite(whole.loss))
                return (
                    self._first_exact(plans_by_rank[0], samples, whole, autocasts)
                    if all(gather(has_loss))
                    else Outcome()
                )
        return Outcome(failure=failures[0])

    def _shortest_samples(self, batch: Any) -> Any:
        masks = find_masks(batch)
        if not masks:
            return batch
        ends = masks[0].ends()
        count = min(len(ends), _SAMPLES, max(2, self.loaders.micro or _SAMPLES))
        start = int(ends.unfold(0, count, 1).amax(1).argmin())
        return some_samples(batch, len(ends), (start, start + count))

    def _first_exact(self, plans: list[Plan], samples: Any, whole: Reading, autocasts: bool) -> Outcome:
        tolerance, failures, differences = self._tolerance(autocasts), [], []
        for plan in plans:
            # To the last token, since a step may read just one column beyond it.
            cut = self._read(trimmed(samples, plan, kept_lengths(samples, plan, 1)), autocasts)
            problem = self._difference(whole, cut, tolerance) if isinstance(cut, Reading) else cut
            found = self.loaders.world.gather((problem, isinstance(cut, Reading)))
            if not any(problem for problem, _ in found):
                assert isinstance(cut, Reading)
                figures = whole.logged | whole.collected, cut.logged | cut.collected
                return Outcome(plan, changed_figure=other_value(*figures, tolerance))
            differences += [problem for problem, ran in found if problem and ran]
            failures += [problem for problem, ran in found if not ran]
        return Outcome(problem=[*differences, *failures][0])

    def _read(self, samples: Any, autocasts: bool) -> Reading | str:
        """The reading, or how the step failed."""
        trainer = self.loaders.trainer

        def step(batch: Any) -> Any:
            with trainer.precision_plugin.forward_context() if autocasts else contextlib.nullcontext():
                return self.step(batch)

        try:
            return read_step(trainer.lightning_module, step, samples, self.stage == "train")
        except RanksDiverged:
            raise
        except Exception as error:
            return f"it fails with {type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"

    def _difference(self, whole: Reading, cut: Reading, tolerance: float) -> str | None:
        if self.stage == "train" and (change := change_in_training(whole, cut, tolerance)):
            return change
        if name := other_shape(whole.collected, cut.collected):
            return f"{name}, which it collects, gets another shape"
        is_output_used = self.stage == "predict" or self._has_hook(f"on_{self.stage}_batch_end")
        if is_output_used and (name := other_shape(whole.returned, cut.returned)):
            return f"{name}, which it returns, gets another shape"
        if self.stage == "train":
            return None
        before, after = (
            each.logged | each.returned | each.collected | each.kept | each.last_output for each in (whole, cut)
        )
        name = other_value(before, after, tolerance)
        return name and f"{name} changes"

    def _has_hook(self, name: str) -> bool:
        """Whether the project's own code is given the step's output."""
        trainer = self.loaders.trainer
        hooks = (getattr(owner, name) for owner in (trainer.lightning_module, *trainer.callbacks))
        return not all(is_library(getattr(hook, "__module__", None)) for hook in hooks)

    def _tolerance(self, autocasts: bool) -> float:
        """The relative change in a loss that rounding explains. A GPU picks kernels by size, and may use TF32."""
        module = self.loaders.trainer.lightning_module
        is_halved = any(weight.is_floating_point() and weight.element_size() < 4 for weight in module.parameters())
        if is_halved or (autocasts and "16" in self.loaders.ledger.applied.precision):
            return 5e-3
        return 2e-5 if module.device == torch.device("cpu") else 5e-4
