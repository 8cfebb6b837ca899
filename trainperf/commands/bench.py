"""`trainperf bench`: time candidates against a baseline, round after round, until the speedups' intervals are tight."""

import math
import statistics
from dataclasses import replace

from trainperf._utils import pauses
from trainperf.analysis import stats
from trainperf.analysis.comparison import Comparison, Row
from trainperf.analysis.differences import can_differ, differences, is_other_bench_workload, overrides_from, remarks
from trainperf.errors import OutOfTime
from trainperf.records import metrics
from trainperf.supervisor.candidate import Candidate, dry_run
from trainperf.supervisor.rounds import run_round, why_not_together
from trainperf.supervisor.session import Session
from trainperf.tracking.secrets import hide

_SECONDS_PER_COMPARISON = 60
# How long each candidate is timed in a round: at first, and the limits once the noise is known.
_FIRST_ROUND_SECONDS, _MIN_ROUND_SECONDS, _MAX_ROUND_SECONDS = 0.4, 0.2, 3.0
_ROUNDS_TO_ESTIMATE_NOISE = 4
_ENDING_SECONDS = 3  # to end a round's processes and to report
# Rounds stay short enough for the budget to hold this many.
_ROUNDS_IN_BUDGET = 12
_TENSOR_MEMORY = (metrics.PEAK_MB, metrics.WEIGHTS_MB, metrics.OPTIMIZER_MB, metrics.ACTIVATIONS_MB)


def bench_candidates(
    session: Session,
    candidates: list[Candidate],
    started: float,
    width: float = stats.TIGHT,
    step_by_step: bool = False,
) -> Comparison:
    """The first candidate is the baseline. `started` is when the budget began, by `pauses.clock`."""
    baseline = candidates[0]
    budget = baseline.trial.options.budget or _SECONDS_PER_COMPARISON * max(1, len(candidates) - 1)
    notes: list[str] = []
    with session.device(*(candidate.trial for candidate in candidates)):
        trial_folders = [
            session.open(replace(candidate.trial, task="bench"), candidate.label) for candidate in candidates
        ]
        try:
            for candidate, trial_folder in zip(candidates, trial_folders, strict=True):
                if not candidate.result.applied:  # those from `tune` have had their dry run
                    dry_run(session, candidate, trial_folder.path)
            _run_rounds(session, candidates, started + session.waited + budget, notes, width, step_by_step)
        except (KeyboardInterrupt, OutOfTime) as stop:
            notes.append("Stopped early. The round that was under way is not counted.")
            session.stopped = isinstance(stop, KeyboardInterrupt)
            for candidate in candidates:
                if candidate.ok and not candidate.rates:
                    candidate.interrupt(stop)
    comparisons = max(1, sum(candidate.ok for candidate in candidates) - 1)
    for candidate, trial_folder in zip(candidates, trial_folders, strict=True):
        candidate.result.metrics |= _timing_metrics(candidate)
        candidate.result = session.close_trial(trial_folder, candidate.trial, candidate.result)
    rows = [_row(candidate, baseline, comparisons) for candidate in candidates]
    for candidate, row in zip(candidates[1:], rows[1:], strict=True):
        if row.speedup:
            names = metrics.SPEEDUP, metrics.SPEEDUP_LOW, metrics.SPEEDUP_HIGH
            figures = zip(names, (row.speedup, row.speedup_low, row.speedup_high), strict=True)
            session.add_metrics(candidate.result, metrics.rounded(dict(figures)))
    return Comparison.against(baseline.result, kind="bench", rows=rows, notes=notes)


def _run_rounds(
    session: Session,
    candidates: list[Candidate],
    deadline: float,
    notes: list[str],
    width: float,
    step_by_step: bool,
) -> None:
    """Until every interval is within `width` either way, or the next round would pass the deadline."""
    baseline = candidates[0]
    if obstacle := why_not_together([candidate for candidate in candidates if candidate.ok]):
        notes.append(f"The candidates ran one after another, which is noisier, since {obstacle}.")
    began, last_round_took = pauses.clock(), 0.0
    affordable = (deadline - began) / len(candidates) / _ROUNDS_IN_BUDGET - _FIRST_ROUND_SECONDS
    longest = min(_MAX_ROUND_SECONDS, max(_FIRST_ROUND_SECONDS, affordable))
    until = deadline - _ENDING_SECONDS if step_by_step and not obstacle else None
    while baseline.ok:
        number, start = len(baseline.rates) + 1, pauses.clock()
        if baseline.rates and start + last_round_took > deadline:
            notes.append("The budget ran out before every interval was tight. A larger one would narrow them.")
            return
        session.watcher.progress(f"round {number}", start - began, max(1, deadline - began))
        running = [candidate for candidate in candidates if candidate.ok]
        # Without turns, only a long round averages out the machine's drift.
        seconds = _MAX_ROUND_SECONDS if obstacle else min(longest, _round_seconds(running))
        if not run_round(session, running, seconds, together=not obstacle, until=until):
            failed = ", ".join(candidate.label for candidate in running if not candidate.ok)
            notes.append(f"Round {number} was run again, since {failed} failed in it.")
        last_round_took = pauses.clock() - start
        others = [candidate for candidate in candidates[1:] if candidate.ok]
        if len(baseline.rates) >= stats.MIN_ROUNDS and all(
            stats.is_tight(_speedup(other, baseline, len(others)), len(other.rates), width) for other in others
        ):
            return


