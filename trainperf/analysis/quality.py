"""Whether settings harm the model's quality, from short runs against a reference on paired seeds."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from trainperf.analysis import stats
from trainperf.analysis.space import SEARCHED
from trainperf.records.metrics import named_with_direction
from trainperf.settings import Arithmetic

# The settings that can change the numbers that a step computes, the likeliest to do harm first.
ARITHMETIC = tuple(
    key
    for key, entry in sorted(SEARCHED.items(), key=lambda item: -item[1].arithmetic)
    if entry.arithmetic is not Arithmetic.UNCHANGED
)
_MIN_SEEDS = 3
# Losing this share of the quality on every seed is rejected without waiting for an interval.
_LARGE_LOSS = 0.1


@dataclass(kw_only=True)
class Check:
    """`verdict` is as `Tuning.quality`. Paired runs never give `kept`. `difference` is in the metric's units."""

    verdict: str
    reason: str
    label: str = ""
    steps: int = 0
    baseline: list[float] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    difference: float | None = None
    difference_low: float | None = None
    difference_high: float | None = None
    # The second measure: the validation loss, or else the mean training loss in the second half of each run.
    loss: str | None = None
    baseline_losses: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    # The settings are not to be used: they are worse, or they move a metric whose direction is unknown.
    rejected: bool = False

    @property
    def seeds(self) -> int:
        return max(len(self.values), len(self.losses))


def judge(
    values: Sequence[float],
    baseline: Sequence[float],
    goal: str,
    tolerance: float,
    scale: float = 0,
    last: bool = False,
) -> str:
    """`tolerance` is a share of the baseline's quality, or of `scale` if that is more.

    Call it after every seed, with `last` set when no more will come.
    """
    sign, scale = -1 if goal == "min" else 1, max(scale, abs(statistics.fmean(baseline)))
    gains = [sign * (value - reference) for value, reference in zip(values, baseline, strict=True)]
    mean, low, high = stats.mean_of(gains, stats.SEQUENTIAL_ALPHA)
    if low is None or high is None:
        return "inconclusive"
    # Early in a training, rounding alone can move a score as far as another seed does. More seeds tell the two apart.
    chance = 0 if last else max(baseline) - min(baseline)
    if max(gains) < -max(max(_LARGE_LOSS, tolerance) * scale, chance) or (high < 0 and mean < -tolerance * scale):
        return "worse"
    return "kept" if len(gains) >= _MIN_SEEDS and low >= -tolerance * scale else "inconclusive"


@dataclass(kw_only=True)
class QualityCriterion:
    """The metric, goal and tolerance by which a check is judged."""

    metric: str | None
    goal: str | None
    tolerance: float
    whole_run: bool  # whether the runs are as long as the user's
    first_loss: float | None = None  # the training loss of the baseline's first step

    def update(self, check: Check, last: bool = False) -> bool:
        """Judge the seeds that `check` holds so far. True if more of them would not change the verdict."""
        goals = self._goals(check)
        by_metric = {judge(check.values, check.baseline, goal, self.tolerance, last=last) for goal in goals}
        by_loss = None
        if check.losses:
            by_loss = judge(
                check.losses, check.baseline_losses, "min", self.tolerance, self._loss_decrease(check), last
            )
        if check.values:
            check.difference, check.difference_low, check.difference_high = _difference(check.values, check.baseline)
        check.rejected = "worse" in {*by_metric, by_loss}
        check.reason, check.verdict = self._describe(check), "inconclusive"
        if check.rejected:
            check.verdict = "worse" if self.goal or by_loss == "worse" else "inconclusive"
            return True
        return {*by_metric, by_loss} <= {"kept", None}

    def is_alarming(self, check: Check, times: float = 1) -> bool:
        """Whether the metric or the loss is worse by over `times` times _LARGE_LOSS."""
        worst = self._shortfall(check)
        if check.losses:
            reference = statistics.fmean(check.baseline_losses)
            scale = max(abs(reference), self._loss_decrease(check)) or 1
            worst = max(worst, (statistics.fmean(check.losses) - reference) / scale)
        return worst > times * _LARGE_LOSS

    def finish(self, check: Check) -> None:
        """Give the final verdict. A single seed proves nothing, but is still rejected if it is far worse."""
        if check.seeds > 1 and check.verdict == "inconclusive":
            self.update(check, last=True)
        if check.seeds == 1 and self.is_alarming(check, times=2):
            check.rejected = True
            if self.goal or not check.values:
                check.verdict = "worse"

    def _goals(self, check: Check) -> list[str]:
        if not check.values:
            return []
        return [self.goal] if self.goal else ["min", "max"]

    def _shortfall(self, check: Check) -> float:
        """What the metric loses on average, as a share of the baseline's."""
        if not check.values:
            return 0
        reference = statistics.fmean(check.baseline)
        change = (statistics.fmean(check.values) - reference) / (abs(reference) or 1)
        return max(change if goal == "min" else -change for goal in self._goals(check))

    def _loss_decrease(self, check: Check) -> float:
        """How far the loss has fallen. It scales the tolerance, which a loss near zero could not."""
        if self.first_loss is None or not check.baseline_losses:
            return 0
        return self.first_loss - statistics.fmean(check.baseline_losses)

    def _describe(self, check: Check) -> str:
        measures = [
            (named_with_direction(self.metric, self.goal), check.values, check.baseline),
            (check.loss, check.losses if check.loss != self.metric else [], check.baseline_losses),
        ]
        compared = " and ".join(f"{name} {_compared(values, other)}" for name, values, other in measures if values)
        length = "the whole run" if self.whole_run else f"{check.steps:,} steps"
        return f"{compared} after {length} on " + ("1 seed" if check.seeds == 1 else f"{check.seeds} seeds")


def _difference(values: Sequence[float], baseline: Sequence[float]) -> stats.Estimate:
    pairs = zip(values, baseline, strict=True)
    return stats.mean_of([value - reference for value, reference in pairs], stats.SEQUENTIAL_ALPHA)


def _compared(values: list[float], baseline: list[float]) -> str:
    text = f"{statistics.fmean(values):.4g} against {statistics.fmean(baseline):.4g}"
    _, low, high = _difference(values, baseline)
    if low is None:
        return text
    return f"{text} (equal on each)" if values == baseline else f"{text} (difference {low:+.2g} to {high:+.2g})"
