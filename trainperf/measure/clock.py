"""Add up step times in the steady state, without making a GPU wait."""

from collections import deque
from dataclasses import dataclass, field

import torch

from trainperf._utils import pauses
from trainperf._utils.torch_internals import dynamo_counters
from trainperf.records import metrics


@dataclass
class DeviceMark:
    """A point on a GPU's timeline, which goes on while the command is suspended."""

    event: torch.cuda.Event
    paused: float = field(default_factory=pauses.seconds)

    def seconds_until(self, later: "DeviceMark") -> float:
        return max(0.0, self.event.elapsed_time(later.event) / 1000 - (later.paused - self.paused))


Mark = float | DeviceMark


@dataclass
class Totals:
    seconds: float = 0.0
    waited: float = 0.0
    samples: int = 0
    steps: int = 0

    def speed(self) -> dict[str, float]:
        if not self.steps or not self.seconds:
            return {}
        speed = {metrics.STEP_MS: 1000 * self.seconds / self.steps, metrics.DATA_WAIT: self.waited / self.seconds}
        if self.samples:
            speed[metrics.SAMPLES_PER_S] = self.samples / self.seconds
        return speed


@dataclass
class StepClock:
    """Each batch runs from the end of the one before, so loading is included. Time in a pause is not.

    On CUDA the marks are events on the device's own timeline, read once they have passed. A wait for data then
    counts only if it left the device idle.
    """

    device: torch.device
    steady: Totals = field(default_factory=Totals)
    warmup: Totals = field(default_factory=Totals)
    _last: Mark | None = None
    _arrived: Mark | None = None
    _open: deque[tuple[Mark, Mark, Mark, int, bool, bool]] = field(default_factory=deque)
    _step: Totals = field(default_factory=Totals)

    def resume(self) -> None:
        self._last = mark(self.device)

    def batch_arrived(self) -> None:
        self._arrived = mark(self.device)

    def batch_done(self, samples: int, ends_step: bool, steady: bool) -> None:
        """`steady` is read from the batch that ends the step."""
        now = mark(self.device)
        arrived = self._arrived or now
        self._open.append((self._last or arrived, arrived, now, samples, ends_step, steady))
        self._last, self._arrived = now, None
        self.settle(wait=False)

    def settle(self, wait: bool = True) -> None:
        while self._open:
            start, arrived, end, samples, ends_step, steady = self._open[0]
            if not isinstance(end, float):
                if not wait and not end.event.query():
                    return
                end.event.synchronize()
            self._open.popleft()
            step = self._step
            step.seconds += between(start, end)
            step.waited += between(start, arrived)
            step.samples += samples
            if ends_step:
                totals, self._step = self.steady if steady else self.warmup, Totals()
                totals.seconds += step.seconds
                totals.waited += step.waited
                totals.samples += step.samples
                totals.steps += 1


def mark(device: torch.device) -> Mark:
    """The moment at which the device has done all that it has been given."""
    if has_queue(device):
        return DeviceMark(queue_event(device))
    if device.type == "mps":  # its events cannot be polled
        torch.mps.synchronize()
    return pauses.clock()


def has_queue(device: torch.device) -> bool:
    """Whether the host only queues the device's work, and events tell when it is done."""
    return device.type == "cuda"


def queue_event(device: torch.device) -> torch.cuda.Event:
    """It passes when the device has done all that is queued now."""
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(device))
    return event


def between(start: Mark, end: Mark) -> float:
    if isinstance(start, float) and isinstance(end, float):
        return end - start
    return start.seconds_until(end)  # type: ignore[union-attr,arg-type]


def compilations() -> int:
    """A number that grows whenever torch.compile does work."""
    counters = dynamo_counters()
    return counters["frames"]["total"] if "frames" in counters else 0
