"""Speedups with intervals.

A side is one configuration. In a round, each side gets a fresh process, and they are timed against each other.
"""

import math
import statistics
from dataclasses import replace

from trainperf._utils import pauses
from trainperf.analysis import stats
from trainperf.analysis.comparison import Comparison, Row
from trainperf.analysis.contrast import can_differ, differences, overrides_from, remarks
from trainperf.errors import OutOfTime
from trainperf.records import metrics
from trainperf.supervisor.rounds import Side, pilot, run_round, why_not_together
from trainperf.supervisor.session import Session
from trainperf.tracking.secrets import hide

_SECONDS_PER_COMPARISON = 60
# Each side's timed seconds in a round: at first, and the least and the most once the noise is known.
_FIRST, _SHORTEST, _LONGEST = 0.4, 0.2, 3.0
_ROUNDS_TO_JUDGE, _FEWEST_ROUNDS = 4, 12
_TENSOR_MEMORY = (metrics.PEAK_MB, metrics.WEIGHTS_MB, metrics.OPTIMIZER_MB, metrics.ACTIVATIONS_MB)


def bench_sides(session: Session, sides: list[Side], started: float, tight: float = stats.TIGHT) -> Comparison:
    """The first side is the baseline. `started` is when the budget began, by `pauses.clock`."""
    budget = sides[0].trial.options.budget or _SECONDS_PER_COMPARISON * max(1, len(sides) - 1)
    notes: list[str] = []
    with session.device(*(side.trial for side in sides)):
        spools = [session.open(replace(side.trial, task="bench"), side.label) for side in sides]
        waiting = [side for side in sides if not side.result.applied]  # `tune` has run the first steps of its own
        try:
            for side, spool in zip(sides, spools, strict=True):
                if side in waiting:
                    pilot(session, side, spool.folder)
                    waiting.remove(side)
            measure(session, sides, started + session.waited + budget, notes, tight=tight)
        except (KeyboardInterrupt, OutOfTime) as stop:
            notes.append("Stopped early. The round that was under way is not counted.")
            session.stopped = isinstance(stop, KeyboardInterrupt)
            for side in (side for side in sides if side in waiting or (side.ok and not side.rates)):
                side.interrupt(stop)
    comparisons = max(1, sum(side.ok for side in sides) - 1)
    for side, spool in zip(sides, spools, strict=True):
        side.result.metrics |= _metrics(side, sides[0], comparisons)
        side.result = session.close_trial(spool, side.trial, side.result)
    rows = [_row(side, sides[0], comparisons) for side in sides]
    return Comparison.against(sides[0].result, kind="bench", rows=rows, notes=notes)


def measure(
    session: Session,
    sides: list[Side],
    deadline: float,
    notes: list[str],
    most: int | None = None,
    tight: float = stats.TIGHT,
) -> None:
    """Run rounds until every interval is tight, the next would pass the deadline, or there have been `most`."""
    baseline = sides[0]
    if obstacle := why_not_together([side for side in sides if side.ok]):
        notes.append(f"The sides ran one after another, which is noisier, since {obstacle}.")
    began, cost = pauses.clock(), 0.0
    longest = min(_LONGEST, max(_FIRST, (deadline - began) / len(sides) / _FEWEST_ROUNDS - _FIRST))
    while baseline.ok and len(baseline.rates) != most:
        if baseline.rates and pauses.clock() + cost > deadline:
            notes.append("The budget ran out before every interval was tight. A larger one would narrow them.")
            return
        rounds, running, start = len(baseline.rates), [side for side in sides if side.ok], pauses.clock()
        session.watcher.progress(f"round {rounds + 1}", start - began, max(1, deadline - began))
        # Without turns, only length averages the drift out, and such processes are slow to start.
        seconds = _LONGEST if obstacle else longest if most else min(longest, _round_seconds(running))
        # The side that starts first lies frozen longest, so every other round reverses the order.
        if not run_round(session, running[:: -1 if rounds % 2 else 1], seconds, together=not obstacle):
            failed = ", ".join(side.label for side in running if not side.ok)
            notes.append(f"Round {rounds + 1} was run again, since {failed} failed in it.")
        cost = pauses.clock() - start
        others = [side for side in sides[1:] if side.ok]
        enough = len(baseline.rates) >= stats.MIN_ROUNDS
        if enough and all(stats.is_tight(_speedup(s, baseline, len(others)), len(s.rates), tight) for s in others):
            return


