"""Make sure that the winner trains as well as the baseline: by proof where that can be had, and else by seeds."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field

from trainperf.analysis.gate import ARITHMETIC, LEAST_SEEDS, LEAST_STEPS, Check
from trainperf.analysis.search import apportioned
from trainperf.analysis.space import SEARCHED
from trainperf.commands.tune import fitting
from trainperf.commands.tune.candidates import Candidate, Search
from trainperf.commands.tune.equivalence import Sameness
from trainperf.commands.tune.quality import NO_TIME, Gate
from trainperf.errors import OutOfTime
from trainperf.settings import Arithmetic

_PROVED = "the equivalence check shows the same training, so no seeds are needed"
# Of the time for vetting. The first is for the equivalence check where seeds may follow; the second for one pair of
# runs of settings that are proved, which would show harm that begins after the check's few steps.
_PROOF_SHARE, _ONE_PAIR_SHARE = 0.6, 0.3
_ONE_PAIR_SECONDS = 8


@dataclass
class Vetting:
    """Time may run out at any moment, so `search.best` and `quality` always hold an answer."""

    search: Search
    gate: Gate
    say: Callable[[str], None]
    quality: Check = field(default_factory=lambda: Check(verdict="unchecked", reason="it was stopped before the check"))
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.sameness = Sameness(self.search, self.say)

    def run(self) -> None:
        search = self.search
        self.quality = self.unchecked(search.best)
        left = search.session.seconds_left()
        # Time is kept for seeds only if they could tell. Or else both checks would be cut off.
        seed_seconds = 2 * LEAST_SEEDS * LEAST_STEPS * search.best.step_seconds
        seeds_follow = "precision" in self._suspects(search.best) and seed_seconds < left
        with search.session.attempt((_PROOF_SHARE if seeds_follow else 1) * left):
            self.sameness.settle(self.without)
        winner = search.best
        self.quality = self.unchecked(winner)
        with contextlib.suppress(OutOfTime):
            if self._suspects(winner) and not self._passes(winner):
                self._fall_back(winner)

    def lacked_time(self) -> bool:
        is_untried = self.quality.verdict == "unchecked" and self.quality.reason == NO_TIME
        best = self.search.best
        return is_untried or (best is not self.search.baseline and not self.sameness.has_checked(best))

    def unchecked(self, candidate: Candidate) -> Check:
        if candidate is self.search.baseline:
            return Check(verdict="kept", reason="nothing is changed")
        if not self._suspects(candidate):
            return Check(verdict="kept", reason="these settings leave the arithmetic alone")
        if not self._unproved(candidate):
            return Check(verdict="kept", reason=_PROVED)
        return Check(verdict="unchecked", reason=NO_TIME)

    def without(self, winner: Candidate, keys: list[str]) -> Candidate | None:
        """None if nothing without these keys fits the memory."""
        search = self.search
        reduced = search.candidate(search.baseline.changes | winner.without(*keys))
        if not search.fits(reduced) and reduced.result.status in ("ok", "oom"):
            reduced = next(iter(fitting.ways_to_fit(search, reduced, keys)), reduced)
        if reduced is not search.baseline and not reduced.added:
            kept = [step for step in winner.added if step.settings.items() <= reduced.changes.items()]
            reduced.added = apportioned(kept, [], reduced.changes)
        return reduced if search.fits(reduced) else None

    def _suspects(self, candidate: Candidate) -> list[str]:
        baseline = self.search.baseline
        return [key for key in ARITHMETIC if candidate.changes.get(key) != baseline.changes.get(key)]

    def _unproved(self, candidate: Candidate) -> list[str]:
        """The check must allow another precision too much to prove it. Our own loaders resize each in their own way."""
        proved = self.sameness.proved(candidate) - {"precision"}
        if self.search.facts.own_data_module:
            proved = {key for key in proved if key not in SEARCHED or SEARCHED[key].arithmetic is not Arithmetic.DATA}
        return [key for key in self._suspects(candidate) if key not in proved]

    def _reference(self, candidate: Candidate) -> Candidate:
        """What is proved equal to the baseline serves in its place: it is faster, and draws the same random numbers."""
        unproved, baseline = self._unproved(candidate), self.search.baseline
        proved = self.without(candidate, unproved) if unproved else None
        # So far the rest has been compared only within that precision's rounding.
        if proved and "precision" in unproved and self._suspects(proved):
            with self.search.session.attempt(0.3 * self.search.session.seconds_left()):
                self.sameness.prove(proved)
            return baseline if self._unproved(proved) else proved
        return proved or baseline

    def _passes(self, candidate: Candidate) -> bool:
        search, gate, left = self.search, self.gate, self.search.session.seconds_left
        search.best, self.quality = candidate, self.unchecked(candidate)
        reference, is_proved = self._reference(candidate), not self._unproved(candidate)
        if is_proved:
            seconds = min(_ONE_PAIR_SECONDS, _ONE_PAIR_SHARE * left())
            if gate.plan((reference, candidate), seconds, search.run_steps, seeds=1) > _ONE_PAIR_SHARE * left():
                return True
        else:
            self.say(f"Checking the quality of {', '.join(self._unproved(candidate))} on paired seeds")
            gate.plan((reference, candidate), left(), search.run_steps)
        check = gate.check(reference, candidate, if_alarming=is_proved)
        if check.rejected or not is_proved:
            self.quality = check
        self.say(f"Quality {self.quality.verdict}: {self.quality.reason}")
        if check.rejected:
            candidate.outcome = "worse quality" if check.verdict == "worse" else "other quality"
            self.notes.append(f"{candidate.side.label} was rejected: {check.reason}.")
        return not check.rejected

    def _fall_back(self, winner: Candidate) -> None:
        """To the winner without one suspect, or else without all that could be at fault."""
        search, suspects = self.search, self._unproved(winner) or self._suspects(winner)
        if search.fits(search.baseline):
            search.best, self.quality = search.baseline, self.unchecked(search.baseline)
        if safe := self.without(winner, suspects):
            self.sameness.prove(safe)
            if not self._unproved(safe):
                search.best, self.quality = safe, self.unchecked(safe)
        for key in suspects if len(suspects) > 1 else ():
            # With other settings, compiling would start afresh.
            other, answer = self.without(winner, [key, "compile"]), (search.best, self.quality)
            if not other or other is safe:
                continue
            try:
                self.sameness.prove(other)
                # Its seeds must speak for it, since a proof spoke for the winner too.
                if self._passes_on_seeds(other):
                    answer = search.best, self.quality
                    return
            finally:
                search.best, self.quality = answer

    def _passes_on_seeds(self, candidate: Candidate) -> bool:
        search = self.search
        check = self.gate.check(search.baseline, candidate)
        self.say(f"Quality of {candidate.side.label} {check.verdict}: {check.reason}")
        search.best, self.quality = candidate, check
        return not check.rejected and check.verdict != "unchecked"
