"""Intervals for ratios and differences, and the verdicts that follow from them."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

ALPHA = 0.05
# A speedup within this share of 1, either way, is no difference.
MARGIN = 0.03
MIN_ROUNDS = 5
TIGHT = 0.01
# Stopping once an interval is tight favours rounds that happened to agree. Spending only this share of the error
# rate makes up for it at every level of noise; the tests simulate that.
SEQUENTIAL_ALPHA = 0.6 * ALPHA
# A covariate is adjusted for from this many rounds on, unless its mean is this many standard errors from 0.
_MIN_ROUNDS_TO_ADJUST, _MAX_STANDARD_ERRORS = 8, 3.0


class Estimate(NamedTuple):
    """`low` and `high` are None where there are too few samples for an interval."""

    value: float
    low: float | None = None
    high: float | None = None

    def exp(self) -> "Estimate":
        return Estimate(*(None if part is None else math.exp(min(part, 700)) for part in self))  # type: ignore[arg-type]


def _interval(value: float, error: float, freedom: float, alpha: float) -> Estimate:
    from scipy.special import stdtrit

    half = float(stdtrit(freedom, 1 - alpha / 2)) * error
    return Estimate(value, value - half, value + half)


def mean_of(samples: Sequence[float], alpha: float = ALPHA) -> Estimate:
    mean = statistics.fmean(samples)
    if len(samples) < 2:
        return Estimate(mean)
    return _interval(mean, statistics.stdev(samples) / math.sqrt(len(samples)), len(samples) - 1, alpha)


def paired_ratio(
    rates: Sequence[float], baseline: Sequence[float], comparisons: int = 1, covariate: Sequence[float] = ()
) -> Estimate:
    """From rounds in which both were measured, where the rounds went on until `is_tight`.

    `covariate` has a value for each round that affects its ratio and averages 0 in the long run. The ratio is then
    estimated at 0, as in an analysis of covariance.
    """
    logs = [math.log(rate / reference) for rate, reference in zip(rates, baseline, strict=False)]
    alpha = SEQUENTIAL_ALPHA / comparisons
    if not is_chance(covariate):
        return mean_of(logs, alpha).exp()
    slope, value = statistics.linear_regression(covariate, logs)
    count, freedom = len(logs), len(logs) - 2
    unexplained = (
        sum((log - value - slope * figure) ** 2 for log, figure in zip(logs, covariate, strict=True)) / freedom
    )
    leverage = 1 / count + statistics.fmean(covariate) ** 2 / (count * statistics.pvariance(covariate))
    return _interval(value, math.sqrt(unexplained * leverage), freedom, alpha).exp()


def is_chance(figures: Sequence[float]) -> bool:
    """Whether there are enough values to adjust for, and they scatter around 0."""
    if len(figures) < _MIN_ROUNDS_TO_ADJUST:
        return False
    return abs(statistics.fmean(figures)) < _MAX_STANDARD_ERRORS * statistics.stdev(figures) / math.sqrt(len(figures))


def is_tight(ratio: Estimate, rounds: int, width: float = TIGHT) -> bool:
    """Reads the width only, never the estimate: stopping when one candidate leads would turn noise into a lead."""
    return rounds >= MIN_ROUNDS and ratio.high is not None and ratio.high / ratio.value <= 1 + width


def round_seconds(log_ratios: Sequence[float], drifts: Sequence[float], seconds: float, overhead: float) -> float:
    """The round length that narrows an interval fastest, if starting a process takes `overhead` seconds.

    Each process has a bias of its own, which only more rounds average out. The rest of the noise shrinks with a round's
    length, and shows in `drifts`: the change in a round's log ratio from its first half to its second. The rounds so
    far lasted `seconds`. Like `is_tight`, this reads only the spread.
    """
    within = statistics.fmean(drift**2 for drift in drifts) / 4
    between = max(statistics.variance(log_ratios) - within, within / 10)
    return math.sqrt(overhead * seconds * within / between) if between else seconds


def ratio_of(values: Sequence[float], baseline: Sequence[float], comparisons: int = 1) -> Estimate:
    """From separate runs: Welch's interval on their logarithms."""
    sides = [[math.log(value) for value in side] for side in (values, baseline)]
    difference = statistics.fmean(sides[0]) - statistics.fmean(sides[1])
    if min(map(len, sides)) < 2:
        return Estimate(difference).exp()
    variances = [statistics.variance(side) / len(side) for side in sides]
    spread = sum(variance**2 / (len(side) - 1) for variance, side in zip(variances, sides, strict=True))
    # With two runs on a side, Welch's count of the degrees of freedom is too generous.
    freedom = sum(variances) ** 2 / spread if spread and min(map(len, sides)) > 2 else 1
    return _interval(difference, math.sqrt(sum(variances)), freedom, ALPHA / comparisons).exp()


def verdict(speedup: Estimate) -> str:
    if speedup.low is None or speedup.high is None:
        return "inconclusive"
    if speedup.low >= 1 - MARGIN and speedup.high <= 1 + MARGIN:
        return "same"
    return "faster" if speedup.low > 1 else "slower" if speedup.high < 1 else "inconclusive"


def percentile(samples: Sequence[float], share: float) -> float:
    return sorted(samples)[max(0, math.ceil(share * len(samples)) - 1)]
