"""What some settings do to the whole run, from raced steps and surveyed chores."""

import statistics
from dataclasses import dataclass

from trainperf.analysis.stats import Estimate
from trainperf.records.whole_run import WholeRun

# A gain that rests on a single round has no interval. From here on, no round has been seen to stray so far.
EVIDENT = 1.3


@dataclass(kw_only=True)
class Forecast:
    training: Estimate  # the speedup of the steps, with the start and end of each epoch
    recurring: Estimate  # and with validation
    baseline_seconds: float | None = None  # None if the run's length is unknown
    seconds: float | None = None

    @property
    def is_shown(self) -> bool:
        low = self.recurring.low
        return self.recurring.value >= EVIDENT if low is None else low > 1


def gain_of(estimate: Estimate, round_gains: list[float]) -> Estimate:
    """Two rounds can give an interval so wide that a second evident gain would count for less than the first alone."""
    if estimate.low is not None and estimate.low <= 1 and min(round_gains) >= EVIDENT:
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

    def chores(run: WholeRun) -> float:
        return epochs(run) + run.pace.validation * counts.validations

    training = _ratio(steps, step_gain, [(epochs(before), epochs(after)) for before, after in surveys])
    recurring = _ratio(steps, step_gain, [(chores(before), chores(after)) for before, after in surveys])
    if not counts.is_known:
        return Forecast(training=training, recurring=recurring)
    fixed = first.start_s + first.exit_s + first.checkpoint_s * counts.checkpoints
    # The least set-up is that of a run which finds the caches filled, as the user's next one will.
    totals = [
        fixed + min(run.setup_s for run in runs) + steps / gain + statistics.fmean(map(chores, runs))
        for runs, gain in zip(zip(*surveys, strict=True), (1, step_gain.value), strict=True)
    ]
    return Forecast(training=training, recurring=recurring, baseline_seconds=totals[0], seconds=totals[1])


def _ratio(steps: float, gain: Estimate, others: list[tuple[float, float]]) -> Estimate:
    """The ends of the interval take the steps' ends with the worst and the best pair of `others`."""

    def ratios(step_gain: float) -> list[float]:
        return [(steps + before) / (steps / step_gain + after) for before, after in others]

    before, after = map(statistics.fmean, zip(*others, strict=True))
    value = (steps + before) / (steps / gain.value + after)
    if gain.low is None or gain.high is None:
        return Estimate(value)
    return Estimate(value, min(ratios(gain.low)), max(ratios(gain.high)))
