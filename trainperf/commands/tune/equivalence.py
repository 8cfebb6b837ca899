"""Run the equivalence check on the winner, drop a setting that changes the training, and check what is left."""

from dataclasses import dataclass, field, replace
from typing import Any

from trainperf.commands.tune.candidate import TuneCandidate, lowers_precision
from trainperf.commands.tune.memory import without_settings
from trainperf.commands.tune.search import Search
from trainperf.records.equivalence import DIFFERS, NOT_CHECKED, SAME, Equivalence
from trainperf.records.notes import Note, NoteKind
from trainperf.records.trial import overrides
from trainperf.settings import Settings

_NOTHING_ELSE_FITS = "nothing else fits the memory"
_GUARDS_PRECISION = "the guard checks the precision, during your run"
# The check takes about as long as this many of the baseline's steps. It makes do with fewer slow ones.
_STEPS, _SLOW_STEPS, _SLOW_STEP_SECONDS = 60, 24, 0.5


@dataclass
class EquivalenceGate:
    search: Search
    notes: list[Note] = field(default_factory=list)
    _dropped: list[str] = field(default_factory=list)
    # Settings that change the training but cannot be dropped, each with what the check found.
    _tolerated: dict[str, Equivalence] = field(default_factory=dict)
    _outcomes: dict[TuneCandidate, Equivalence] = field(default_factory=dict)

    def outcome(self, candidate: TuneCandidate) -> Equivalence:
        """What to report for a candidate, whether or not it has been checked."""
        given = candidate.trial.settings.given()
        if tolerated := [outcome for key, outcome in self._tolerated.items() if key in given]:
            return tolerated[0]
        left_out = {"precision": _GUARDS_PRECISION} if lowers_precision(candidate.changes) else {}
        if not _may_differ(candidate):
            return Equivalence(verdict=NOT_CHECKED, reason=_GUARDS_PRECISION) if left_out else Equivalence(verdict=SAME)
        # What is left of a candidate that passed has passed too.
        wider = (
            found for checked, found in self._outcomes.items() if found.verdict == SAME and _has(checked, candidate)
        )
        outcome = self._outcomes.get(candidate) or next(wider, None)
        outcome = outcome or Equivalence(verdict=NOT_CHECKED, reason="no time was left for it")
        return replace(outcome, left_out=outcome.left_out | left_out)

    def has_proved(self, key: str, value: Any) -> bool:
        """Whether a check has shown that this change leaves the training as it is."""
        if key in self._tolerated or lowers_precision({key: value}):
            return False
        passed = (each for each, found in self._outcomes.items() if found.verdict == SAME and key not in found.left_out)
        return any((key, value) in candidate.changes.items() for candidate in passed)

    def why_unproved(self, candidate: TuneCandidate, key: str) -> str:
        outcome = self.outcome(candidate)
        return (outcome.left_out.get(key) or outcome.reason or "the check did not cover it").rstrip(".")

    def is_affordable(self) -> bool:
        trials = self.search.trials
        step = trials.pace(self.search.baseline).step
        steps = _SLOW_STEPS if step > _SLOW_STEP_SECONDS else _STEPS
        return trials.seconds_to_start(self.search.best) + steps * step < self.search.session.seconds_left()

    def drop_settings_that_differ(self) -> None:
        """Time may run out at any moment, so a dropped setting leaves `search.best` before its replacement is tried."""
        search = self.search
        while _may_differ(winner := search.best) and not self._is_settled(winner):
            outcome = self._check(winner)
            if outcome.verdict != DIFFERS:
                if "compile" in outcome.left_out and "compile" in winner.changes:
                    self._check_compile_alone(winner)
                return
            droppable = [key for key in outcome.at_fault if winner.changes.get(key) != search.baseline.changes.get(key)]
            if not droppable:
                is_fixed = not any(key in winner.changes for key in outcome.at_fault)
                self._tolerate(winner, outcome, "you set it" if is_fixed else _NOTHING_ELSE_FITS)
            elif search.fits(search.baseline):
                search.best = search.baseline
                self._drop(winner, droppable[0], outcome)
                search.best = without_settings(search, winner, self._dropped) or search.baseline
            elif reduced := without_settings(search, winner, [*self._dropped, droppable[0]]):
                search.best = reduced
                self._drop(winner, droppable[0], outcome)
            else:
                self._tolerate(winner, outcome, _NOTHING_ELSE_FITS)

    def _is_settled(self, candidate: TuneCandidate) -> bool:
        return candidate in self._outcomes and self._outcomes[candidate].verdict != DIFFERS

    def _check(self, candidate: TuneCandidate, task: str = "check") -> Equivalence:
        """The tolerated settings are left out, since their difference would hide any other."""
        self.search.say(f"Checking the training against the original: {candidate.label}")
        trial = replace(candidate.trial, settings=_to_check(candidate).without(*self._tolerated), task=task)
        result = self.search.session.run(trial.with_options(resume=False), f"check: {candidate.label}")
        outcome = result.equivalence or Equivalence(verdict=NOT_CHECKED, reason=f"its trial is {result.status}")
        why = f" ({outcome.reason.rstrip('.')})" if outcome.verdict == NOT_CHECKED and outcome.reason else ""
        self.search.say(f"Equivalence: {outcome.verdict}{why}")
        self._outcomes[candidate] = outcome
        return outcome

    def _check_compile_alone(self, winner: TuneCandidate) -> None:
        """Only so can a step with dropout be compared. It compiles again, so it must not hold up the other settings."""
        changes = {"compile": winner.changes["compile"]}
        others = winner.trial.settings.given().keys() - {"compile", "accelerator", "threads"}
        trial = replace(winner.trial, settings=winner.trial.settings.without(*others))
        self._check(replace(winner, trial=trial, changes=changes, label=overrides(changes)), "check_compile")
        if self.has_proved("compile", changes["compile"]):
            outcome = self._outcomes[winner]
            del outcome.left_out["compile"]
            if len(winner.changes_without("precision")) == 1:  # there was nothing else to check
                outcome.verdict, outcome.reason = SAME, None

    def _drop(self, winner: TuneCandidate, key: str, outcome: Equivalence) -> None:
        self._dropped.append(key)
        winner.outcome = "it changes the training"
        self._note(f"{overrides({key: winner.changes[key]})} was dropped, since it changes the training.", outcome)

    def _tolerate(self, winner: TuneCandidate, outcome: Equivalence, reason: str) -> None:
        given = winner.trial.settings.given()
        self._tolerated |= dict.fromkeys(outcome.at_fault, outcome)
        shown = overrides({key: given[key] for key in outcome.at_fault})
        self._note(f"{shown} changes the training, and stays since {reason}.", outcome)

    def _note(self, text: str, outcome: Equivalence) -> None:
        self.search.say(text)
        self.notes.append(Note(f"{text} {outcome.reason}. Likely cause: {outcome.cause}.", NoteKind.DIFFERENT_TRAINING))


def _to_check(candidate: TuneCandidate) -> Settings:
    """Without a lower precision that we chose, under which the check's tolerance is too wide to prove anything."""
    return candidate.trial.settings.without("guard", *["precision"] if lowers_precision(candidate.changes) else [])


def _may_differ(candidate: TuneCandidate) -> bool:
    settings = _to_check(candidate)
    return bool(candidate.changes.keys() & settings.given().keys() or settings.without("accelerator").changed())


def _has(whole: TuneCandidate, part: TuneCandidate) -> bool:
    return part.changes.items() <= whole.changes.items()
