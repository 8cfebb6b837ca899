"""Turn the profiler's events into time for each operator and module, and compare it with the machine's limits."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from trainperf.measure.audit import MODULE_SCOPE, OperatorAudit
from trainperf.records.evidence import OUTSIDE_THE_MODEL, Evidence, LayoutCopy, OperatorCost

_TOP = 12
# A call that is shorter than this spends its time on dispatch, and not on arithmetic.
_TINY_MS = 0.03
_WIDTHS = {"c10::Half": 2, "c10::BFloat16": 2, "double": 8, "long int": 8, "unsigned char": 1, "bool": 1}
_BACKENDS = {"mkldnn": "oneDNN", "cudnn": "cuDNN", "slow_conv": "torch's fallback convolution", "nnpack": "NNPACK"}


@dataclass
class Roofline:
    flops: float
    bandwidth: float

    def describe(self, name: str, ms: float, calls: int, flops: float, moved: float) -> OperatorCost:
        computing, moving = flops / self.flops, moved / self.bandwidth
        bound = "compute" if computing > moving else "bandwidth"
        if ms < _TINY_MS * calls:
            bound = "overhead"
        return OperatorCost(name=name, ms=ms, calls=calls, bound=bound, gflops=flops / 1e9, mb=moved / 2**20)


def _width(event: Any) -> int:
    name = next(iter(getattr(event, "input_dtypes", None) or ()), "")
    return _WIDTHS.get(name, 4)


def add_profile(evidence: Evidence, events: list[Any], audit: OperatorAudit, roofline: Roofline, on_gpu: bool) -> None:
    """`events` are those of one step. A backward operator is charged to the module whose forward pass caused it."""
    operators: dict[str, list[float]] = defaultdict(list)
    modules: dict[str, list[float]] = defaultdict(list)
    copies: dict[str, Counter[str]] = defaultdict(Counter)
    origins: dict[int, str] = {}

    def visit(event: Any, module: str | None, counted: bool) -> None:
        name = event.name.removeprefix("aten::")
        ms = (event.device_time_total if on_gpu else event.cpu_time_total) / 1e3
        if name.startswith(MODULE_SCOPE):
            module = name.removeprefix(MODULE_SCOPE)
        elif name.startswith("Optimizer.step#"):  # a module that steps by hand calls it within its own scope
            module = None
        elif name.startswith("autograd::engine::evaluate_function"):
            module = origins.get(event.sequence_nr)
        elif event.name.startswith("aten::") and event.sequence_nr >= 0 and module:
            origins[event.sequence_nr] = module
        if name == "clone" and module and event.input_shapes:
            copies[module].update({"us": round(1000 * ms), "bytes": _width(event) * math.prod(event.input_shapes[0])})
        if name in audit.operators and not counted:
            operators[name].append(ms)
            modules[module or OUTSIDE_THE_MODEL].append(ms)
            counted = True
        for child in event.cpu_children:
            visit(child, module, counted)

    for event in sorted((e for e in events if e.cpu_parent is None), key=lambda e: e.time_range.start):
        if event.device_type.name == "CPU":
            visit(event, None, False)

    def costliest(times: dict[str, list[float]], work: dict[str, list[int]]) -> list[OperatorCost]:
        ranked = sorted(times.items(), key=lambda item: -sum(item[1]))[:_TOP]
        return [roofline.describe(name, sum(ms), len(ms), *work.get(name, (0, 1))) for name, ms in ranked]

    names = {event.name for event in events}
    evidence.operators = costliest(operators, audit.operators)
    evidence.modules = costliest(modules, audit.modules)
    evidence.copies = [
        LayoutCopy(module=module, line=audit.copy_lines.get(module), ms=total["us"] / 1000, mb=total["bytes"] / 2**20)
        for module, total in sorted(copies.items(), key=lambda item: -item[1]["us"])[:_TOP]
    ]
    evidence.operator_ms = sum(map(sum, operators.values()))
    evidence.kernel_ms = sum(ms for times in operators.values() for ms in times if on_gpu or ms >= _TINY_MS)
    evidence.backends = [backend for word, backend in _BACKENDS.items() if any(word in name for name in names)]
