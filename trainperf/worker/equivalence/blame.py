"""Find the settings behind a difference, and what in the project is likely to conflict with them."""

from collections.abc import Callable

from trainperf.worker.equivalence.differences import Aspect
from trainperf.worker.equivalence.plan import RANK_KEYS
from trainperf.worker.equivalence.rank_group import FitFailed
from trainperf.worker.equivalence.training_check import CheckOutcome

_SHARDING = ("strategy", "tensor_parallel")
_BY_DIFFERENCE = {
    Aspect.BATCH: "the project sizes its batch by the number of devices",
    Aspect.HOOKS: "the loop sees other batches than the project's own, so counters and validation intervals move",
    Aspect.SAMPLES: "a sampler or a dataset that divides the samples by itself",
    Aspect.ORDER: "a sampler that is no longer told the epoch",
    Aspect.VARIETY: "a random generator of which each worker, rank or epoch gets the same copy",
    Aspect.CONTENT: "a change that a hook makes to the loader or the dataset, and that no longer reaches the batches",
}
_BY_SETTING = {
    "precision": "values that overflow or vanish in this format",
    "channels_last": "code that depends on how a tensor is laid out in memory",
    "trim_padding": "a step that reads its padding only in some batches or epochs, or that reads the length",
    "compile": "Python state or side effects that compiled code does not follow",
    "attention": "a mask or a bias that this kernel treats differently",
    "fused_optimizer": "an update that the fused kernel makes differently, as for a gradient that first appears late",
    "strategy": "code that reads or changes the weights directly, and so meets only shards",
    "tensor_parallel": "a tensor_parallel_plan that does not fit the layers",
    "cache": "loading that is random or that changes between epochs, which a cache repeats",
    "loader": "images that the other decoder reads differently",
}


def at_fault(
    keys: tuple[str, ...],
    outcome: CheckOutcome,
    compare: Callable[[list[str]], CheckOutcome],
    has_time: Callable[[], bool],
) -> tuple[list[str], CheckOutcome]:
    """Drop each setting in turn, if the difference stays without it. Returns those left, and how they differ."""
    needed = list(keys)
    for key in reversed(keys):
        # Sharding needs the ranks, and devices and nodes make them together.
        gone = (*RANK_KEYS, "strategy") if key in ("devices", "num_nodes") else (key,)
        rest = [other for other in needed if other not in gone]
        if rest and rest != needed and has_time():
            try:
                without = compare(rest)
            except FitFailed:  # such as for memory, which the setting saved
                continue
            if without.difference:
                needed, outcome = rest, without
    if any(key in _SHARDING for key in needed):
        needed = [key for key in needed if key not in ("devices", "num_nodes")]
    return needed, outcome


def likely_cause(keys: list[str], outcome: CheckOutcome) -> str:
    assert outcome.difference
    aspect, tried = outcome.difference.aspect, outcome.tried
    if aspect is Aspect.CONTENT and (source := next((key for key in keys if key in ("cache", "loader")), None)):
        return _BY_SETTING[source]
    if aspect is Aspect.FAILURE:
        return "something that the project does only after its first steps"
    if aspect in _BY_DIFFERENCE or tried is None:
        return _BY_DIFFERENCE[aspect]
    if "checkpointing" in keys:
        if aspect is Aspect.BUFFERS:
            return "a block that updates its buffers again when it is recomputed"
        if tried.has_generator or tried.drew_random:
            return "a block that draws other random numbers when it is recomputed, as from a generator of its own"
        return "a block whose attributes or caches have changed by the time that it is recomputed"
    if aspect is Aspect.RANKS:
        return "weights or a metric that each rank changes from its own samples alone"
    if any(key in ("micro_batch_size", "devices", "num_nodes") for key in keys):
        if tried.has_batch_norm:
            return "BatchNorm, which sees only part of each batch"
        if tried.remarks:
            return tried.remarks[0].rpartition(": ")[2].rstrip(".")
        if aspect is Aspect.RATES:
            return "a schedule that follows the number of devices, or a metric of part of the batch"
        return "a loss that pairs samples or uses statistics of the batch, or state that each call of the step changes"
    return next((_BY_SETTING[key] for key in keys if key in _BY_SETTING), "something that depends on this setting")
