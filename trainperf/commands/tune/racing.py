"""Time candidates against a reference, dropping those that fall behind, to find which makes the user's run shortest."""

import math
import statistics
from dataclasses import dataclass, field

from trainperf._utils import machine
from trainperf.analysis.search import MARGINS, MIN_GAIN, MIN_RISKY_GAIN, NOISE, SURVEY_DECISIVE, gain_over
from trainperf.commands.tune.search import Search, TuneCandidate
from trainperf.errors import OutOfTime
from trainperf.supervisor.candidate import Candidate
from trainperf.supervisor.rounds import run_round, why_not_together


def race(
    search: Search, challengers: list[TuneCandidate], incumbent: TuneCandidate | None = None, ablation: bool = False
) -> TuneCandidate:
    """Returns the winner. The incumbent is by default the best candidate so far, and a challenger must clearly beat it.

    In an `ablation` each challenger is the incumbent without some settings, and wins if it is no slower.
    """
    incumbent = incumbent or search.best
    entrants = [entrant for entrant in (incumbent, *_promising(search, challengers, incumbent, ablation)) if entrant.ok]
    contest = _Race(search, entrants, protects_reference=not ablation and incumbent.ok)
    if len(entrants) > 1:
        try:
            contest.run()
        except OutOfTime:
            if not contest.scores:
                raise
    for entrant, timing in contest.timings.items():
        if entrant is not incumbent:  # one failed round does not disqualify what has already won
            entrant.result = timing.result
        if timing.rates:
            entrant.startup_seconds = timing.warmup_seconds
    finalists = [entrant for entrant in contest.remaining if entrant.ok]
    winner = max(finalists, key=lambda entrant: contest.scores.get(entrant, 0), default=incumbent)
    for challenger in challengers:
        if challenger is not winner:
            challenger.outcome = _why_it_lost(search, challenger, winner, incumbent)
    search.losers |= {incumbent, *challengers} - {winner}
    return winner


def ablation_gain(reduced: TuneCandidate, full: TuneCandidate) -> float:
    """The gain from removing settings. Removing a risky one counts as a gain by itself."""
    return (reduced.gain or 0) * (MIN_RISKY_GAIN if _is_risky(full, reduced) else 1)


@dataclass
class _Race:
    """`remaining` and `scores` are updated after each round, since time may run out in any."""

    search: Search
    entrants: list[TuneCandidate]  # the first is the reference, which is timed in every round
    protects_reference: bool  # the others need a clear gain to replace it
    # The logarithm of each one's gain, beyond the gain that it needs. The reference scores 0.
    scores: dict[TuneCandidate, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.remaining = [entrant for entrant in self.entrants if self.search.fits(entrant)]
        # Rates from different races are not comparable, so each race collects its own.
        self.timings = {each: Candidate(each.trial, each.label, each.result, each.steps_only) for each in self.entrants}

    def run(self) -> None:
        session, reference, timings = self.search.session, self.entrants[0], self.timings
        together = not why_not_together(list(timings.values()))
        for _ in MARGINS:
            running = [timings[entrant] for entrant in dict.fromkeys([reference, *self.remaining])]
            session.watcher.progress(f"timing {running[-1].label}")
            run_round(session, running, self.search.round_seconds, together)
            self.remaining = [entrant for entrant in self.remaining if timings[entrant].ok]
            if not timings[reference].ok or not self.remaining:
                return
            if timings[reference].rates:
                reference.rate = statistics.geometric_mean(timings[reference].rates)
                self.scores |= {each: 0 if each is reference else self._score(each) for each in self.remaining}
                if self._drop_those_behind():
                    return

    def _score(self, challenger: TuneCandidate) -> float:
        reference, timing = self.entrants[0], self.timings[challenger]
        challenger.rate = statistics.geometric_mean(timing.rates)
        step_speedup = statistics.geometric_mean(timing.speedups_over(self.timings[reference]))
        gain = _set_gain(self.search, challenger, reference, step_speedup)
        if not self.protects_reference:
            return math.log(ablation_gain(challenger, reference))
        return math.log(gain / (MIN_RISKY_GAIN if _is_risky(challenger, reference) else MIN_GAIN))

    def _drop_those_behind(self) -> bool:
        """Returns whether the race is decided."""
        margin, leader = self._margin(), max(self.remaining, key=lambda entrant: self.scores[entrant])
        if self.protects_reference and self.scores[leader] > 0:
            self.search.report_leader(leader)
        # Where a tie is enough, all that are close to the reference stay in doubt, whoever leads.
        threshold = (self.scores[leader] if self.protects_reference else 0) - margin
        close = [entrant for entrant in self.remaining if self.scores[entrant] >= threshold]
        # The reference is timed anyway, and the leader may yet fall behind it.
        self.remaining = [entrant for entrant in self.remaining if entrant in close or entrant is self.entrants[0]]
        return len(close) == 1 or not margin or (not self.protects_reference and margin <= MARGINS[2])

    def _margin(self) -> float:
        """How far behind a candidate may be and stay in the race. It narrows as the rounds add up."""
        timing = self.timings[self.entrants[0]]
        rounds = len(timing.rates)
        # Slow steps make long rounds, each of which tells as much as a few short ones.
        rounds *= min(3, max(1, int(timing.timed_seconds / rounds / self.search.round_seconds / 2)))
        return MARGINS[min(rounds, len(MARGINS)) - 1]


def _promising(
    search: Search, challengers: list[TuneCandidate], incumbent: TuneCandidate, ablation: bool
) -> list[TuneCandidate]:
    """Those whose surveys do not put them far behind."""
    if not incumbent.survey or not search.fits(incumbent):
        return challengers
    for challenger in challengers:
        if challenger.survey:
            _set_gain(search, challenger, incumbent, incumbent.survey.pace.step / challenger.survey.pace.step)
    lead = max(1, *(challenger.gain or 1 for challenger in challengers))
    # Removing one setting seldom makes the steps slower than the baseline's, so such a survey probably met a stall.
    return [
        challenger
        for challenger in challengers
        if (challenger.gain or lead) * SURVEY_DECISIVE > lead or (ablation and challenger.speedup < 1)
    ]


def _set_gain(search: Search, challenger: TuneCandidate, reference: TuneCandidate, step_speedup: float) -> float:
    """Turn a speedup of the steps into a gain in the whole run."""
    cost = search.cost(challenger)
    challenger.speedup = reference.speedup * step_speedup
    challenger.gain = gain_over(search.cost(reference), step_speedup, cost.between_steps, cost.setup)
    return challenger.gain


def _is_risky(candidate: TuneCandidate, reference: TuneCandidate) -> bool:
    """Another precision may cost quality, and more workers than cores help only while the disk stays slow."""
    ran, before = candidate.result.ran, reference.result.ran
    oversubscribes = (ran.workers or 0) > max(before.workers or 0, machine.cores() // ran.devices)
    return ran.precision != before.precision or oversubscribes


def _why_it_lost(search: Search, loser: TuneCandidate, winner: TuneCandidate, incumbent: TuneCandidate) -> str:
    has_faster_steps = loser.speedup > winner.speedup * (1 + NOISE)
    if has_faster_steps and search.setup_seconds(loser) > search.setup_seconds(winner):
        return "the run is too short to repay its set-up"
    if winner is not incumbent and (loser.gain or 1) > MIN_GAIN:
        return "another gained more"
    return "slower" if (loser.gain or 1) < 1 - NOISE else "no clear gain"
