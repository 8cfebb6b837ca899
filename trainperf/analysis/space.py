"""The values that `tune` tries next. Each field of Settings says whether it is searched, and in which stage."""

import math
from dataclasses import dataclass, field
from typing import Any

from trainperf._utils import machine
from trainperf.records.applied import Applied
from trainperf.records.rules import divisors
from trainperf.settings import TUNING, NotSearched, Searched, Stage

Changes = dict[str, Any]

SEARCHED = {key: entry for key, entry in TUNING.items() if isinstance(entry, Searched)}
LEFT_OUT = {key: entry.reason for key, entry in TUNING.items() if isinstance(entry, NotSearched)}
# These usually gain most, so they come first in their stages. The others follow in the order of Settings' fields.
_TRIED_FIRST = ("channels_last", "precision", "allocator", "transforms", "cache", "workers", "threads")
# These lose as often as they gain, so each gets a race of its own.
_RACED_ALONE = ("precision", "strategy", "loader", "workers")
# The value to try if a setting cannot work. A RAM cache is only a fallback: it is no faster than a file in the page
# cache, and every process fills it again.
FALLBACKS = {("cache", "disk"): "ram"}
# The share of the model's time, or of the loaders', that a setting may save. It decides what is tried first.
_PROMISE = {"precision": 0.35, "checkpointing": 0.25, "compile": 0.3, "workers": 0.5, "transforms": 0.5, "cache": 0.5}
_PROMISE_IN_STAGE = {Stage.MODEL: 0.1, Stage.INPUT: 0.3, Stage.MINOR: 0.03}
# A phase that takes a smaller share of the step than this cannot repay a trial.
_MIN_SHARE = 0.02
# On a CPU, workers take their cores from the model, and each batch must be passed on.
_MIN_SHARE_FOR_WORKERS = 0.15
_MAX_FILL_SECONDS = 150


@dataclass
class WorkloadProfile:
    """From the diagnosis. Without one, the defaults rule nothing out, and the trials find what has no effect."""

    bottleneck: str | None = None
    input_share: float = 1.0
    optimizer_share: float = 1.0
    convolutions: bool = True
    batch_norm: bool = False  # whose statistics a smaller micro-batch would change
    best_precision: str = "bf16"  # that the device has instructions for
    decodes_files: bool = True  # in a way that DALI can take over
    has_dali: bool = True
    why_not_fused: str | None = None
    in_memory: bool = False
    why_not_cached: str | None = None
    fill_seconds: float = 0.0
    loader_waits: bool = False  # on a disk or a network, and not on a core
    own_data_module: bool = True  # the data comes from one of trainperf's DataModules
    # From the survey: a share of the run, and its length.
    validation_share: float = 0.0
    epochs: int | None = None
    affordable_seconds: float = math.inf  # for filling a cache
    # Settings that have been refused or had no effect, each with the reason.
    ruled_out: dict[str, str] = field(default_factory=dict)


