"""Cut each epoch and each validation short, and keep the time of every step and batch."""

import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from trainperf._utils import pauses
from trainperf.measure.clock import compilations
from trainperf.measure.flops import synchronize
from trainperf.measure.memory import container_sizes, held_bytes
from trainperf.measure.stopwatch import Laps, Stopwatch, seconds_by_owner
from trainperf.worker.survey.bursts import whole_bursts, workers_set_the_pace
from trainperf.worker.survey.epoch_starts import EpochStarts, StepTime, StepTimer
from trainperf.worker.survey.prediction import Epoch
from trainperf.worker.survey.validation_limits import ValidationLimits

if TYPE_CHECKING:
    from trainperf.worker.context import Worker

# By then the monitor has measured the memory.
_WARMUP_STEPS = 3
# From this length on, each step is evidence enough, and a survey makes do with four.
_SLOW_STEP_SECONDS = 0.5
# In an epoch of more steps than this, what its start costs is not worth a slow step to find out.
_SHORT_EPOCH = 50
_LEAST_TIMED = 2  # steps or batches, beyond an epoch's first
_MOST_EPOCHS, _MOST_COMPILING_EPOCHS = 30, 4
# Shares of the survey's seconds: for one epoch's steps, for one validation, and after which no epoch is begun.
_STEPS_SHARE, _VALIDATION_SHARE, _LAST_START = 0.3, 0.15, 0.55
_LONGEST_REST_SECONDS = 0.5
# A script may take a few more steps from batches that it had fetched before its epoch was cut.
_MOST_STEPS_AFTER_A_CUT = 4


