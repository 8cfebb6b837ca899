"""Find settings that fit a memory limit, or that take the least memory. Peaks hardly vary, so they need no race."""

import math
from collections.abc import Collection
from typing import Any

from trainperf._utils import machine
from trainperf._utils.values import Bytes
from trainperf.analysis.search import split_gain
from trainperf.analysis.space import Changes, smaller_micro_batches
from trainperf.commands.tune.candidate import TuneCandidate
from trainperf.commands.tune.search import Search
from trainperf.supervisor.candidate import Candidate, dry_run

# Under `objective=memory`, a setting must lower the peak by this share to be worth its cost in speed.
_MIN_SAVING = 0.05


def candidates_that_fit(search: Search, start: TuneCandidate, banned: Collection[str] = ()) -> list[TuneCandidate]:
    """Each single change to `start` that is enough, or else the mildest combination.

    Micro-batches that change BatchNorm's statistics are a last resort.
    """
    savers = _memory_savers(search, start, banned)
    tried = {key: _mildest_that_fits(search, start.changes, key, values) for key, values in savers.items()}
    singles = [candidate for candidate in tried.values() if candidate and search.fits(candidate)]
    # If recomputing every block, or every other one, is enough, then fewer blocks may be too.
    checkpointed = tried.get("checkpointing")
    blocks_suffice = checkpointed and checkpointed in singles and checkpointed.result.ran.checkpointing != "ops"
    if blocks_suffice and "checkpointing" not in search.choices:
        fewer_blocks = _auto_checkpointed(search, start)
        if fewer_blocks and fewer_blocks not in singles and search.fits(fewer_blocks):
            singles.insert(0, fewer_blocks)
    if exact := [candidate for candidate in singles if candidate.splits_batch_norm == start.splits_batch_norm]:
        return exact
    smallest = start
    for key in (key for key, candidate in tried.items() if candidate):
        combined = _mildest_that_fits(search, smallest.changes, key, savers[key])
        if combined and search.fits(combined):
            return [combined, *singles] if combined.splits_batch_norm else [combined]
        # One that ran out of memory has no peak. The one with more savings is then taken to be the smaller.
        if combined and (combined.peak_mb < smallest.peak_mb or not smallest.ok):
            smallest = combined
    return singles


def without_settings(search: Search, winner: TuneCandidate, keys: list[str]) -> TuneCandidate | None:
    """The winner without these settings, and with other savings if it no longer fits. None if nothing does."""
    reduced = search.candidate(search.baseline.changes | winner.changes_without(*keys))
    if not search.fits(reduced) and reduced.result.status in ("ok", "oom"):
        reduced = next(iter(candidates_that_fit(search, reduced, banned=keys)), reduced)
    if reduced is not search.baseline and not reduced.added:
        kept = [worth for worth in winner.added if worth.settings.items() <= reduced.changes.items()]
        reduced.added = split_gain(kept, [], reduced.changes)
    return reduced if search.fits(reduced) else None


def minimize_memory(search: Search) -> None:
    """Adopt every saving that is large enough."""
    for key, values in _memory_savers(search, search.best).items():
        for value in values:
            candidate = search.candidate(search.best.changes | {key: value})
            if candidate.ok and candidate.peak_mb < (1 - _MIN_SAVING) * search.best.peak_mb:
                search.adopt(candidate)
            elif candidate.ok:
                candidate.outcome = "too small a saving"
                if key == "micro_batch_size":
                    break


def _memory_savers(search: Search, start: TuneCandidate, banned: Collection[str] = ()) -> dict[str, list[Any]]:
    """For each setting that saves memory, its values from the mildest to the strongest."""
    ran = start.result.ran
    half = search.facts.best_precision if ran.on_gpu else "bf16" if machine.cpu_supports("bf16") else "fp32"
    savers: dict[str, list[Any]] = {
        "fused_optimizer": [True],
        "lazy_logits": [True],
        "precision": [half] if half != "fp32" else [],
        "strategy": ["fsdp"] if ran.ranks > 1 else [],
        "checkpointing": ["ops", "selective", "full"],
        "micro_batch_size": smaller_micro_batches(ran),
    }
    # None in the user's choices leaves the setting to the project, which saves nothing.
    return {
        key: [value for value in search.choices.get(key, values) if value not in (None, getattr(ran, key))]
        for key, values in savers.items()
        if key not in banned
    }


def _mildest_that_fits(search: Search, changes: Changes, key: str, values: list[Any]) -> TuneCandidate | None:
    """If no value fits, the strongest that takes effect."""
    strongest = None
    for value in values:
        candidate = search.candidate(changes | {key: value})
        if value == "ops" and key in candidate.result.no_effect:  # whole blocks may still save something
            continue
        if key in candidate.result.no_effect or candidate.result.status not in ("ok", "oom"):
            break
        strongest = candidate
        if search.fits(candidate):
            break
    return strongest


def _auto_checkpointed(search: Search, start: TuneCandidate) -> TuneCandidate | None:
    """With the value that `checkpointing=auto` chooses. `tuned.yaml` has no memory budget, so it cannot say `auto`."""
    trial = search.trial.with_settings(**start.changes | {"checkpointing": "auto"})
    if math.isfinite(search.limit_mb):
        trial = trial.with_options(memory_budget=Bytes(int(search.limit_mb * 2**20)))
    auto = Candidate(trial, "checkpointing=auto")
    search.session.check_time()
    search.trials.free_device()
    dry_run(search.session, auto)
    return search.candidate(start.changes | {"checkpointing": auto.result.ran.checkpointing}) if auto.ok else None
