"""Gather what a search found into a Tuning."""

import math

from trainperf.analysis.contrast import shown_workload
from trainperf.analysis.tuning import Tried, Tuning
from trainperf.commands.tune.candidates import Candidate, Search
from trainperf.commands.tune.confirming import Confirmation
from trainperf.commands.tune.verify import Vetting
from trainperf.records import metrics
from trainperf.records.trial import Trial, overrides
from trainperf.records.whole_run import LONG_RUN_SECONDS


def conclude(search: Search, asked: Trial, vetting: Vetting, confirmed: Confirmation | None, seconds: float) -> Tuning:
    best, baseline, gate, quality = search.best, search.baseline, vetting.gate, vetting.quality
    skipped = {key: why for key, why in search.skipped.items() if not search.has_tried(key)}
    tuning = Tuning(
        settings=asked.settings.with_changes(**best.changes),
        overrides=overrides(best.changes).split(),
        peak_mb=_peak(best),
        baseline_peak_mb=_peak(baseline),
        quality=quality.verdict,
        quality_reason=quality.reason,
        metric=gate.first.metric,
        goal=gate.first.goal,
        equivalence=vetting.sameness.of(best),
        tolerance=asked.options.tolerance,
        objective=asked.options.objective,
        setup_s=round(search.setup_seconds(best), 1),
        run_steps=search.run_steps,
        added=best.added,
        checks=gate.checks,
        trials=[_tried(candidate, best) for candidate in search.tried],
        skipped=skipped,
        bottleneck=search.facts.bottleneck,
        notes=[*search.notes, *vetting.notes, *vetting.sameness.notes, *gate.notes, *best.result.notes],
        seconds=round(seconds, 1),
        stopped=search.session.stopped,
        workload=shown_workload(baseline.result),
        hardware=baseline.result.hardware,
        versions=baseline.result.versions,
    )
    if best is baseline:
        tuning.speedup = tuning.speedup_low = tuning.speedup_high = 1.0
        tuning.samples_per_s = tuning.baseline_samples_per_s = baseline.rate
        if baseline.survey and search.run_steps:
            _add_run(tuning, baseline.survey.seconds, baseline.survey.seconds)
    elif confirmed and (forecast := confirmed.forecast):
        tuning.speedup, tuning.speedup_low, tuning.speedup_high = forecast.training
        tuning.baseline_samples_per_s, tuning.samples_per_s = (row.samples_per_s for row in confirmed.bench.rows)
        if forecast.baseline_seconds and forecast.seconds:
            _add_run(tuning, forecast.baseline_seconds, forecast.seconds)
    if tuning.setup_s and tuning.samples_per_s and tuning.baseline_samples_per_s:
        saved = _batch(search) * (1 / tuning.baseline_samples_per_s - 1 / tuning.samples_per_s)
        tuning.break_even_steps = math.ceil(tuning.setup_s / saved) if saved > 0 else None
    if tuning.setup_s and not tuning.run_steps:
        hours = LONG_RUN_SECONDS / 3600
        tuning.notes.append(f"A run of {hours:g} h was assumed. Give max_epochs or max_steps for the length of yours.")
    return tuning


def _add_run(tuning: Tuning, before: float, after: float) -> None:
    tuning.baseline_run_seconds, tuning.run_seconds = round(before, 1), round(after, 1)
    tuning.run_speedup, tuning.hours_saved = before / after, (before - after) / 3600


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
        step_ms=1000 * candidate.step_seconds if candidate.side.ok and (candidate.rate or candidate.survey) else None,
    )
