"""Time candidates against a reference, again and again while they are close, to find which makes the run shortest."""

import contextlib
import math
import statistics
from dataclasses import dataclass, field
from enum import Enum, auto

from trainperf._utils import machine, pauses
from trainperf.analysis.search import (
    MIN_GAIN,
    MIN_RISKY_GAIN,
    NOISE,
    ROUND_NOISE,
    SURVEY_DECISIVE,
    SURVEY_NOISE,
    gain_over,
)
from trainperf.commands.tune.candidate import TuneCandidate
from trainperf.commands.tune.search import Search
from trainperf.commands.tune.timings import Part
from trainperf.errors import OutOfTime
from trainperf.supervisor.candidate import Candidate
from trainperf.supervisor.rounds import run_round, why_not_together

_MOST_PASSES, _MOST_TIMINGS = 6, 4
_LEAST_MARGIN = 0.015
# The factor by which another program can distort a timing.
_MOST_DISTURBANCE = 4
# A round of processes that takes longer is not spent on a challenger that is predicted to lose.
_DEAR_ROUND_SECONDS = 15


class RaceGoal(Enum):
    FASTEST = auto()  # a challenger must clearly beat the incumbent
    EVERY_GAIN = auto()  # the same, but every challenger's gain is wanted, and not only the leader's
    ABLATION = auto()  # each challenger is the incumbent without some settings, and wins if it is no slower


def race(
    search: Search,
    challengers: list[TuneCandidate],
    incumbent: TuneCandidate | None = None,
    goal: RaceGoal = RaceGoal.FASTEST,
) -> TuneCandidate:
    """Returns the winner. The incumbent is by default the best candidate so far."""
    incumbent = incumbent or search.best
    is_eligible = search.fits(incumbent)
    reference = incumbent if incumbent.ok else challengers[0]
    contest = _Race(search, reference, [each for each in challengers if each is not reference], goal)
    with contextlib.suppress(OutOfTime):  # what was measured stands
        contest.run()
    scores = {each: contest.score(each) for each in contest.gains if search.fits(each)}
    scores |= {reference: 0} if is_eligible or reference is not incumbent else {}
    winner = max(scores, key=lambda entrant: scores[entrant], default=incumbent)
    for challenger in challengers:
        if challenger is not winner and search.fits(challenger):
            challenger.outcome = _why_it_lost(search, challenger, winner, incumbent)
    search.losers |= {incumbent, *challengers} - {winner}
    return winner


def is_no_slower(reduced: TuneCandidate, full: TuneCandidate) -> bool:
    """Removing a risky setting counts as a gain by itself."""
    return (reduced.gain or 0) * _gain_needed(full, reduced) >= 1


