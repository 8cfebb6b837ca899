"""Measure the winner again. The figure that won the search is the luckiest of many, so it is not the one to report."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from trainperf._utils import pauses
from trainperf.analysis.comparison import Comparison
from trainperf.analysis.forecast import Forecast, forecast, gain_of
from trainperf.analysis.stats import Estimate
from trainperf.commands.bench import bench_sides
from trainperf.commands.survey import survey
from trainperf.commands.tune.candidates import Candidate, Search
from trainperf.records import metrics
from trainperf.records.whole_run import WholeRun
from trainperf.supervisor.rounds import Side

# The rounds end once the interval is this narrow, either way.
_TIGHT = 0.025
# Chores that take more of the run than this share are surveyed again, as many times as it says.
_SURVEYS = ((0.4, 3), (0.12, 2), (0.04, 1))
_SURVEY_SHARE = 0.45


@dataclass
class Confirmation:
    bench: Comparison
    forecast: Forecast | None  # None if no round was finished


def seconds_wanted(search: Search, rounds: int) -> float:
    sides = search.baseline, search.best
    return rounds * sum(side.seconds + max(search.round_seconds, 4 * side.step_seconds) for side in sides)


def confirm(search: Search, end: float, grace: float) -> Confirmation:
    """A first round that is under way at `end` may take `grace` longer: without it there is no figure."""
    session, pair = search.session, (search.baseline, search.best)
    surveys: list[tuple[WholeRun, WholeRun]] = []
    if pair[0].survey and pair[1].survey:
        surveys.append((pair[0].survey, pair[1].survey))
        with session.attempt(_SURVEY_SHARE * (end - pauses.clock())):
            _survey_again(search, surveys)
    now = pauses.clock()
    sides = [
        Side(
            candidate.side.trial.with_options(budget=max(1, end - now)),
            name,
            replace(candidate.result, metrics={**candidate.result.metrics}),
            steps_only=bool(surveys),
        )
        for candidate, name in zip(pair, ("baseline", pair[1].side.label), strict=True)
    ]
    with session.until(end + grace):
        bench = bench_sides(session, sides, now - session.waited, _TIGHT)
    reference, row = bench.rows
    if not row.speedup or not reference.samples_per_s:
        return Confirmation(bench, None)
    step_seconds = pair[0].result.metrics[metrics.SAMPLES_PER_STEP] / reference.samples_per_s
    round_gains = [rate / baseline for rate, baseline in zip(row.rates, reference.rates, strict=False)]
    gain = gain_of(Estimate(row.speedup, row.speedup_low, row.speedup_high), round_gains)
    return Confirmation(bench, forecast(step_seconds, gain, surveys))


def _survey_again(search: Search, surveys: list[tuple[WholeRun, WholeRun]]) -> None:
    pair = search.baseline, search.best
    share = max(cost.chores / (cost.chores + cost.steps) for cost in map(search.cost, pair))
    times = next((count for least, count in _SURVEYS if share > least), 0)
    if not times and search.setup_seconds(search.best) and (warm := _survey(search, search.best)):
        surveys.append((surveys[0][0], warm))
    for _ in range(times):
        before, after = (_survey(search, candidate) for candidate in pair)
        if before and after:
            surveys.append((before, after))


def _survey(search: Search, candidate: Candidate) -> WholeRun | None:
    with tempfile.TemporaryDirectory(dir=search.session.launcher.scratch) as folder:
        side = Side(candidate.side.trial, candidate.side.label)
        return survey(search.session, side, Path(folder), search.survey_seconds, saves=False)
