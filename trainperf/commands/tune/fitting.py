"""Settings that fit a memory budget, or that take the least memory. Peaks need no race: they hardly vary."""

import math
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from trainperf._utils import machine
from trainperf._utils.values import Bytes
from trainperf.analysis.space import Changes, smaller_micro_batches
from trainperf.commands.tune.candidates import Candidate, Search
from trainperf.supervisor.rounds import Side, pilot

# A step down a ladder that leaves more than this share of the peak is not worth its cost in speed.
_WORTHWHILE = 0.95


def _ladders(search: Search, start: Candidate, banned: Collection[str]) -> dict[str, list[Any]]:
    """For each setting that saves memory, its values from the mildest to the strongest."""
    ran = start.result.ran
    has_bf16 = ran.on_gpu or machine.cpu_supports("bf16")
    ladders: dict[str, list[Any]] = {
        "fused_optimizer": [True],
        "precision": ["bf16"] if has_bf16 else [],
        "strategy": ["fsdp"] if ran.ranks > 1 else [],
        "checkpointing": ["ops", "selective", "full"],
        "micro_batch_size": smaller_micro_batches(ran),
    }
    allowed = {key: search.choices.get(key, values) for key, values in ladders.items() if key not in banned}
    # None in the user's choices leaves the setting to the project, which saves nothing.
    return {
        key: [value for value in values if value not in (None, getattr(ran, key))] for key, values in allowed.items()
    }


def _climb(search: Search, changes: Changes, key: str, values: list[Any]) -> Candidate | None:
    """The first that fits, or else the last that works."""
    reached = None
    for value in values:
        candidate = search.candidate(changes | {key: value})
        if value == "ops" and key in candidate.result.no_effect:  # whole blocks may still save something
            continue
        if key in candidate.result.no_effect or candidate.result.status not in ("ok", "oom"):
            break
        reached = candidate
        if search.fits(candidate):
            break
    return reached


def _planned(search: Search, start: Candidate) -> Candidate | None:
    """What `checkpointing=auto` settles on. The settings file then holds that value, since it holds no budget."""
    trial = search.trial.with_settings(**start.changes | {"checkpointing": "auto"})
    if math.isfinite(search.limit_mb):
        trial = trial.with_options(memory_budget=Bytes(int(search.limit_mb * 2**20)))
    side = Side(trial, "checkpointing=auto")
    search.session.check_time()
    with tempfile.TemporaryDirectory(dir=search.session.launcher.scratch) as folder:
        pilot(search.session, side, Path(folder))
    return search.candidate(start.changes | {"checkpointing": side.result.ran.checkpointing}) if side.ok else None


def ways_to_fit(search: Search, start: Candidate, banned: Collection[str] = ()) -> list[Candidate]:
    """Single changes that are enough, or else the mildest sum of them. Splitting BatchNorm's batch is a last resort."""
    ladders = _ladders(search, start, banned)
    ends = {key: _climb(search, start.changes, key, values) for key, values in ladders.items()}
    single_changes = [candidate for candidate in ends.values() if candidate and search.fits(candidate)]
    # Whole blocks are enough, so fewer of them may be.
    end = ends.get("checkpointing")
    is_enough = end is not None and end in single_changes and end.result.ran.checkpointing != "ops"
    if is_enough and "checkpointing" not in search.choices:
        planned = _planned(search, start)
        if planned and planned not in single_changes and search.fits(planned):
            single_changes.insert(0, planned)
    if exact := [candidate for candidate in single_changes if candidate.splits_batch_norm == start.splits_batch_norm]:
        return exact
    reached = start
    for key in (key for key, end in ends.items() if end):
        candidate = _climb(search, reached.changes, key, ladders[key])
        if candidate and search.fits(candidate):
            return [candidate, *single_changes] if candidate.splits_batch_norm else [candidate]
        # Of two that ran out of memory altogether, the one with more savings is taken to be the smaller.
        if candidate and (candidate.peak_mb < reached.peak_mb or not reached.side.ok):
            reached = candidate
    return single_changes


def shrink(search: Search) -> None:
    """Adopt every saving that is worthwhile."""
    for key, values in _ladders(search, search.best, ()).items():
        for value in values:
            candidate = search.candidate(search.best.changes | {key: value})
            if candidate.side.ok and candidate.peak_mb < _WORTHWHILE * search.best.peak_mb:
                search.adopt(candidate)
            elif candidate.side.ok:
                candidate.outcome = "too small a saving"
                if key == "micro_batch_size":
                    break