@dataclass
class _Race:
    search: Search
    reference: TuneCandidate  # it is timed in every pass
    challengers: list[TuneCandidate]
    goal: RaceGoal
    gains: dict[TuneCandidate, list[float]] = field(default_factory=dict)  # over the reference, in each pass
    # So far their gain is a prediction, or was timed beside another program. The first sound one replaces it.
    _doubtful: set[TuneCandidate] = field(default_factory=set)

    def run(self) -> None:
        search = self.search
        for challenger in self.challengers:
            is_sound = not self._needs_processes([challenger]) and not self._is_disturbed(challenger)
            self._add(challenger, search.cost(self.reference).total / search.cost(challenger).total, is_sound)
        for number in range(_MOST_PASSES):
            close = self._close()
            # Replays come first, since they cost little and may settle it.
            close = [each for each in close if not self._needs_processes([each])] or self._worth_a_round(close)
            entrants = [self.reference, *close][:: -1 if number % 2 else 1]
            if not close or pauses.clock() + self._seconds_for(entrants) > min(
                search.racing_until, search.session.deadline
            ):
                return
            search.session.watcher.progress(f"timing {close[0].label}")
            (self._time_in_processes if self._needs_processes(close) else self._time_by_replays)(entrants)
            if not self.reference.ok:
                return

    def score(self, challenger: TuneCandidate) -> float:
        """The logarithm of its gain beyond what it needs. What is still in doubt counts against it."""
        doubt = min(self._margin(challenger), math.log(SURVEY_DECISIVE)) / 2
        # No single timing of the model overturns a winner.
        if self.goal is RaceGoal.ABLATION and len(self.gains[challenger]) < 2 and not self._is_same_model(challenger):
            doubt = max(doubt, math.log(MIN_RISKY_GAIN**2))
        return self._lead(challenger) - doubt

    def _lead(self, challenger: TuneCandidate) -> float:
        gain = statistics.median(self.gains[challenger])
        if self.goal is RaceGoal.ABLATION:
            return math.log(gain * _gain_needed(self.reference, challenger))
        return math.log(gain / _gain_needed(challenger, self.reference))

    def _margin(self, challenger: TuneCandidate) -> float:
        """How far its gain may be off. It narrows as the passes add up."""
        if challenger in self._doubtful:
            return math.log(_MOST_DISTURBANCE if self._is_disturbed(challenger) else SURVEY_DECISIVE)
        if self._hardly_matters(challenger):
            return _LEAST_MARGIN
        noise = ROUND_NOISE if self._needs_processes([challenger]) else self.search.trials.timings.noise
        return max(_LEAST_MARGIN, 2 * noise / math.sqrt(len(self.gains[challenger])))

    def _hardly_matters(self, challenger: TuneCandidate) -> bool:
        """Whether only its loaders differ, and by so little of the run that their own noise cannot show in it."""
        return self._is_same_model(challenger) and abs(math.log(self.gains[challenger][-1])) < NOISE

    def _is_same_model(self, challenger: TuneCandidate) -> bool:
        ours, theirs = challenger.parts, self.reference.parts
        return bool(ours and theirs and ours[0] is theirs[0]) and challenger not in self._doubtful

    def _close(self) -> list[TuneCandidate]:
        """Those that another pass could make the winner, or that could lose to one of those."""
        leads = {
            each: self._lead(each) for each in self.challengers if each.ok and len(self.gains[each]) < _MOST_TIMINGS
        }
        if self.goal is not RaceGoal.FASTEST:
            is_open = {
                each: abs(lead) < self._margin(each) or len(self.gains[each]) < 2 for each, lead in leads.items()
            }
            return [each for each, lead in leads.items() if is_open[each] and lead > -self._margin(each)]
        top = max([0, *leads.values()])
        close = [each for each, lead in leads.items() if lead > top - self._margin(each)]
        is_clear = len(close) == 1 and top > self._margin(close[0]) and close[0] not in self._doubtful
        return [] if is_clear else close

    def _worth_a_round(self, close: list[TuneCandidate]) -> list[TuneCandidate]:
        if not close or self.goal is not RaceGoal.FASTEST:
            return close
        if self._seconds_for([self.reference, *close]) <= _DEAR_ROUND_SECONDS:
            return close
        least = max(0, *map(self._lead, close)) - math.log(SURVEY_NOISE)
        return [each for each in close if self._lead(each) > least or self._is_disturbed(each)]

    def _add(self, challenger: TuneCandidate, gain: float, is_sound: bool) -> None:
        earlier = [] if challenger in self._doubtful else self.gains.get(challenger, [])
        if earlier and not is_sound:
            return
        self.gains[challenger] = [*earlier, gain]
        self._doubtful = self._doubtful - {challenger} if is_sound else self._doubtful | {challenger}
        challenger.gain = statistics.median(self.gains[challenger])
        if challenger is not self.search.baseline:
            challenger.speedup = self.reference.speedup * challenger.gain

    def _is_disturbed(self, challenger: TuneCandidate) -> bool:
        """On a machine that is always busy, such timings are all that there is."""
        entrants = [self.reference, challenger]
        timed = self._parts(entrants) if all(each.parts for each in entrants) else entrants
        return self.search.session.load.is_patient and any(each.is_disturbed for each in timed)

    def _needs_processes(self, challengers: list[TuneCandidate]) -> bool:
        """How workers and compute threads share a CPU shows only when they run together."""
        entrants, ran = [self.reference, *challengers], self.reference.result.ran
        if not all(each.parts for each in entrants) or not self.search.trials.is_warm:
            return True
        loads = {(each.result.ran.workers or 0, each.result.ran.threads) for each in entrants}
        return not ran.on_gpu and len(loads) > 1 and any(workers for workers, _ in loads)

    def _parts(self, entrants: list[TuneCandidate]) -> list[Part]:
        """Those in which the entrants differ."""
        sides = [list(dict.fromkeys(side)) for side in zip(*(each.parts or () for each in entrants), strict=True)]
        return [part for side in sides if len(side) > 1 for part in side]

    def _seconds_for(self, entrants: list[TuneCandidate]) -> float:
        if self._needs_processes(entrants):
            return self.search.trials.seconds_for_round(entrants) if self.search.baseline.ok else 0
        return sum(part.took for part in self._parts(entrants))

    def _time_by_replays(self, entrants: list[TuneCandidate]) -> None:
        search, before = self.search, {part: part.timing for part in self._parts(entrants)}
        search.trials.timings.time_again(before)
        failed = [part for part in before if not part.timing]
        for part in failed:
            part.timing = before[part]
        for entrant in (each for each in entrants if each is not self.reference):
            assert entrant.parts and self.reference.parts
            if own := [part for part in failed if part in entrant.parts and part not in self.reference.parts]:
                entrant.fail(own[0].result)
            else:
                gain = search.cost(self.reference).total / search.cost(entrant).total
                self._add(entrant, gain, not self._is_disturbed(entrant))

    def _time_in_processes(self, entrants: list[TuneCandidate]) -> None:
        search, trials = self.search, self.search.trials
        timings = {
            each: Candidate(trials.fresh_trial(each, entrants), each.label, each.result, True) for each in entrants
        }
        trials.free_device()
        load, spoiled, began = search.session.load, search.session.load.spoiled, pauses.clock()
        run_round(search.session, list(timings.values()), trials.round_seconds, not why_not_together(list(entrants)))
        if search.baseline.ok and load.spoiled == spoiled:
            trials.learn_from_round(entrants, pauses.clock() - began)
        reference = timings.pop(self.reference)
        for entrant, timing in timings.items():
            entrant.result = timing.result  # one failed round does not disqualify the reference, which has won before
            if timing.rates and reference.rates:
                cost, step_gain = search.cost(entrant), timing.rates[0] / reference.rates[0]
                gain = gain_over(search.cost(self.reference), step_gain, cost.between_steps, cost.setup)
                self._add(entrant, gain, is_sound=load.spoiled == spoiled or not load.is_patient)


def _gain_needed(candidate: TuneCandidate, reference: TuneCandidate) -> float:
    """Another precision may cost quality, and more workers than cores help only while the disk stays slow."""
    ran, before = candidate.result.ran, reference.result.ran
    oversubscribes = (ran.workers or 0) > max(before.workers or 0, machine.cores() // ran.devices)
    return MIN_RISKY_GAIN if ran.precision != before.precision or oversubscribes else MIN_GAIN


def _why_it_lost(search: Search, loser: TuneCandidate, winner: TuneCandidate, incumbent: TuneCandidate) -> str:
    has_faster_steps = search.trials.pace(winner).step > search.trials.pace(loser).step * (1 + NOISE)
    if has_faster_steps and search.setup_seconds(loser) > search.setup_seconds(winner):
        return "the run is too short to repay its set-up"
    if winner is not incumbent and (loser.gain or 1) > MIN_GAIN:
        return "another gained more"
    return "slower" if (loser.gain or 1) < 1 - NOISE else "no clear gain"
