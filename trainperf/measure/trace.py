"""What one profiled step shows: allocations, attention kernels and time lost to communication."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch.autograd import DeviceType, profiler

from trainperf._utils import torch_internals

Span = tuple[int, int]
_MARK = "trainperf::"
_ATTENTION = ("flash", "efficient", "cudnn", "math")


class _Blocks:
    """The blocks that were seen to be allocated, and not yet freed.

    The sizes of frees cannot just be added up. The CPU allocator remembers each address that any earlier profile
    saw, and so it reports frees of older tensors too, some with the size of a block that is long gone.
    """

    def __init__(self) -> None:
        self.sizes: dict[int, int] = {}
        self.held = 0

    def follow(self, address: int, size: int) -> None:
        self.held -= self.sizes.pop(address, 0)
        if size > 0:
            self.sizes[address] = size
            self.held += size


class StepTrace:
    """Profiling slows a step, so this belongs in the warm-up. It reads raw events: parsing them takes seconds.

    Tracing a GPU's `kernels` can slow every later step of the process: https://github.com/pytorch/pytorch/issues/144455
    """

    def __init__(self, device: torch.device, kernels: bool = False) -> None:
        # Not through `os.environ`, whose change would make a loader start its workers again.
        os.putenv("KINETO_LOG_LEVEL", os.environ.get("KINETO_LOG_LEVEL", "6"))
        self.device = device
        self.events: list[Any] = []
        self._profile = profiler.profile(
            profile_memory=device.type in ("cpu", "cuda"),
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
        return not torch_internals.profiler_is_running()

    @staticmethod
    def mark(name: str) -> None:
        with profiler.record_function(_MARK + name):
            pass

    def stop(self) -> None:
        self._profile.__exit__(None, None, None)
        assert self._profile.kineto_results is not None
        self.events = sorted(self._profile.kineto_results.events(), key=lambda event: event.start_ns())

    def allocations(self) -> tuple[int, list[tuple[str, int]]]:
        """The peak of the bytes allocated since the start, and how many of them are held at each mark."""
        blocks, peak, marks = _Blocks(), 0, []
        for event in self._timeline():
            if isinstance(event, str):
                marks.append((event, blocks.held))
            else:
                blocks.follow(*event)
                peak = max(peak, blocks.held)
        return peak, marks

    def kept_between(self, start: str, end: str) -> list[int]:
        """For each mark `start` that a mark `end` follows: the bytes allocated between the two, and still held."""
        blocks, kept = None, []
        for event in self._timeline():
            if event == start:
                blocks = _Blocks()
            elif blocks is not None and event == end:
                kept.append(blocks.held)
                blocks = None
            elif blocks is not None and not isinstance(event, str):
                blocks.follow(*event)
        return kept

    def _timeline(self) -> list[str | tuple[int, int]]:
        """In order of time: the name of each mark, and the address and size of each allocation and free."""
        allocations = torch_internals.allocation_events(self._profile.kineto_results, self.device)
        timed: list[tuple[int, Any]] = [(time, (address, size)) for time, address, size in allocations]
        timed += [(e.start_ns(), e.name().removeprefix(_MARK)) for e in self.events if e.name().startswith(_MARK)]
        return [event for _, event in sorted(timed, key=lambda pair: pair[0])]

    def attention_kernels(self) -> set[str]:
        names = {event.name() for event in self.events if event.name().startswith("aten::_scaled_dot_product")}
        return {kernel for kernel in _ATTENTION if any(kernel in name for name in names)}

    def ran_compiled_code(self) -> bool:
        return any(event.name().startswith("Torch-Compiled Region") for event in self.events)

    def communication_share(self) -> float:
        """The share of the time since the first mark in which a collective was under way and nothing was computed."""
        began = next((event.start_ns() for event in self.events if event.name().startswith(_MARK)), 0)
        on_gpu = self.device.type == "cuda"
        talking, computing = [], []
        for event in (event for event in self.events if event.start_ns() >= began):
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
