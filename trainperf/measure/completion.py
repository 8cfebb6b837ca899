"""Log the time at which the device finishes each step, which on a GPU is long after the host has queued it."""

import time
from collections import deque
from pathlib import Path

import torch

from trainperf._utils import pauses
from trainperf.measure import clock
from trainperf.records import step_log

# The host may run this far ahead of the device, or by two steps. A turn ends only when all of that is done.
_AHEAD_SECONDS = 1.0
_LEAST_AHEAD = 2


class QueueTicker:
    """Events give the times, so the host need not wait for a step in order to time it."""

    # The latest event that has passed, and when it did by the host's clock.
    _last_mark: clock.DeviceMark
    _last_time: float

    def __init__(self, folder: Path, device: torch.device) -> None:
        self._folder, self._device, self._ticker = folder, device, step_log.StepLogWriter(folder)
        self._queued: deque[tuple[clock.DeviceMark, float]] = deque()
        self._step_seconds = _AHEAD_SECONDS
        self._set_clocks()

    def tick(self, samples: float) -> None:
        self._queued.append((clock.DeviceMark(clock.queue_event(self._device)), samples))
        if step_log.is_asked_to_drain(self._folder):
            self._drain()
            return
        most = max(_LEAST_AHEAD, _AHEAD_SECONDS / self._step_seconds)
        while self._queued and (len(self._queued) > most or self._queued[0][0].event.query()):
            self._tick_oldest()

    def _tick_oldest(self) -> None:
        mark, samples = self._queued.popleft()
        mark.event.synchronize()
        # From event to event: CUDA gives the difference in single precision.
        seconds = self._last_mark.seconds_until(mark)
        self._last_mark, self._last_time = mark, self._last_time + seconds
        self._step_seconds = max(seconds, 1e-6)
        self._ticker.tick(samples, self._last_time)

    def _drain(self) -> None:
        while self._queued:
            self._tick_oldest()
        torch.cuda.synchronize(self._device)  # the streams of loaders and collectives too
        step_log.report_drained(self._folder)
        while step_log.is_drained(self._folder):
            time.sleep(0.001)
        self._set_clocks()

    def _set_clocks(self) -> None:
        """On an idle device an event passes at once, which ties the device's timeline to the host's clock."""
        torch.cuda.synchronize(self._device)
        self._last_time, self._last_mark = pauses.clock(), clock.DeviceMark(clock.queue_event(self._device))


def ticker_for(folder: Path, device: torch.device) -> step_log.StepLogWriter | QueueTicker:
    return QueueTicker(folder, device) if clock.has_queue(device) else step_log.StepLogWriter(folder)
