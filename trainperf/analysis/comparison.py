"""What `bench` and `compare` both return, and the conclusion that is drawn from it."""

import dataclasses
import shlex
from dataclasses import dataclass, field
from typing import Any

from trainperf.analysis import stats
from trainperf.settings import DEFAULTS
from trainperf.trial import SCHEMA, Result
from trainperf.values import show

# The loss of quality, as a share of the baseline's, that a recommendation may cost.
QUALITY_TOLERANCE = 0.01
_NOT_WORKLOAD = (*DEFAULTS, "seed", "memory_budget")


@dataclass(kw_only=True)
class Row:
    """One configuration. `verdict` is baseline, faster, slower, same or inconclusive."""

    label: str
    speedup: float | None = None
    speedup_low: float | None = None
    speedup_high: float | None = None
    verdict: str = "inconclusive"
    runs: int = 0
    status: str = "ok"
    samples_per_s: float | None = None
    peak_mb: float | None = None
    quality: float | None = None
    quality_diff: float | None = None
    quality_low: float | None = None
    quality_high: float | None = None
    time_to_target_s: float | None = None
    latency_p50_ms: float | None = None
    latency_p95_ms: float | None = None
    latency_p99_ms: float | None = None
    pareto: bool = False
    # Whether it trains the same thing as the baseline, on the same machine and libraries.
    comparable: bool = True
    overrides: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    run_ids: list[str] = field(default_factory=list)
    # Samples a second in each run or round, and each run's learning curve.
    rates: list[float] = field(default_factory=list)
    curves: list[list[list[float]]] = field(default_factory=list)

    def judge(self, speedup: stats.Estimate, can_differ: bool = True) -> None:
        self.speedup, self.speedup_low, self.speedup_high = speedup
        self.verdict = stats.verdict(speedup)
        if not can_differ:
            self.verdict = "same" if self.verdict == "same" else "inconclusive"
            self.notes.append("It ran exactly as the baseline did, so any difference is noise.")


@dataclass(kw_only=True)
class Comparison:
    """`rows` begins with the baseline. `overrides` is empty when the advice is to keep it."""

    kind: str
    rows: list[Row]
    recommendation: str = ""
    overrides: list[str] = field(default_factory=list)
    margin: float = stats.MARGIN
    metric: str | None = None
    goal: str | None = None
    target: float | None = None
    notes: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    workload: dict[str, Any] = field(default_factory=dict)
    hardware: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    report: str | None = None

    @classmethod
    def against(cls, baseline: Result, **fields: Any) -> "Comparison":
        fields |= {"workload": shown_workload(baseline), "hardware": baseline.hardware, "versions": baseline.versions}
        comparison = cls(metric=baseline.metric, goal=baseline.goal, **fields)
        comparison._mark_pareto()
        comparison._recommend()
        return comparison

    def to_json(self) -> dict[str, Any]:
        return {"schema": SCHEMA, **dataclasses.asdict(self)}

    def quality_loss(self, row: Row, baseline: Row) -> float:
        """As a share of the baseline's quality; negative for a gain."""
        if row.quality is None or not baseline.quality:
            return 0.0
        difference = row.quality_diff if baseline is self.rows[0] else None
        difference = row.quality - baseline.quality if difference is None else difference
        return (1 if self.goal == "min" else -1) * difference / abs(baseline.quality)

    def _mark_pareto(self) -> None:
        rows = [row for row in self.rows if row.samples_per_s and row.comparable and row.status == "ok"]
        scores = [(-(r.samples_per_s or 0), round(r.peak_mb or 0, 1), self.quality_loss(r, self.rows[0])) for r in rows]
        for row, score in zip(rows, scores, strict=True):
            row.pareto = not any(
                other != score and other[0] <= score[0] and other[1] <= score[1] and other[2] <= score[2]
                for other in scores
            )

    def _recommend(self) -> None:
        baseline, others = self.rows[0], [row for row in self.rows[1:] if row.comparable and row.status == "ok"]
        faster = [row for row in others if row.verdict == "faster" and row.overrides]
        good = [row for row in faster if self.quality_loss(row, baseline) <= QUALITY_TOLERANCE]
        if not good:
            self.recommendation = f"Keep the baseline: {self._why_not(faster, others)}"
            return
        best = max(good, key=lambda row: row.speedup or 0)
        self.overrides = best.overrides
        self.recommendation = (
            f"Use {shlex.join(best.overrides)}: {best.speedup:.2f}x the baseline's speed "
            f"({best.speedup_low:.2f} to {best.speedup_high:.2f}). {self._quality_of(best)}"
        )

    def _why_not(self, faster: list[Row], others: list[Row]) -> str:
        if faster:
            return f"what is faster loses over {QUALITY_TOLERANCE:.0%} of its {self.metric}."
        if not others or self.rows[0].status != "ok":
            return "there is nothing to set against it." if self.rows[0].status == "ok" else "it did not run."
        if any(row.verdict == "inconclusive" and (row.speedup or 0) > 1 + stats.MARGIN for row in others):
            more = "Raise budget" if self.kind == "bench" else "Add seeds, or run `trainperf bench`,"
            return f"nothing is shown to be faster yet. {more} to find out."
        return "nothing else is faster."

    def _quality_of(self, row: Row) -> str:
        reference = self.rows[0].quality
        if row.quality is None or not reference:
            return "Quality was not measured."
        if row.quality_low is None or row.quality_high is None:
            return f"Its {self.metric} is {row.quality:.4g} against {reference:.4g}."
        worst = row.quality_high if self.goal == "min" else -row.quality_low
        if worst <= QUALITY_TOLERANCE * abs(reference):
            return f"Its {self.metric} is kept to within {QUALITY_TOLERANCE:.0%}."
        return f"Its {self.metric} looks kept, but more seeds are needed to be sure."


def shown_workload(result: Result) -> dict[str, str]:
    return {key: value for key, value in workload(result).items() if value != "null"}


def workload(result: Result) -> dict[str, str]:
    return {key: show(value) for key, value in result.config.items() if key not in _NOT_WORKLOAD}


def overrides_from(baseline: Result, result: Result) -> list[str]:
    """What to add to the baseline's command to get these settings."""
    own, theirs = ({key: show(run.config.get(key)) for key in DEFAULTS} for run in (result, baseline))
    return [f"{key}={value}" for key, value in own.items() if value != theirs[key] and key not in result.no_effect]


def can_differ(baseline: Result, result: Result) -> bool:
    """False where all that sets a run apart had no effect."""
    same = all(show(value) == show(baseline.applied.get(key)) for key, value in result.applied.items())
    return not (same and result.no_effect.keys() != baseline.no_effect.keys() and not differences(baseline, result))


def differences(baseline: Result, result: Result) -> list[str]:
    """How a run differs from the baseline in anything but its settings."""
    found = []
    sides = {"workload": map(workload, (baseline, result)), "libraries": (baseline.versions, result.versions)}
    for what, (theirs, own) in sides.items():
        keys = [key for key in theirs | own if theirs.get(key) != own.get(key)]
        keys = [key for key in keys if key.partition(".")[0] == key or key.partition(".")[0] not in keys]
        if keys:
            listed = ", ".join(f"{key} {own.get(key, 'unset')} against {theirs.get(key, 'unset')}" for key in keys)
            found.append(f"Other {what} than the baseline: {listed}.")
    if result.hardware != baseline.hardware:
        found.append(f"Other hardware than the baseline: {result.hardware} against {baseline.hardware}.")
    return found


def remarks(result: Result) -> list[str]:
    return [f"{key} has no effect: {why}." for key, why in result.no_effect.items()] + result.notes
