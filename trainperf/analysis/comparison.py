"""The result of `bench` and `compare`, and its recommendation."""

import shlex
from dataclasses import dataclass, field
from typing import Any

from trainperf.analysis import stats
from trainperf.analysis.differences import measured_on
from trainperf.records.metrics import ASK_FOR_GOAL, named_with_direction
from trainperf.records.project_output import Report
from trainperf.records.trial import Result

# The loss of quality, as a share of the baseline's, that a recommendation may cost.
QUALITY_TOLERANCE = 0.01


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
    # The row trains something else than the baseline does, so it has no speedup.
    other_workload: bool = False
    # Which of `code`, `data` and `hidden` (a value that is shown as ***) differ from the baseline's.
    changed: list[str] = field(default_factory=list)

    @property
    def speed_sentence(self) -> str:
        return f"{self.speedup:.2f}x the baseline's speed ({self.speedup_low:.2f} to {self.speedup_high:.2f})."

    def judge(self, speedup: stats.Estimate, can_differ: bool = True) -> None:
        if self.other_workload:
            return
        self.speedup, self.speedup_low, self.speedup_high = speedup
        self.verdict = stats.verdict(speedup)
        if not can_differ:
            self.verdict = "same" if self.verdict == "same" else "inconclusive"
            self.notes.append("It ran exactly as the baseline did, so any difference is noise.")


@dataclass(kw_only=True)
class Comparison(Report):
    """`rows` begins with the baseline. `overrides` is empty when the advice is to keep it."""

    kind: str
    rows: list[Row]
    recommendation: str = ""
    overrides: list[str] = field(default_factory=list)
    margin: float = stats.MARGIN
    metric: str | None = None
    goal: str | None = None
    target: float | None = None
    failures: list[str] = field(default_factory=list)

    @classmethod
    def against(cls, baseline: Result, **fields: Any) -> "Comparison":
        fields.setdefault("goal", baseline.goal)
        comparison = cls(metric=baseline.metric, **measured_on(baseline), **fields)
        comparison._mark_pareto()
        comparison._recommend()
        return comparison

    def quality_loss(self, row: Row, baseline: Row) -> float:
        """As a share of the baseline's quality; negative for a gain. Without a goal, any change may be a loss."""
        if row.quality is None or not baseline.quality:
            return 0.0
        difference = row.quality_diff if baseline is self.rows[0] else None
        difference = row.quality - baseline.quality if difference is None else difference
        loss = {"min": difference, "max": -difference, None: abs(difference)}[self.goal]
        return loss / abs(baseline.quality)

    @property
    def lacks_goal(self) -> bool:
        return self.goal is None and any(row.quality is not None for row in self.rows)

    @property
    def best(self) -> Row | None:
        """The fastest row that is shown to be faster, and keeps the quality."""
        good = [row for row in self._faster() if self.quality_loss(row, self.rows[0]) <= QUALITY_TOLERANCE]
        return max(good, key=lambda row: row.speedup or 0, default=None)

    def _candidates(self) -> list[Row]:
        return [row for row in self.rows[1:] if row.comparable and row.status == "ok"]

    def _faster(self) -> list[Row]:
        return [row for row in self._candidates() if row.verdict == "faster" and row.overrides]

    def _mark_pareto(self) -> None:
        if self.lacks_goal:
            return
        rows = [row for row in self.rows if row.samples_per_s and row.comparable and row.status == "ok"]
        scores = [(-(r.samples_per_s or 0), round(r.peak_mb or 0, 1), self.quality_loss(r, self.rows[0])) for r in rows]
        for row, score in zip(rows, scores, strict=True):
            row.pareto = not any(
                other != score and other[0] <= score[0] and other[1] <= score[1] and other[2] <= score[2]
                for other in scores
            )

    def _recommend(self) -> None:
        if best := self.best:
            self.overrides = best.overrides
            self.recommendation = (
                f"Use {shlex.join(best.overrides)}: {best.speed_sentence} {self.quality_sentence(best)}"
            )
        else:
            self.recommendation = f"Keep the baseline: {self._why_keep_baseline()}"

    def _why_keep_baseline(self) -> str:
        others, metric = self._candidates(), named_with_direction(self.metric, self.goal)
        if self._faster() and self.goal is None:
            return f"what is faster changes its {metric} by over {QUALITY_TOLERANCE:.0%}. {ASK_FOR_GOAL}"
        if self._faster():
            return f"what is faster loses over {QUALITY_TOLERANCE:.0%} of its {metric}."
        edited = [kind for kind in ("code", "data") if any(kind in row.changed for row in self.rows)]
        if not others and edited:
            return f"the {edited[0]} differs between these runs. Run the baseline and the other settings again."
        if not others and any(row.other_workload for row in self.rows):
            return "the other runs train a different workload."
        if not others or self.rows[0].status != "ok":
            return "there is nothing to compare it with." if self.rows[0].status == "ok" else "it did not run."
        fastest = max(others, key=lambda row: (row.verdict == "inconclusive" and row.speedup) or 0)
        if fastest.verdict == "inconclusive" and (fastest.speedup or 0) > 1 + stats.MARGIN:
            more = "Raise budget" if self.kind == "bench" else "Add seeds, or run `trainperf bench`,"
            return f"{fastest.label} ran at {fastest.speedup:.2f}x, which may yet be noise. {more} to find out."
        return "nothing else is faster."

    def quality_sentence(self, row: Row) -> str:
        reference = self.rows[0].quality
        if row.quality is None or not reference:
            return "Quality was not measured."
        metric = named_with_direction(self.metric, self.goal)
        if self.goal is None:
            return f"Its {metric} is {row.quality:.4g} against {reference:.4g}. {ASK_FOR_GOAL}"
        if row.quality_low is None or row.quality_high is None:
            return f"Its {metric} is {row.quality:.4g} against {reference:.4g}."
        worst = row.quality_high if self.goal == "min" else -row.quality_low
        if worst <= QUALITY_TOLERANCE * abs(reference):
            return f"Its {metric} is kept to within {QUALITY_TOLERANCE:.0%}."
        return f"Its {metric} looks kept, but more seeds are needed to be sure."
