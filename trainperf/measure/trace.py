"""What one profiled step shows: allocations, attention kernels and time lost to communication."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch.autograd import DeviceType, profiler

Span = tuple[int, int]
_MARK = "trainperf::"
_ATTENTION = ("flash", "efficient", "cudnn", "math")


class StepTrace:
    """Profiling slows a step, so this belongs in the warm-up. It reads raw events: parsing them takes seconds."""

    def __init__(self, device: torch.device, kernels: bool = False) -> None:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")
        self.device = device
        self.events: list[Any] = []
        self._profile = profiler.profile(
            profile_memory=device.type == "cpu",
            use_device="cuda" if kernels and device.type == "cuda" else None,
            use_kineto=True,
        )
        older = torch.empty(1)
        self._profile.__enter__()
        # The allocator warns, once in a thousand times, that it cannot size a block from before the trace.
        with _silenced_stderr():
            del older

    @staticmethod
    def available() -> bool:
        return not torch.autograd._profiler_enabled()

    @staticmethod
    def mark(name: str) -> None:
        with profiler.record_function(_MARK + name):
            pass

    def stop(self) -> None:
        self._profile.__exit__(None, None, None)
        assert self._profile.kineto_results is not None
        self.events = sorted(self._profile.kineto_results.events(), key=lambda event: event.start_ns())

    def allocations(self) -> tuple[int, list[tuple[str, int]]]:
        """The peak of CPU bytes allocated since the start, and the bytes held at each mark."""
        held = peak = 0
        marks = []
        for event in self.events:
            if event.name() == "[memory]":
                held += event.nbytes()
                peak = max(peak, held)
            elif event.name().startswith(_MARK):
                marks.append((event.name().removeprefix(_MARK), held))
        return peak, marks

    def attention_kernels(self) -> set[str]:
        names = {event.name() for event in self.events if event.name().startswith("aten::_scaled_dot_product")}
        return {kernel for kernel in _ATTENTION if any(kernel in name for name in names)}

    def ran_compiled_code(self) -> bool:
        return any(event.name().startswith("Torch-Compiled Region") for event in self.events)

    def communication_share(self) -> float:
        """The share of the traced time in which a collective was under way and nothing was being computed."""
        on_gpu = self.device.type == "cuda"
        talking, computing = [], []
        for event in self.events:
            if on_gpu and (event.device_type() != DeviceType.CUDA or event.is_user_annotation()):
                continue
            name, span = event.name(), (event.start_ns(), event.end_ns())
            if name.startswith(("gloo:", "nccl")):
                talking.append(span)
            elif on_gpu or name.startswith("aten::"):
                computing.append(span)
        spans = talking + computing
        if not talking:
            return 0.0
        return (covered(spans) - covered(computing)) / (max(end for _, end in spans) - min(spans)[0])


@contextlib.contextmanager
def _silenced_stderr() -> Iterator[None]:
    saved = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def covered(spans: list[Span]) -> int:
    """The length of the union of the spans."""
    total = reached = 0
    for start, end in sorted(spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total
