"""The stages of the search: all that the diagnosis suggests at once, then taking away, then each setting left."""

import contextlib

from trainperf.analysis import space
from trainperf.analysis.search import LEAST_GAIN, SURVEY_NOISE, Added, apportioned
from trainperf.analysis.space import Changes
from trainperf.commands.tune.candidates import Candidate, Search, memory_factor
from trainperf.commands.tune.racing import lean_gain, race
from trainperf.errors import OutOfTime
from trainperf.records.trial import overrides


def try_together(search: Search) -> Changes:
    """Returns the settings that came together, whether or not they won."""
    start = search.best
    together = _working(search, start.changes, space.suggested(search.state(), search.choices))
    rivals = [together] if together is not start else []
    if start.survey and together.survey and start.survey.pace.step > SURVEY_NOISE * together.survey.pace.step:
        search.on_lead(together)
    # The precision is raced apart from the rest: it costs a quality check, so it must earn its place.
    for move in search.moves("precision")[:1]:
        rivals.append(search.candidate(together.changes | move))
    improve_on(search, rivals)
    return {key: value for key, value in together.changes.items() if start.changes.get(key) != value}


def _working(search: Search, base: Changes, changes: Changes) -> Candidate:
    """`base` with as many of the changes as work together. Those that fail are found by halving."""
    candidate = search.shed_no_effect(search.candidate(base | changes))
    if not changes or search.fits(candidate):
        return candidate
    if len(changes) == 1:
        ((key, value),) = changes.items()
        if candidate.result.status == "unsupported" and (key, value) in space.STAND_INS:
            return _working(search, base, {key: space.STAND_INS[key, value]})
        search.facts.ruled_out[key] = search.skipped[key] = candidate.result.reason or candidate.outcome
        return search.candidate(base)
    # A refusal begins with its setting more often than not, so that one is set apart first.
    items = sorted(changes.items(), key=lambda item: (candidate.result.reason or "").startswith(item[0]))
    half = len(items) - 1 if (candidate.result.reason or "").startswith(items[-1][0]) else len(items) // 2
    first = _working(search, base, dict(items[:half]))
    return _working(search, first.changes, dict(items[half:]))


def take_away(search: Search, together: Changes) -> None:
    """Time the settings without each of these, and leave out those that the run is no slower without."""
    whole = search.candidate(together | search.best.changes)
    # The precision won against the baseline, in a race too short to tell what it adds to the rest.
    keys = [key for key in whole.changes if key in together or (key == "precision" and key not in search.choices)]
    if not search.fits(whole) or not keys or len(whole.changes) == 1:  # a single setting has had its race
        return
    rivals = {key: search.candidate(whole.without(key)) for key in keys}
    rivals = {key: rival for key, rival in rivals.items() if search.fits(rival)}
    if not rivals:
        return
    leanest = race(search, list(rivals.values()), whole, defends=False)
    singles = [_worth({key: whole.changes[key]}, whole, rival) for key, rival in rivals.items() if rival.gain]
    idle = [key for key, rival in rivals.items() if rival.side.ok and lean_gain(rival, whole) * LEAST_GAIN >= 1]
    if len(idle) > 1:
        with contextlib.suppress(OutOfTime):  # what has been measured so far stands
            leanest, singles = _take_away_at_once(search, whole, idle, leanest, singles)
    for key in rivals.keys() & leanest.changes.keys():
        rivals[key].outcome = f"{overrides({key: whole.changes[key]})} stays"
    if whole is search.best:
        earlier = whole.added
        search.adopt(leanest)
    else:
        earlier = search.best.added
        search.beaten.discard(leanest)
        improve_on(search, [leanest])
    if search.best is leanest:
        leanest.added = apportioned(earlier, singles, leanest.changes)


def _take_away_at_once(
    search: Search, whole: Candidate, idle: list[str], leanest: Candidate, singles: list[Added]
) -> tuple[Candidate, list[Added]]:
    """Two settings may each be idle only because the other does the same work. Those that stay then share one gain."""
    if not search.fits(bare := search.candidate(whole.without(*idle))):
        return leanest, singles
    leanest = race(search, [bare], leanest, defends=False)
    if leanest is bare or not bare.gain:
        return leanest, singles
    staying = {key: leanest.changes[key] for key in idle if key in leanest.changes}
    others = [single for single in singles if not single.settings.keys() & idle]
    return leanest, [*others, _worth(staying, leanest, bare)]


def _worth(settings: Changes, having: Candidate, lacking: Candidate) -> Added:
    assert lacking.gain
    return Added(settings=settings, gain=1 / lacking.gain, memory=memory_factor(having, lacking) or None)


def try_moves(search: Search, moves: list[Changes]) -> None:
    """Race the best settings against themselves with each of these changes."""
    best, rivals = search.best, []
    for move in moves:
        rival = search.candidate(space.moved(best.changes, move, search.choices))
        for key, value in move.items():
            if rival.result.status == "unsupported" and key not in search.choices and (key, value) in space.STAND_INS:
                rival = search.candidate(best.changes | {key: space.STAND_INS[key, value]})
        if rival.splits_batch_norm and not best.splits_batch_norm and not move.keys() & search.choices.keys():
            rival.outcome = "it would change BatchNorm's statistics"
        else:
            rivals.append(rival)
    improve_on(search, rivals)


def improve_on(search: Search, candidates: list[Candidate]) -> None:
    best, rivals = search.best, []
    for rival in dict.fromkeys(candidates):
        if rival is best or rival in search.beaten or not search.fits(rival):
            continue
        if rival.result.ran == best.result.ran:
            rival.outcome = "no effect"
        else:
            rivals.append(rival)
    if rivals:
        search.adopt(race(search, rivals))
