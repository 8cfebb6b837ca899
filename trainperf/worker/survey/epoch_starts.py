"""What an epoch's first step costs beyond any other: the wait for new workers, and the pages copied after a fork."""

import os
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

from trainperf._utils import pauses


@dataclass(frozen=True)
class StepTime:
    wait: float  # for its first batch
    seconds: float  # from then on
    kernel_seconds: float  # the process's system time within those


class StepTimer:
    """On the host's clock, where waits and page faults happen."""

    def __init__(self) -> None:
        self._began = pauses.clock()
        self._arrival: tuple[float, float] | None = None

    def restart(self) -> None:
        self._began = pauses.clock()

    def batch_arrived(self) -> None:
        self._arrival = self._arrival or (pauses.clock(), os.times().system)

    def end_step(self) -> StepTime:
        now, kernel = pauses.clock(), os.times().system
        arrived, kernel_before = self._arrival or (self._began, kernel)
        step = StepTime(wait=arrived - self._began, seconds=now - arrived, kernel_seconds=kernel - kernel_before)
        self._began, self._arrival = now, None
        return step


@dataclass
class EpochStarts:
    """The steps after the warm-up."""

    first: list[StepTime] = field(default_factory=list)  # of an epoch
    later: list[StepTime] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return self._excess(lambda step: step.wait) + self.fork_seconds

    @property
    def fork_seconds(self) -> float:
        """A step may also be longer because its batch is, as with text. Copying pages is the kernel's work."""
        return min(self._excess(lambda step: step.seconds), self._excess(lambda step: step.kernel_seconds))

    def _excess(self, part: Callable[[StepTime], float]) -> float:
        if not (self.first and self.later):
            return 0
        return max(0, statistics.median(map(part, self.first)) - statistics.fmean(map(part, self.later)))
