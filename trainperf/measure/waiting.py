"""Measure how long this thread waits for disks, networks and sleeps, which go on while its process is frozen."""

import contextlib
import os
import threading
import time
from pathlib import Path

from trainperf._utils import pauses

_LOOK_SECONDS = 0.01
# OpenMP's threads spin this long before they sleep, and so hide a wait from a look at the whole process.
_SPIN_SECONDS = 0.006


def queued_seconds(task: int | str) -> float:
    """How long a thread, or a process's first, has been ready to run and without a core."""
    with contextlib.suppress(OSError):
        return int(Path(f"/proc/{task}/schedstat").read_text().split()[1]) / 1e9
    return 0.0


def _busy_seconds() -> float:
    """This thread's time on a core or in the queue for one."""
    return time.thread_time() + queued_seconds("thread-self")


def _another_thread_runs() -> bool:
    with contextlib.suppress(OSError):
        others = (task for task in os.listdir("/proc/self/task") if int(task) != threading.get_native_id())
        return any(Path(f"/proc/self/task/{task}/stat").read_text().rpartition(") ")[2][0] == "R" for task in others)
    return False


class Waiting:
    """A thread also waits for those that compute with it, which is harmless. Looking at them all tells which."""

    def __init__(self) -> None:
        self.start, self._busy = pauses.clock(), _busy_seconds()
        self._idle: list[bool] = []
        self._stopped = threading.Event()
        threading.Thread(target=self._look, daemon=True).start()

    def _look(self) -> None:
        while not self._stopped.wait(_LOOK_SECONDS):
            self._idle.append(not _another_thread_runs())

    def stop(self, steps: int) -> tuple[float, float]:
        """The share of the time that it waited, and the longest that one wait may have been."""
        self._stopped.set()
        seconds = pauses.clock() - self.start
        waited = max(0, seconds - (_busy_seconds() - self._busy))
        idle = seconds * (sum(self._idle) + 1) / (len(self._idle) + 1)
        return waited / seconds, min(waited / steps, idle / steps + _SPIN_SECONDS)
