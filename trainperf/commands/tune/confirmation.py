"""Measure the winner again. The figure that won the search is the luckiest of many, so it is not the one to report."""

from dataclasses import dataclass, replace

from trainperf._utils import pauses
from trainperf.analysis import stats
from trainperf.analysis.comparison import Comparison
from trainperf.analysis.forecast import Forecast, forecast, gain_of
from trainperf.commands.bench import bench_candidates
from trainperf.commands.tune.search import Search, TuneCandidate
from trainperf.records import metrics
from trainperf.records.whole_run import WholeRun
from trainperf.supervisor.candidate import Candidate, run_survey

# The rounds end once the interval is this narrow, either way.
_INTERVAL_WIDTH = 0.025
# If validation and epoch starts take more than this share of the run, the surveys are repeated this many times.
_SURVEY_REPEATS = ((0.4, 3), (0.12, 2), (0.04, 1))
# The share of the confirmation's time that those surveys may take.
_SURVEY_SHARE = 0.45


@dataclass
class Confirmation:
    bench: Comparison
    forecast: Forecast | None  # None if no round was finished


def seconds_to_confirm(search: Search, rounds: int = stats.MIN_ROUNDS) -> float:
    pair = search.baseline, search.best
    return rounds * sum(each.startup_seconds + max(search.round_seconds, 4 * each.step_seconds) for each in pair)


def confirm(search: Search, deadline: float, grace: float) -> Confirmation:
    """A round that is under way at the deadline may take `grace` seconds more, since it may be the only one."""
    session = search.session
    surveys = _survey_both(search, _SURVEY_SHARE * (deadline - pauses.clock()))
    now = pauses.clock()

    def untimed_copy(candidate: TuneCandidate, label: str) -> Candidate:
        trial = candidate.trial.with_options(budget=max(1, deadline - now))
        result = replace(candidate.result, metrics=dict(candidate.result.metrics))
        return Candidate(trial, label, result, steps_only=bool(surveys))

    baseline, winner = untimed_copy(search.baseline, "baseline"), untimed_copy(search.best, search.best.label)
    with session.until(deadline + grace):
        bench = bench_candidates(session, [baseline, winner], now - session.waited, _INTERVAL_WIDTH)
    baseline_row, row = bench.rows
    if not row.speedup or not baseline_row.samples_per_s:
        return Confirmation(bench, None)
    step_seconds = search.baseline.result.metrics[metrics.SAMPLES_PER_STEP] / baseline_row.samples_per_s
    gain = gain_of(stats.Estimate(row.speedup, row.speedup_low, row.speedup_high), winner.speedups_over(baseline))
    return Confirmation(bench, forecast(step_seconds, gain, surveys))


def _survey_both(search: Search, seconds: float) -> list[tuple[WholeRun, WholeRun]]:
    """Pairs of surveys of the baseline and the winner: those from the search, and more if they matter."""
    baseline, winner = search.baseline, search.best
    if not baseline.survey or not winner.survey:
        return []
    surveys = [(baseline.survey, winner.survey)]
    share = max(cost.between_steps / (cost.between_steps + cost.steps) for cost in map(search.cost, (baseline, winner)))
    repeats = next((count for threshold, count in _SURVEY_REPEATS if share > threshold), 0)
    with search.session.attempt(seconds):
        # The winner's first survey included compiling or filling a cache, which the user's next run is spared.
        if not repeats and search.setup_seconds(winner) and (warm := _survey(search, winner)):
            surveys.append((baseline.survey, warm))
        for _ in range(repeats):
            before, after = _survey(search, baseline), _survey(search, winner)
            if before and after:
                surveys.append((before, after))
    return surveys


def _survey(search: Search, candidate: TuneCandidate) -> WholeRun | None:
    copy = Candidate(candidate.trial, candidate.label)
    return run_survey(search.session, copy, search.survey_seconds, times_checkpoint=False)
