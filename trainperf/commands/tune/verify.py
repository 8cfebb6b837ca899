"""Make sure that each setting of the winner is proved or guarded.

A *suspect* is a changed setting that can alter the numbers that a step computes. It is *proved* if a replay or the
equivalence check shows the same training, and *guarded* if the guard watches it in the real run and its first checks
have passed. Paired runs can reject a winner, but they are too short to speak for one.
"""

import contextlib
from typing import Any

from trainperf.analysis.quality import ARITHMETIC, Check
from trainperf.analysis.search import MIN_RISKY_GAIN
from trainperf.commands.tune.candidate import TuneCandidate
from trainperf.commands.tune.equivalence import EquivalenceGate
from trainperf.commands.tune.memory import without_settings
from trainperf.commands.tune.quality import NO_TIME, QualityGate
from trainperf.commands.tune.search import Search
from trainperf.errors import OutOfTime
from trainperf.records.notes import NoteKind, has_note
from trainperf.records.trial import overrides
from trainperf.settings import INPUT_KEYS

# What the guard compares with the original during a run, beside what a replay has seen it watch. The second group is
# watched only in a DataLoader.
_WATCHED_IN_STEPS = ("precision", "micro_batch_size", "trim_padding", "channels_last", "attention")
_WATCHED_IN_SAMPLES = ("transforms", "cache", "loader")
# The winner gets one pair of runs, which would show gross harm that begins after the checks' few steps.
_SPOT_CHECK_SHARE, _SPOT_CHECK_SECONDS = 0.3, 8


