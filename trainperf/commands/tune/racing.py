"""Time candidates side by side, and find the one that makes the user's run shortest."""

import math
import statistics
from dataclasses import replace

from trainperf._utils import machine
from trainperf.analysis.search import BEYOND_DOUBT, LEAST_GAIN, LEAST_RISKY_GAIN, MARGINS, NOISE, gain_over
from trainperf.commands.tune.candidates import Candidate, Search
from trainperf.errors import OutOfTime
from trainperf.supervisor.rounds import Side, run_round, why_not_together


def race(search: Search, rivals: list[Candidate], holder: Candidate | None = None, defends: bool = True) -> Candidate:
    """Round by round, drop whoever is too far behind. `holder` runs in each as the yardstick: by default, the best.

    If it `defends` its place, a rival must beat it clearly. If not, every rival is timed for a few rounds.
    """
    holder = holder or search.best
    entrants = [entrant for entrant in (holder, *_with_a_chance(search, rivals, holder, defends)) if entrant.side.ok]
    sides = {entrant: replace(entrant.side, rates=[], drifts=[], faults=[], timed_seconds=0) for entrant in entrants}
    alive = [entrant for entrant in entrants if search.fits(entrant)]
    scores: dict[Candidate, float] = {}
    if len(entrants) > 1:
        try:
            _run_rounds(search, sides, alive, scores, defends and entrants[0] is holder)
        except OutOfTime:
            if not scores:
                raise
    for entrant in sides.keys() - {holder}:
        entrant.side.result = sides[entrant].result
    for entrant, side in sides.items():
        entrant.seconds = side.ready_seconds if side.rates else entrant.seconds
    winner = max((entrant for entrant in alive if entrant.side.ok), key=lambda e: scores.get(e, 0), default=holder)
    for rival in rivals:
        if rival is not winner:
            rival.outcome = _why_beaten(search, rival, winner, holder)
    search.beaten |= {holder, *rivals} - {winner}
    return winner


def _with_a_chance(search: Search, rivals: list[Candidate], holder: Candidate, defends: bool) -> list[Candidate]:
    """Those whose surveys do not put them far behind."""
    if not holder.survey or not search.fits(holder):
        return rivals
    for rival in rivals:
        if rival.survey:
            _credit(search, rival, holder, holder.survey.pace.step / rival.survey.pace.step)
    lead = max(1, *(rival.gain or 1 for rival in rivals))
    # Taking a setting away seldom costs more than all of them gained, so such a survey has probably met a stall.
    doubted = [] if defends else [rival for rival in rivals if rival.speedup < 1]
    return [rival for rival in rivals if rival in doubted or (rival.gain or lead) * BEYOND_DOUBT > lead]


def _run_rounds(
    search: Search, sides: dict[Candidate, Side], alive: list[Candidate], scores: dict[Candidate, float], defends: bool
) -> None:
    """Keeps `alive` and `scores` up to date, since time may run out in any round."""
    yardstick = next(iter(sides))
    reference, together = sides[yardstick], not why_not_together(list(sides.values()))
    for number in range(len(MARGINS)):
        running = [sides[entrant] for entrant in dict.fromkeys([yardstick, *alive])]
        search.session.watcher.progress(f"timing {running[-1].label}")
        run_round(search.session, running[:: -1 if number % 2 else 1], search.round_seconds, together)
        alive[:] = [entrant for entrant in alive if sides[entrant].ok]
        if not reference.ok or not alive:
            return
        if not reference.rates:
            continue
        yardstick.rate = statistics.geometric_mean(reference.rates)
        for entrant in alive:
            scores[entrant] = 0 if entrant is yardstick else _score(search, entrant, yardstick, sides, defends)
        margin, lead = _margin(search, reference), max(scores[entrant] for entrant in alive)
        if defends and lead > 0:
            search.on_lead(max(alive, key=lambda entrant: scores[entrant]))
        # Without a place to defend, only those that are close to the yardstick are still in doubt.
        bar = (lead if defends else 0) - margin
        close = [entrant for entrant in alive if scores[entrant] >= bar]
        # The yardstick runs in each round anyway, and a leader may yet fall behind it.
        alive[:] = [entrant for entrant in alive if entrant in close or entrant is yardstick]
        if len(close) == 1 or not margin or (not defends and margin <= MARGINS[2]):
            return


def _score(
    search: Search, rival: Candidate, yardstick: Candidate, sides: dict[Candidate, Side], defends: bool
) -> float:
    pairs = zip(sides[rival].rates, sides[yardstick].rates, strict=False)
    rival.rate = statistics.geometric_mean(sides[rival].rates)
    gain = _credit(search, rival, yardstick, statistics.geometric_mean([rate / other for rate, other in pairs]))
    if not defends:
        return math.log(lean_gain(rival, yardstick))
    return math.log(gain / (LEAST_RISKY_GAIN if _is_risky(rival, yardstick) else LEAST_GAIN))


def lean_gain(rival: Candidate, holder: Candidate) -> float:
    """The gain of a rival that has fewer settings than the holder. One that is rid of a risk may be a little slower."""
    return (rival.gain or 0) * (LEAST_RISKY_GAIN if _is_risky(holder, rival) else 1)


def _credit(search: Search, rival: Candidate, yardstick: Candidate, step_gain: float) -> float:
    cost = search.cost(rival)
    rival.speedup = yardstick.speedup * step_gain
    rival.gain = gain_over(search.cost(yardstick), step_gain, cost.chores, cost.setup)
    return rival.gain


def _is_risky(rival: Candidate, holder: Candidate) -> bool:
    """Another precision may cost quality, and more workers than cores gain only from a disk that stays slow."""
    ran, before = rival.result.ran, holder.result.ran
    is_crowded = (ran.workers or 0) > max(before.workers or 0, machine.cores() // ran.devices)
    return ran.precision != before.precision or is_crowded


def _margin(search: Search, side: Side) -> float:
    """How far behind the leader a candidate may be, given how long `side` has been timed."""
    rounds = len(side.rates)
    # Slow steps make long rounds, each of which tells as much as a few short ones.
    rounds *= min(3, max(1, int(side.timed_seconds / rounds / search.round_seconds / 2)))
    return MARGINS[min(rounds, len(MARGINS)) - 1]


def _why_beaten(search: Search, loser: Candidate, winner: Candidate, holder: Candidate) -> str:
    has_faster_steps = loser.speedup > winner.speedup * (1 + NOISE)
    if has_faster_steps and search.setup_seconds(loser) > search.setup_seconds(winner):
        return "the run is too short to repay its set-up"
    if winner is not holder and (loser.gain or 1) > LEAST_GAIN:
        return "another gained more"
    return "slower" if (loser.gain or 1) < 1 - NOISE else "no clear gain"
