"""Throughput and memory of a plain PyTorch loop."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch

from trainperf.measure.batches import count_samples
from trainperf.measure.clock import StepClock, compilations
from trainperf.measure.memory import MB, device_peak, host_bytes
from trainperf.records import metrics

Batch = TypeVar("Batch")


class Meter:
    """Times a loop over `watch(loader)`, one batch to a step, for this process.

    The first `warmup` steps, and any that compiles, are reported apart. Time between two loops, such as
    validation, is left out. `count` gives a batch's samples where they cannot be told from the loader or its shape.
    """

    def __init__(self, warmup: int = 3, count: Callable[[Any], int] | None = None) -> None:
        self._warmup, self._count = warmup, count
        self._clock = StepClock(torch.device("cpu"))
        self._steps = 0

    def watch(self, loader: Iterable[Batch]) -> Iterator[Batch]:
        clock = self._clock
        if torch.cuda.is_initialized():
            clock.device = torch.device("cuda", torch.cuda.current_device())
        clock.resume()
        for position, batch in enumerate(loader):
            clock.batch_arrived()
            samples = self._count(batch) if self._count else count_samples(batch, loader, position)
            before = compilations()
            # A step that `break` leaves is not counted: nothing says when, or whether, it ended.
            yield batch
            self._steps += 1
            clock.batch_done(samples, True, self._steps > self._warmup and compilations() == before)

    @property
    def metrics(self) -> dict[str, float]:
        """The figures so far, under the usual names. Those of the steady state appear once there is one."""
        clock = self._clock
        clock.settle()
        figures = clock.steady.speed() | {metrics.WARMUP_S: clock.warmup.seconds, metrics.HOST_MB: host_bytes() / MB}
        if clock.device.type == "cuda":
            figures[metrics.PEAK_MB] = device_peak(clock.device) / MB
        return figures

    def __str__(self) -> str:
        return ", ".join(f"{name} {value:.4g}" for name, value in self.metrics.items())
