"""Log each step of a run that is timed from outside, and tell the supervisor once its warm-up is over."""

import math

import torch

from trainperf._utils import pauses
from trainperf.measure.clock import compilations
from trainperf.measure.completion import QueueTicker, ticker_for
from trainperf.measure.waiting import Waiting
from trainperf.records.step_log import LONG_TURN_SECONDS, ask_to_drain, read_steps
from trainperf.techniques.compile import stop_compiling
from trainperf.worker.context import Worker

_WARMUP_SECONDS, _DRAIN_SECONDS = 0.2, 1.0
# A first step that takes this long is all the warm-up: no library needs so long to set itself up.
_SLOW_STEP_SECONDS = 2.0
# The most that a run may gain, as a share of a turn, from waits that go on while it is frozen.
_TOLERATED_GAIN = 0.005
# Workers that together deliver a batch within this share of a step cannot be what limits it.
_LOADER_SHARE = 0.5


class StepReporter:
    # From the start of the loader to its first batch: no less than one of its workers needs for a batch.
    first_batch_seconds = math.inf

    def __init__(self, worker: Worker, device: torch.device, in_flight: int = 0, workers: int = 0) -> None:
        """Create it as the first step begins."""
        self.log, self.folder, self.ticker = worker.log, worker.folder, ticker_for(worker.folder, device)
        self.device, self.in_flight, self.workers = device, in_flight, max(1, workers)
        self.ready, self.is_first, self.compilations, self.steps = False, True, compilations(), 0
        # A training that ran out may have been begun again, in the middle of the race.
        earlier = read_steps(worker.folder)
        self.samples, self.warmup_seconds = (earlier[-1].samples, 0.0) if earlier else (0.0, _WARMUP_SECONDS)
        self.waiting = Waiting()

    def done(self, samples: int) -> None:
        """`samples` are those of the step, or 0 if it must not be timed."""
        self.samples += samples if self.ready else 0
        self.ticker.tick(self.samples)
        if self.ready:
            return
        queues = isinstance(self.ticker, QueueTicker)
        if queues:  # the warm-up is judged by the host's clock
            torch.cuda.synchronize(self.device)
        is_slow = self.device.type == "cpu" and pauses.clock() - self.waiting.start > _SLOW_STEP_SECONDS
        if (self.is_first and not is_slow) or compilations() != self.compilations:
            self.waiting.stop(1)
            self.is_first, self.compilations, self.steps, self.waiting = False, compilations(), 0, Waiting()
            return
        self.steps += 1
        seconds = pauses.clock() - self.waiting.start
        if seconds < self.warmup_seconds or (self.steps <= self.in_flight + 1 and seconds < _DRAIN_SECONDS):
            return
        share, length = self.waiting.stop(self.steps)
        if self.first_batch_seconds / self.workers < _LOADER_SHARE * seconds / self.steps:
            self.in_flight, self.workers = 0, 1  # their queue is always full, frozen or not
        # A freeze that falls in a wait hides half of that wait on average. `turn` is the length in seconds for which
        # one such gain in each turn comes to the tolerated share.
        turn = share * (self.workers * length / 2) / _TOLERATED_GAIN
        settle = self.in_flight + 1
        settling = max(LONG_TURN_SECONDS, (settle + 1 + self.workers) * seconds / self.steps)
        settles = turn > settling or queues or self.device.type != "cpu"
        self.ready = True
        stop_compiling()
        if queues:
            ask_to_drain(self.folder)  # at the next step, which the supervisor waits for
        timing = {"settle": settle, "stride": self.workers, "queues": queues} if settles else {"turn": turn}
        self.log.write(ready=timing)
