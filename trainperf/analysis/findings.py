"""From the evidence of a diagnosis to the settings worth trying, and to the faults in the model's own code."""

import os
from dataclasses import dataclass, field

from trainperf._utils import machine
from trainperf.analysis.space import Changes
from trainperf.records.applied import Applied
from trainperf.records.evidence import OUTSIDE_THE_MODEL, Evidence, LayerLayout
from trainperf.records.trial import Result
from trainperf.records.whole_run import WholeRun
from trainperf.settings import Settings

# A phase or a copy that takes a smaller share of the step than this is not worth a finding.
_MIN_SHARE = 0.05
_MIN_GAIN = 1.02
_MANY_PAGE_FAULTS = 500
# Bytes a step that count as a leak.
_LEAK = 2**14
# A leak matters from this size at the end of the run, which is taken to have this many steps if that is unknown.
_HARMFUL_LEAK, _USUAL_STEPS = 100 * 2**20, 20_000
_MAX_FILL_SECONDS = 20
_DOUBLE = "64-true"


@dataclass(kw_only=True)
class Finding:
    """`gain` is the expected speedup, as a factor: `measured` by trying the overrides, or else estimated."""

    message: str
    module: str | None = None
    overrides: list[str] = field(default_factory=list)
    gain: float = 1.0
    measured: bool = False
    line: str | None = None
    part: str | None = None  # of the whole run, for a finding that is not about the step


@dataclass
class Suggestion:
    """Settings that the evidence suggests. A None in `changes` removes a setting that the user gave."""

    changes: Changes
    reason: str
    # The explanation to give if it turns out not to help.
    if_no_gain: str = "no measurable gain"
    module: str | None = None
    for_input: bool = False


def suggest_settings(
    evidence: Evidence, shares: dict[str, float], bottleneck: str, ran: Applied, asked: Settings
) -> list[Suggestion]:
    """`shares` holds each phase's share of the step."""
    suggested = []
    if shares["input"] > 2 * _MIN_SHARE:
        suggested += _for_input(evidence, shares["input"], ran)
    if ran.on_gpu and ran.pin_memory is False and shares["copy"] > _MIN_SHARE:
        suggested.append(
            Suggestion({"pin_memory": True}, f"Copying batches to the GPU takes {shares['copy']:.0%} of a step.")
        )
    if shares["communication"] > 2 * _MIN_SHARE:
        text = f"{shares['communication']:.0%} of a step waits on communication between ranks."
        suggested.append(Suggestion({"devices": 1}, text, "one device alone is slower still"))
    if shares["optimizer"] > _MIN_SHARE:
        suggested.append(
            Suggestion({"fused_optimizer": True}, f"The optimizer takes {shares['optimizer']:.0%} of a step.")
        )
    if bottleneck in ("overhead", "communication") and ran.batch_size:
        cost = "Python and the framework take most of" if bottleneck == "overhead" else "Gradients are sent in"
        text = f"{cost} each step. A larger batch spreads that, but changes the maths: check the accuracy."
        whole = {"micro_batch_size": None} if asked.micro_batch_size else {}
        suggested.append(Suggestion({"batch_size": 4 * ran.batch_size} | whole, text))
    if ran.accelerator == "cpu" and evidence.page_faults > _MANY_PAGE_FAULTS:
        text = f"Each step takes {evidence.page_faults:,.0f} page faults on memory that it had just freed."
        suggested.append(Suggestion({"allocator": "pooled"}, text, "page faults are cheap on this machine"))
    model_share = shares["forward"] + shares["backward"]
    if model_share > 0.3 and bottleneck != "overhead":
        suggested += _for_compute(evidence, model_share, ran, asked)
    if model_share > 0.3:
        # Each of these finds its own waste, or says at once that there is none.
        text = f"The model takes {model_share:.0%} of a step."
        wasted: list[Changes] = [{"trim_padding": True}, {"cache_frozen": True}, {"lazy_logits": True}]
        if not ran.on_gpu:
            layout = {} if ran.channels_last else {"channels_last": True}
            wasted += [{"matmul": "onednn"}, *[layout | {"convolution": "winograd"}] * evidence.has_convolutions]
        suggested += [Suggestion(changes, text) for changes in wasted]
    return [suggestion for suggestion in suggested if ran.differs_in(suggestion.changes)]


