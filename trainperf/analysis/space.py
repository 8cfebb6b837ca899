"""What `tune` searches, in which order, and what it leaves alone."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trainperf import machine
from trainperf.rules import divisors

Changes = dict[str, Any]

LEFT_OUT = {
    "batch_size": "it changes the maths",
    "accelerator": "it chooses the hardware",
    "devices": "it chooses the hardware",
    "num_nodes": "it chooses the hardware",
    "tensor_parallel": "it needs a plan for the model",
}
# What takes less of a step than this cannot repay a trial.
_SHARE = 0.02


@dataclass
class Facts:
    """From the diagnosis. Without one, the defaults rule nothing out, and the trials find what has no effect."""

    bottleneck: str | None = None
    input_share: float = 1.0
    optimizer_share: float = 1.0
    convolutions: bool = True
    decodes_files: bool = True
    loader_waits: bool = True  # on a disk or a network, and not on a core


@dataclass
class State:
    """The best settings so far. Their `speedup` has made the parts of a step that they left alone weigh more."""

    applied: dict[str, Any]
    facts: Facts
    speedup: float = 1.0

    @property
    def on_gpu(self) -> bool:
        return bool(self.applied["accelerator"] == "cuda")

    @property
    def cores(self) -> int:
        return max(1, machine.cores() // int(self.applied["devices"]))

    @property
    def loading_is_cheap(self) -> bool:
        return self.facts.input_share * self.speedup < _SHARE


# Each gives the values to try, or the reason for trying none.
Options = list[Any] | str


def _precision(state: State) -> Options:
    if state.on_gpu:
        return ["bf16", "fp16", "tf32"]
    return [name for name in ("bf16", "fp16") if machine.cpu_supports(name)] or "this CPU has no bf16 instructions"


def _channels_last(state: State) -> Options:
    return [True] if state.facts.convolutions else "the model has no convolutions"


def _cudnn_benchmark(state: State) -> Options:
    return _channels_last(state) if state.on_gpu else "it needs a CUDA device"


def _fused_optimizer(state: State) -> Options:
    return [True] if state.facts.optimizer_share * state.speedup >= _SHARE / 2 else "the optimizer takes under 1%"


def _attention(state: State) -> Options:
    if state.applied["attention"] == "auto":
        return "the model does not use scaled_dot_product_attention"
    return ["flash", "efficient", "cudnn"] if state.on_gpu else ["flash", "math"]


def _threads(state: State) -> Options:
    if state.on_gpu:
        return "the GPU does the computing"
    return sorted({max(1, state.cores // 2), max(1, state.cores - (state.applied["workers"] or 0)), state.cores})


def smaller_micro_batches(applied: dict[str, Any]) -> list[int]:
    """Divisors of a device's share of the batch, each at most half the one before."""
    if not applied["batch_size"] or not isinstance(size := applied["micro_batch_size"], int):
        return []
    sizes = [size]
    for divisor in reversed(divisors(whole_micro_batch(applied))):
        sizes += [divisor] * (2 * divisor <= sizes[-1])
    return sizes[1:]


def whole_micro_batch(applied: dict[str, Any]) -> int:
    return int(applied["batch_size"] * applied["tensor_parallel"] // applied["devices"])


def _micro_batch_size(state: State) -> Options:
    applied = state.applied
    if not applied["batch_size"]:
        return "the loader makes its own batches"
    # Larger, now that other settings may have made room. Smaller, so that the activations fit a CPU's caches.
    larger = [size for size in divisors(whole_micro_batch(applied)) if size > applied["micro_batch_size"]]
    smaller = [] if state.on_gpu else smaller_micro_batches(applied)[:1]
    return [*larger[-1:], *larger[:1], *smaller] or "the whole batch fits"


def _checkpointing(state: State) -> Options:
    return ["none", "selective"] if state.applied["checkpointing"] != "none" else "it only saves memory"


def _strategy(state: State) -> Options:
    return ["ddp", "fsdp"] if state.applied["devices"] > 1 else "there is one device"


def _for_input(values: Callable[[State], Options]) -> Callable[[State], Options]:
    return lambda state: f"loading takes under {_SHARE:.0%}" if state.loading_is_cheap else values(state)


def _loader(state: State) -> Options:
    if not state.facts.decodes_files:
        return "DALI needs image files in trainperf's data module"
    return ["torch", "dali"] if "dali" in machine.versions() else "DALI is not installed"


def _workers(state: State) -> Options:
    most = min(state.cores, 16)
    counts = {max(1, most // 2), most, min(4 * most, 32) if state.facts.loader_waits else most}
    # On a CPU, workers take their cores from the model.
    return sorted(counts | {max(1, most // 4) if state.on_gpu else 0})


def _prefetch(state: State) -> Options:
    return [4] if state.applied["workers"] else "there are no workers"


def _compile(state: State) -> Options:
    return ["default", "reduce-overhead", "max-autotune"] if state.on_gpu else ["default"]


MODEL: dict[str, Callable[[State], Options]] = {
    "channels_last": _channels_last,
    "precision": _precision,
    "allocator": lambda state: ["pooled"],
    "fused_optimizer": _fused_optimizer,
    "cudnn_benchmark": _cudnn_benchmark,
    "strategy": _strategy,
}
INPUT: dict[str, Callable[[State], Options]] = {
    # A RAM cache is no faster than one that the kernel holds for a file, and is filled again by every process.
    "cache": _for_input(lambda state: ["disk"]),
    "workers": _for_input(_workers),
    "loader": _for_input(_loader),
}
FINE: dict[str, Callable[[State], Options]] = {
    "threads": _threads,
    "checkpointing": _checkpointing,
    "micro_batch_size": _micro_batch_size,
    "attention": _attention,
    "prefetch": _for_input(_prefetch),
}
SEARCHED = MODEL | INPUT | FINE | {"compile": _compile}
# Tried where the value before it cannot work.
STAND_INS = {("cache", "disk"): "ram"}


def order(facts: Facts) -> list[str]:
    """The bottleneck hides every other gain, so it comes first. Compiling slows each later trial, so it is last."""
    keys = [*INPUT, *MODEL] if facts.bottleneck == "input" else [*MODEL, *INPUT]
    first = {"optimizer": ["fused_optimizer"], "communication": ["strategy"]}.get(facts.bottleneck or "", [])
    return list(dict.fromkeys([*first, *keys, *FINE, "compile"]))


def moves(key: str, state: State, choices: dict[str, list[Any]]) -> list[Changes] | str:
    """`choices` holds the user's own values for a key; a single one fixes it."""
    if len(choices.get(key, ())) == 1:
        return "you set it"
    values = choices.get(key) or SEARCHED[key](state)
    if isinstance(values, str):
        return values
    found = [{key: value} for value in dict.fromkeys(values)]
    if key == "workers" and not state.on_gpu and "threads" not in choices and not state.facts.loader_waits:
        # Workers and compute threads compete, so either change alone can lose where the two together gain.
        found += [{key: count, "threads": max(1, state.cores // 2)} for count in values if count]
    return [move for move in found if any(state.applied[name] != value for name, value in move.items())]
