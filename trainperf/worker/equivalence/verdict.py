"""Run the checks that the settings call for, and conclude."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace

from trainperf._utils import pauses
from trainperf.records.equivalence import DIFFERS, NOT_CHECKED, SAME, Equivalence
from trainperf.worker.context import Worker
from trainperf.worker.equivalence.blame import at_fault, likely_cause
from trainperf.worker.equivalence.data import DataCheck
from trainperf.worker.equivalence.peers import Peers, SideFailed, describe
from trainperf.worker.equivalence.scope import INPUT, RANKS, cache_is_slow, scope_of
from trainperf.worker.equivalence.sides import Sides
from trainperf.worker.equivalence.training import Finding, TrainingCheck

# The search for the setting at fault begins no further side after this long, or after as long again as the check took.
_BLAME_SECONDS = 60


def check_equivalence(worker: Worker) -> tuple[Equivalence, float]:
    """Also the FLOPs for one sample, or 0. The worker's own fit has run, or at least prepared its loaders."""
    started, flops = pauses.clock(), 0.0
    try:
        sides = Sides(worker, Peers(worker.rank, worker.ranks), scope_of(worker.trainer))
        training = _shrunk_to_fit(sides)
        flops = training.flops_per_sample()
        equivalence = _conclude(sides, training, started)
    except Exception as error:
        equivalence = Equivalence(verdict=NOT_CHECKED, reason=describe(error))
    equivalence.seconds = round(pauses.clock() - started, 2)
    return equivalence, flops


def _shrunk_to_fit(sides: Sides) -> TrainingCheck:
    while True:
        training = TrainingCheck(sides)
        try:
            training.flops_per_sample()
            return training
        except SideFailed as failure:
            smaller = sides.scope.shrunk() if failure.out_of_memory else None
            if smaller is None:
                raise SideFailed(f"plain Lightning failed on short epochs ({failure})") from None
            sides.scope = smaller


def _conclude(sides: Sides, training: TrainingCheck, started: float) -> Equivalence:
    scope = sides.scope
    equivalence = Equivalence(verdict=SAME, left_out=dict(scope.kept))
    data_keys = tuple(key for key in scope.suspects if key in (*INPUT, *RANKS))
    if cache_is_slow(sides.worker.trainer):
        equivalence.left_out["cache"] = "filling it again would take too long"
        data_keys = tuple(key for key in data_keys if key != "cache")
    if not scope.training_suspects and not scope.kept:
        equivalence.gradient_error = equivalence.weight_error = 0.0
    checks: list[tuple[tuple[str, ...], Callable[[Collection[str]], Finding]]] = [
        (scope.training_suspects, training.compare),
        (data_keys, DataCheck(sides).compare),
    ]
    for keys, compare in checks:
        if not keys:
            continue
        try:
            finding = compare(keys)
        except SideFailed as failure:
            finding = Finding(doubt=f"a short run failed ({failure})")
        if finding.tried:
            equivalence.gradient_error = _finite(finding.gradient_error)
            equivalence.weight_error = _finite(finding.weight_error)
        equivalence.left_out |= finding.left_out
        if finding.difference:
            culprits, finding = at_fault(keys, finding, compare, _timer(sides.peers, pauses.clock() - started))
            assert finding.difference
            cause = likely_cause(culprits, finding)
            return replace(equivalence, verdict=DIFFERS, reason=finding.difference.text, at_fault=culprits, cause=cause)
        if finding.doubt and equivalence.verdict == SAME:
            equivalence.verdict, equivalence.reason = NOT_CHECKED, finding.doubt
    changed = [*scope.suspects, *scope.kept]
    if equivalence.verdict == SAME and changed and all(key in equivalence.left_out for key in changed):
        equivalence.verdict, equivalence.reason = NOT_CHECKED, equivalence.left_out[changed[0]]
    return equivalence


def _timer(peers: Peers, seconds_so_far: float) -> Callable[[], bool]:
    """Whether time is left, by the first rank's clock."""
    deadline = pauses.clock() + max(_BLAME_SECONDS, seconds_so_far)
    return lambda: peers.from_first(pauses.clock() < deadline)


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