class ShortEpochs:
    """Calls `finish` after about `seconds` beyond the warm-up, and stops. The ranks take each decision together.

    Where an epoch cannot be cut, a stretch of its steps stands for one.
    """

    watch: Stopwatch
    _first_step: StepTime  # of the run

    def __init__(self, worker: "Worker", seconds: float, cuts: bool, finish: Callable[[], None]) -> None:
        self.worker, self.monitor, self.seconds = worker, worker.monitor, seconds
        self._cuts, self._finish = cuts, finish
        self.seconds_before_training = 0.0
        self._began, self._step_timer = pauses.clock(), StepTimer()
        self.warmup: list[Epoch] = []
        self.timed: list[Epoch] = []
        self.starts, self.validations = EpochStarts(), ValidationLimits(worker)
        # The model's containers and the bytes held, after the warm-up and after the last epoch.
        self.held: list[tuple[dict[str, int], int]] = []
        self._epoch, self._is_warm, self._compilations = Epoch(), False, compilations()
        self._warmup_steps, self._least_timed, self._has_drained = _WARMUP_STEPS, _LEAST_TIMED, False
        self._is_limited_by_workers, self._has_slow_steps, self._cut_at = True, False, 0
        self._awaits_first_step = False  # of one more epoch, with which the survey ends
        self._first_waits: dict[int, Laps] = {}  # for each validation loader

        on = worker.on
        on.train_start.append(self._start)
        on.loader_start.append(self._start_loader)
        on.batch_start.append(lambda _: self._step_timer.batch_arrived())
        self.monitor.on_step.append(self._after_step)
        on.validation_start.append(self._start_validation)
        on.validation_batch_start.append(self._start_validation_batch)
        on.validation_batch_end.append(self._after_validation_batch)
        on.validation_end.append(self._after_validation)
        on.epoch_end.append(self._after_epoch)
        on.script_end.append(self._after_script)
        if cuts:
            worker.shorten_validations(self._batches_to_validate)

    def _start(self) -> None:
        synchronize(device := self.monitor.run.device)
        self.seconds_before_training, self.watch = pauses.clock() - self._began, Stopwatch(device)

    def _start_loader(self) -> None:
        if not self.monitor.steps:  # later on, making a loader is part of an epoch's start
            self._step_timer.restart()

    def _after_step(self) -> None:
        step, laps = self._step_timer.end_step(), self.watch.take()
        if self._epoch.was_cut:
            self._after_late_step()
            return
        if self._is_warm and self._epoch.steps and self.worker.was_interrupted and self.worker.ranks == 1:
            return
        if self._is_warm:
            (self.starts.later if self._epoch.steps or self._epoch.continues else self.starts.first).append(step)
        if self._awaits_first_step:
            self._stop()
            return
        self._epoch.steps.append(laps)
        later_steps = len(self._epoch.steps) - 1
        if self.monitor.steps == 1:
            self._after_first_step(step)
        if not later_steps:
            self._first_step_done, self._next_look = pauses.clock(), self._least_timed
        elif later_steps == 1 and self._is_warm:
            if not self._epoch.continues:
                first, later = map(self._seconds_in, self._epoch.steps)
                self._judge_workers(first - later, later)
            self._next_look = whole_bursts(self._least_timed, self._workers_in_a_burst())
        # An epoch's end may never show, as when the script keeps its batches in `itertools.cycle`.
        self._epoch.last_batches += self.monitor.run.adapter.is_last_batch
        if self.monitor.run.adapter.is_last_batch and self._epoch.last_batches == 1:
            return
        if not self._is_warm and self.monitor.steps >= self._warmup_steps:
            self._cut_epoch()
        elif self._is_warm and later_steps >= self._next_look:
            self._next_look = whole_bursts(1.25 * later_steps, self._workers_in_a_burst())
            is_nearly_over = later_steps < (self.worker.steps_per_epoch or 0) <= 1.5 * len(self._epoch.steps)
            spent = self._max_over_ranks(pauses.clock() - self._first_step_done)
            if spent > _STEPS_SHARE * self.seconds and not (is_nearly_over and self._least_timed > 1):
                self._cut_epoch()

    def _after_late_step(self) -> None:
        """On batches that were fetched before the cut. It is like no other, and is left out."""
        if self.monitor.steps >= self._cut_at + _MOST_STEPS_AFTER_A_CUT:  # as with `itertools.cycle`
            self._cuts, self._has_drained = False, True
            self._end_stretch()

    def _after_first_step(self, step: StepTime) -> None:
        self._first_step, guard = step, self.monitor.run.guard
        guard.is_periodic = False  # its later checks are counted, and must not fall into a timed step
        seconds = self._max_over_ranks(step.seconds - guard.check_seconds)
        if seconds > _SLOW_STEP_SECONDS and self.monitor.run.device.type == "cpu":
            self._warmup_steps, self._least_timed, self._has_slow_steps = 2, 1, True
            self.monitor.expect(3)  # which moves the memory probe to the second step
            self.monitor.total_steps = math.inf

    def _cut_epoch(self) -> None:
        if self._has_slow_steps and not self._is_warm and self.worker.steps_per_epoch not in range(1, 5):
            self._end_stretch()  # a validation may take as long as several steps, so there is only the last
            return
        if not (self._cuts and self.worker.end_epoch(needs_another=not self._is_warm)):
            self._end_stretch()
            return
        self._epoch.was_cut, self._cut_at = True, self.monitor.steps
        # At an epoch's real end the workers have nothing left to load.
        step_seconds = (pauses.clock() - self._first_step_done) / max(1, len(self._epoch.steps) - 1)
        self._rest(self.monitor.run.loaders.train.prefetched_batches * step_seconds)

    def _end_stretch(self) -> None:
        if not self._is_warm and not self._has_drained:
            self._has_drained, step = True, min(map(self._seconds_in, self._epoch.steps))
            self._judge_workers(self._first_step.wait, step)
            if self._is_limited_by_workers and (ahead := self.monitor.run.loaders.train.prefetched_batches):
                self._warmup_steps += ahead  # they were loaded during the first steps, and would look too fast
                return
        self._epoch.was_cut = True
        self._after_epoch(is_stretch=True)
        self._epoch.continues = True

    def _batches_to_validate(self, loader: int, real: float) -> float:
        return self.validations.batches_to_take(loader, real, self._least_timed, self._has_slow_steps and self._is_warm)

    def _start_validation(self) -> None:
        self._epoch.ending.append(self.watch.take())
        self._validation_began, self._first_waits = pauses.clock(), {}

    def _start_validation_batch(self, loader: int) -> None:
        if loader not in self._first_waits:
            self._first_waits[loader] = self.watch.take()

    def _after_validation_batch(self, loader: int) -> None:
        batches = self._epoch.batches.setdefault(loader, [])
        batches.append([*([] if batches else self._first_waits.get(loader, [])), *self.watch.take()])

    def _after_validation(self) -> None:
        self._epoch.validation_end.append(self.watch.take())
        done = {loader: batches for loader in self._first_waits if (batches := self._epoch.batches.get(loader))}
        batch_seconds = (pauses.clock() - self._validation_began) / max(1, sum(map(len, done.values())))
        affordable = _VALIDATION_SHARE * self.seconds / batch_seconds / max(1, len(done))
        ahead, wanted = 0, max(self._least_timed, affordable)
        for loader, batches in done.items():
            wait = self._seconds_in(self._first_waits[loader])
            ahead += self.validations.plan_next(loader, len(batches), wait, self._seconds_in(batches[0]) - wait, wanted)
        self._rest(ahead * batch_seconds)

    def _after_epoch(self, is_stretch: bool = False) -> None:
        epoch, self._epoch = self._epoch, Epoch()
        epoch.ending.append(self.watch.take())
        has_compiled, self._compilations = compilations() != self._compilations, compilations()
        self.validations.agree()
        if not epoch.steps:  # as after a checkpoint from an epoch's end
            return
        if not self._is_warm or (self._max_over_ranks(has_compiled) and len(self.warmup) < _MOST_COMPILING_EPOCHS):
            self.warmup += [*self.timed, epoch]
            self.timed, self.starts, self._is_warm = [], EpochStarts(), self.monitor.steps >= self._warmup_steps
            self.monitor.probes = not self._is_warm
            self.held, self._warm_since = [self._held_now()], pauses.clock()
        else:
            self.timed.append(epoch)
            spent = self._max_over_ranks(pauses.clock() - self._warm_since)
            if spent > _LAST_START * self.seconds or len(self.timed) == _MOST_EPOCHS:
                self._awaits_first_step = not is_stretch and self._wants_a_start()
                if not self._awaits_first_step:
                    self._stop()
        self._restart_clocks()

    def _has_missed_a_start(self) -> bool:
        return self._cuts and self._has_slow_steps and all(epoch.continues for epoch in self.timed)

    def _wants_a_start(self) -> bool:
        """Whether the run starts workers for many short epochs, and no timed step has begun one."""
        steps = self.worker.steps_per_epoch or math.inf
        matters = self._workers() and steps <= _SHORT_EPOCH and (self.worker.planned_steps(int(steps)) or 0) > steps
        return all(self.worker.gather(bool(self._has_missed_a_start() and matters)))

    def _after_script(self) -> None:
        if self._is_warm and len(self._epoch.steps) > (1 if self.timed else 0):
            self._epoch.ending.append(self.watch.take())
            self._epoch.was_cut = True  # or it may have been
            self.timed.append(self._epoch)
        if self.timed:
            self._stop()

    def _stop(self) -> None:
        if self._has_missed_a_start():
            # The run's first wait may hold much that happens only once, such as setting up the model.
            first_wait = min(self._first_step.wait, self._first_step.seconds)
            for epoch in self.timed:
                epoch.start_seconds = self.starts.seconds if self.starts.first else first_wait
        self.held.append(self._held_now())
        self._finish()
        self.worker.stop()

    def _judge_workers(self, first_wait: float, step: float) -> None:
        self._is_limited_by_workers = any(self.worker.gather(workers_set_the_pace(self._workers(), first_wait, step)))

    def _seconds_in(self, laps: Laps) -> float:
        synchronize(self.monitor.run.device)
        return sum(seconds_by_owner([laps]).values())

    def _rest(self, seconds: float) -> None:
        """Untimed. The caller has just taken the stopwatch's laps."""
        time.sleep(min(seconds, _LONGEST_REST_SECONDS))
        self._restart_clocks()

    def _restart_clocks(self) -> None:
        self.watch.take()
        self._step_timer.restart()

    def _held_now(self) -> tuple[dict[str, int], int]:
        run = self.monitor.run
        return container_sizes(run.model, self.worker.callbacks()), held_bytes(run.device)

    def _max_over_ranks(self, value: float) -> float:
        return max(self.worker.gather(value))

    def _workers_in_a_burst(self) -> int:
        return self._workers() if self._is_limited_by_workers else 1

    def _workers(self) -> int:
        applied = self.monitor.run.ledger.applied
        return (applied.workers or 0) if applied.loader == "torch" else 0
