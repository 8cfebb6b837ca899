"""Notice other processes' use of the CPUs and the GPUs, and measure again when they have let go."""

import contextlib
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import psutil

from trainperf._utils import machine, nvml, pauses

T = TypeVar("T")
# Others' share of our cores, or of a GPU, from which a measurement is spoiled.
_BUSY = 0.12
# The kernel counts in ticks of 10 ms.
_SLACK_SECONDS = 0.04
_LOOK_SECONDS = 0.2
# A machine that is not quiet within this time is taken to be busy for good.
_LONGEST_WAIT_SECONDS = 10
_MOST_TRIES = 3
# NVML averages over up to a second, so our own last kernels count for that long.
_GPU_SETTLE_SECONDS = 1


@dataclass
class LoadWatch:
    """Unless it `is_patient`, it only takes note."""

    own_processes: Callable[[], list[int]]
    seconds_left: Callable[[], float]
    is_patient: bool = False
    gpus: list[nvml.Gpu] = field(default_factory=list)  # those that the trials use
    spoiled: int = 0  # the measurements that had to stand although others were busy
    _was_busy: bool = False
    _too_long: float = math.inf  # a measurement of this length has found no gap between the others' bursts

    def watch(self, is_patient: bool) -> None:
        """Begin anew."""
        self.is_patient, self.spoiled, self._too_long = is_patient, 0, math.inf

    def when_quiet(self, measure: Callable[[], T], repeats: bool = True) -> T:
        """Call `measure`, and if it `repeats`, again while others disturb it. Returns what the last call did."""
        for tries in range(1, _MOST_TRIES + 1):
            if self._was_busy:
                self._wait()
            began, before = pauses.clock(), self._others_seconds()
            result = measure()
            seconds = pauses.clock() - began
            self._was_busy = _is_busy(self._others_seconds() - before, seconds)
            if not (self._was_busy and repeats and self.is_patient) or seconds > min(
                self._too_long, self.seconds_left() / 4
            ):
                break
            if tries == _MOST_TRIES:
                self._too_long = 0.8 * seconds
        self.spoiled += self._was_busy
        return result

    def wait_for_gpus(self) -> None:
        """Call it while none of our trials computes. A GPU does not say whose kernels keep it busy."""
        deadline = pauses.clock() + _GPU_SETTLE_SECONDS + self._longest_wait()
        while any(nvml.busy_share(gpu) > _BUSY for gpu in self.gpus):
            if pauses.clock() > deadline:
                self.spoiled += 1
                return
            time.sleep(_LOOK_SECONDS)

    def _wait(self) -> None:
        deadline = pauses.clock() + (longest := self._longest_wait())
        while pauses.clock() < deadline:
            before = self._others_seconds()
            time.sleep(_LOOK_SECONDS)
            if not _is_busy(self._others_seconds() - before, _LOOK_SECONDS):
                return
        self.is_patient &= longest < _LONGEST_WAIT_SECONDS

    def _longest_wait(self) -> float:
        return min(_LONGEST_WAIT_SECONDS, self.seconds_left() / 3) if self.is_patient else 0

    def _others_seconds(self) -> float:
        """The time so far on the CPUs that we may use, less that of this process and of its trials."""
        times = psutil.cpu_times(percpu=True)
        usable = (times[cpu] for cpu in os.sched_getaffinity(0) if cpu < len(times))
        seconds = sum(each.user + each.nice + each.system for each in usable) - sum(os.times()[:4])
        for pid in self.own_processes():
            with contextlib.suppress(psutil.Error):
                root = psutil.Process(pid)
                seconds -= sum(map(_cpu_seconds, (root, *root.children(recursive=True))))
        return seconds


def _cpu_seconds(process: psutil.Process) -> float:
    """With that of its children that have ended."""
    with contextlib.suppress(psutil.Error):
        return sum(process.cpu_times()[:4])
    return 0.0


def _is_busy(others_seconds: float, seconds: float) -> bool:
    """Under a container's quota, others may use all the cores that are left over."""
    cores = machine.cores()
    spare = len(os.sched_getaffinity(0)) - cores
    return others_seconds - _SLACK_SECONDS > (spare + _BUSY * cores) * seconds