def _for_input(evidence: Evidence, share: float, ran: Applied) -> list[Suggestion]:
    text = (
        f"{share:.0%} of a step waits for data: the loader alone needs {evidence.loader_ms:.3g} ms, "
        f"and a step on a replayed batch {evidence.replayed_ms:.3g} ms."
    )
    cores_per_rank = max(1, machine.cores() // ran.devices)
    counts = [min(cores_per_rank, 16)]
    if evidence.loader_waits:  # a worker that waits needs no core
        counts.append(min(4 * cores_per_rank, 32))
    full = f"loading and training already fill the {machine.cores()} cores"
    suggested = [
        Suggestion({"workers": count}, text, full, for_input=True) for count in counts if count > (ran.workers or 0)
    ]
    if ran.accelerator == "cpu" and ran.threads > 1 and not evidence.loader_waits and not evidence.decodes_files:
        shared = {"workers": ran.workers or counts[0], "threads": ran.threads // 2}
        suggested.append(
            Suggestion(shared, f"{text} Workers and compute threads compete for the cores.", for_input=True)
        )
    fused = {"transforms": "fused"} if evidence.fuses and ran.transforms != "fused" else {}
    with_fused = evidence.pipeline is None or evidence.pipeline.caches_if_fused
    may_cache = not evidence.in_memory and not evidence.why_not_cached and (with_fused or ran.transforms != "fused")
    if ran.cache == "none" and may_cache and evidence.fill_seconds <= _MAX_FILL_SECONDS:
        cached = (fused if with_fused else {}) | {"cache": "disk"}
        suggested.insert(0 if fused else len(suggested), Suggestion(cached, text, for_input=True))
    if fused:
        suggested.insert(0, Suggestion(fused, text, for_input=True))
    if evidence.suits_dali and evidence.has_dali:
        suggested.append(Suggestion({"loader": "torch" if ran.loader == "dali" else "dali"}, text, for_input=True))
    return suggested


def _for_compute(evidence: Evidence, share: float, ran: Applied, asked: Settings) -> list[Suggestion]:
    top = next((cost.name for cost in evidence.modules if cost.name != OUTSIDE_THE_MODEL), None)
    text = f"The model takes {share:.0%} of a step" + (f", most of all {top}." if top else ".")
    suggested = []
    if evidence.has_convolutions and not evidence.channels_last_breaks:
        why = "these convolutions gain nothing from it"
        if lost := _lost(evidence.layouts_if_channels_last):
            why = f"{lost[0].module} goes back to {lost[0].returns}"
        suggested.append(Suggestion({"channels_last": True}, f"{text} Its convolutions run in NCHW.", why, top))
    is_single, has_half = ran.precision in ("fp32", "tf32"), evidence.best_precision != "fp32"
    if ran.precision == _DOUBLE or (is_single and has_half):
        lower = {"precision": evidence.best_precision}
        suggested.append(Suggestion(lower, f"{text} Check the accuracy in lower precision.", module=top))
    elif not is_single and not has_half:
        suggested.append(Suggestion({"precision": "fp32"}, f"{text} This device emulates {ran.precision}.", module=top))
    if ran.on_gpu and "cuDNN" in evidence.backends:
        suggested.append(Suggestion({"cudnn_benchmark": True}, text, "cuDNN's first choice was already its best", top))
    if ran.checkpointing != "none":
        suggested.append(
            Suggestion({"checkpointing": "none"}, "Checkpointing runs the forward pass twice, to save memory.")
        )
    if asked.micro_batch_size:
        suggested.append(Suggestion({"micro_batch_size": None}, "Micro-batches trade speed for memory."))
    if asked.attention == "math":
        suggested.append(Suggestion({"attention": "auto"}, "Attention runs on the unfused kernel."))
    cores_per_rank = max(1, machine.cores() // ran.devices)
    if ran.accelerator == "cpu" and ran.threads != cores_per_rank and asked.threads:
        crowding = f"{text} It has {ran.threads} threads on {machine.cores()} cores."
        suggested.append(Suggestion({"threads": None}, crowding, module=top))
    return suggested


def untried_advice(bottleneck: str, ran: Applied) -> list[Finding]:
    """Compiling takes too long to try within a diagnosis."""
    if bottleneck != "overhead" or not ran.on_gpu or ran.compile in ("reduce-overhead", "max-autotune"):
        return []
    text = "The GPU waits for Python to launch its kernels, and CUDA graphs launch them all at once. `tune` tries them."
    return [Finding(message=text, overrides=["compile=reduce-overhead"])]


def not_tried(evidence: Evidence, result: Result) -> dict[str, str]:
    ran, reasons = result.ran, dict(result.no_effect)
    if evidence.best_precision == "fp32" and ran.accelerator == "cpu" and ran.precision != "bf16":
        reasons["precision=bf16"] = "this CPU has no bf16 instructions"
    if evidence.channels_last_breaks:
        reasons["channels_last=true"] = evidence.channels_last_breaks
    if evidence.pipeline and evidence.loader_ms > 2 * _MIN_SHARE * evidence.replayed_ms:
        if evidence.pipeline.why_not_fused:
            reasons["transforms=fused"] = evidence.pipeline.why_not_fused
        if evidence.why_not_cached:
            reasons["cache=disk"] = evidence.why_not_cached
        elif ran.cache == "none" and not evidence.in_memory and evidence.fill_seconds > _MAX_FILL_SECONDS:
            reasons["cache=disk"] = f"not tried, as filling it takes about {evidence.fill_seconds:,.0f} s"
    if ran.compile == "none":
        reasons["compile=default"] = "not tried, as compiling takes minutes; `trainperf tune` tries it"
    return reasons


def _lost(layouts: list[LayerLayout]) -> list[LayerLayout]:
    """Losing the layout matters only if a convolution is still to come."""
    return [row for i, row in enumerate(layouts) if row.lost and any(later.convolution for later in layouts[i + 1 :])]


def short_line(line: str | None) -> str | None:
    return line and line.removeprefix(os.getcwd() + os.sep)


def faults_in_code(
    evidence: Evidence, shares: dict[str, float], result: Result, run: WholeRun | None = None
) -> list[Finding]:
    """Problems that no setting can fix. Each gain is an upper bound: that of removing the cost entirely."""
    faults = _layout_faults(evidence, shares, result.ran) + _leaks(evidence, run)
    if result.ran.on_gpu:
        for line, count in evidence.syncs.items():
            text = f"{short_line(line)} waits for the GPU {count} times in each step. Keep the value as a tensor."
            faults.append(Finding(message=text, line=short_line(line)))
        for line in evidence.progress_bar_lines:
            text = f"{short_line(line)} logs with prog_bar=True, so each step waits for the GPU. Add on_step=False."
            faults.append(Finding(message=text, line=short_line(line)))
    return faults


def _layout_faults(evidence: Evidence, shares: dict[str, float], ran: Applied) -> list[Finding]:
    busy = shares["forward"] + shares["backward"] + shares["optimizer"]
    copies = {copy.module: copy for copy in evidence.copies}

    def share_of(module: str) -> float:
        return min(0.9, busy * copies[module].ms / evidence.operator_ms) if module in copies else 0

    lost = {row.module: row for row in _lost(evidence.layouts + evidence.layouts_if_channels_last)}
    costly = [copy for name, copy in copies.items() if name not in lost and share_of(name) > _MIN_SHARE]
    # A copy with no line is made inside a kernel, often as the backward pass of a fault that is named elsewhere.
    # If there is such a fault, the copy is charged to it and not reported by itself.
    has_named_fault = bool(lost) or any(copy.line for copy in costly)
    unnamed_share = sum(share_of(copy.module) for copy in costly if not copy.line)
    faults = []
    for name, row in lost.items():
        gain = 1 / (1 - min(0.9, share_of(name) + unnamed_share / len(lost)))
        if not ran.channels_last and evidence.bandwidth:
            # The profile ran without channels-last, so estimate the copies: two in each pass, each of which reads
            # and writes at about half the rate of a contiguous copy.
            ms = 1000 * evidence.passes(ran.ranks) * 16 * row.bytes / evidence.bandwidth
            gain = max(gain, 1 / (1 - min(0.9, ms / sum(evidence.phases.values()))))
        if gain < _MIN_GAIN:
            continue
        when = "" if ran.channels_last else "With channels_last=true, "
        text = f"{when}{name} ({row.type}) drops channels-last: it takes NHWC and returns {row.returns}, "
        text += f"so {row.bytes / 2**20:.3g} MB are reordered there and again at the next convolution. Replace it."
        line = short_line(copies[name].line) if name in copies else None
        faults.append(Finding(message=text, module=name, gain=gain, line=line))
    for copy in costly:
        if copy.line or not has_named_fault:
            line = short_line(copy.line)
            place = f" at {line}" if line else ""
            text = f"{copy.module} makes a hidden copy of a transposed or sliced tensor{place}: "
            text += f"{copy.mb:.3g} MB and {copy.ms:.3g} ms a step, backward pass included."
            faults.append(Finding(message=text, module=copy.module, gain=1 / (1 - share_of(copy.module)), line=line))
    return faults


def _leaks(evidence: Evidence, run: WholeRun | None) -> list[Finding]:
    """Memory that the ends of the survey's epochs did not free. The heap also grows by itself, so a list or a dict must
    have grown with it, or else every replayed step."""
    if not run or run.kept_bytes < _LEAK or not (run.kept_containers or evidence.growth > run.kept_bytes / 2):
        return []
    growth = evidence.growth if evidence.growth > run.kept_bytes / 2 else run.kept_bytes
    steps = run.counts.steps if run.counts.is_known else _USUAL_STEPS
    if growth * steps < _HARMFUL_LEAK:
        return []
    text = f"Memory grows by {growth / 2**20:.3g} MB with every step, which is a leak: "
    text += f"{growth * steps / 2**30:,.1f} GB after {steps:,} steps."
    if holder := next(iter(run.kept_containers), None):
        text += f" {holder} gets longer each step: keep plain numbers in it, or clear it."
    return [Finding(message=text, module=holder)]
