"""Settings that fit a memory budget, or that take the least memory. Peaks need no race: they hardly vary."""

from collections.abc import Collection
from typing import Any

from trainperf import machine
from trainperf.analysis.search import Candidate, Search
from trainperf.analysis.space import Changes, smaller_micro_batches

# A step down a ladder that leaves more than this share of the peak is not worth its cost in speed.
_WORTHWHILE = 0.95


def _ladders(search: Search, start: Candidate, banned: Collection[str]) -> dict[str, list[Any]]:
    """For each setting that saves memory, its values from the mildest to the strongest."""
    applied = start.result.applied
    has_bf16 = applied["accelerator"] == "cuda" or machine.cpu_supports("bf16")
    ladders: dict[str, list[Any]] = {
        "fused_optimizer": [True],
        "precision": ["bf16"] * has_bf16,
        "strategy": ["fsdp"] * (applied["devices"] > 1),
        "checkpointing": ["selective", "full"],
        "micro_batch_size": smaller_micro_batches(applied),
    }
    allowed = {key: search.choices.get(key, values) for key, values in ladders.items() if key not in banned}
    return {key: [value for value in values if value != applied[key]] for key, values in allowed.items()}


def _climb(search: Search, changes: Changes, key: str, values: list[Any]) -> Candidate | None:
    """The first that fits, or else the last that works."""
    reached = None
    for value in values:
        one = search.candidate(changes | {key: value})
        if key in one.result.no_effect or one.result.status not in ("ok", "oom"):
            break
        if search.fits(reached := one):
            break
    return reached


def ways_to_fit(search: Search, start: Candidate, banned: Collection[str] = ()) -> list[Candidate]:
    """Single changes that are enough, or else the mildest sum of them. Splitting BatchNorm's batch is a last resort."""
    ladders = _ladders(search, start, banned)
    ends = {key: _climb(search, start.changes, key, values) for key, values in ladders.items()}
    found = [one for one in ends.values() if one and search.fits(one)]
    if exact := [one for one in found if one.splits_batch_norm == start.splits_batch_norm]:
        return exact
    reached = start
    for key in (key for key, end in ends.items() if end):
        one = _climb(search, reached.changes, key, ladders[key])
        if one and search.fits(one):
            return [one, *found * one.splits_batch_norm]
        # Of two that ran out of memory altogether, the one with more savings is taken to be the smaller.
        if one and (one.peak_mb < reached.peak_mb or not reached.side.ok):
            reached = one
    return found


def shrink(search: Search) -> None:
    """Adopt every saving that is worthwhile."""
    for key, values in _ladders(search, search.best, ()).items():
        for value in values:
            one = search.candidate(search.best.changes | {key: value})
            if one.side.ok and one.peak_mb < _WORTHWHILE * search.best.peak_mb:
                search.adopt(one)
            elif one.side.ok:
                one.outcome = "too small a saving"
                if key == "micro_batch_size":
                    break
