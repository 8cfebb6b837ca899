"""Compare stored runs, grouped by configuration over seeds."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from trainperf import metrics
from trainperf.analysis import stats
from trainperf.analysis.comparison import (
    QUALITY_TOLERANCE,
    Comparison,
    Row,
    can_differ,
    differences,
    overrides_from,
    remarks,
    workload,
)
from trainperf.errors import ConfigError, did_you_mean
from trainperf.settings import DEFAULTS
from trainperf.trial import Result, labels
from trainperf.values import show

_SPEED, _MEMORY = metrics.SAMPLES_PER_S, metrics.PEAK_MB


@dataclass(eq=False)
class Group:
    source: str
    config: dict[str, str]  # without the seed; with the machine and its libraries
    all_runs: list[Result] = field(default_factory=list)
    label: str = ""

    @property
    def runs(self) -> list[Result]:
        return [run for run in self.all_runs if run.status == "ok"]

    @property
    def first(self) -> Result:
        return (self.runs or self.all_runs)[0]

    @property
    def settings(self) -> dict[str, str]:
        return {key: self.config.get(key, show(default)) for key, default in DEFAULTS.items()}

    def values(self, name: str | None) -> list[float]:
        return [run.metrics[name] for run in self.runs if name in run.metrics]

    def quality_by_seed(self, name: str | None) -> dict[str, float]:
        seeds = defaultdict(list)
        for run in self.runs:
            if name in run.metrics:
                seeds[show(run.config.get("seed"))].append(run.metrics[name])
        return {seed: statistics.fmean(found) for seed, found in seeds.items()}


def compare_runs(
    sources: list[tuple[str, list[Result]]],
    baseline: str | None = None,
    target: float | None = None,
    limits: dict[str, float] | None = None,
) -> Comparison:
    """`sources` are named lists of runs, oldest first. `limits` are for the gates `slower`, `larger` and `worse`."""
    groups = _grouped(sources)
    base = _baseline(groups, baseline)
    groups = [base, *(group for group in groups if group is not base)]
    metric, goal = base.first.metric, base.first.goal
    if target is None and (finals := base.values(metric)):
        mean = statistics.fmean(finals)
        target = mean + (1 if goal == "min" else -1) * QUALITY_TOLERANCE * abs(mean)
    comparisons = max(1, sum(bool(group.runs) for group in groups) - 1)
    rows = [_row(group, base, comparisons, target) for group in groups]
    comparison = Comparison.against(base.first, kind="compare", rows=rows, target=target)
    if any(row.runs == 1 for row in rows) and len(rows) > 1:
        comparison.notes.append("One run is too few for an interval. Add seeds, as in seed=0,1,2.")
    if limits:
        comparison.failures = _gate(comparison, groups, limits)
    return comparison


def _grouped(sources: list[tuple[str, list[Result]]]) -> list[Group]:
    groups: dict[Any, Group] = {}
    for name, runs in sources:
        for run in runs:
            config = {key: show(value) for key, value in run.config.items() if key != "seed"}
            config |= {"hardware": run.hardware} | run.versions | {"source": name}
            groups.setdefault(frozenset(config.items()), Group(name, config)).all_runs.append(run)
    if not any(group.runs for group in groups.values()):
        raise ConfigError("There are no finished runs to compare.")
    defaults = {key: show(value) for key, value in DEFAULTS.items()}
    for group, label in zip(groups.values(), labels([group.config for group in groups.values()]), strict=True):
        # What is at its default needs no mention.
        words = [word for word in label.split(" ") if word not in {f"{key}={value}" for key, value in defaults.items()}]
        group.label = " ".join(words) or "defaults" if len(groups) > 1 else group.first.label
    return list(groups.values())


def _baseline(groups: list[Group], named: str | None) -> Group:
    """By default, the first source's finished configuration that changes the fewest settings; the oldest on a tie."""
    finished = [group for group in groups if group.runs]
    if named is None:
        first = [group for group in finished if group.source == finished[0].source]
        return min(first, key=lambda g: sum(value != show(DEFAULTS[key]) for key, value in g.settings.items()))
    for group in finished:
        if named in (group.label, *(name for run in group.runs for name in (run.run_id, run.label))):
            return group
    raise ConfigError(f"No finished run has the label or id {named}.{did_you_mean(named, [g.label for g in finished])}")