def cores_of(ran: Applied) -> int:
    """For each rank."""
    return max(1, machine.cores() // ran.devices)


@dataclass
class SearchState:
    """What really ran under the best settings so far, and their speedup over the baseline.

    The diagnosis gave each phase's share of the baseline's step. Times `speedup`, that is its share now.
    """

    ran: Applied
    facts: WorkloadProfile
    speedup: float = 1.0
    input_share: float | None = None  # of the step now, if that was measured

    @property
    def cores(self) -> int:
        return cores_of(self.ran)

    @property
    def loading_share(self) -> float:
        """An upper bound on the share of time spent loading. Validation loads data too, and may do little else."""
        share = self.facts.input_share * self.speedup if self.input_share is None else self.input_share
        return max(share, self.facts.validation_share / 5)


def _why_not_to_try(key: str, state: SearchState) -> str | None:
    """The reason, if the setting cannot help this run."""
    ran, facts = state.ran, state.facts
    if key in facts.ruled_out:
        return facts.ruled_out[key]
    loads = key == "prefetch" or (SEARCHED[key].stage is Stage.INPUT and key != "workers")
    if loads and state.loading_share < _MIN_SHARE:
        return f"loading takes under {_MIN_SHARE:.0%}"
    no_gpu, no_convolutions, no_workers = not ran.on_gpu, not facts.convolutions, not ran.workers
    cheap_optimizer = facts.optimizer_share * state.speedup < _MIN_SHARE / 2
    own_batches = not ran.batch_size or not isinstance(ran.micro_batch_size, int)
    slow_to_fill, way_out = facts.fill_seconds > _MAX_FILL_SECONDS, "give cache=none,disk to try it"
    # A setting, a condition and the reason. The first that holds is given.
    rules = [
        ("channels_last", no_convolutions, "the model has no convolutions"),
        ("convolution", no_convolutions, "the model has no convolutions"),
        ("convolution", ran.on_gpu, "it is for training on a CPU"),
        ("matmul", ran.on_gpu, "it is for training on a CPU"),
        ("cudnn_benchmark", no_gpu, "it needs a CUDA device"),
        ("cudnn_benchmark", no_convolutions, "the model has no convolutions"),
        ("fused_optimizer", cheap_optimizer, f"the optimizer takes under {_MIN_SHARE / 2:.0%}"),
        ("attention", ran.attention == "auto", "the model does not use scaled_dot_product_attention"),
        ("attention", no_gpu, "on a CPU, torch takes its one fused kernel wherever it can"),
        ("attention", ran.precision in ("fp32", "tf32"), "the other kernels need 16 bits"),
        ("threads", ran.on_gpu, "the GPU does the computing"),
        ("micro_batch_size", own_batches, "the loader makes its own batches"),
        ("checkpointing", ran.checkpointing == "none", "it only saves memory"),
        ("strategy", ran.ranks == 1, "there is one device"),
        ("loader", not facts.decodes_files, "DALI needs image files, and transforms that it can take over"),
        ("loader", not facts.has_dali, "DALI is not installed"),
        ("prefetch", no_gpu and not facts.loader_waits, "only a loader that waits gains from a longer queue"),
        ("prefetch", no_workers, "there are no workers"),
        ("transforms", bool(facts.why_not_fused), facts.why_not_fused),
        ("cache", facts.in_memory, "the data is in memory already"),
        ("cache", bool(facts.why_not_cached), facts.why_not_cached),
        ("cache", slow_to_fill, f"filling it takes about {facts.fill_seconds:,.0f} s; {way_out}"),
        ("cache", facts.epochs == 1, f"the run reads each sample once; {way_out}"),
        ("pin_memory", no_gpu, "it needs a CUDA device"),
        ("persistent_workers", facts.epochs == 1, "the run has one epoch"),
        ("persistent_workers", no_workers, "there are no workers"),
        ("cache_frozen", facts.epochs == 1, "the run has one epoch"),
    ]
    return next((reason for setting, holds, reason in rules if setting == key and holds), None)


def _values_to_try(key: str, state: SearchState) -> list[Any] | str:
    """The values that its field declares, unless they depend on the run. Or the reason for trying none."""
    ran = state.ran
    if reason := _why_not_to_try(key, state):
        return reason
    if key == "precision" and not ran.on_gpu:
        native = [name for name in ("bf16", "fp16") if machine.cpu_supports(name)]
        if ran.precision != "fp32":  # the project's own choice may be emulated, or double
            native.append("fp32")
        return native or "this CPU has no bf16 instructions"
    if key == "precision" and state.facts.best_precision != "bf16":  # before Ampere, bf16 is emulated and TF32 absent
        return ["fp16"] if state.facts.best_precision == "fp16" else "this GPU has no tensor cores"
    if key == "compile" and not ran.on_gpu:
        return ["blocks", "default"]
    if key == "threads":
        return sorted({max(1, state.cores // 2), max(1, state.cores - (ran.workers or 0)), state.cores})
    if key == "micro_batch_size":
        # Larger, now that other settings may have made room. Smaller, so that the activations fit a CPU's caches.
        larger = [size for size in _micro_batch_sizes(ran) if size > (ran.micro_batch_size or 0)]
        smaller = [] if ran.on_gpu or state.facts.batch_norm else smaller_micro_batches(ran)[:1]
        why_not = "BatchNorm needs the whole batch" if state.facts.batch_norm else "the whole batch fits"
        return [*larger[-1:], *larger[:1], *smaller] or why_not
    return _workers(state) if key == "workers" else list(SEARCHED[key].values)


def _workers(state: SearchState) -> list[int] | str:
    most = min(state.cores, 16)
    least = _MIN_SHARE if state.ran.on_gpu or state.facts.loader_waits else _MIN_SHARE_FOR_WORKERS
    if state.loading_share < least:
        return [0] if state.ran.workers and not state.ran.on_gpu else f"loading takes under {least:.0%}"
    counts = {max(1, most // 2), most}
    if state.facts.loader_waits:  # a worker that waits needs no core
        counts.add(min(4 * most, 32))
    # On a CPU, workers take their cores from the model, so none may be best.
    counts.add(max(1, most // 4) if state.ran.on_gpu else 0)
    return sorted(counts)


def _micro_batch_sizes(ran: Applied) -> list[int]:
    """The divisors of one device's share of the batch."""
    return divisors((ran.batch_size or 0) * ran.tensor_parallel // ran.ranks)


def smaller_micro_batches(ran: Applied) -> list[int]:
    """Each at most half the one before."""
    if not isinstance(ran.micro_batch_size, int):
        return []
    sizes = [ran.micro_batch_size]
    for size in reversed(_micro_batch_sizes(ran)):
        if 2 * size <= sizes[-1]:
            sizes.append(size)
    return sizes[1:]


def order(facts: WorkloadProfile) -> list[str]:
    """The bottleneck hides every other gain, so it comes first. Compiling slows each later trial, so it is last."""
    stages = [Stage.INPUT, Stage.MODEL] if facts.bottleneck == "input" else [Stage.MODEL, Stage.INPUT]
    stages += [Stage.MINOR, Stage.LAST]
    keys = sorted(dict.fromkeys([*_TRIED_FIRST, *SEARCHED]), key=lambda key: stages.index(SEARCHED[key].stage))
    first = {"optimizer": ["fused_optimizer"], "communication": ["strategy"]}.get(facts.bottleneck or "", [])
    return list(dict.fromkeys([*first, *keys]))


def promise(key: str, ran: Applied) -> float:
    share = _PROMISE.get(key) or _PROMISE_IN_STAGE[SEARCHED[key].stage]
    return share / 2 if key in ("compile", "loader") and not ran.on_gpu else share


def moves(key: str, state: SearchState, choices: dict[str, list[Any]]) -> list[Changes] | str:
    """The changes to try for a key, or why there are none. `choices` holds the user's values; a single one fixes it."""
    if len(choices.get(key, ())) == 1:
        return "you set it"
    values = choices.get(key) or _values_to_try(key, state)
    if isinstance(values, str):
        return values
    changes = [{key: value} for value in dict.fromkeys(values)]
    if key == "workers" and not state.ran.on_gpu and "threads" not in choices and not state.facts.loader_waits:
        # Workers and compute threads compete, so either change alone can lose where the two together gain.
        fewer = {"threads": max(1, state.cores // 2)}
        changes += [fewer if count == state.ran.workers else {key: count} | fewer for count in values if count]
    if key == "workers" and state.facts.epochs != 1 and "persistent_workers" not in choices:
        # Or else starting them for each epoch could cost more than they gain.
        changes = [
            move | {"persistent_workers": True} if move.get(key) and not state.ran.workers else move for move in changes
        ]
    if key == "transforms" and state.ran.workers and not state.ran.on_gpu and "workers" not in choices:
        # Once loading is cheap, workers may cost more than they save.
        changes += [{key: value, "workers": 0} for value in values if value != state.ran.transforms]
    return [move for move in changes if state.ran.differs_in(move)]


def moved(changes: Changes, move: Changes, choices: dict[str, list[Any]]) -> Changes:
    """The changes after a move. `workers=0` also drops the settings that only apply to workers."""
    idle = for_workers_only(choices) if move.get("workers") == 0 else set()
    return {key: value for key, value in (changes | move).items() if key not in idle}


def for_workers_only(choices: dict[str, list[Any]]) -> set[str]:
    return {"persistent_workers", "prefetch"} - choices.keys()


def is_hidden_from_replays(key: str, ran: Applied) -> bool:
    """Whether it saves page faults that the warm process does not have.

    That process forks no workers between its steps. And once it has pooled its memory, glibc goes on keeping much.
    """
    return key == "persistent_workers" or (key == "allocator" and not ran.on_gpu)


def suggested(state: SearchState, choices: dict[str, list[Any]]) -> Changes:
    """The settings that are likely to help and have only one value to try. They are tried all at once."""
    changes: Changes = {}
    for key in order(state.facts):
        is_plain = SEARCHED[key].stage in (Stage.MODEL, Stage.INPUT) or key in ("pin_memory", "persistent_workers")
        to_try = _values_to_try(key, state) if is_plain and key not in (*choices, *_RACED_ALONE) else []
        values = [] if isinstance(to_try, str) else [value for value in to_try if state.ran.differs_in({key: value})]
        if len(values) == 1:
            changes[key] = values[0]
    if state.facts.fill_seconds > state.facts.affordable_seconds:
        changes.pop("cache", None)
    # Workers help if loading waits on I/O, or if a GPU leaves the cores free.
    is_starved = state.facts.bottleneck == "input" and (state.ran.on_gpu or state.facts.loader_waits)
    if is_starved and "workers" not in choices and isinstance(options := moves("workers", state, choices), list):
        more = [move for move in options if move["workers"] > (state.ran.workers or 0)]
        changes |= max(more, key=lambda move: move["workers"], default={})
    return changes
