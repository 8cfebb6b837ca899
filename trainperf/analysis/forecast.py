"""Predict the speedup of the whole run, from raced steps and from surveys of the time between them."""

import statistics
from dataclasses import dataclass

from trainperf.analysis.stats import Estimate
from trainperf.records.whole_run import WholeRun

# An interval needs this many rounds to be worth giving, and must be within this share of its figure.
_LEAST_ROUNDS, _WIDEST = 3, 0.2


@dataclass(kw_only=True)
class Forecast:
    training: Estimate  # the speedup of the steps, with the start and end of each epoch
    recurring: Estimate  # and with validation
    baseline_seconds: float | None = None  # None if the run's length is unknown
    seconds: float | None = None


def rounds_disagree(gains: list[float]) -> bool:
    return bool(typical := _without_strays(gains)) and max(typical) / min(typical) > (1 + _WIDEST) ** 2


def gain_of(estimate: Estimate, round_gains: list[float]) -> Estimate:
    """What the rounds can vouch for. Where they disagree, that is the least of them."""
    if len(round_gains) >= _LEAST_ROUNDS and estimate.high and estimate.high <= (1 + _WIDEST) * estimate.value:
        return estimate
    typical = _without_strays(round_gains)
    return Estimate(min(typical) if rounds_disagree(round_gains) else statistics.geometric_mean(typical))


def _without_strays(gains: list[float]) -> list[float]:
    """The middle half, from four rounds on."""
    strays = len(gains) // 4
    return sorted(gains)[strays : len(gains) - strays]


def forecast(
    step_seconds: float, step_gain: Estimate, surveys: list[tuple[WholeRun, WholeRun]], setup_seconds: float = 0
) -> Forecast:
    """`step_seconds` is the baseline's. Each pair of `surveys` is of the baseline and the winner.

    `setup_seconds` is what empty caches cost the winner: compiling, and a first epoch at the old pace.
    """
    first = surveys[0][0]
    counts, steps = first.counts, step_seconds * first.counts.steps

    def epochs(run: WholeRun) -> float:
        return run.pace.epoch * counts.epochs

    def between_steps(run: WholeRun) -> float:
        return run.pace.between_steps(counts)

    training = _ratio(steps, step_gain, [(epochs(before), epochs(after)) for before, after in surveys])
    recurring = _ratio(steps, step_gain, [(between_steps(before), between_steps(after)) for before, after in surveys])
    if not counts.is_known:
        return Forecast(training=training, recurring=recurring)
    fixed = first.start_s + first.exit_s + first.checkpoint_s * counts.checkpoints
    before, after = (
        fixed + min(run.setup_s + run.guard_s for run in runs) + statistics.median(map(between_steps, runs))
        for runs in zip(*surveys, strict=True)
    )
    seconds = after + steps / step_gain.value + setup_seconds
    return Forecast(training=training, recurring=recurring, baseline_seconds=before + steps, seconds=seconds)


def _ratio(steps: float, gain: Estimate, others: list[tuple[float, float]]) -> Estimate:
    """The speedup of the steps plus other time. Its bounds pair those of `gain` with the extremes of `others`."""

    def ratios(step_gain: float) -> list[float]:
        return [(steps + before) / (steps / step_gain + after) for before, after in others]

    before, after = map(statistics.median, zip(*others, strict=True))
    value = (steps + before) / (steps / gain.value + after)
    if gain.low is None or gain.high is None:
        return Estimate(value)
    return Estimate(value, min(ratios(gain.low)), max(ratios(gain.high)))
