"""The equivalence check on the winner: drop a setting that changes the training, and check what is left."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from trainperf.commands.tune.candidates import Candidate, Search
from trainperf.records.equivalence import DIFFERS, NOT_CHECKED, SAME, Equivalence
from trainperf.records.notes import Note, NoteKind
from trainperf.records.trial import overrides

# The candidate without these keys, or None if nothing without them fits the memory.
Without = Callable[[Candidate, list[str]], Candidate | None]


@dataclass
class Sameness:
    search: Search
    say: Callable[[str], None]
    notes: list[Note] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    # The settings that change the training and have to stay, each with what the check found.
    _staying: dict[str, Equivalence] = field(default_factory=dict)
    _outcomes: dict[Candidate, Equivalence] = field(default_factory=dict)

    def of(self, candidate: Candidate) -> Equivalence:
        """What is known of a candidate. It need not have been checked."""
        given = candidate.side.trial.settings.given()
        if staying := [outcome for key, outcome in self._staying.items() if key in given]:
            return staying[0]
        if not _may_differ(candidate):
            return Equivalence(verdict=SAME)
        return self._outcomes.get(candidate) or Equivalence(verdict=NOT_CHECKED, reason="no time was left for it")

    def has_checked(self, candidate: Candidate) -> bool:
        return candidate in self._outcomes or not _may_differ(candidate)

    def proved(self, candidate: Candidate) -> set[str]:
        """Those of its changes that are shown to leave the training as it is."""
        outcome = self._outcomes.get(candidate)
        if not outcome or outcome.verdict != SAME:
            return set()
        return candidate.changes.keys() - outcome.left_out.keys() - self._staying.keys()

    def prove(self, candidate: Candidate) -> None:
        if not self.has_checked(candidate):
            self._outcomes[candidate] = self._check(candidate)

    def settle(self, without: Without) -> None:
        """Leaves an answer in `search.best` at every moment, since time may run out at any."""
        search = self.search
        while _may_differ(winner := search.best):
            outcome = self._outcomes[winner] = self._check(winner)
            if outcome.verdict != DIFFERS:
                return
            chosen = [key for key in outcome.at_fault if winner.changes.get(key) != search.baseline.changes.get(key)]
            if not chosen:
                is_fixed = not any(key in winner.changes for key in outcome.at_fault)
                self._keep(winner, outcome, "you set it" if is_fixed else "nothing else fits the memory")
                continue
            if search.fits(search.baseline):
                search.best = search.baseline
                self._drop(winner, chosen[0], outcome)
                search.best = without(winner, self.dropped) or search.baseline
            elif reduced := without(winner, [*self.dropped, chosen[0]]):
                search.best = reduced
                self._drop(winner, chosen[0], outcome)
            else:
                self._keep(winner, outcome, "nothing else fits the memory")

    def _check(self, candidate: Candidate) -> Equivalence:
        """Without the settings that are known to differ, which would hide the others."""
        trial, label = candidate.side.trial, candidate.side.label
        self.say(f"Checking the training against plain Lightning's: {label}")
        trial = replace(trial, settings=trial.settings.without(*self._staying), task="check")
        result = self.search.session.run(trial.with_options(resume=False), f"check: {label}")
        outcome = result.equivalence or Equivalence(verdict=NOT_CHECKED, reason=f"its trial is {result.status}")
        self.say(f"Equivalence: {outcome.verdict}")
        return outcome

    def _drop(self, winner: Candidate, key: str, outcome: Equivalence) -> None:
        self.dropped.append(key)
        winner.outcome = "another training"
        self._note(f"{overrides({key: winner.changes[key]})} was dropped, since it changes the training.", outcome)

    def _keep(self, winner: Candidate, outcome: Equivalence, why: str) -> None:
        given = winner.side.trial.settings.given()
        self._staying |= dict.fromkeys(outcome.at_fault, outcome)
        shown = overrides({key: given[key] for key in outcome.at_fault})
        self._note(f"{shown} changes the training, and stays since {why}.", outcome)

    def _note(self, text: str, outcome: Equivalence) -> None:
        self.say(text)
        self.notes.append(Note(f"{text} {outcome.reason}. Likely cause: {outcome.cause}.", NoteKind.DIFFERENT_TRAINING))


def _may_differ(candidate: Candidate) -> bool:
    return bool(candidate.changes or candidate.side.trial.settings.without("accelerator").changed())
