"""Whether settings keep the model's quality, from runs against the baseline on paired seeds."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from trainperf.analysis import stats
from trainperf.analysis.goals import named_with_direction
from trainperf.analysis.space import SEARCHED
from trainperf.searching import Arithmetic

# The settings that can change the numbers that a step computes, the likeliest to do harm first.
ARITHMETIC = tuple(
    key
    for key, entry in sorted(SEARCHED.items(), key=lambda item: -item[1].arithmetic)
    if entry.arithmetic is not Arithmetic.UNCHANGED
)
LEAST_SEEDS = 3
# A loss of this share of the quality, on every seed, needs no interval to be believed.
_GROSS = 0.1


@dataclass(kw_only=True)
class Check:
    """`verdict` is kept, worse, inconclusive or unchecked. `difference` and its interval are in the metric's units."""

    verdict: str
    reason: str
    label: str = ""
    steps: int = 0
    baseline: list[float] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    difference: float | None = None
    difference_low: float | None = None
    difference_high: float | None = None
    # The settings are not to be used: they are worse, or they move a metric whose direction is unknown.
    rejected: bool = False


def judge(values: Sequence[float], baseline: Sequence[float], goal: str, tolerance: float) -> str:
    """`tolerance` is a share of the baseline's quality. It may be asked again after every seed."""
    sign, scale = -1 if goal == "min" else 1, abs(statistics.fmean(baseline))
    gains = [sign * (value - reference) for value, reference in zip(values, baseline, strict=True)]
    mean, low, high = stats.mean_of(gains, stats.SEQUENTIAL_ALPHA)
    if low is None or high is None:
        return "inconclusive"
    if max(gains) < -max(_GROSS, tolerance) * scale or (high < 0 and mean < -tolerance * scale):
        return "worse"
    return "kept" if len(gains) >= LEAST_SEEDS and low >= -tolerance * scale else "inconclusive"


@dataclass(kw_only=True)
class Criterion:
    """What a check is judged by."""

    metric: str | None
    goal: str | None
    tolerance: float
    untrained: float  # the baseline's quality after one step
    whole_run: bool  # whether the runs are as long as the user's

    def update(self, check: Check) -> bool:
        """Judge the seeds that `check` holds so far. True if more of them would not change the verdict."""
        verdicts = {judge(check.values, check.baseline, goal, self.tolerance) for goal in self._possible_goals()}
        check.rejected = "worse" in verdicts
        check.verdict = next(iter(verdicts)) if self.goal else "inconclusive"
        differences = [value - reference for value, reference in zip(check.values, check.baseline, strict=True)]
        check.difference, check.difference_low, check.difference_high = stats.mean_of(
            differences, stats.SEQUENTIAL_ALPHA
        )
        check.reason = self._describe(check, any(differences))
        if check.verdict == "kept" and not self.whole_run and not self._has_learned(check):
            check.verdict, check.reason = "inconclusive", f"{check.reason}, but neither had learned anything yet"
        return check.rejected or verdicts == {"kept"}

    def finish(self, check: Check) -> None:
        """One seed proves nothing, but a loss of twice the gross share is not worth the risk."""
        if len(check.values) != 1:
            return
        change = check.values[0] - check.baseline[0]
        loss = max(change if goal == "min" else -change for goal in self._possible_goals())
        if loss > 2 * _GROSS * abs(check.baseline[0]):
            check.rejected = True
            if self.goal:
                check.verdict = "worse"

    def _possible_goals(self) -> list[str]:
        return [self.goal] if self.goal else ["min", "max"]

    def _has_learned(self, check: Check) -> bool:
        trained = statistics.fmean(check.baseline)
        progress = self.untrained - trained if self.goal == "min" else trained - self.untrained
        return progress > self.tolerance * abs(trained)

    def _describe(self, check: Check, differs: bool) -> str:
        length = "the whole run" if self.whole_run else f"{check.steps:,} steps"
        seeds = "1 seed" if len(check.values) == 1 else f"{len(check.values)} seeds"
        means = f"{statistics.fmean(check.values):.4g} against {statistics.fmean(check.baseline):.4g}"
        text = f"{named_with_direction(self.metric, self.goal)} {means} after {length} on {seeds}"
        if check.difference_low is None:
            return text
        if not differs:
            return f"{text}, equal on each"
        return f"{text}, difference {check.difference_low:+.2g} to {check.difference_high:+.2g}"