def _round_seconds(candidates: list[Candidate]) -> float:
    """The length of round that narrows the intervals fastest, given the noise within and between rounds so far."""
    baseline, *others = candidates
    if baseline.is_inference:  # percentiles of the latency need many batches
        return _MAX_ROUND_SECONDS
    if len(baseline.rates) < _ROUNDS_TO_ESTIMATE_NOISE or not others:
        return _FIRST_ROUND_SECONDS
    warmup_seconds = statistics.fmean(candidate.warmup_seconds for candidate in candidates)
    best = [
        stats.round_seconds(
            [math.log(speedup) for speedup in other.speedups_over(baseline)],
            [drift - reference for drift, reference in zip(other.drifts, baseline.drifts, strict=False)],
            other.timed_seconds / len(other.rates),
            warmup_seconds,
        )
        for other in others
    ]
    return max(_MIN_ROUND_SECONDS, statistics.median(best))


def _speedup(candidate: Candidate, baseline: Candidate, comparisons: int) -> stats.Estimate:
    return stats.paired_ratio(candidate.rates, baseline.rates, comparisons, _extra_faults(candidate, baseline))


def _extra_faults(candidate: Candidate, baseline: Candidate) -> list[float]:
    """For each round, the candidate's page faults per step minus the baseline's. Empty unless the two allocate alike.

    How often glibc returns memory and faults it in again depends on where a process's first blocks happened to lie. So
    between processes that allocate alike the difference is noise, and the speedup is corrected for it.
    """
    first, second = baseline.result, candidate.result
    allocate_alike = all(first.metrics.get(name) == second.metrics.get(name) for name in _TENSOR_MEMORY)
    if first.ran != second.ran or first.ran.on_gpu or not allocate_alike or metrics.ACTIVATIONS_MB not in first.metrics:
        return []
    return [faults - reference for faults, reference in zip(candidate.faults, baseline.faults, strict=False)]


def _timing_metrics(candidate: Candidate) -> dict[str, float]:
    if not candidate.ok or not candidate.rates:
        return {}
    figures = {metrics.SAMPLES_PER_S: statistics.geometric_mean(candidate.rates), metrics.ROUNDS: len(candidate.rates)}
    if candidate.latencies:
        figures |= {metrics.latency_ms(p): 1000 * stats.percentile(candidate.latencies, p / 100) for p in (50, 95, 99)}
    return metrics.rounded(figures)


def _row(candidate: Candidate, baseline: Candidate, comparisons: int) -> Row:
    result, figures = candidate.result, candidate.result.metrics
    mismatches = differences(baseline.result, result)
    row = Row(
        label=hide(candidate.label),
        runs=len(candidate.rates),
        status=result.status,
        samples_per_s=figures.get(metrics.SAMPLES_PER_S),
        peak_mb=figures.get(metrics.PEAK_MB),
        quality=result.quality,
        latency_p50_ms=figures.get(metrics.latency_ms(50)),
        latency_p95_ms=figures.get(metrics.latency_ms(95)),
        latency_p99_ms=figures.get(metrics.latency_ms(99)),
        comparable=not mismatches,
        other_workload=is_other_bench_workload(baseline.result, result),
        overrides=overrides_from(baseline.result, result),
        notes=[*filter(None, [result.reason, result.traceback]), *mismatches, *remarks(result)],
        run_ids=[result.run_id] if result.run_id else [],
        rates=candidate.rates,
    )
    if 0 < len(candidate.latencies) < 100:
        row.notes.append(f"Only {len(candidate.latencies)} batches were timed, so p99 is the slowest of them.")
    if candidate is baseline:
        row.verdict = "baseline"
        row.speedup = row.speedup_low = row.speedup_high = 1.0 if candidate.ok else None
        return row
    if stats.is_chance(_extra_faults(candidate, baseline)):
        row.notes.append("It allocates as the baseline does, so its speedup is corrected for chance page faults.")
    if candidate.ok and baseline.ok and candidate.rates:
        row.judge(_speedup(candidate, baseline, comparisons), can_differ(baseline.result, result))
        if row.quality is not None and baseline.result.quality is not None:
            row.quality_diff = row.quality - baseline.result.quality
    return row
