"""What `tune` returns."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

from trainperf import metrics
from trainperf.analysis.comparison import Comparison, shown_workload
from trainperf.analysis.gate import Check, Gate
from trainperf.analysis.search import LONG_RUN_SECONDS, Added, Candidate, Search
from trainperf.settings import Settings
from trainperf.trial import SCHEMA, Trial, overrides


@dataclass(kw_only=True)
class Tried:
    """`gain` is over the best settings of its time, from the search's short rounds."""

    label: str
    status: str
    outcome: str
    gain: float | None
    samples_per_s: float | None
    peak_mb: float | None
    run_id: str | None


@dataclass(kw_only=True)
class Tuning:
    """`quality` is kept, worse, inconclusive or unchecked. Without `overrides`, keep the baseline."""

    settings: Settings
    overrides: list[str]
    file: str | None = None
    # Against the baseline, measured after the search. None if it was stopped before that.
    speedup: float | None = None
    speedup_low: float | None = None
    speedup_high: float | None = None
    samples_per_s: float | None = None
    baseline_samples_per_s: float | None = None
    peak_mb: float | None = None
    baseline_peak_mb: float | None = None
    quality: str
    quality_reason: str
    tolerance: float
    objective: str
    # Compiling and filling a cache, and the steps after which that is repaid.
    setup_s: float = 0.0
    break_even_steps: int | None = None
    run_steps: int | None = None
    added: list[Added] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    trials: list[Tried] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    bottleneck: str | None = None
    notes: list[str] = field(default_factory=list)
    seconds: float = 0.0
    stopped: bool = False
    workload: dict[str, str] = field(default_factory=dict)
    hardware: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    report: str | None = None

    def to_json(self) -> dict[str, Any]:
        return {"schema": SCHEMA, **dataclasses.asdict(self)}


def conclude(
    search: Search, asked: Trial, quality: Check, gate: Gate, bench: Comparison | None, notes: list[str], seconds: float
) -> Tuning:
    best, baseline = search.best, search.baseline
    tuning = Tuning(
        settings=asked.settings.with_changes(**best.changes),
        overrides=overrides(best.changes).split(),
        peak_mb=_peak(best),
        baseline_peak_mb=_peak(baseline),
        quality=quality.verdict,
        quality_reason=quality.reason,
        tolerance=asked.options.tolerance,
        objective=asked.options.objective,
        setup_s=round(search.setup_seconds(best), 1),
        run_steps=round(search.run_samples / _batch(search)) if search.run_samples else None,
        added=best.added,
        checks=gate.checks,
        trials=[_tried(one, best) for one in search.tried],
        skipped={key: why for key, why in search.skipped.items() if not any(key in o.changes for o in search.tried)},
        bottleneck=search.facts.bottleneck,
        notes=notes + best.result.notes,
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


def _tried(one: Candidate, best: Candidate) -> Tried:
    return Tried(
        label=one.side.label,
        status=one.result.status,
        outcome="chosen" if one is best else one.outcome if one.side.ok else one.result.reason or one.result.status,
        gain=one.gain,
        samples_per_s=one.rate,
        peak_mb=_peak(one),
        run_id=one.result.run_id,
    )
