"""The state of a search: the candidates tried so far, the best of them, and what each would cost in the user's run."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trainperf._utils import pauses
from trainperf.analysis import space
from trainperf.analysis.search import Contribution, RunCost, add_contribution
from trainperf.analysis.space import Changes, WorkloadProfile
from trainperf.records import metrics
from trainperf.records.notes import NoteKind, has_note
from trainperf.records.trial import OUTCOME_FILE, Trial, overrides
from trainperf.records.whole_run import LONG_RUN_SECONDS, WholeRun
from trainperf.settings import DEFAULTS, LOWER_PRECISIONS
from trainperf.supervisor.candidate import Candidate, dry_run, run_survey, survey_failed_note
from trainperf.supervisor.session import Session
from trainperf.tracking.trial_folder import TrialFolder

# A real run compiles again for a short last batch, which a survey seldom reaches.
_RECOMPILE_FACTOR = 1.5
# From this many seconds on, the first answer is printed without waiting for the end of a close race.
_FIRST_ANSWER_SECONDS = 40


@dataclass(eq=False, kw_only=True)
class TuneCandidate(Candidate):
    changes: Changes  # from the baseline's settings
    trial_folder: TrialFolder | None  # None once its MLflow run is closed
    survey: WholeRun | None = None
    survey_took: float = 0.0  # seconds, not counting the filling of a cache
    startup_seconds: float = 0.0  # for a trial to start and warm up, once the caches are filled
    rate: float | None = None  # samples per second in its latest race
    speedup: float = 1.0  # of its steps, over the baseline's
    gain: float | None = None  # in the whole run, over the candidate that it was raced against
    outcome: str = "not timed"  # what became of it, in the report's words
    added: list[Contribution] = field(default_factory=list)  # what each of its changes is worth

    @property
    def peak_mb(self) -> float:
        return self.result.metrics.get(metrics.PEAK_MB, math.inf)

    @property
    def splits_batch_norm(self) -> bool:
        return has_note(self.result.notes, NoteKind.BATCH_NORM)

    @property
    def step_seconds(self) -> float:
        if self.rate:
            return self.result.metrics[metrics.SAMPLES_PER_STEP] / self.rate
        return self.survey.pace.step if self.survey else self.startup_seconds / 4

    def changes_without(self, *keys: str) -> Changes:
        return {key: value for key, value in self.changes.items() if key not in keys}

    def memory_ratio(self, reference: "TuneCandidate") -> float:
        """0 if either peak is unknown."""
        ratio = self.peak_mb / reference.peak_mb
        return ratio if math.isfinite(ratio) else 0


@dataclass
class Search:
    session: Session
    trial: Trial
    choices: dict[str, list[Any]]  # the values that the user gave for each setting; a single one fixes it
    started: float = field(default_factory=pauses.clock)
    facts: WorkloadProfile = field(default_factory=WorkloadProfile)
    limit_mb: float = math.inf
    round_seconds: float = 0.4
    survey_seconds: float = 1.5
    tried: list[TuneCandidate] = field(default_factory=list)
    losers: set[TuneCandidate] = field(default_factory=set)  # of a race; they are not raced again
    skipped: dict[str, str] = field(default_factory=dict)  # the reason for each setting that was not tried
    notes: list[str] = field(default_factory=list)
    # Seconds that an override such as `cache=disk` cost the first time. Later trials find the caches filled.
    setup_costs: dict[str, float] = field(default_factory=dict)
    first_answer_s: float | None = None
    baseline: TuneCandidate = field(init=False)
    best: TuneCandidate = field(init=False)
    _can_survey: bool = True

    def candidate(self, changes: Changes) -> TuneCandidate:
        """The candidate with these changes. A new one is surveyed, which shows if it works, its memory and its pace."""
        changes = self.real_changes(changes)
        if known := self._find(changes):
            return known
        self.session.check_time()
        trial, label = self.trial.with_settings(**with_guard(changes)), overrides(changes) or "baseline"
        trial_folder = self.session.open(replace(trial, task="tune"), label)
        candidate = TuneCandidate(trial, label, steps_only=self._can_survey, changes=changes, trial_folder=trial_folder)
        self.tried.append(candidate)
        with candidate.interruptible():
            if self._can_survey:
                self._survey(candidate, trial_folder.path)
            if not self._can_survey:  # the baseline's survey may have just shown that
                start = pauses.clock()
                dry_run(self.session, candidate, trial_folder.path)
                candidate.startup_seconds = pauses.clock() - start
        if candidate.ok and changes:
            self._record_setup_costs(candidate)
        return candidate

    def _find(self, changes: Changes) -> TuneCandidate | None:
        return next((candidate for candidate in self.tried if candidate.changes == changes), None)

    def _survey(self, candidate: TuneCandidate, folder: Path) -> None:
        start, is_baseline = pauses.clock(), len(self.tried) == 1
        seconds = self.survey_seconds * (2 if is_baseline else 1)
        candidate.survey = run = run_survey(self.session, candidate, seconds, folder, times_checkpoint=is_baseline)
        if run:
            candidate.startup_seconds = 0.5 + 2 * run.pace.step + run.pace.epoch
            candidate.survey_took = pauses.clock() - start - candidate.result.metrics.get(metrics.CACHE_FILL_S, 0)
        if is_baseline and candidate.result.status in ("crashed", "diverged"):
            # The project's hooks may need a whole validation or a whole epoch. Its steps can still be tuned.
            self.notes.append(survey_failed_note(candidate.result.reason))
            self._can_survey = candidate.steps_only = False
            (folder / OUTCOME_FILE).unlink(missing_ok=True)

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
        first, figures = self.tried[0], candidate.result.metrics
        filling = figures.get(metrics.CACHE_FILL_S, 0)
        if candidate.survey and first.survey:
            compiling = candidate.survey.setup_s - first.survey.setup_s - filling
        else:
            compiling = figures.get(metrics.WARMUP_S, 0) - first.result.metrics.get(metrics.WARMUP_S, 0)
        for key, seconds in (("cache", filling), ("compile", _RECOMPILE_FACTOR * compiling)):
            if key in candidate.changes:
                override = overrides({key: candidate.changes[key]})
                self.setup_costs[override] = max(seconds, self.setup_costs.get(override, 0))

    def drop_ineffective(self, candidate: TuneCandidate) -> TuneCandidate:
        """The candidate without the changes that had no effect. Those settings are not tried again."""
        no_effect = candidate.result.no_effect
        ineffective = {key: reason for key, reason in no_effect.items() if key in candidate.changes}
        if not ineffective or not candidate.ok:
            return candidate
        self.skipped |= ineffective
        self.facts.ruled_out |= ineffective
        changes = candidate.changes_without(*ineffective)
        if known := self._find(changes):
            candidate.outcome = "no effect"
            return known
        candidate.changes, candidate.label = changes, overrides(changes)
        candidate.trial = self.trial.with_settings(**with_guard(changes))
        candidate.result.no_effect = {key: reason for key, reason in no_effect.items() if key not in ineffective}
        return candidate

    def has_tried(self, key: str) -> bool:
        return any(key in candidate.changes for candidate in self.tried)

    def fits(self, candidate: TuneCandidate) -> bool:
        """Whether it works and stays within the memory limit."""
        if candidate.ok and candidate.peak_mb > self.limit_mb:
            candidate.outcome = "too much memory"
        return candidate.ok and candidate.peak_mb <= self.limit_mb

    @property
    def run_steps(self) -> int | None:
        """The optimizer steps in the user's real run, if that is known."""
        if run := self.baseline.survey:
            return run.counts.steps if run.counts.is_known else None
        planned = self.baseline.result.metrics.get(metrics.PLANNED_STEPS)
        return round(planned) if planned else None

    def setup_seconds(self, candidate: TuneCandidate) -> float:
        """What it costs once, for compiling and for filling a cache."""
        return sum(self.setup_costs.get(overrides({key: value}), 0) for key, value in candidate.changes.items())

    def cost(self, candidate: TuneCandidate) -> RunCost:
        """What the user's whole run would take with it."""
        reference = self.baseline if self.baseline.ok else candidate
        steps, between_steps = self.run_steps or LONG_RUN_SECONDS / reference.step_seconds, 0.0
        if reference.survey and candidate.survey:
            counts = reference.survey.counts
            steps, between_steps = counts.steps, candidate.survey.pace.between_steps(counts)
        return RunCost(steps * candidate.step_seconds, between_steps, self.setup_seconds(candidate))

    def state(self) -> space.SearchState:
        best = self.best
        return space.SearchState(
            best.result.ran, self.facts, best.speedup, best.survey.data_wait if best.survey else None
        )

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
            if trial_folder := candidate.trial_folder:
                timed = {metrics.SAMPLES_PER_S: candidate.rate, metrics.TUNE_GAIN: candidate.gain}
                candidate.result.metrics |= metrics.rounded(timed)
                candidate.trial_folder = None
                candidate.result = self.session.close_trial(trial_folder, candidate.trial, candidate.result)
                closed.append(candidate)
        return closed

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
            elif candidate.gain:
                outcome = f"{candidate.gain:.2f}x, {outcome}"
            elif not raced_against:
                outcome = f"{candidate.peak_mb:,.1f} MB, {outcome}"
            self.say(f"{_difference(raced_against.changes if raced_against else {}, candidate.changes)}: {outcome}")
        if raced_against and self.best is not raced_against:
            self._print_first_answer(self.best)

    def report_leader(self, leader: TuneCandidate) -> None:
        """A survey or a round has put it ahead of the best candidate, though it has not won yet."""
        if pauses.clock() - self.started > _FIRST_ANSWER_SECONDS:
            self._print_first_answer(leader)

    def _print_first_answer(self, candidate: TuneCandidate) -> None:
        if self.first_answer_s is None:
            self.first_answer_s = round(pauses.clock() - self.started, 1)
            self.say(f"A first answer, not yet checked: {overrides(with_guard(candidate.changes))}")


def lowers_precision(changes: Changes) -> bool:
    return changes.get("precision") in (*LOWER_PRECISIONS, "auto")


def with_guard(changes: Changes) -> Changes:
    """No trial can show that a lower precision does no harm later, so one that we choose is guarded strictly."""
    return changes | {"guard": "strict"} if lowers_precision(changes) else changes


def _difference(before: Changes, after: Changes) -> str:
    added = overrides({key: value for key, value in after.items() if before.get(key) != value})
    removed = ", ".join(key for key in before if key not in after)
    return " ".join(filter(None, [added, removed and f"without {removed}"])) or overrides(after)
