"""Run the checks that the settings call for, and conclude."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import TYPE_CHECKING

from trainperf._utils import pauses
from trainperf.records.equivalence import DIFFERS, NOT_CHECKED, SAME, Equivalence
from trainperf.settings import INPUT_KEYS
from trainperf.worker.equivalence.blame import at_fault, likely_cause
from trainperf.worker.equivalence.data_check import DataCheck
from trainperf.worker.equivalence.plan import RANK_KEYS, cache_is_slow, plan_check
from trainperf.worker.equivalence.rank_group import FitFailed, RankGroup, RanksOutOfStep, describe
from trainperf.worker.equivalence.short_fits import ShortFits
from trainperf.worker.equivalence.training_check import CheckOutcome, TrainingCheck

if TYPE_CHECKING:
    from trainperf.worker.lightning.worker import LightningWorker

# The search for the setting at fault begins no further fit after this long, or after as long again as the check took.
_BLAME_SECONDS = 60


def check_equivalence(worker: "LightningWorker") -> tuple[Equivalence, float]:
    """Also the FLOPs for one sample, or 0. The worker's own fit has run, or at least prepared its loaders."""
    started, flops = pauses.clock(), 0.0
    try:
        fits = ShortFits(worker, RankGroup(worker.rank, worker.ranks), plan_check(worker.trainer))
        training = _shrunk_to_fit(fits)
        flops = training.flops_per_sample()
        equivalence = _conclude(fits, training, started)
    except RanksOutOfStep:
        raise  # the result that was reported before the check stands
    except Exception as error:
        equivalence = Equivalence(verdict=NOT_CHECKED, reason=describe(error))
    equivalence.seconds = round(pauses.clock() - started, 2)
    return equivalence, flops


def _shrunk_to_fit(fits: ShortFits) -> TrainingCheck:
    while True:
        training = TrainingCheck(fits)
        try:
            training.flops_per_sample()
            return training
        except FitFailed as failure:
            smaller = fits.plan.shrunk() if failure.out_of_memory else None
            if smaller is None:
                raise FitFailed(f"plain Lightning failed on short epochs ({failure})") from None
            fits.plan = smaller


def _conclude(fits: ShortFits, training: TrainingCheck, started: float) -> Equivalence:
    plan = fits.plan
    equivalence = Equivalence(verdict=SAME, left_out=dict(plan.kept))
    data_keys = tuple(key for key in plan.suspects if key in (*INPUT_KEYS, *RANK_KEYS))
    if cache_is_slow(fits.worker.trainer):
        equivalence.left_out["cache"] = "filling it again would take too long"
        data_keys = tuple(key for key in data_keys if key != "cache")
    if not plan.training_suspects and not plan.kept:
        equivalence.gradient_error = equivalence.weight_error = 0.0
    checks: list[tuple[tuple[str, ...], Callable[[Collection[str]], CheckOutcome]]] = [
        (plan.training_suspects, training.compare),
        (data_keys, DataCheck(fits).compare),
    ]
    for keys, compare in checks:
        if not keys:
            continue
        try:
            outcome = compare(keys)
        except FitFailed as failure:
            outcome = CheckOutcome(doubt=f"a short run failed ({failure})")
        if outcome.tried:
            equivalence.gradient_error = _finite(outcome.gradient_error)
            equivalence.weight_error = _finite(outcome.weight_error)
        equivalence.left_out |= outcome.left_out
        if outcome.difference:
            culprits, outcome = at_fault(keys, outcome, compare, _timer(fits.group, pauses.clock() - started))
            assert outcome.difference
            cause = likely_cause(culprits, outcome)
            return replace(equivalence, verdict=DIFFERS, reason=outcome.difference.text, at_fault=culprits, cause=cause)
        if outcome.doubt and equivalence.verdict == SAME:
            equivalence.verdict, equivalence.reason = NOT_CHECKED, outcome.doubt
    changed = [*plan.suspects, *plan.kept]
    if equivalence.verdict == SAME and changed and all(key in equivalence.left_out for key in changed):
        equivalence.verdict, equivalence.reason = NOT_CHECKED, equivalence.left_out[changed[0]]
    return equivalence


def _timer(group: RankGroup, seconds_so_far: float) -> Callable[[], bool]:
    """Whether time is left, by the first rank's clock."""
    deadline = pauses.clock() + max(_BLAME_SECONDS, seconds_so_far)
    return lambda: group.broadcast(pauses.clock() < deadline)


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