class Verifier:
    """Time may run out at any moment, so `settle` comes last, whatever has happened."""

    def __init__(self, search: Search, tolerance: float) -> None:
        self.search = search
        self.equivalence_gate = EquivalenceGate(search)
        self.quality_gate = QualityGate(search.session, tolerance, search.baseline.result)
        self.ran_out_of_time = self.has_left_out = False
        self._guarded: list[tuple[str, Any]] = []  # settings and values that have passed the guard's first checks
        self._rejected: dict[TuneCandidate, Check] = {}
        self._notes: list[str] = []

    @property
    def notes(self) -> list[str]:
        return [*self._notes, *self.equivalence_gate.notes, *self.quality_gate.notes]

    @property
    def quality(self) -> Check:
        """What is known of the best candidate."""
        best = self.search.best
        if best in self._rejected:
            return self._rejected[best]
        if unverified := self._unverified(best):
            reason = f"{', '.join(unverified)} could not be checked, and nothing else fits the memory"
            return Check(verdict="unchecked", reason=reason)
        if guarded := self._unproved(best):
            names = overrides({key: best.changes[key] for key in guarded})
            reason = f"{names} passed the first checks, and is switched off if a later one in your run fails"
            return Check(verdict="guarded", reason=reason)
        if any(not self.equivalence_gate.has_proved(key, best.changes[key]) for key in _suspects(best)):
            return Check(verdict="kept", reason="a replayed step gives the same gradients and the same update")
        if _suspects(best):
            return Check(verdict="kept", reason="the equivalence check shows the same training")
        reason = "these settings leave the arithmetic alone" if best.changes else "nothing is changed"
        return Check(verdict="kept", reason=reason)

    def run(self, spare_until: float) -> None:
        """The checks that a winner can do without are made only if they end by `spare_until`."""
        search, gate = self.search, self.equivalence_gate
        self.ran_out_of_time = True
        with contextlib.suppress(OutOfTime):
            self._replay_each_alone()
            search.trials.stop()
            self._drop_what_the_guard_ends()
            if self._unverified(search.best):
                gate.drop_settings_that_differ()
            self.ran_out_of_time = False
            with search.session.until(spare_until):
                if gate.is_affordable():
                    gate.drop_settings_that_differ()
                if _suspects(winner := search.best) and not self._survives_spot_check(winner):
                    self._fall_back(winner)

    def settle(self, may_try: bool = True) -> None:
        """Leave out what is neither proved nor guarded. Without `may_try`, only candidates that were tried count."""
        search, winner = self.search, self.search.best
        if not (unverified := self._unverified(winner)):
            return
        usable = [each for each in search.tried if search.fits(each) and self._is_usable(each)]
        within = (each for each in usable if each.changes.items() <= winner.changes.items())
        search.best = max(within, key=lambda each: len(each.changes), default=usable[0] if usable else winner)
        with contextlib.suppress(OutOfTime):
            if may_try and (reduced := without_settings(search, winner, unverified)) and self._is_usable(reduced):
                search.best = reduced
        if search.best is not winner:
            winner.outcome, self.has_left_out = "not checked", True
            why = NO_TIME if self.ran_out_of_time else self.equivalence_gate.why_unproved(winner, unverified[0])
            names = overrides({key: winner.changes[key] for key in unverified})
            self._notes.append(f"{names} won the search, but is left out unchecked: {why if may_try else 'stopped'}.")

    def _is_usable(self, candidate: TuneCandidate) -> bool:
        return candidate not in self._rejected and not self._unverified(candidate)

    def _unproved(self, candidate: TuneCandidate) -> list[str]:
        """One replay is no proof of a setting that depends on the batch, so the guard has to watch that."""
        replayed = [each for each in self.search.trials.timings.proved if each[0] not in self._watched(candidate)]
        changes = ((key, candidate.changes[key]) for key in _suspects(candidate))
        return [
            key
            for key, value in changes
            if not self.equivalence_gate.has_proved(key, value) and (key, value) not in replayed
        ]

    def _unverified(self, candidate: TuneCandidate) -> list[str]:
        timings, watched = self.search.trials.timings, self._watched(candidate)
        passed = [*self._guarded, *timings.guarded, *timings.proved]
        # The sample guard checks a loader's first batches wherever it is read, so also where it was timed.
        loaders = timings.known("loaders", candidate.changes)
        if loaders and loaders.timing and not loaders.result.switched_off:
            passed += loaders.changes.items()
        return [
            key
            for key in self._unproved(candidate)
            if key not in watched or (key, candidate.changes[key]) not in passed
        ]

    def _watched(self, candidate: TuneCandidate) -> list[str]:
        if candidate.trial.settings.guard == "none":
            return []
        keys = _WATCHED_IN_STEPS if self.search.facts.own_data_module else _WATCHED_IN_STEPS + _WATCHED_IN_SAMPLES
        seen = dict(self.search.trials.timings.guarded)
        return [key for key in _suspects(candidate) if key in keys or key in seen]

    def _replay_each_alone(self) -> None:
        """Beside a setting whose rounding a deep network magnifies, a replay could not vouch for these."""
        search, winner = self.search, self.search.best
        for key in set(self._unverified(winner)) - {*self._watched(winner), *INPUT_KEYS, "compile"}:
            if search.trials.can_replay(alone := {key: winner.changes[key]}):
                search.trials.parts(alone)

    def _drop_what_the_guard_ends(self) -> None:
        """A guarded survey shows what the real run would switch off at once, and whether its validation works."""
        search = self.search
        dropped: dict[str, Any] = {}
        while (winner := search.best) is not search.baseline:
            if not winner.survey:
                if search.trials.seconds_to_survey(winner) > search.session.seconds_left():
                    return
                search.say(f"Running its first steps under the guard: {winner.label}")
                search.survey_in_own_run(winner)
            if not (failed := self._failures(winner)):
                watched = self._watched(winner)
                # A guard that cannot replay the step says so, and ends a strict precision.
                if has_note(winner.result.notes, NoteKind.NOT_MEASURED):
                    watched = [key for key in watched if key == "precision" or key in _WATCHED_IN_SAMPLES]
                self._guarded += [(key, winner.changes[key]) for key in watched]
                return
            dropped |= {key: winner.changes[key] for key in failed}
            reasons = [f"{overrides({key: winner.changes[key]})} failed the guard: {failed[key]}." for key in failed]
            self._rejected[winner] = Check(verdict="worse", reason=" ".join(reasons).rstrip("."), rejected=True)
            self._notes += reasons
            winner.outcome = "the guard ended it"
            search.say(" ".join(reasons))
            search.best = search.baseline if search.fits(search.baseline) else winner
            search.best = without_settings(search, winner, list(dropped)) or search.best
            # What lost only to the settings that are out may be better still, as TF32 is once bf16 has failed.
            for other in search.tried:
                is_free = not dropped.items() & other.changes.items() and other not in self._rejected
                if is_free and search.fits(other) and other.speedup > MIN_RISKY_GAIN * search.best.speedup:
                    search.best = other
            if search.best in self._rejected:  # nothing else fits the memory
                return

    def _failures(self, winner: TuneCandidate) -> dict[str, str]:
        """The settings to drop after its survey, each with the reason."""
        result, baseline = winner.result, self.search.baseline
        added = [key for key in (*_suspects(winner), *winner.changes) if key not in baseline.changes]
        if result.status != "ok":
            return dict.fromkeys(added[:1], f"its training is {result.status}: {result.reason}")
        if not self.search.fits(winner) and self.search.fits(baseline):
            return dict.fromkeys(added[:1], f"it needs {winner.peak_mb:,.1f} MB, which is too much")
        failed = {key: why for key, why in result.switched_off.items() if key in winner.changes}
        lost = result.no_effect.keys() - baseline.result.no_effect.keys() - winner.changes.keys()
        if "precision" in self._watched(winner) and "micro_batch_size" in lost:
            failed["precision"] = "the strict guard that it needs would end your micro_batch_size"
        return failed

    def _survives_spot_check(self, winner: TuneCandidate) -> bool:
        search, gate = self.search, self.quality_gate
        if winner is search.baseline or winner in self._rejected or not search.baseline.survey:
            return True
        affordable = _SPOT_CHECK_SHARE * search.session.seconds_left()
        seconds = min(_SPOT_CHECK_SECONDS, affordable)
        if gate.choose_length(search.trials, (search.baseline, winner), seconds, search.run_steps) > affordable:
            return True
        if (check := gate.check(search.baseline, winner)).rejected:
            self._rejected[winner] = check
            winner.outcome = "worse quality" if check.verdict == "worse" else "it changes the quality"
            self._notes.append(f"{winner.label} was rejected: {check.reason}.")
            search.say(f"Quality {check.verdict}: {check.reason}")
        return not check.rejected

    def _fall_back(self, winner: TuneCandidate) -> None:
        """First to the winner without any suspect. Then look for a single suspect whose removal is enough."""
        search, suspects = self.search, _suspects(winner)
        if search.fits(search.baseline):
            search.best = search.baseline
        if (safe := without_settings(search, winner, suspects)) and self._is_usable(safe):
            search.best = safe
        for key in suspects if len(suspects) > 1 else ():
            # Without compiling, which would start from scratch under other settings.
            reduced = without_settings(search, winner, [key, "compile"])
            if not reduced or reduced is safe or not self._is_usable(reduced):
                continue
            check = self.quality_gate.check(search.baseline, reduced)
            if check.rejected:
                self._rejected[reduced] = check
                search.say(f"Quality of {reduced.label} {check.verdict}: {check.reason}")
            elif check.seeds:
                search.best = reduced
                return


def _suspects(candidate: TuneCandidate) -> list[str]:
    return [key for key in ARITHMETIC if key in candidate.changes]
