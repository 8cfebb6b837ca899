"""What `tune` returns."""

from dataclasses import dataclass, field
from typing import Any

from trainperf.analysis.quality import Check
from trainperf.analysis.search import Contribution
from trainperf.records.equivalence import Equivalence
from trainperf.records.project_output import Report
from trainperf.settings import Settings


@dataclass(kw_only=True)
class TrialSummary:
    """`gain` is in the whole run, over the baseline, as the search's short timings predict it."""

    label: str
    status: str
    outcome: str
    gain: float | None
    samples_per_s: float | None
    peak_mb: float | None
    run_id: str | None
    step_ms: float | None = None
    host_mb: float | None = None


@dataclass(kw_only=True)
class Tuning(Report):
    """`quality` is kept, guarded, worse, inconclusive or unchecked. Without `overrides`, keep the baseline."""

    settings: Settings
    overrides: list[str]
    file: str | None = None
    shapes: dict[str, Any] | None = None  # of the model and its batches: the file's `workload`
    # The speedup of training, measured again after the search. None if the command was stopped before that.
    speedup: float | None = None
    speedup_low: float | None = None
    speedup_high: float | None = None
    # The predicted wall time of the whole run from empty caches, and its gain. None if its length is unknown.
    run_speedup: float | None = None
    run_seconds: float | None = None
    baseline_run_seconds: float | None = None
    hours_saved: float | None = None
    samples_per_s: float | None = None
    baseline_samples_per_s: float | None = None
    peak_mb: float | None = None
    baseline_peak_mb: float | None = None
    # The host's memory, with the loaders' workers and caches.
    host_mb: float | None = None
    baseline_host_mb: float | None = None
    quality: str
    quality_reason: str
    # The quality metric, and whether its goal is `max`, `min` or unknown.
    metric: str | None = None
    goal: str | None = None
    equivalence: Equivalence | None = None
    tolerance: float
    objective: str
    # The one-off time for compiling and filling a cache, and the steps after which it has paid for itself.
    setup_s: float = 0.0
    break_even_steps: int | None = None
    run_steps: int | None = None
    added: list[Contribution] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    trials: list[TrialSummary] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    # What the budget left no time for, and a budget that would finish it with `resume=true`, if that would pay.
    out_of_time: list[str] = field(default_factory=list)
    finished: bool = True
    suggested_budget: int | None = None
    first_answer_s: float | None = None
    bottleneck: str | None = None
    seconds: float = 0.0
    stopped: bool = False
