"""Compare stored runs, grouped by configuration over seeds."""

import copy
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from trainperf._utils.values import format_value
from trainperf.analysis import stats
from trainperf.analysis.comparison import QUALITY_TOLERANCE, Comparison, Row
from trainperf.analysis.differences import (
    Versions,
    can_differ,
    changed_inputs,
    differences,
    has_other_shapes,
    is_other_workload,
    overrides_from,
    remarks,
    shown_applied,
    workload,
)
from trainperf.analysis.seeds import distinct_seeds, same_seed_notes
from trainperf.analysis.shapes import shape_difference
from trainperf.errors import ConfigError, did_you_mean
from trainperf.records import metrics
from trainperf.records.accuracy import on_one_scale
from trainperf.records.metrics import direction_sentence
from trainperf.records.notes import NoteKind, has_note, kind_of
from trainperf.records.trial import Result, differing_keys, overrides
from trainperf.settings import DEFAULTS


@dataclass(eq=False)
class Group:
    """The runs of one configuration in which the same values were applied."""

    source: str
    config: dict[str, str]  # without the seed; with the machine and its libraries
    all_runs: list[Result] = field(default_factory=list)
    label: str = ""

    @property
    def runs(self) -> list[Result]:
        return [run for run in self.all_runs if run.status == "ok"]

    @property
    def first(self) -> Result:
        """The run that stands for the group. One that recorded its shapes says more than an older one."""
        return min(self.runs or self.all_runs, key=lambda run: run.shapes is None)

    @property
    def changed(self) -> dict[str, str]:
        """The settings that differ from those of a run without overrides."""
        unset = _unset(self.first)
        return {key: self.config[key] for key in DEFAULTS if self.config[key] != unset[key]}

    def values(self, name: str | None) -> list[float]:
        return [run.metrics[name] for run in self.runs if name in run.metrics]

    def quality_by_seed(self, name: str | None) -> dict[int, float]:
        seeds = defaultdict(list)
        for run, seed in zip(self.runs, distinct_seeds(self.runs), strict=True):
            if name in run.metrics:
                seeds[seed].append(run.metrics[name])
        return {seed: statistics.fmean(qualities) for seed, qualities in seeds.items()}

    def notes(self) -> list[str]:
        """The first run's notes, plus any new kind of override or changed training that a later run reports."""
        notes = remarks(self.first)
        for note in (note for run in self.runs for note in run.notes):
            kind = kind_of(note)
            if kind in (NoteKind.OVERRIDE, NoteKind.DIFFERENT_TRAINING) and not has_note(notes, kind):
                notes.append(note)
        return [*notes, *same_seed_notes(self.runs)]


def _unset(run: Result) -> dict[str, str]:
    """The value that each setting has in a run's config when it is not given."""
    return {key: "null" if "command" in run.config else format_value(default) for key, default in DEFAULTS.items()}


def compare_runs(
    sources: list[tuple[str, list[Result]]],
    baseline: str | None = None,
    target: float | None = None,
    limits: dict[str, float] | None = None,
    goal: str | None = None,
    kind: str = "compare",
) -> Comparison:
    """`sources` are named lists of runs, oldest first. `limits` are for the gates `slower`, `larger` and `worse`."""
    sources = [(name, list(map(copy.copy, runs))) for name, runs in sources]
    on_one_scale([run for _, runs in sources for run in runs])
    groups = _grouped(sources)
    if kind == "sweep":
        _label_as_in_sweep(groups)
    base = _baseline(groups, baseline)
    groups = [base, *(group for group in groups if group is not base)]
    metric = base.first.metric
    # The latest run's goal wins, since the user may have given it after being asked to.
    goals = [run.goal for _, runs in sources for run in runs if run.metric == metric and run.goal]
    goal = goal or next(reversed(goals), None)
    finals = list(base.quality_by_seed(metric).values())
    if finals and goal is None and (target is not None or "worse" in (limits or {})):
        raise ConfigError(direction_sentence(metric, goal))
    if target is None and finals and goal:
        mean = statistics.fmean(finals)
        allowance = QUALITY_TOLERANCE * abs(mean)
        target = mean + allowance if goal == "min" else mean - allowance
    comparisons = max(1, sum(bool(group.runs) for group in groups) - 1)
    rows = [_row(group, base, comparisons) for group in groups]
    if target is not None:
        for row in rows:
            row.time_to_target_s = _time_to_target(row.curves, target, goal)
    comparison = Comparison.against(base.first, kind=kind, rows=rows, target=target, goal=goal)
    if any(row.runs == 1 for row in rows) and len(rows) > 1:
        comparison.notes.append("One run is too few for an interval. Add seeds, as in seed=0,1,2.")
    if limits:
        comparison.failures = _gate(comparison, groups, limits)
    return comparison


