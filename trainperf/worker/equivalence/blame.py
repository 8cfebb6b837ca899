"""Find the settings behind a difference, and say what in the project is likely to have met them."""

from collections.abc import Callable

from trainperf.worker.equivalence.differences import What
from trainperf.worker.equivalence.peers import SideFailed
from trainperf.worker.equivalence.scope import RANKS
from trainperf.worker.equivalence.training import Finding

_SHARDING = ("strategy", "tensor_parallel")
_BY_DIFFERENCE = {
    What.BATCH: "the project sizes its batch by the number of devices",
    What.HOOKS: "the loop sees other batches than the project's own, so counters and validation intervals move",
    What.SAMPLES: "a sampler or a data set that divides the samples by itself",
    What.ORDER: "a sampler that is no longer told the epoch",
    What.VARIETY: "a random generator of which each worker, rank or epoch gets the same copy",
    What.CONTENT: "a change that a hook makes to the loader or the data set, and that no longer reaches the batches",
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
    keys: tuple[str, ...], finding: Finding, compare: Callable[[list[str]], Finding], has_time: Callable[[], bool]
) -> tuple[list[str], Finding]:
    """Take each setting away, and leave it out if the rest still differ. Returns the rest, and how they differ."""
    needed = list(keys)
    for key in reversed(keys):
        # Sharding needs the ranks, and devices and nodes make them together.
        gone = (*RANKS, "strategy") if key in ("devices", "num_nodes") else (key,)
        rest = [other for other in needed if other not in gone]
        if rest and rest != needed and has_time():
            try:
                without = compare(rest)
            except SideFailed:  # such as for memory, which the setting saved
                continue
            if without.difference:
                needed, finding = rest, without
    if any(key in _SHARDING for key in needed):
        needed = [key for key in needed if key not in ("devices", "num_nodes")]
    return needed, finding


def likely_cause(keys: list[str], finding: Finding) -> str:
    assert finding.difference
    what, tried = finding.difference.what, finding.tried
    if what is What.CONTENT and (source := next((key for key in keys if key in ("cache", "loader")), None)):
        return _BY_SETTING[source]
    if what is What.FAILURE:
        return "something that the project does only after its first steps"
    if what in _BY_DIFFERENCE or tried is None:
        return _BY_DIFFERENCE[what]
    if "checkpointing" in keys:
        if what is What.BUFFERS:
            return "a block that updates its buffers again when it is recomputed"
        if tried.has_generator or tried.drew_random:
            return "a block that draws other random numbers when it is recomputed, as from a generator of its own"
        return "a block whose attributes or caches have changed by the time that it is recomputed"
    if what is What.RANKS:
        return "weights or a metric that each rank changes from its own samples alone"
    if any(key in ("micro_batch_size", "devices", "num_nodes") for key in keys):
        if tried.has_batch_norm:
            return "BatchNorm, which sees only part of each batch"
        if tried.remarks:
            return tried.remarks[0].rpartition(": ")[2].rstrip(".")
        if what is What.RATES:
            return "a schedule that follows the number of devices, or a metric of part of the batch"
        return "a loss that pairs samples or uses statistics of the batch, or state that each call of the step changes"
    return next((_BY_SETTING[key] for key in keys if key in _BY_SETTING), "something that depends on this setting")
