"""Gather what a search found into a Tuning."""

import math

from trainperf import metrics
from trainperf.analysis.comparison import Comparison
from trainperf.analysis.contrast import shown_workload
from trainperf.analysis.gate import Check
from trainperf.analysis.search import LONG_RUN_SECONDS
from trainperf.analysis.tuning import Tried, Tuning
from trainperf.commands.tune.candidates import Candidate, Search
from trainperf.commands.tune.quality import Gate
from trainperf.trial import Trial, overrides


def conclude(
    search: Search, asked: Trial, quality: Check, gate: Gate, bench: Comparison | None, notes: list[str], seconds: float
) -> Tuning:
    best, baseline = search.best, search.baseline
    skipped = {key: why for key, why in search.skipped.items() if not search.has_tried(key)}
    tuning = Tuning(
        settings=asked.settings.with_changes(**best.changes),
        overrides=overrides(best.changes).split(),
        peak_mb=_peak(best),
        baseline_peak_mb=_peak(baseline),
        quality=quality.verdict,
        quality_reason=quality.reason,
        metric=gate.first.metric if gate.first else None,
        goal=gate.first.goal if gate.first else None,
        tolerance=asked.options.tolerance,
        objective=asked.options.objective,
        setup_s=round(search.setup_seconds(best), 1),
        run_steps=round(search.run_samples / _batch(search)) if search.run_samples else None,
        added=best.added,
        checks=gate.checks,
        trials=[_tried(candidate, best) for candidate in search.tried],
        skipped=skipped,
        out_of_time=[key for key in skipped if key in search.out_of_time],
        bottleneck=search.facts.bottleneck,
        notes=notes + gate.notes + best.result.notes,
        seconds=round(seconds, 1),
        stopped=search.session.stopped,
        workload=shown_workload(baseline.result),
        hardware=baseline.result.hardware,
        versions=baseline.result.versions,
    )
    if best is baseline:
        tuning.speedup = tuning.speedup_low = tuning.speedup_high = 1.0
        tuning.samples_per_s = tuning.baseline_samples_per_s = baseline.rate
    elif bench and (row := bench.rows[1]).speedup:
        tuning.speedup, tuning.speedup_low, tuning.speedup_high = row.speedup, row.speedup_low, row.speedup_high
        tuning.samples_per_s, tuning.baseline_samples_per_s = row.samples_per_s, bench.rows[0].samples_per_s
    if tuning.setup_s and tuning.samples_per_s and tuning.baseline_samples_per_s:
        saved = _batch(search) * (1 / tuning.baseline_samples_per_s - 1 / tuning.samples_per_s)
        tuning.break_even_steps = math.ceil(tuning.setup_s / saved) if saved > 0 else None
    if tuning.setup_s and not tuning.run_steps:
        hours = LONG_RUN_SECONDS / 3600
        tuning.notes.append(f"A run of {hours:g} h was assumed. Give max_epochs or max_steps for the length of yours.")
    return tuning


def _batch(search: Search) -> float:
    return search.baseline.result.metrics[metrics.SAMPLES_PER_STEP]


def _peak(candidate: Candidate) -> float | None:
    return candidate.result.metrics.get(metrics.PEAK_MB)


def _tried(candidate: Candidate, best: Candidate) -> Tried:
    outcome = candidate.outcome if candidate.side.ok else candidate.result.reason or candidate.result.status
    return Tried(
        label=candidate.side.label,
        status=candidate.result.status,
        outcome="chosen" if candidate is best else outcome,
        gain=candidate.gain,
        samples_per_s=candidate.rate,
        peak_mb=_peak(candidate),
        run_id=candidate.result.run_id,
    )