def _mean(values: Iterable[float]) -> float | None:
    return statistics.fmean(found) if (found := list(values)) else None


def _row(group: Group, base: Group, comparisons: int, target: float | None) -> Row:
    metric, rates = base.first.metric, group.values(_SPEED)
    apart = differences(base.first, group.first)
    row = Row(
        label=group.label,
        runs=len(group.runs),
        status=group.first.status,
        samples_per_s=statistics.geometric_mean(rates) if rates else None,
        peak_mb=_mean(group.values(_MEMORY)),
        quality=_mean(group.quality_by_seed(metric).values()),
        comparable=not apart,
        overrides=overrides_from(base.first, group.first),
        notes=apart + remarks(group.first),
        run_ids=[run.run_id for run in group.all_runs if run.run_id],
        rates=rates,
        curves=[run.curve for run in group.runs if run.curve and run.metric == metric],
    )
    for status, count in Counter(run.status for run in group.all_runs if run.status != "ok").items():
        reason = next(run.reason for run in group.all_runs if run.status == status)
        row.notes.append(f"{count} of {len(group.all_runs)} runs left out as {status}. {reason or ''}".strip())
        row.comparable &= status != "diverged"  # leaving it out would flatter the others
    if target is not None and row.curves:
        sign = -1 if base.first.goal == "min" else 1
        reached = [next((at for _, at, value in curve if sign * value >= sign * target), None) for curve in row.curves]
        row.time_to_target_s = None if None in reached else _mean(at for at in reached if at is not None)
    if group is base:
        row.speedup, row.speedup_low, row.speedup_high, row.verdict = 1.0, 1.0, 1.0, "baseline"
        return row
    if rates and base.values(_SPEED):
        row.judge(stats.ratio_of(rates, base.values(_SPEED), comparisons), can_differ(base.first, group.first))
    own, theirs = group.quality_by_seed(metric), base.quality_by_seed(metric)
    if paired := [own[seed] - theirs[seed] for seed in own if seed in theirs]:
        row.quality_diff, row.quality_low, row.quality_high = stats.mean_of(paired, stats.ALPHA / comparisons)
    return row


def _gate(comparison: Comparison, groups: list[Group], limits: dict[str, float]) -> list[str]:
    """Judged on the estimate, and not its interval: a noisy measurement must not wave a regression through."""
    rows = dict(zip(groups, comparison.rows, strict=True))
    base = groups[0]
    # With several sources, the baseline's is the stored reference and the others are on trial.
    tried = [group for group in groups if group.source != base.source] or groups[1:]
    if not tried:
        raise ConfigError("A gate needs runs to set against the baseline. Name two experiments, runs or JSON files.")
    failures = []
    for group in tried:
        twins = (g for g in groups if g.runs and g not in tried and g.settings == group.settings)
        row, reference = rows[group], rows[next((g for g in twins if workload(g.first) == workload(group.first)), base)]
        if not group.runs:
            failures.append(f"{row.label} did not finish: {row.status}.")
            continue
        measured = {
            "slower": row.samples_per_s and reference.samples_per_s and 1 - row.samples_per_s / reference.samples_per_s,
            "larger": row.peak_mb and reference.peak_mb and row.peak_mb / reference.peak_mb - 1,
            "worse": None if None in (row.quality, reference.quality) else comparison.quality_loss(row, reference),
        }
        for name, limit in limits.items():
            if (change := measured[name]) is None:
                failures.append(f"{row.label} has no figure to tell whether it is {name}.")
            elif change > limit:
                failures.append(f"{row.label} is {change:.1%} {name} than {reference.label}; the limit is {limit:.1%}.")
    return failures