def _grouped(sources: list[tuple[str, list[Result]]]) -> list[Group]:
    by_config: dict[Any, Group] = {}
    versions = Versions()
    for name, runs in sources:
        for run in runs:
            config = {
                key: format_value(value) for key, value in run.config.items() if key in (*DEFAULTS, "memory_budget")
            }
            config = workload(run) | config | versions.of(run)
            config |= {key: value for key, value in _unset(run).items() if key not in config}
            config |= {"hardware": run.hardware} | run.versions | {"source": name}
            by_config.setdefault(frozenset(config.items()), Group(name, config)).all_runs.append(run)
    if not any(group.runs for group in by_config.values()):
        raise ConfigError("There are no finished runs to compare.")
    keys = differing_keys([group.config for group in by_config.values()])
    groups = []
    for group in by_config.values():
        # A setting that was not given needs no mention.
        named = [key for key in keys if key in group.changed or (key in group.config and key not in DEFAULTS)]
        group.label = overrides({key: group.config[key] for key in named})
        groups += _split_by_applied(group)
    for group in groups:
        group.label = group.first.label if len(groups) == 1 else group.label or "defaults"
    return groups


def _label_as_in_sweep(groups: list[Group]) -> None:
    """Label the rows as the sweep did: `preset=fast` is shorter than the settings that it stands for."""
    names = [re.sub(r"(?:^| )seed=\d+(?= |$)", "", group.first.label).strip() for group in groups]
    if all(names) and len(set(names)) == len(groups):
        for group, name in zip(groups, names, strict=True):
            group.label = name


def _split_by_applied(group: Group) -> list[Group]:
    """One config can run in several ways: the project may have changed, or `auto` may have chosen otherwise."""
    parts: dict[Any, Group] = {}
    for run in group.runs:
        applied = tuple(shown_applied(run).values())
        parts.setdefault(applied, Group(group.source, group.config)).all_runs.append(run)
    if len(parts) < 2:
        return [group]
    split = list(parts.values())
    split[0].all_runs += [run for run in group.all_runs if run.status != "ok"]
    keys = differing_keys([shown_applied(part.first) for part in split])
    for part in split:
        ran = overrides({f"applied.{key}": shown_applied(part.first)[key] for key in keys})
        part.label = f"{group.label} {ran}".strip()
    return split


def _baseline(groups: list[Group], named: str | None) -> Group:
    """By default, the first source's finished configuration that changes the fewest settings; the oldest on a tie."""
    finished = [group for group in groups if group.runs]
    if named is None:
        first = [group for group in finished if group.source == finished[0].source]
        simplest = min(first, key=lambda group: (len(group.changed), len(group.first.asked)))
        return _latest_version(simplest, first)
    for group in finished:
        if named in (group.label, *(name for run in group.runs for name in (run.run_id, run.label))):
            return group
    raise ConfigError(f"No finished run has the label or id {named}.{did_you_mean(named, [g.label for g in finished])}")


def _latest_version(simplest: Group, groups: list[Group]) -> Group:
    """Where a sweep was repeated after an edit, the advice is for the code and data as they are now."""

    def has_comparable_run(group: Group) -> bool:
        return any(other is not group and not differences(group.first, other.first) for other in groups)

    first = simplest.first
    edited = [g for g in groups if changed_inputs(first, g.first) or shape_difference(first, g.first)]
    alike = [g for g in edited if g.changed == simplest.changed and workload(g.first) == workload(simplest.first)]
    return next(filter(has_comparable_run, reversed(alike)), simplest)


def _time_to_target(curves: list[list[list[float]]], target: float, goal: str | None) -> float | None:
    """The mean over the runs, if all of them reached it."""
    times = []
    for curve in curves:
        reached = [seconds for _, seconds, value in curve if (value <= target if goal == "min" else value >= target)]
        if not reached:
            return None
        times.append(reached[0])
    return _mean(times)


