"""The stages of the search: all suggested settings at once, an ablation of those, then each remaining setting."""

import contextlib

from trainperf._utils import pauses
from trainperf.analysis import space
from trainperf.analysis.quality import ARITHMETIC
from trainperf.analysis.search import Contribution, split_gain
from trainperf.analysis.space import Changes
from trainperf.commands.tune.candidate import TuneCandidate
from trainperf.commands.tune.racing import RaceGoal, is_no_slower, race
from trainperf.commands.tune.search import Search
from trainperf.errors import OutOfTime
from trainperf.records.trial import overrides

_LARGE_SETUP_SHARE = 0.1


def try_suggested(search: Search) -> Changes:
    """Returns the suggested settings that work together, whether or not they won."""
    start = search.best
    combined = _working_subset(search, start.changes, space.suggested(search.state(), search.choices))
    entrants = [combined]
    with contextlib.suppress(OutOfTime):  # what has been measured counts
        # A lower precision may not last the run, so it is a separate candidate that must beat the rest.
        for move in search.moves("precision")[:1]:
            entrants.append(search.drop_ineffective(search.candidate(combined.changes | move)))
        # A cache that the run does not repay would take all the others down with it.
        for entrant in [each for each in entrants if "cache" not in start.changes and _is_slow_to_fill(search, each)]:
            entrants.append(search.candidate(entrant.changes_without("cache")))
    adopt_fastest(search, entrants)
    return {key: value for key, value in combined.changes.items() if start.changes.get(key) != value}


def _is_slow_to_fill(search: Search, candidate: TuneCandidate) -> bool:
    has_cache = "cache" in candidate.changes and candidate.ok
    return has_cache and search.setup_seconds(candidate) > _LARGE_SETUP_SHARE * search.cost(candidate).total


def _working_subset(search: Search, base: Changes, changes: Changes) -> TuneCandidate:
    """`base` with as many of the changes as work together. Those that fail are found by bisection."""
    candidate = search.drop_ineffective(search.candidate(base | changes))
    if not changes or search.fits(candidate):
        return candidate
    reason = candidate.result.reason or ""
    if len(changes) == 1:
        ((key, value),) = changes.items()
        if candidate.result.status == "unsupported" and (key, value) in space.FALLBACKS:
            return _working_subset(search, base, {key: space.FALLBACKS[key, value]})
        search.facts.ruled_out[key] = search.skipped[key] = reason or candidate.outcome
        if candidate.result.status == "diverged":
            search.note(f"{overrides(changes)} was dropped, since {reason}.")
        return search.candidate(base)
    # A refusal usually begins with the name of the setting at fault, so that one is split off first.
    items = sorted(changes.items(), key=lambda item: reason.startswith(item[0]))
    split = len(items) - 1 if reason.startswith(items[-1][0]) else len(items) // 2
    first_part = _working_subset(search, base, dict(items[:split]))
    return _working_subset(search, first_part.changes, dict(items[split:]))


