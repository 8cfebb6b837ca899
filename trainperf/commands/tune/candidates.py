"""The settings that `tune` has tried, and what each would cost in the user's run."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from trainperf._utils import pauses
from trainperf.analysis import space
from trainperf.analysis.search import Added, Cost, with_step
from trainperf.analysis.space import Changes, Facts
from trainperf.commands.survey import not_surveyed, survey
from trainperf.errors import OutOfTime
from trainperf.records import metrics
from trainperf.records.notes import NoteKind, has_note
from trainperf.records.trial import OUTCOME_FILE, Result, Trial, overrides
from trainperf.records.whole_run import LONG_RUN_SECONDS, WholeRun
from trainperf.settings import DEFAULTS
from trainperf.supervisor.rounds import Side, pilot
from trainperf.supervisor.session import Session
from trainperf.tracking.trial_folder import Spool

# A real run compiles again for a short last batch, which a survey seldom reaches.
_COMPILES = 1.5


@dataclass(eq=False)
class Candidate:
    changes: Changes  # from the baseline
    side: Side
    spool: Spool | None
    survey: WholeRun | None = None
    seconds: float = 0.0  # that a trial takes to start and warm up, once the caches are warm
    survey_took: float = 0.0  # seconds, without filling a cache
    rate: float | None = None
    speedup: float = 1.0  # of its steps, over the baseline's
    gain: float | None = None  # in the whole run, over the settings that it was raced against
    outcome: str = "not timed"
    added: list[Added] = field(default_factory=list)

    @property
    def result(self) -> Result:
        return self.side.result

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
        return self.survey.pace.step if self.survey else self.seconds / 4

    def without(self, *keys: str) -> Changes:
        return {key: value for key, value in self.changes.items() if key not in keys}


@dataclass
class Search:
    session: Session
    trial: Trial
    choices: dict[str, list[Any]]
    facts: Facts = field(default_factory=Facts)
    limit_mb: float = math.inf
    round_seconds: float = 0.4
    survey_seconds: float = 1.5
    tried: list[Candidate] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    beaten: set[Candidate] = field(default_factory=set)
    # Seconds that `cache=disk`, say, cost the first time. Later trials find the caches warm.
    one_off: dict[str, float] = field(default_factory=dict)
    # Told who is ahead of the best settings, as soon as a survey or a round shows it.
    on_lead: Callable[[Candidate], None] = lambda leader: None
    baseline: Candidate = field(init=False)
    best: Candidate = field(init=False)
    _surveys: bool = True

    def candidate(self, changes: Changes) -> Candidate:
        """It is surveyed once, which shows whether it works, its memory, and roughly its speed."""
        changes = self.real_changes(changes)
        if known := next((candidate for candidate in self.tried if candidate.changes == changes), None):
            return known
        self.session.check_time()
        trial, label = self.trial.with_settings(**changes), overrides(changes) or "baseline"
        spool = self.session.open(replace(trial, task="tune"), label)
        candidate = Candidate(changes, Side(trial, label, steps_only=self._surveys), spool)
        self.tried.append(candidate)
        try:
            self._look_at(candidate, spool)
        except (OutOfTime, KeyboardInterrupt) as stop:
            candidate.side.interrupt(stop)
            raise
        if candidate.side.ok and changes:
            self._note_setup(candidate)
        return candidate

    def _look_at(self, candidate: Candidate, spool: Spool) -> None:
        side, is_first = candidate.side, len(self.tried) == 1
        if self._surveys:
            began, seconds = pauses.clock(), self.survey_seconds * (2 if is_first else 1)
            candidate.survey = survey(self.session, side, spool.folder, seconds, saves=is_first)
            if run := candidate.survey:
                candidate.seconds = 0.5 + 2 * run.pace.step + run.pace.epoch
                candidate.survey_took = pauses.clock() - began - side.result.metrics.get(metrics.CACHE_FILL_S, 0)
            if not is_first or side.result.status not in ("crashed", "diverged"):
                return
            # Its hooks may need a whole validation or a whole epoch. Its steps can still be tuned.
            self.notes.append(not_surveyed(side.result.reason))
            self._surveys = side.steps_only = False
            (spool.folder / OUTCOME_FILE).unlink(missing_ok=True)
        start = pauses.clock()
        pilot(self.session, side, spool.folder)
        candidate.seconds = pauses.clock() - start

    def real_changes(self, changes: Changes) -> Changes:
        return {key: value for key, value in changes.items() if value != self._starting_value(key)}

    def _starting_value(self, key: str) -> Any:
        """The value at which a setting is no change: the one that the user gave, or else the project's own."""
        given = self.trial.settings.given()
        # A setting without a default, such as `threads`, may follow the others unless it is given.
        if key in given or DEFAULTS[key] is None or not self.tried:
            return given.get(key)
        return getattr(self.tried[0].result.ran, key)

    def _note_setup(self, candidate: Candidate) -> None:
        first = self.tried[0]
        filling = candidate.result.metrics.get(metrics.CACHE_FILL_S, 0)
        warming = candidate.result.metrics.get(metrics.WARMUP_S, 0) - first.result.metrics.get(metrics.WARMUP_S, 0)
        if candidate.survey and first.survey:
            warming = candidate.survey.setup_s - first.survey.setup_s - filling
        for key, seconds in (("cache", filling), ("compile", _COMPILES * warming)):
            if key in candidate.changes:
                setting = overrides({key: candidate.changes[key]})
                self.one_off[setting] = max(seconds, self.one_off.get(setting, 0))

    def shed_no_effect(self, candidate: Candidate) -> Candidate:
        """The same, less the settings that did nothing. They need no further trial, together or alone."""
        idle = {key: why for key, why in candidate.result.no_effect.items() if key in candidate.changes}
        if not idle or not candidate.side.ok:
            return candidate
        self.skipped |= idle
        self.facts.ruled_out |= idle
        changes = candidate.without(*idle)
        if known := next((other for other in self.tried if other.changes == changes), None):
            candidate.outcome = "no effect"
            return known
        candidate.changes, candidate.side.label = changes, overrides(changes)
        candidate.side.trial = replace(candidate.side.trial, settings=candidate.side.trial.settings.without(*idle))
        candidate.result.no_effect = {key: why for key, why in candidate.result.no_effect.items() if key not in idle}
        return candidate

    def has_tried(self, key: str) -> bool:
        return any(key in candidate.changes for candidate in self.tried)

    def fits(self, candidate: Candidate) -> bool:
        if candidate.side.ok and candidate.peak_mb > self.limit_mb:
            candidate.outcome = "too much memory"
        return candidate.side.ok and candidate.peak_mb <= self.limit_mb

    @property
    def run_steps(self) -> int | None:
        """The optimizer steps in the user's real run, if that is known."""
        if run := self.baseline.survey:
            return run.counts.steps if run.counts.is_known else None
        planned = self.baseline.result.metrics.get(metrics.PLANNED_STEPS)
        return round(planned) if planned else None

    def setup_seconds(self, candidate: Candidate) -> float:
        """What it costs before it gains: compiling, and filling a cache."""
        return sum(self.one_off.get(overrides({key: value}), 0) for key, value in candidate.changes.items())

    def cost(self, candidate: Candidate) -> Cost:
        first = next((other for other in (self.baseline, candidate) if other.side.ok), candidate)
        steps, chores = self.run_steps or LONG_RUN_SECONDS / first.step_seconds, 0.0
        if first.survey and candidate.survey:
            counts, pace = first.survey.counts, candidate.survey.pace
            steps, chores = counts.steps, pace.epoch * counts.epochs + pace.validation * counts.validations
        return Cost(steps * candidate.step_seconds, chores, self.setup_seconds(candidate))

    def state(self) -> space.State:
        best = self.best
        return space.State(best.result.ran, self.facts, best.speedup, best.survey.data_wait if best.survey else None)

    def moves(self, key: str) -> list[Changes]:
        if isinstance(moves := space.moves(key, self.state(), self.choices), str):
            self.skipped.setdefault(key, moves)
            return []
        self.skipped.pop(key, None)
        return moves

    def adopt(self, winner: Candidate) -> None:
        best = self.best
        if winner is not best:
            winner.added = with_step(best.added, best.changes, winner.changes, winner.gain, memory_factor(winner, best))
            winner.outcome, self.best = "adopted", winner

    def record(self) -> list[Candidate]:
        """Close the MLflow runs of the candidates that are new, and return them."""
        new = []
        for candidate in self.tried:
            if spool := candidate.spool:
                timed = {metrics.SAMPLES_PER_S: candidate.rate, metrics.TUNE_GAIN: candidate.gain}
                candidate.result.metrics |= {key: float(f"{value:.5g}") for key, value in timed.items() if value}
                candidate.spool = None
                candidate.side.result = self.session.close_trial(spool, candidate.side.trial, candidate.result)
                new.append(candidate)
        return new


def memory_factor(candidate: Candidate, reference: Candidate) -> float:
    """It is 0 where a peak could not be measured."""
    factor = candidate.peak_mb / reference.peak_mb
    return factor if math.isfinite(factor) else 0
