"""Predict the speedup of the whole run, from raced steps and from surveys of the time between them."""

import statistics
from dataclasses import dataclass

from trainperf.analysis.stats import Estimate
from trainperf.records.whole_run import WholeRun

# A single round gives no interval. A gain this large is believed anyway, since noise has never been seen to reach it.
CLEAR_GAIN = 1.3


@dataclass(kw_only=True)
class Forecast:
    training: Estimate  # the speedup of the steps, with the start and end of each epoch
    recurring: Estimate  # and with validation
    baseline_seconds: float | None = None  # None if the run's length is unknown
    seconds: float | None = None

    @property
    def is_shown(self) -> bool:
        low = self.recurring.low
        return self.recurring.value >= CLEAR_GAIN if low is None else low > 1


def gain_of(estimate: Estimate, round_gains: list[float]) -> Estimate:
    """Drop an interval that includes 1 if every round gained beyond noise: two rounds can give a very wide one."""
    if estimate.low is not None and estimate.low <= 1 and min(round_gains) >= CLEAR_GAIN:
        return Estimate(estimate.value)
    return estimate


def forecast(step_seconds: float, step_gain: Estimate, surveys: list[tuple[WholeRun, WholeRun]]) -> Forecast:
    """`step_seconds` is the baseline's. Each pair of `surveys` is of the baseline and the winner, the oldest first."""
    if not surveys:
        return Forecast(training=step_gain, recurring=step_gain)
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
    # The least set-up is that of a run which finds the caches filled, as the user's next one will.
    totals = [
        fixed + min(run.setup_s for run in runs) + steps / gain + statistics.fmean(map(between_steps, runs))
        for runs, gain in zip(zip(*surveys, strict=True), (1, step_gain.value), strict=True)
    ]
    return Forecast(training=training, recurring=recurring, baseline_seconds=totals[0], seconds=totals[1])


def _ratio(steps: float, gain: Estimate, others: list[tuple[float, float]]) -> Estimate:
    """The speedup of the steps plus other time. Its bounds pair those of `gain` with the extremes of `others`."""

    def ratios(step_gain: float) -> list[float]:
        return [(steps + before) / (steps / step_gain + after) for before, after in others]

    before, after = map(statistics.fmean, zip(*others, strict=True))
    value = (steps + before) / (steps / gain.value + after)
    if gain.low is None or gain.high is None:
        return Estimate(value)
    return Estimate(value, min(ratios(gain.low)), max(ratios(gain.high)))