def ablate(search: Search, suggested: Changes) -> None:
    """Time the settings without each suggested one, and drop those that the run is no slower without."""
    best = search.best
    # If they have won, those that are missing had no effect beside the rest, as fp32's kernels have none under bf16.
    has_won = bool(suggested.items() & best.changes.items())
    full = best if has_won else search.candidate(space.moved(suggested, best.changes, search.choices))
    # The precision too: it won against the baseline, in a race too short to tell what it adds to the rest.
    keys = [key for key in full.changes if key in suggested or (key == "precision" and key not in search.choices)]
    keys = [key for key in keys if not space.is_hidden_from_replays(key, best.result.ran)]
    if not search.fits(full) or not keys or len(full.changes) == 1:  # a single setting has had its race
        return
    without = {}
    # What changes the arithmetic most is also likeliest to be slower. One that there is no time for stays.
    for key in sorted(keys, key=lambda key: (*ARITHMETIC, key).index(key)):
        if _has_time_for(search, changes := _without(search, full, key)):
            with contextlib.suppress(OutOfTime):
                without[key] = search.candidate(changes)
    without = {key: reduced for key, reduced in without.items() if search.fits(reduced)}
    if not without:
        return
    with contextlib.suppress(OutOfTime):  # it has won by a lucky timing, or one from before the machine's pace drifted
        search.trials.time_again(full)
    winner = race(search, list(without.values()), full, RaceGoal.ABLATION)
    worths = [_worth({key: full.changes[key]}, full, reduced) for key, reduced in without.items() if reduced.gain]
    useless = [key for key, reduced in without.items() if reduced.ok and is_no_slower(reduced, full)]
    with contextlib.suppress(OutOfTime):  # what has been measured so far stands
        for key in (key for key in useless if key in winner.changes and winner is not full):
            winner, worths = _ablate_further(search, winner, key, worths)
    earlier_worths = best.added
    if full is best:
        search.adopt(winner)
    else:
        search.losers.discard(winner)
        adopt_fastest(search, [winner])
    if search.best is winner:
        winner.added = split_gain(earlier_worths, worths, winner.changes)
        for key in without.keys() & winner.changes.keys():
            without[key].outcome = f"{overrides({key: full.changes[key]})} stays"


def _ablate_further(
    search: Search, winner: TuneCandidate, key: str, worths: list[Contribution]
) -> tuple[TuneCandidate, list[Contribution]]:
    """Two settings may each look useless only because the other does the same work. Then the last gets the gain."""
    changes = _without(search, winner, key)
    if not _has_time_for(search, changes) or not search.fits(reduced := search.candidate(changes)):
        return winner, worths
    if race(search, [reduced], winner, RaceGoal.ABLATION) is reduced:
        return reduced, worths
    others = [worth for worth in worths if key not in worth.settings]
    return winner, [*others, _worth({key: winner.changes[key]}, winner, reduced)]


def _without(search: Search, candidate: TuneCandidate, key: str) -> Changes:
    is_last_worker = key == "workers" and not search.baseline.result.ran.workers
    return candidate.changes_without(key, *space.for_workers_only(search.choices) if is_last_worker else ())


def _has_time_for(search: Search, changes: Changes) -> bool:
    return search.seconds_to_try(changes) <= max(0, search.racing_until - pauses.clock())


def _worth(settings: Changes, with_them: TuneCandidate, without_them: TuneCandidate) -> Contribution:
    assert without_them.gain
    return Contribution(
        settings=settings, gain=1 / without_them.gain, memory=with_them.memory_ratio(without_them) or None
    )


def try_moves(search: Search, moves: list[Changes]) -> None:
    """Race the best candidate against itself with each of these changes."""
    best, challengers = search.best, []
    try:
        for move in moves:
            moved = _moved(search, move)
            if moved.splits_batch_norm and not best.splits_batch_norm and not move.keys() & search.choices.keys():
                moved.outcome = "it would change BatchNorm's statistics"
            else:
                challengers.append(moved)
    except OutOfTime:
        adopt_fastest(search, challengers)  # what has been measured counts
        raise
    adopt_fastest(search, challengers)


def _moved(search: Search, move: Changes) -> TuneCandidate:
    moved = search.candidate(space.moved(search.best.changes, move, search.choices))
    for key, value in move.items():
        if moved.result.status == "unsupported" and key not in search.choices and (key, value) in space.FALLBACKS:
            moved = search.candidate(search.best.changes | {key: space.FALLBACKS[key, value]})
    return search.drop_ineffective(moved) if moved.result.switched_off else moved


def adopt_fastest(search: Search, candidates: list[TuneCandidate]) -> None:
    """Race those that work and are new against the best candidate."""
    best, challengers = search.best, []
    for candidate in dict.fromkeys(candidates):
        if candidate is best or candidate in search.losers or not search.fits(candidate):
            continue
        if candidate.result.ran == best.result.ran:
            candidate.outcome = "no effect"
        else:
            challengers.append(candidate)
    if challengers:
        search.adopt(race(search, challengers))
