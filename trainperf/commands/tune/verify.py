"""Make sure that the winner trains as well as the baseline.

A *suspect* is a changed setting that can alter the numbers that a step computes. The equivalence check clears most
suspects. Those that it cannot clear need the quality check, which trains on paired seeds.
"""

import contextlib

from trainperf.analysis.quality import ARITHMETIC, MIN_SEEDS, MIN_STEPS, Check
from trainperf.analysis.space import SEARCHED
from trainperf.commands.tune.equivalence import EquivalenceGate
from trainperf.commands.tune.memory import without_settings
from trainperf.commands.tune.quality import NO_TIME, QualityGate
from trainperf.commands.tune.search import Search, TuneCandidate
from trainperf.errors import OutOfTime
from trainperf.settings import Arithmetic

# The equivalence check's share of the time, if the quality check is to follow.
_EQUIVALENCE_SHARE = 0.6
# Cleared settings still get one pair of runs, which would show harm that begins after the check's few steps.
_SPOT_CHECK_SHARE, _SPOT_CHECK_SECONDS = 0.3, 8


class Verifier:
    """Time may run out at any moment, so `search.best` and `quality` always hold an answer that belongs together."""

    def __init__(self, search: Search, tolerance: float) -> None:
        self.search = search
        self.equivalence_gate = EquivalenceGate(search)
        self.quality_gate = QualityGate(search.session, tolerance, search.baseline.result)
        self.quality = Check(verdict="unchecked", reason="it was stopped before the check")
        self._rejections: list[str] = []

    @property
    def notes(self) -> list[str]:
        return [*self._rejections, *self.equivalence_gate.notes, *self.quality_gate.notes]

    def run(self) -> None:
        search, seconds = self.search, self.search.session.seconds_left()
        self.choose(search.best)
        # Time is reserved for the quality check only if it could reach a verdict. Otherwise both would be cut off.
        quality_seconds = 2 * MIN_SEEDS * MIN_STEPS * search.best.step_seconds
        reserves_time = "precision" in self._suspects(search.best) and quality_seconds < seconds
        with search.session.attempt(_EQUIVALENCE_SHARE * seconds if reserves_time else seconds):
            self.equivalence_gate.drop_settings_that_differ()
        self.choose(winner := search.best)
        with contextlib.suppress(OutOfTime):
            if self._suspects(winner) and not self._keeps_quality(winner):
                self._fall_back(winner)

    def choose(self, candidate: TuneCandidate) -> None:
        """Make it the answer, with what is known of its quality without training it."""
        self.search.best = candidate
        if candidate is self.search.baseline:
            self.quality = Check(verdict="kept", reason="nothing is changed")
        elif not self._suspects(candidate):
            self.quality = Check(verdict="kept", reason="these settings leave the arithmetic alone")
        elif not self._uncleared(candidate):
            reason = "the equivalence check shows the same training, so no seeds are needed"
            self.quality = Check(verdict="kept", reason=reason)
        else:
            self.quality = Check(verdict="unchecked", reason=NO_TIME)

    def ran_out_of_time(self) -> bool:
        best = self.search.best
        lacks_quality = self.quality.verdict == "unchecked" and self.quality.reason == NO_TIME
        return lacks_quality or (best is not self.search.baseline and not self.equivalence_gate.has_checked(best))

    def _suspects(self, candidate: TuneCandidate) -> list[str]:
        baseline = self.search.baseline
        return [key for key in ARITHMETIC if candidate.changes.get(key) != baseline.changes.get(key)]

    def _uncleared(self, candidate: TuneCandidate) -> list[str]:
        # Under a lower precision the check's tolerance is too wide to prove anything.
        cleared = self.equivalence_gate.proved_keys(candidate) - {"precision"}
        if self.search.facts.own_data_module:  # each of ImageFolderDataModule's loaders resizes in its own way
            cleared = {key for key in cleared if key not in SEARCHED or SEARCHED[key].arithmetic is not Arithmetic.DATA}
        return [key for key in self._suspects(candidate) if key not in cleared]

    def _reference_for(self, candidate: TuneCandidate) -> TuneCandidate:
        """The candidate without its uncleared suspects, if that trains like the baseline, and otherwise the baseline.

        The former is faster, and draws the same random numbers as the candidate.
        """
        search, uncleared = self.search, self._uncleared(candidate)
        reference = without_settings(search, candidate, uncleared) if uncleared else None
        # Its settings have so far been compared only within the lower precision's wide tolerance.
        if reference and "precision" in uncleared and self._suspects(reference):
            with search.session.attempt(0.3 * search.session.seconds_left()):
                self.equivalence_gate.check_once(reference)
            return search.baseline if self._uncleared(reference) else reference
        return reference or search.baseline

    def _keeps_quality(self, winner: TuneCandidate) -> bool:
        search, gate, seconds_left = self.search, self.quality_gate, self.search.session.seconds_left
        reference, uncleared = self._reference_for(winner), self._uncleared(winner)
        if uncleared:
            search.say(f"Checking the quality of {', '.join(uncleared)} on paired seeds")
            gate.choose_length((reference, winner), seconds_left(), search.run_steps)
        else:
            affordable = _SPOT_CHECK_SHARE * seconds_left()
            seconds = min(_SPOT_CHECK_SECONDS, affordable)
            if gate.choose_length((reference, winner), seconds, search.run_steps, seeds=1) > affordable:
                return True
        check = gate.check(reference, winner, spot_check=not uncleared)
        if check.rejected or uncleared:
            self.quality = check
        search.say(f"Quality {self.quality.verdict}: {self.quality.reason}")
        if check.rejected:
            winner.outcome = "worse quality" if check.verdict == "worse" else "it changes the quality"
            self._rejections.append(f"{winner.label} was rejected: {check.reason}.")
        return not check.rejected

    def _fall_back(self, winner: TuneCandidate) -> None:
        """First to the winner without any suspect. Then look for a single suspect whose removal is enough."""
        search, suspects = self.search, self._uncleared(winner) or self._suspects(winner)
        if search.fits(search.baseline):
            self.choose(search.baseline)
        if safe := without_settings(search, winner, suspects):
            self.equivalence_gate.check_once(safe)
            if not self._uncleared(safe):
                self.choose(safe)
        for key in suspects if len(suspects) > 1 else ():
            # Without compiling, which would start from scratch under other settings.
            reduced = without_settings(search, winner, [key, "compile"])
            if not reduced or reduced is safe:
                continue
            self.equivalence_gate.check_once(reduced)
            # The winner passed the equivalence check and still lost quality, so only paired seeds can clear this one.
            check = self.quality_gate.check(search.baseline, reduced)
            search.say(f"Quality of {reduced.label} {check.verdict}: {check.reason}")
            if not check.rejected and check.verdict != "unchecked":
                search.best, self.quality = reduced, check
                return