def _mean(values: Iterable[float]) -> float | None:
    return statistics.fmean(listed) if (listed := list(values)) else None


def _row(group: Group, base: Group, comparisons: int) -> Row:
    metric, rates = base.first.metric, group.values(metrics.SAMPLES_PER_S)
    mismatches = differences(base.first, group.first)
    row = Row(
        label=group.label,
        runs=len(group.runs),
        status=group.first.status,
        samples_per_s=statistics.geometric_mean(rates) if rates else None,
        peak_mb=_mean(group.values(metrics.PEAK_MB)),
        quality=_mean(group.quality_by_seed(metric).values()),
        comparable=not mismatches,
        overrides=overrides_from(base.first, group.first),
        notes=mismatches + group.notes(),
        other_workload=is_other_workload(base.first, group.first),
        changed=changed_inputs(base.first, group.first),
        run_ids=[run.run_id for run in group.all_runs if run.run_id],
        rates=rates,
        curves=[run.curve for run in group.runs if run.curve and run.metric == metric],
    )
    for status, count in Counter(run.status for run in group.all_runs if run.status != "ok").items():
        reason = next(run.reason for run in group.all_runs if run.status == status)
        row.notes.append(f"{count} of {len(group.all_runs)} runs left out as {status}. {reason or ''}".strip())
        row.comparable &= status != "diverged"  # leaving it out would flatter the others
    if group is base:
        row.speedup, row.speedup_low, row.speedup_high, row.verdict = 1.0, 1.0, 1.0, "baseline"
        return row
    if rates and base.values(metrics.SAMPLES_PER_S):
        row.judge(
            stats.ratio_of(rates, base.values(metrics.SAMPLES_PER_S), comparisons), can_differ(base.first, group.first)
        )
    qualities, references = group.quality_by_seed(metric), base.quality_by_seed(metric)
    if paired := [qualities[seed] - references[seed] for seed in qualities if seed in references]:
        row.quality_diff, row.quality_low, row.quality_high = stats.mean_of(paired, stats.ALPHA / comparisons)
    return row


def _same_config_in(group: Group, stored: list[Group]) -> Group | None:
    alike = [
        other for other in stored if other.changed == group.changed and workload(other.first) == workload(group.first)
    ]

    def likeness(other: Group) -> tuple[bool, bool]:
        ran_alike = shown_applied(other.first) == shown_applied(group.first)
        return not has_other_shapes(other.first, group.first), ran_alike

    return max(alike, key=likeness, default=None)


def _gate(comparison: Comparison, groups: list[Group], limits: dict[str, float]) -> list[str]:
    """The failures. They go by the estimate and not its interval, so that noise cannot hide a regression."""
    rows = dict(zip(groups, comparison.rows, strict=True))
    base = groups[0]
    # With several sources, the baseline's source is the reference, and the gate tests the others.
    tried = [group for group in groups if group.source != base.source] or groups[1:]
    if not tried:
        raise ConfigError("A gate needs runs to compare with the baseline. Name two experiments, runs or JSON files.")
    stored = [group for group in groups if group.runs and group not in tried]
    failures = []
    for group in tried:
        earlier = _same_config_in(group, stored) or base
        row, reference = rows[group], rows[earlier]
        if not group.runs:
            failures.append(f"{row.label} did not finish: {row.status}.")
            continue
        measured = {
            "slower": row.samples_per_s and reference.samples_per_s and 1 - row.samples_per_s / reference.samples_per_s,
            "larger": row.peak_mb and reference.peak_mb and row.peak_mb / reference.peak_mb - 1,
            "worse": None if None in (row.quality, reference.quality) else comparison.quality_loss(row, reference),
        }
        for name, limit in limits.items():
            if name == "slower" and has_other_shapes(earlier.first, group.first):
                failures.append(f"{row.label} trains another workload than {reference.label}, so it may be slower.")
            elif (change := measured[name]) is None:
                failures.append(f"{row.label} has no figure to tell whether it is {name}.")
            elif change > limit:
                failures.append(f"{row.label} is {change:.1%} {name} than {reference.label}; the limit is {limit:.1%}.")
    return failures
