"""The stages of the search: all suggested settings at once, an ablation of those, then each remaining setting."""

import contextlib

from trainperf.analysis import space
from trainperf.analysis.search import MIN_GAIN, SURVEY_NOISE, Contribution, split_gain
from trainperf.analysis.space import Changes
from trainperf.commands.tune.racing import ablation_gain, race
from trainperf.commands.tune.search import Search, TuneCandidate
from trainperf.errors import OutOfTime
from trainperf.records.trial import overrides


def try_suggested(search: Search) -> Changes:
    """Returns the suggested settings that work together, whether or not they won."""
    start = search.best
    combined = _working_subset(search, start.changes, space.suggested(search.state(), search.choices))
    if start.survey and combined.survey and start.survey.pace.step > SURVEY_NOISE * combined.survey.pace.step:
        search.report_leader(combined)
    # A lower precision may not last the run, so it is a separate candidate that must beat the rest.
    with_precision = [search.candidate(combined.changes | move) for move in search.moves("precision")[:1]]
    adopt_fastest(search, [combined, *with_precision])
    return {key: value for key, value in combined.changes.items() if start.changes.get(key) != value}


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
        return search.candidate(base)
    # A refusal usually begins with the name of the setting at fault, so that one is split off first.
    items = sorted(changes.items(), key=lambda item: reason.startswith(item[0]))
    split = len(items) - 1 if reason.startswith(items[-1][0]) else len(items) // 2
    first_part = _working_subset(search, base, dict(items[:split]))
    return _working_subset(search, first_part.changes, dict(items[split:]))


def ablate(search: Search, suggested: Changes) -> None:
    """Time the settings without each suggested one, and drop those that the run is no slower without."""
    full = search.candidate(suggested | search.best.changes)
    # The precision too: it won against the baseline, in a race too short to tell what it adds to the rest.
    keys = [key for key in full.changes if key in suggested or (key == "precision" and key not in search.choices)]
    if not search.fits(full) or not keys or len(full.changes) == 1:  # a single setting has had its race
        return
    without = {key: search.candidate(full.changes_without(key)) for key in keys}
    without = {key: reduced for key, reduced in without.items() if search.fits(reduced)}
    if not without:
        return
    winner = race(search, list(without.values()), full, ablation=True)
    worths = [_worth({key: full.changes[key]}, full, reduced) for key, reduced in without.items() if reduced.gain]
    useless = [key for key, reduced in without.items() if reduced.ok and ablation_gain(reduced, full) * MIN_GAIN >= 1]
    if len(useless) > 1:
        with contextlib.suppress(OutOfTime):  # what has been measured so far stands
            winner, worths = _ablate_together(search, full, useless, winner, worths)
    for key in without.keys() & winner.changes.keys():
        without[key].outcome = f"{overrides({key: full.changes[key]})} stays"
    earlier_worths = search.best.added
    if full is search.best:
        search.adopt(winner)
    else:
        search.losers.discard(winner)
        adopt_fastest(search, [winner])
    if search.best is winner:
        winner.added = split_gain(earlier_worths, worths, winner.changes)


def _ablate_together(
    search: Search, full: TuneCandidate, useless: list[str], winner: TuneCandidate, worths: list[Contribution]
) -> tuple[TuneCandidate, list[Contribution]]:
    """Two settings may each look useless only because the other does the same work. Then they share one gain."""
    if not search.fits(minimal := search.candidate(full.changes_without(*useless))):
        return winner, worths
    winner = race(search, [minimal], winner, ablation=True)
    if winner is minimal or not minimal.gain:
        return winner, worths
    kept = {key: winner.changes[key] for key in useless if key in winner.changes}
    others = [worth for worth in worths if not worth.settings.keys() & useless]
    return winner, [*others, _worth(kept, winner, minimal)]


def _worth(settings: Changes, with_them: TuneCandidate, without_them: TuneCandidate) -> Contribution:
    assert without_them.gain
    return Contribution(
        settings=settings, gain=1 / without_them.gain, memory=with_them.memory_ratio(without_them) or None
    )


def try_moves(search: Search, moves: list[Changes]) -> None:
    """Race the best candidate against itself with each of these changes."""
    best, challengers = search.best, []
    for move in moves:
        moved = search.candidate(space.moved(best.changes, move, search.choices))
        for key, value in move.items():
            if moved.result.status == "unsupported" and key not in search.choices and (key, value) in space.FALLBACKS:
                moved = search.candidate(best.changes | {key: space.FALLBACKS[key, value]})
        if moved.splits_batch_norm and not best.splits_batch_norm and not move.keys() & search.choices.keys():
            moved.outcome = "it would change BatchNorm's statistics"
        else:
            challengers.append(moved)
    adopt_fastest(search, challengers)


def try_tf32(search: Search, rejected: TuneCandidate) -> None:
    """After 16 bits have failed. TF32 loses every race against them, and rounds far less."""
    if rejected.changes["precision"] != "tf32" and (move := {"precision": "tf32"}) in search.moves("precision"):
        adopt_fastest(search, [search.candidate(search.best.changes | move)])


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