def _round_seconds(sides: list[Side]) -> float:
    baseline, *others = sides
    if len(baseline.rates) < _ROUNDS_TO_JUDGE or not others or baseline.infers:  # a latency needs many batches
        return _LONGEST if baseline.infers else _FIRST
    overhead = statistics.fmean(side.ready_seconds for side in sides)
    best = [
        stats.round_seconds(
            [math.log(rate / reference) for rate, reference in zip(side.rates, baseline.rates, strict=False)],
            [drift - reference for drift, reference in zip(side.drifts, baseline.drifts, strict=False)],
            side.timed_seconds / len(side.rates),
            overhead,
        )
        for side in others
    ]
    return max(_SHORTEST, statistics.median(best))


def _speedup(side: Side, baseline: Side, comparisons: int) -> stats.Estimate:
    return stats.paired_ratio(side.rates, baseline.rates, comparisons, _extra_faults(side, baseline))


def _extra_faults(side: Side, baseline: Side) -> list[float]:
    """For each round, the side's page faults in a step beyond the baseline's. Empty unless only luck sets them apart.

    How often glibc returns memory and faults it in again hangs on where a process's first blocks happened to fall.
    """
    first, second = baseline.result, side.result
    allocate_alike = all(first.metrics.get(name) == second.metrics.get(name) for name in _TENSOR_MEMORY)
    if first.ran != second.ran or first.ran.on_gpu or not allocate_alike or metrics.ACTIVATIONS_MB not in first.metrics:
        return []
    return [faults - reference for faults, reference in zip(side.faults, baseline.faults, strict=False)]


def _metrics(side: Side, baseline: Side, comparisons: int) -> dict[str, float]:
    if not side.ok or not side.rates:
        return {}
    figures = {metrics.SAMPLES_PER_S: statistics.geometric_mean(side.rates), metrics.ROUNDS: len(side.rates)}
    if side is not baseline and baseline.ok:
        names = metrics.SPEEDUP, metrics.SPEEDUP_LOW, metrics.SPEEDUP_HIGH
        figures |= {
            name: value for name, value in zip(names, _speedup(side, baseline, comparisons), strict=True) if value
        }
    if side.step_seconds:
        figures |= {metrics.latency_ms(p): 1000 * stats.percentile(side.step_seconds, p / 100) for p in (50, 95, 99)}
    return {key: float(f"{value:.5g}") for key, value in figures.items()}


def _row(side: Side, baseline: Side, comparisons: int) -> Row:
    result, figures = side.result, side.result.metrics
    apart = differences(baseline.result, result)
    row = Row(
        label=hide(side.label),
        runs=len(side.rates),
        status=result.status,
        samples_per_s=figures.get(metrics.SAMPLES_PER_S),
        peak_mb=figures.get(metrics.PEAK_MB),
        quality=result.quality,
        latency_p50_ms=figures.get(metrics.latency_ms(50)),
        latency_p95_ms=figures.get(metrics.latency_ms(95)),
        latency_p99_ms=figures.get(metrics.latency_ms(99)),
        comparable=not apart,
        overrides=overrides_from(baseline.result, result),
        notes=[*filter(None, [result.reason, result.traceback]), *apart, *remarks(result)],
        run_ids=[result.run_id] if result.run_id else [],
        rates=side.rates,
    )
    if 0 < len(side.step_seconds) < 100:
        row.notes.append(f"Only {len(side.step_seconds)} batches were timed, so p99 is the slowest of them.")
    if side is not baseline and stats.is_luck(_extra_faults(side, baseline)):
        row.notes.append("Both sides allocate alike, so the speedup is read at equal page faults.")
    if side is baseline:
        row.verdict = "baseline"
        row.speedup = row.speedup_low = row.speedup_high = 1.0 if side.ok else None
    elif side.ok and baseline.ok and side.rates:
        row.judge(_speedup(side, baseline, comparisons), can_differ(baseline.result, result))
        if row.quality is not None and baseline.result.quality is not None:
            row.quality_diff = row.quality - baseline.result.quality
    return row
