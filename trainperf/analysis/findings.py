"""From the evidence of a diagnosis to the settings worth trying, and to the faults in the model's own code."""

import os
from dataclasses import dataclass, field
from typing import Any

from trainperf import machine
from trainperf.trial import Result

# A phase or a copy that takes less of a step than this is not worth a finding.
_SHARE = 0.05
_MANY_FAULTS = 500
_TENSOR_LEAK, _HOST_LEAK, _HOST_LEAK_TOTAL = 1024, 2**16, 4 * 2**20


@dataclass(kw_only=True)
class Finding:
    """`gain` is the expected speedup, as a factor: `measured` by trying the overrides, or else estimated."""

    message: str
    module: str | None = None
    overrides: list[str] = field(default_factory=list)
    gain: float = 1.0
    measured: bool = False
    line: str | None = None


@dataclass
class Idea:
    changes: dict[str, Any]
    evidence: str
    # Why it would come to nothing, if it does.
    otherwise: str = "no measurable gain"
    module: str | None = None


def ideas(evidence: dict[str, Any], shares: dict[str, float], bottleneck: str, result: Result) -> list[Idea]:
    applied, cores = result.applied, machine.cores()
    on_cpu, found = applied["accelerator"] == "cpu", []
    if shares["input"] > 2 * _SHARE:
        text = (
            f"{shares['input']:.0%} of a step waits for data: the loader alone needs {evidence['loader_ms']:.3g} ms, "
            f"and a step on a replayed batch {evidence['replayed_ms']:.3g} ms."
        )
        on_node = max(1, cores // applied["devices"])
        idle = evidence["loader_cpu"] < 0.5
        # Workers that wait on a disk or a network need no core of their own.
        for workers in (min(on_node, 16), min(4 * on_node, 32))[: 1 + idle]:
            if workers > (applied["workers"] or 0):
                found.append(Idea({"workers": workers}, text, f"loading and training already fill the {cores} cores"))
        if on_cpu and not idle and applied["threads"] > 1 and not evidence["decodes_files"]:
            shared = {"workers": applied["workers"] or min(on_node, 16), "threads": max(1, applied["threads"] // 2)}
            found.append(Idea(shared, f"{text} Workers and compute threads compete for the cores."))
        found += [Idea({"cache": "disk"}, text)] * (applied["cache"] == "none")
        found += [Idea({"loader": "dali"}, text)] * (evidence["decodes_files"] and "dali" in machine.versions())
    if shares["communication"] > 2 * _SHARE:
        text = f"{shares['communication']:.0%} of a step waits on communication between ranks."
        found.append(Idea({"devices": 1}, text, "one device alone is slower still"))
    if shares["optimizer"] > _SHARE and not applied["fused_optimizer"]:
        found.append(Idea({"fused_optimizer": True}, f"The optimizer takes {shares['optimizer']:.0%} of a step."))
    if bottleneck in ("overhead", "communication") and applied["batch_size"]:
        cost = "Python and the framework take most of" if bottleneck == "overhead" else "Gradients are sent in"
        text = f"{cost} each step. A larger batch spreads that, but changes the maths: check the accuracy."
        found.append(Idea({"batch_size": 4 * applied["batch_size"], "micro_batch_size": None}, text))
    if on_cpu and evidence["page_faults"] > _MANY_FAULTS and applied["allocator"] == "default":
        text = f"Each step takes {evidence['page_faults']:,.0f} page faults on memory that it had just freed."
        found.append(Idea({"allocator": "pooled"}, text, "page faults are cheap on this machine"))
    if shares["forward"] + shares["backward"] > 0.3 and bottleneck != "overhead":
        found += _for_compute(evidence, shares["forward"] + shares["backward"], result)
    return [idea for idea in found if any(applied[key] != value for key, value in idea.changes.items())]


def _for_compute(evidence: dict[str, Any], share: float, result: Result) -> list[Idea]:
    applied, top = result.applied, evidence["modules"][0]
    text = f"The model takes {share:.0%} of a step, most of all {top['name']}."
    found = []
    if evidence["layouts_if_channels_last"]:
        lost = _lost(evidence["layouts_if_channels_last"])
        why = (
            f"{lost[0]['module']} goes back to {lost[0]['out']}" if lost else "these convolutions gain nothing from it"
        )
        found.append(Idea({"channels_last": True}, f"{text} Its convolutions run in NCHW.", why))
    if applied["precision"] in ("fp32", "tf32") and evidence["best_precision"] != "fp32":
        found.append(Idea({"precision": evidence["best_precision"]}, f"{text} Check the accuracy in lower precision."))
    if applied["precision"] in ("bf16", "fp16") and evidence["best_precision"] == "fp32":
        found.append(Idea({"precision": "fp32"}, f"{text} This device emulates {applied['precision']}."))
    if applied["accelerator"] == "cuda" and "cuDNN" in evidence["backends"]:
        found.append(Idea({"cudnn_benchmark": True}, text, "cuDNN's first choice was already its best"))
    if applied["checkpointing"] != "none":
        found.append(Idea({"checkpointing": "none"}, "Checkpointing runs the forward pass twice, to save memory."))
    if result.settings["micro_batch_size"]:
        found.append(Idea({"micro_batch_size": None}, "Micro-batches trade speed for memory."))
    if result.settings["attention"] == "math":
        found.append(Idea({"attention": "auto"}, "Attention runs on the unfused kernel."))
    if (
        result.settings["threads"]
        and applied["accelerator"] == "cpu"
        and applied["threads"] * applied["devices"] != machine.cores()
    ):
        found.append(Idea({"threads": None}, f"{text} It has {applied['threads']} threads on {machine.cores()} cores."))
    for idea in found:
        idea.module = top["name"] if idea.evidence.startswith(text) else None
    return found


def not_tried(evidence: dict[str, Any], result: Result) -> dict[str, str]:
    found = dict(result.no_effect)
    if evidence["best_precision"] == "fp32" and result.applied["accelerator"] == "cpu":
        found["precision=bf16"] = "this CPU has no bf16 instructions"
    if evidence["channels_last_breaks"]:
        found["channels_last=true"] = evidence["channels_last_breaks"]
    if result.applied["compile"] == "none":
        found["compile=default"] = "not tried, as compiling takes minutes; `trainperf tune` tries it"
    return found


def _lost(layouts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Losing the layout matters only if a convolution is still to come."""
    return [
        row for i, row in enumerate(layouts) if row["lost"] and any(later["convolution"] for later in layouts[i + 1 :])
    ]


def _short(line: str | None) -> str | None:
    return line and line.removeprefix(os.getcwd() + os.sep)


def faults_in_code(evidence: dict[str, Any], shares: dict[str, float], result: Result) -> list[Finding]:
    """What no override can mend. The gain is that of taking the cost away, which a fix may not reach."""
    found, busy = [], shares["forward"] + shares["backward"] + shares["optimizer"]
    copies = {copy["module"]: copy for copy in evidence["copies"]}

    def share_of(module: str) -> float:
        return min(0.9, busy * copies[module]["ms"] / evidence["operator_ms"]) if module in copies else 0

    lost = {row["module"]: row for row in _lost(evidence["layouts"] + evidence["layouts_if_channels_last"])}
    costly = {name: copy for name, copy in copies.items() if name not in lost and share_of(name) > _SHARE}
    # A copy inside a kernel is often only the echo, in the backward pass, of a fault that has a name or a line.
    explained = bool(lost) or any(copy["line"] for copy in costly.values())
    echoes = sum(share_of(name) for name, copy in costly.items() if not copy["line"])
    for name, row in lost.items():
        gain = 1 / (1 - min(0.9, share_of(name) + echoes / len(lost)))
        when = "" if result.applied["channels_last"] else "With channels_last=true, "
        text = f"{when}{name} ({row['type']}) drops channels-last: it takes NHWC and returns {row['out']}, "
        text += f"so {row['bytes'] / 2**20:.3g} MB are reordered there and again at the next convolution. Replace it."
        found.append(Finding(message=text, module=name, gain=gain, line=_short(copies.get(name, {}).get("line"))))
    for name, copy in costly.items():
        if copy["line"] or not explained:
            line = _short(copy["line"])
            text = f"{name} makes a hidden copy of a transposed or sliced tensor{f' at {line}' if line else ''}: "
            text += f"{copy['mb']:.3g} MB and {copy['ms']:.3g} ms a step, backward pass included."
            found.append(Finding(message=text, module=name, gain=1 / (1 - share_of(name)), line=line))
    host = evidence["host_growth"]
    host = host if host > _HOST_LEAK and host * evidence["steps"] > _HOST_LEAK_TOTAL else 0
    if growth := evidence["tensor_growth"] if evidence["tensor_growth"] > _TENSOR_LEAK else host:
        holder = next(iter(evidence["growing"]), None)
        text = f"Memory grows by {growth / 2**20:.3g} MB with every step, which is a leak. "
        text += f"{holder} gets longer each step: keep plain numbers in it, or clear it." if holder else ""
        found.append(Finding(message=text.strip(), module=holder))
    if result.applied["accelerator"] == "cuda":
        for line, count in evidence["syncs"].items():
            text = f"{_short(line)} waits for the GPU {count} times in each step. Keep the value as a tensor."
            found.append(Finding(message=text, line=_short(line)))
    if evidence["recompiles"]:
        found.append(
            Finding(message=f"It compiled {evidence['recompiles']} more times after the warm-up: shapes vary.")
        )
    return found
