"""Measure the winner again. The figure that won the search is the luckiest of many, so it is not the one to report."""

import math
import statistics
from dataclasses import dataclass, replace

from trainperf._utils import pauses
from trainperf.analysis import stats
from trainperf.analysis.comparison import Comparison
from trainperf.analysis.forecast import Forecast, forecast, gain_of
from trainperf.commands.bench import bench_candidates
from trainperf.commands.tune.candidate import TuneCandidate
from trainperf.commands.tune.search import Search
from trainperf.records import metrics
from trainperf.records.whole_run import Durations, WholeRun
from trainperf.supervisor.candidate import Candidate

# The rounds end once the interval is this narrow, either way.
_INTERVAL_WIDTH = 0.025
# If validation and epoch starts take more than this share of the run, the surveys are repeated this many times.
_SURVEY_REPEATS = ((0.4, 3), (0.12, 2), (0.04, 1))
# The share of the confirmation's time that those surveys may take.
_SURVEY_SHARE = 0.4
_FEW_STEPS = 8


@dataclass
class Confirmation:
    forecast: Forecast
    baseline_rate: float  # samples per second
    rate: float
    round_gains: list[float]  # of the steps; none if there was no time for a round
    failure: str | None = None


def seconds_to_finish(search: Search) -> float:
    """The least that a winner needs after the search: the guard's first checks, and a round against the baseline."""
    trials = search.trials
    return trials.seconds_to_survey(search.best) + trials.seconds_for_round([search.baseline, search.best])


def confirm(search: Search, deadline: float, hard_deadline: float) -> Confirmation:
    """The first round may run on to `hard_deadline`. Without any, the figures are the search's and the surveys'."""
    baseline, winner, trials = search.baseline, search.best, search.trials
    one_round = trials.seconds_for_round([baseline, winner])
    trials.free_device()
    search.session.load.wait_for_gpus()
    spare = hard_deadline - pauses.clock() - 1.2 * one_round
    surveys = _survey_both(search, min(spare, _SURVEY_SHARE * (deadline - pauses.clock())))
    samples, step_seconds = search.samples_per_step(baseline), surveys[0][0].pace.step
    gain, failure = stats.Estimate(min(each for each, _ in _unraced_gains(search))), None
    gains: list[float] = []
    if pauses.clock() + 0.8 * one_round < hard_deadline:
        with search.session.until(hard_deadline):
            bench, gains, timed_seconds = _bench(search, deadline)
        first, row = bench.rows
        if row.status not in ("ok", "interrupted"):
            failure = f"it is {row.status}: {row.notes[0]}"
        elif row.speedup and first.samples_per_s:
            gain = gain_of(stats.Estimate(row.speedup, row.speedup_low, row.speedup_high), gains)
            step_seconds = samples / statistics.median(first.rates)
            if (steps := timed_seconds / step_seconds) < _FEW_STEPS:
                gain, step_seconds = _pooled(search, gain.value, step_seconds, weight=2 * steps)
    predicted = forecast(step_seconds, gain, surveys, search.setup_seconds(winner))
    return Confirmation(predicted, samples / step_seconds, gain.value * samples / step_seconds, gains, failure)


def _pooled(search: Search, gain: float, step_seconds: float, weight: float) -> tuple[stats.Estimate, float]:
    """Batches may differ much in length, so beside a few raced steps those of the surveys and the replays count too."""
    assert search.baseline.survey
    surveyed, found = search.baseline.survey.pace.step, [(gain, weight), *_unraced_gains(search)]
    mean = statistics.fmean([math.log(each) for each, _ in found], [share for _, share in found])
    return stats.Estimate(math.exp(mean)), statistics.fmean([step_seconds, surveyed], [weight, 3])


def _unraced_gains(search: Search) -> list[tuple[float, float]]:
    """Of the steps, as the replays and the surveys show it. Each comes with its weight."""
    baseline, winner, trials = search.baseline, search.best, search.trials
    gains = [(trials.pace(baseline).step / trials.pace(winner).step, 1.0)]
    if baseline.survey and winner.survey:
        gains.append((baseline.survey.pace.step / winner.survey.pace.step, 2.0))
    return gains


def _bench(search: Search, deadline: float) -> tuple[Comparison, list[float], float]:
    """Also returns the gain in each round, and for how long the baseline was timed."""
    session, pair, now = search.session, [search.baseline, search.best], pauses.clock()

    def untimed_copy(candidate: TuneCandidate, label: str) -> Candidate:
        trial = search.trials.fresh_trial(candidate, pair).with_options(budget=max(1, deadline - now))
        figures = {name: value for name, value in candidate.result.metrics.items() if name != metrics.TUNE_GAIN}
        return Candidate(trial, label, replace(candidate.result, metrics=figures), not search.trials.trial.steps_only)

    baseline, winner = untimed_copy(search.baseline, "baseline"), untimed_copy(search.best, search.best.label)
    is_slow = search.trials.pace(search.baseline).step > search.trials.round_seconds
    bench = bench_candidates(session, [baseline, winner], now - session.waited, _INTERVAL_WIDTH, step_by_step=is_slow)
    return bench, winner.speedups_over(baseline), baseline.timed_seconds


def _survey_both(search: Search, seconds: float) -> list[tuple[WholeRun, WholeRun]]:
    """Pairs of surveys of the baseline and the winner: the first ones, and more if they matter."""
    baseline, winner, trials = search.baseline, search.best, search.trials
    share = max(cost.between_steps / (cost.between_steps + cost.steps) for cost in map(search.cost, (baseline, winner)))
    repeats = next((count for threshold, count in _SURVEY_REPEATS if share > threshold), 0)
    deadline, surveys = pauses.clock() + seconds, []

    def survey(candidate: TuneCandidate) -> WholeRun | None:
        return trials.survey(candidate) if pauses.clock() + trials.seconds_to_survey(candidate) < deadline else None

    with search.session.attempt(1.5 * seconds):
        for candidate in (winner, baseline):
            if not candidate.survey or candidate.is_disturbed:
                survey(candidate)
        for _ in range(repeats):
            spoiled = search.session.load.spoiled
            if (before := survey(baseline)) and (after := survey(winner)) and spoiled == search.session.load.spoiled:
                surveys.append((before, after))
    assert baseline.survey
    first = trials.model.survey
    # Only the first survey has timed the command's start and a checkpoint.
    before = replace(baseline.survey, start_s=first.start_s, checkpoint_s=first.checkpoint_s)
    after = winner.survey or replace(before, loop=trials.pace(winner), logging=Durations(), hooks=[])
    return [(before, after), *surveys]
