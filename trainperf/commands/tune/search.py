"""The state of a search: the candidates tried so far, the best of them, and what each would cost in the user's run."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trainperf._utils import pauses
from trainperf.analysis import space
from trainperf.analysis.search import RunCost, add_contribution
from trainperf.analysis.space import Changes, WorkloadProfile
from trainperf.commands.tune.candidate import TuneCandidate, lowers_precision, with_guard
from trainperf.commands.tune.timings import changes_to
from trainperf.commands.tune.trials import Trials
from trainperf.records import metrics
from trainperf.records.trial import Result, Trial, overrides
from trainperf.records.whole_run import Durations, RunCounts
from trainperf.settings import DEFAULTS, NEEDS_REPEATS
from trainperf.supervisor.session import Session

# A real run compiles again for a short last batch, which a replay seldom has.
_RECOMPILE_FACTOR = 1.5


@dataclass
class Search:
    session: Session
    trial: Trial
    choices: dict[str, list[Any]]  # the values that the user gave for each setting; a single one fixes it
    started: float = field(default_factory=pauses.clock)
    facts: WorkloadProfile = field(default_factory=WorkloadProfile)
    limit_mb: float = math.inf
    is_tracked: bool = True  # whether each candidate is a run in MLflow
    tried: list[TuneCandidate] = field(default_factory=list)
    losers: set[TuneCandidate] = field(default_factory=set)  # of a race; they are not raced again
    skipped: dict[str, str] = field(default_factory=dict)  # the reason for each setting that was not tried
    notes: list[str] = field(default_factory=list)
    # Seconds that an override such as `cache=disk` costs a run once. Later trials find the caches filled.
    setup_costs: dict[str, float] = field(default_factory=dict)
    first_answer_s: float | None = None
    racing_until: float = math.inf  # no close race is timed again beyond this
    trials: Trials = field(init=False)
    baseline: TuneCandidate = field(init=False)
    best: TuneCandidate = field(init=False)

    def __post_init__(self) -> None:
        self.trials = Trials(self.session, self.trial, notes=self.notes)

    def measure_baseline(self, folder: Path | None = None) -> TuneCandidate:
        """Its survey. Call `trials.time_baseline` next."""
        self.best = self.baseline = baseline = self._open({})
        baseline.outcome = "baseline"
        with baseline.interruptible():
            self.trials.start(baseline, baseline.trial_folder.path if baseline.trial_folder else folder)
        return baseline

    def candidate(self, changes: Changes) -> TuneCandidate:
        """The candidate with these changes. A new one is tried, which shows if it works, its memory and its pace."""
        changes = self.real_changes(changes)
        if known := self._find(changes):
            return known
        self.session.check_time()
        candidate, trials = self._open(changes), self.trials
        self.session.watcher.progress(f"trying {candidate.label}")
        with candidate.interruptible():
            if not candidate.check_settings():
                return candidate
            if (beyond := self.beyond_baseline(changes)) is not None and trials.can_replay(beyond):
                trials.replay(candidate, beyond)
            else:
                trials.survey(candidate, candidate.trial_folder.path if candidate.trial_folder else None)
            if candidate.ok and self.baseline.ok:
                self._record_setup_costs(candidate)
                candidate.speedup = self.cost(self.baseline).total / self.cost(candidate).total
        return candidate

    def survey_in_own_run(self, candidate: TuneCandidate) -> None:
        """For one that has only been replayed. The survey gets a run in MLflow, with its log."""
        trial_folder = self.session.open(replace(candidate.trial, task="tune"), f"guard: {candidate.label}")
        result = Result(status="interrupted", reason="The command ended first.")
        try:
            self.trials.survey(candidate, trial_folder.path)
            result = candidate.result
        finally:
            self.session.close_trial(trial_folder, candidate.trial, result)

    def seconds_to_try(self, *candidates: Changes) -> float:
        """Going by what others have taken. Compiling and filling a cache come on top."""
        trials, in_processes = self.trials, 0.0
        parts: dict[tuple[str, frozenset], float] = {}  # candidates may share them
        for changes in (each for each in map(self.real_changes, candidates) if not self._find(each)):
            if (beyond := self.beyond_baseline(changes)) is not None and trials.can_replay(beyond):
                for kind in ("steps", "loaders"):
                    own = changes_to(kind, with_guard(beyond))
                    parts[kind, frozenset(own.items())] = trials.timings.seconds_for(kind, own)
            else:
                in_processes += trials.seconds_to_survey(self.best) + trials.seconds_for_round([self.best, self.best])
        return sum(parts.values()) + in_processes

    def beyond_baseline(self, changes: Changes) -> Changes | None:
        """The baseline has changes of its own if the user's settings run out of memory. None if some are missing."""
        own = self.baseline.changes
        return {key: changes[key] for key in changes if key not in own} if own.items() <= changes.items() else None

    def _open(self, changes: Changes) -> TuneCandidate:
        trial, label = self.trial.with_settings(**with_guard(changes)), overrides(changes) or "baseline"
        trial_folder = self.session.open(replace(trial, task="tune"), label) if self.is_tracked else None
        untried = Result(status="interrupted", reason="The command ended first.")
        self.tried.append(
            TuneCandidate(trial, label, untried, steps_only=True, changes=changes, trial_folder=trial_folder)
        )
        return self.tried[-1]

    def _find(self, changes: Changes) -> TuneCandidate | None:
        return next((candidate for candidate in self.tried if candidate.changes == changes), None)

    def real_changes(self, changes: Changes) -> Changes:
        """Those that differ from what the baseline runs with."""
        return {key: value for key, value in changes.items() if value != self._baseline_value(key)}

    def _baseline_value(self, key: str) -> Any:
        """The value that the user gave, or else the project's own."""
        given = self.trial.settings.given()
        # A setting without a default, such as `threads`, may follow other settings, so giving it is always a change.
        if key in given or DEFAULTS[key] is None or not self.tried:
            return given.get(key)
        return getattr(self.tried[0].result.ran, key)

    def _record_setup_costs(self, candidate: TuneCandidate) -> None:
        applied = {key: value for key, value in candidate.changes.items() if key not in candidate.result.no_effect}
        if candidate.parts:
            compiling, filling = (part.setup_seconds for part in candidate.parts)
        else:
            assert candidate.survey
            compiling = candidate.survey.setup_s - self.trials.model.survey.setup_s
            filling = candidate.result.metrics.get(metrics.CACHE_FILL_S, 0)
        costs = {"compile": _RECOMPILE_FACTOR * compiling, "cache": filling} | dict.fromkeys(NEEDS_REPEATS, 0.0)
        for key in costs.keys() & applied.keys():
            override = overrides({key: applied[key]})
            first_epoch = 0 if key == "compile" or override in self.setup_costs else self._first_epoch(candidate, key)
            self.setup_costs[override] = max(costs[key], first_epoch, self.setup_costs.get(override, 0))
            if key in NEEDS_REPEATS and candidate.parts:  # its other settings may matter in that epoch alone
                candidate.setup_costs[override] = max(0, self._first_epoch(candidate, key))

    def _first_epoch(self, candidate: TuneCandidate, key: str) -> float:
        """What a cache does not yet save: the first epoch and the first validation run as they would without it."""
        trials, run, slower = self.trials, self.trials.model.survey, self.trials.pace(self.baseline)
        without = self.beyond_baseline(candidate.changes_without(key, *candidate.result.no_effect))
        if without is not None and trials.can_replay(without) and all(p.timing for p in trials.parts(without)):
            slower = trials.pace_of(candidate, *trials.parts(without))
        steps = min(run.steps_per_epoch or run.counts.steps, run.counts.steps)
        first = RunCounts(
            steps=steps, epochs=0, validations=min(1, run.counts.validations), checkpoints=0, is_known=True
        )
        return slower.seconds(first) - trials.pace(candidate).seconds(first)

    def drop_ineffective(self, candidate: TuneCandidate) -> TuneCandidate:
        """The candidate without the changes that had no effect. Those settings are not tried again."""
        no_effect = candidate.result.no_effect
        ineffective = {key: reason for key, reason in no_effect.items() if key in candidate.changes}
        if not ineffective or not candidate.ok:
            return candidate
        self.skipped |= ineffective
        # Another precision may do where this one does not, and some kernels are for fp32 only.
        self.facts.ruled_out |= {} if lowers_precision(candidate.changes) else ineffective
        for key in ineffective.keys() & candidate.result.switched_off.keys():
            self.note(f"{overrides({key: candidate.changes[key]})} failed the guard: {ineffective[key]}.")
        changes = candidate.changes_without(*ineffective)
        if known := self._find(changes):
            candidate.outcome = "the guard ended it" if candidate.result.switched_off else "no effect"
            return known
        candidate.changes, candidate.label = changes, overrides(changes)
        candidate.trial = self.trial.with_settings(**with_guard(changes))
        candidate.result.no_effect = {key: reason for key, reason in no_effect.items() if key not in ineffective}
        return candidate

    def has_tried(self, key: str) -> bool:
        return any(key in candidate.changes for candidate in self.tried)

    def has_lost(self, changes: Changes) -> bool:
        """Whether these changes have been tried, and are out of the search."""
        known = self._find(self.real_changes(changes))
        if not known or known.result.status == "interrupted":
            return False
        return known in self.losers or not known.ok or bool(known.result.switched_off)

    def fits(self, candidate: TuneCandidate) -> bool:
        """Whether it works and stays within the memory limit."""
        if candidate.ok and candidate.peak_mb > self.limit_mb:
            candidate.outcome = "too much memory"
        return candidate.ok and candidate.peak_mb <= self.limit_mb

    @property
    def run_steps(self) -> int | None:
        """The optimizer steps in the user's real run, if that is known."""
        run = self.baseline.survey
        return run.counts.steps if run and run.counts.is_known else None

    def setup_seconds(self, candidate: TuneCandidate) -> float:
        """What it costs once, for compiling and for filling a cache."""
        costs = self.setup_costs | candidate.setup_costs
        return sum(costs.get(overrides({key: value}), 0) for key, value in candidate.changes.items())

    def cost(self, candidate: TuneCandidate, pace: Durations | None = None) -> RunCost:
        """What the user's whole run would take with it, beyond its start and its end."""
        run, pace = self.baseline.survey or candidate.survey, pace or self.trials.pace(candidate)
        assert run
        steps: float = run.counts.steps
        if self.baseline.ok:  # `diagnose` tries other batch sizes
            steps *= self.baseline.result.metrics[metrics.SAMPLES_PER_STEP] / self.samples_per_step(candidate)
        return RunCost(steps * pace.step, pace.between_steps(run.counts), self.setup_seconds(candidate))

    def samples_per_step(self, candidate: TuneCandidate) -> float:
        is_resized = "batch_size" in candidate.changes
        return (candidate if is_resized else self.baseline).result.metrics[metrics.SAMPLES_PER_STEP]

    def step_seconds(self, candidate: TuneCandidate) -> float:
        """The baseline's as surveyed, and any other's by its gain over that. A replay alone drifts with the machine."""
        pace, run = self.trials.pace(candidate), self.baseline.survey
        if not (run and candidate.parts):
            return pace.step
        if candidate is self.baseline:
            return run.pace.step
        own, total = self.cost(candidate), self.cost(self.baseline, run.pace).total / candidate.speedup
        return pace.step * (total - own.setup) / (own.total - own.setup) if total > own.setup else pace.step

    def run_speedup(self, candidate: TuneCandidate) -> float:
        """Over the baseline, with the start of the run and its end."""
        run = self.trials.model.survey
        variable = self.cost(self.baseline, run.pace).total
        fixed = run.parts()["start"] + run.parts()["checkpoints"]
        return (fixed + variable) / (fixed + variable / candidate.speedup)

    def state(self) -> space.SearchState:
        best, trials = self.best, self.trials
        step = trials.pace(best).step
        if best.parts:
            loading = best.parts[1].timing.train
            share = min(
                1,
                best.parts[0].timing.batches * max(loading.wall, loading.cpu / space.cores_of(best.result.ran)) / step,
            )
        else:
            share = best.survey.data_wait if best.survey and not best.result.ran.workers else None
        return space.SearchState(best.result.ran, self.facts, trials.pace(self.baseline).step / step, share)

    def moves(self, key: str) -> list[Changes]:
        """The changes to this setting that are worth trying on top of the best candidate."""
        if isinstance(moves := space.moves(key, self.state(), self.choices), str):
            self.skipped.setdefault(key, moves)
            return []
        self.skipped.pop(key, None)
        return moves

    def adopt(self, winner: TuneCandidate) -> None:
        best = self.best
        if winner is not best:
            winner.added = add_contribution(
                best.added, best.changes, winner.changes, winner.gain, winner.memory_ratio(best)
            )
            winner.outcome, self.best = "adopted", winner

    def close_runs(self) -> list[TuneCandidate]:
        """Close the MLflow runs that are still open, and return their candidates."""
        closed = []
        for candidate in self.tried:
            is_in_use = candidate is self.baseline and self.trials.timings.process.is_running
            if (trial_folder := candidate.trial_folder) and not is_in_use:
                if candidate.ok and self.baseline.ok:
                    rate = self.samples_per_step(candidate) / self.step_seconds(candidate)
                    timed = {metrics.SAMPLES_PER_S: rate, metrics.TUNE_GAIN: self.run_speedup(candidate)}
                    candidate.result.metrics |= metrics.rounded(timed)
                candidate.trial_folder = None
                candidate.result = self.session.close_trial(trial_folder, candidate.trial, candidate.result)
                closed.append(candidate)
        return closed

    def close(self) -> None:
        try:
            self.trials.stop()
        finally:
            self.close_runs()

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def say(self, text: str) -> None:
        self.session.watcher.say(f"[{pauses.clock() - self.started:3.0f} s] {text}")

    def report_new_candidates(self, raced_against: TuneCandidate | None = None) -> None:
        """Close their runs, and print how each did."""
        for candidate in self.close_runs():
            if candidate is self.baseline:
                continue
            outcome = candidate.outcome
            if not candidate.ok:
                outcome = f"{candidate.result.status}. {candidate.result.reason}"
            elif raced_against and self.baseline.ok:
                outcome = f"{self.run_speedup(candidate):.2f}x, {outcome}"
            elif not raced_against:
                outcome = f"{candidate.peak_mb:,.1f} MB, {outcome}"
            self.say(f"{_difference(raced_against.changes if raced_against else {}, candidate.changes)}: {outcome}")
        if raced_against and self.best is not raced_against:
            self._print_first_answer(self.best)

    def _print_first_answer(self, candidate: TuneCandidate) -> None:
        if self.first_answer_s is None:
            self.first_answer_s = round(pauses.clock() - self.started, 1)
            self.say(f"A first answer, not yet checked: {overrides(with_guard(candidate.changes))}")


def _difference(before: Changes, after: Changes) -> str:
    added = overrides({key: value for key, value in after.items() if before.get(key) != value})
    removed = ", ".join(key for key in before if key not in after)
    text = " ".join(filter(None, ["also" if added and before else "", added, removed and f"without {removed}"]))
    return text or overrides(after)
