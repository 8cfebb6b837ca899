"""Gather what a search found into a Tuning."""

import math

from trainperf._utils import pauses
from trainperf.analysis.differences import measured_on
from trainperf.analysis.tuning import TrialSummary, Tuning
from trainperf.commands.tune.candidate import TuneCandidate, with_guard
from trainperf.commands.tune.confirmation import Confirmation
from trainperf.commands.tune.search import Search
from trainperf.commands.tune.verify import Verifier
from trainperf.records import metrics
from trainperf.records.shapes import describe_workload
from trainperf.records.trial import Trial, overrides
from trainperf.records.whole_run import LONG_RUN_SECONDS


def summarize(search: Search, requested: Trial, verifier: Verifier, confirmation: Confirmation | None) -> Tuning:
    best, baseline, gate, quality = search.best, search.baseline, verifier.quality_gate, verifier.quality
    tuning = Tuning(
        settings=requested.settings.with_changes(**with_guard(best.changes)),
        overrides=overrides(with_guard(best.changes)).split(),
        shapes=describe_workload(best.result.shapes, best.result.ran.batch_size) if best.result.shapes else None,
        peak_mb=best.result.metrics.get(metrics.PEAK_MB),
        baseline_peak_mb=baseline.result.metrics.get(metrics.PEAK_MB),
        host_mb=best.result.metrics.get(metrics.HOST_MB),
        baseline_host_mb=baseline.result.metrics.get(metrics.HOST_MB),
        quality=quality.verdict,
        quality_reason=quality.reason,
        metric=gate.baseline_survey.metric,
        goal=gate.baseline_survey.goal,
        equivalence=verifier.equivalence_gate.outcome(best),
        tolerance=requested.options.tolerance,
        objective=requested.options.objective,
        setup_s=round(search.setup_seconds(best), 1),
        run_steps=search.run_steps,
        added=best.added,
        checks=gate.checks,
        trials=[_tried(search, candidate) for candidate in search.tried],
        skipped={key: reason for key, reason in search.skipped.items() if not search.has_tried(key)},
        bottleneck=search.facts.bottleneck,
        notes=[*search.notes, *verifier.notes, *best.result.notes],
        first_answer_s=search.first_answer_s,
        seconds=round(pauses.clock() - search.started, 1),
        stopped=search.session.stopped,
        **measured_on(baseline.result),
    )
    if best is baseline:
        tuning.speedup = tuning.speedup_low = tuning.speedup_high = 1.0
        rate = search.samples_per_step(baseline) / search.step_seconds(baseline)
        tuning.samples_per_s = tuning.baseline_samples_per_s = rate
        if baseline.survey and search.run_steps:
            _add_whole_run(tuning, baseline.survey.seconds, baseline.survey.seconds)
    elif confirmation:
        forecast = confirmation.forecast
        tuning.speedup, tuning.speedup_low, tuning.speedup_high = forecast.training
        tuning.baseline_samples_per_s, tuning.samples_per_s = confirmation.baseline_rate, confirmation.rate
        if forecast.baseline_seconds and forecast.seconds:
            _add_whole_run(tuning, forecast.baseline_seconds, forecast.seconds)
    if tuning.setup_s and tuning.samples_per_s and tuning.baseline_samples_per_s:
        samples_per_step = baseline.result.metrics[metrics.SAMPLES_PER_STEP]
        saved_per_step = samples_per_step * (1 / tuning.baseline_samples_per_s - 1 / tuning.samples_per_s)
        tuning.break_even_steps = math.ceil(tuning.setup_s / saved_per_step) if saved_per_step > 0 else None
    if tuning.setup_s and not tuning.run_steps:
        hours = LONG_RUN_SECONDS / 3600
        tuning.notes.append(f"A run of {hours:g} h was assumed. Give max_epochs or max_steps for the length of yours.")
    return tuning


def _add_whole_run(tuning: Tuning, baseline_seconds: float, seconds: float) -> None:
    tuning.baseline_run_seconds, tuning.run_seconds = round(baseline_seconds, 1), round(seconds, 1)
    tuning.run_speedup, tuning.hours_saved = baseline_seconds / seconds, (baseline_seconds - seconds) / 3600


def _tried(search: Search, candidate: TuneCandidate) -> TrialSummary:
    result = candidate.result
    outcome = candidate.outcome if candidate.ok else result.reason or result.status
    step = search.step_seconds(candidate) if candidate.ok else None
    return TrialSummary(
        label=candidate.label,
        status=result.status,
        outcome="chosen" if candidate is search.best else outcome,
        gain=search.run_speedup(candidate) if step else None,
        samples_per_s=step and search.samples_per_step(candidate) / step,
        peak_mb=result.metrics.get(metrics.PEAK_MB),
        host_mb=result.metrics.get(metrics.HOST_MB),
        run_id=result.run_id,
        step_ms=step and 1000 * step,
    )
