"""Cut each epoch and each validation short, and keep the time of every step and batch."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from lightning.pytorch import Callback

from trainperf._utils import pauses
from trainperf._utils.patch import wrap
from trainperf.integrations.lightning import lightning_internals as internals
from trainperf.integrations.lightning.rehearsal import Done
from trainperf.measure.clock import compilations
from trainperf.measure.flops import synchronize
from trainperf.measure.memory import container_sizes, held_bytes
from trainperf.measure.stopwatch import Laps, Stopwatch, seconds_by_owner
from trainperf.records import metrics

# By then the monitor has measured the memory.
_WARMUP_STEPS = 3
_WARMUP_BATCHES = 2
# From this length on, each step is evidence enough, and a survey makes do with four.
_SLOW_STEP_SECONDS = 0.5
# Workers that together deliver a batch within this share of a step cannot be what limits it.
_LOADER_SHARE = 0.5
_LEAST_TIMED = 2  # steps or batches, beyond an epoch's first
_MOST_EPOCHS, _MOST_COMPILING_EPOCHS = 30, 4
# Shares of the survey's seconds: for one epoch's steps, for one validation, and after which no epoch is begun.
_STEPS_SHARE, _VALIDATION_SHARE, _LAST_START = 0.3, 0.15, 0.55
_LONGEST_REST_SECONDS = 0.5


@dataclass
class Epoch:
    steps: list[Laps] = field(default_factory=list)  # the first includes starting the epoch
    ending: list[Laps] = field(default_factory=list)
    # For each validation loader, its batches. The first includes starting the loader.
    batches: dict[int, list[Laps]] = field(default_factory=dict)
    validation_end: list[Laps] = field(default_factory=list)
    was_cut: bool = False


class ShortEpochs(Callback):
    """Ends the fit with `Done` after about `seconds` beyond the warm-up. The ranks take each decision together."""

    def __init__(self, trainer: Any, seconds: float) -> None:
        self.trainer, self.seconds, self.monitor = trainer, seconds, trainer.trainperf.monitor
        self.watch = Stopwatch(trainer.strategy.root_device)
        self.before_training: Laps = []
        self.warmup: list[Epoch] = []
        self.timed: list[Epoch] = []
        self.real_batches: list[float] = []  # in each validation loader; infinite for a stream that was cut
        # The module's containers and the bytes held, after the warm-up and after the last epoch.
        self.held: list[tuple[dict[str, int], int]] = []
        self._epoch, self._batches = Epoch(), _WARMUP_BATCHES
        self._is_warm, self._compilations = False, compilations()
        self._warmup_steps, self._least_timed = _WARMUP_STEPS, _LEAST_TIMED
        self._is_limited_by_workers, self._first_batch_arrived = True, 0.0

    def install(self, undo: ExitStack, finish: Callable[[], None]) -> None:
        """`finish` is called after the last epoch, within the fit."""
        self._finish = finish
        trainer, loop = self.trainer, self.trainer.fit_loop
        trainer.callbacks.insert(0, self)
        self.monitor.on_step.append(self._after_step)
        internals.validate_after_each_epoch_only(undo, trainer)
        internals.limit_validation(undo, trainer, self._batches_to_validate)

        @wrap(undo, loop.epoch_loop.val_loop, "run")
        def validate(original: Any) -> Any:
            if trainer.sanity_checking:
                return original()
            self._epoch.ending.append(self.watch.take())
            began = pauses.clock()
            results = original()
            self._epoch.validation_end.append(self.watch.take())
            self._after_validation(pauses.clock() - began)
            return results

        @wrap(undo, loop, "on_advance_end")
        def end_epoch(original: Any) -> None:
            original()
            self._epoch.ending.append(self.watch.take())
            self._after_epoch()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self.before_training = self.watch.take()

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        self._first_batch_arrived = self._first_batch_arrived or pauses.clock()

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if not trainer.sanity_checking:
            self._epoch.batches.setdefault(dataloader_idx, []).append(self.watch.take())

    def _after_step(self) -> None:
        self._epoch.steps.append(self.watch.take())
        later_steps = len(self._epoch.steps) - 1
        if self.monitor.steps == 1:
            self._after_first_step()
        if not later_steps:
            self._first_step_done, self._next_look = pauses.clock(), self._least_timed
        elif later_steps == 1 and self._is_warm:
            self._is_limited_by_workers = self._may_wait_for(self._workers(), self._epoch.steps)
            self._next_look = _round_up_to_workers(self._least_timed, self._workers_in_a_burst())
        if self.trainer.is_last_batch:
            return
        if not self._is_warm and self.monitor.steps >= self._warmup_steps:
            self._cut_epoch()
        elif self._is_warm and later_steps >= self._next_look:
            self._next_look = _round_up_to_workers(1.25 * later_steps, self._workers_in_a_burst())
            is_nearly_over = 1.5 * len(self._epoch.steps) * self._accumulated() >= self.trainer.num_training_batches
            if (
                self._max_over_ranks(pauses.clock() - self._first_step_done) > _STEPS_SHARE * self.seconds
                and not is_nearly_over
            ):
                self._cut_epoch()

    def _after_first_step(self) -> None:
        guard = self.monitor.run.guard
        guard.is_periodic = False  # its later checks are counted, and must not fall into a timed step
        seconds = pauses.clock() - self._first_batch_arrived - guard.check_seconds
        if self._max_over_ranks(seconds) > _SLOW_STEP_SECONDS and self.monitor.run.device.type == "cpu":
            self._warmup_steps, self._least_timed, self._batches = 2, 1, 1
            self.monitor.expect(3)  # which moves the memory probe to the second step

    def _may_wait_for(self, workers: int, laps: list[Laps]) -> bool:
        """The first lap holds the time that one worker takes for a batch."""
        synchronize(self.monitor.run.device)
        first, later = (sum(seconds_by_owner([each]).values()) for each in (laps[0], laps[-1]))
        return bool(self._max_over_ranks((first - later) / max(1, workers) > _LOADER_SHARE * later))

    def _workers_in_a_burst(self) -> int:
        return self._workers() if self._is_limited_by_workers else 1

    def _cut_epoch(self) -> None:
        internals.end_epoch_here(self.trainer)
        self._epoch.was_cut = True
        # At an epoch's real end the workers have nothing left to load.
        step_seconds = (pauses.clock() - self._first_step_done) / max(1, len(self._epoch.steps) - 1)
        self._rest(self.monitor.run.loaders.train.prefetched_batches * step_seconds)

    def _batches_to_validate(self, real: list[float]) -> list[float]:
        if not self.trainer.sanity_checking and len(self.real_batches) != len(real):
            self.real_batches = list(real)
        return [count if count <= 1.5 * self._batches else self._batches for count in real]

    def _after_validation(self, seconds: float) -> None:
        done = {index: len(batches) for index, batches in self._epoch.batches.items()}
        for index, count in done.items():
            if count < self._batches:  # which tells a stream's length
                self.real_batches[index] = count
        batch_seconds = self._max_over_ranks(seconds) / max(1, sum(done.values()))
        workers = max((getattr(loader, "num_workers", 0) for loader in self._validation_loaders()), default=0)
        if sum(done.values()) < sum(self.real_batches):
            self._rest(2 * workers * batch_seconds)
        affordable = _VALIDATION_SHARE * self.seconds / batch_seconds / max(1, len(done))
        is_hidden = self._least_timed == 1 and (self.monitor.clock.warmup.speed().get(metrics.DATA_WAIT) or 0) < 0.5
        self._batches = 1 + _round_up_to_workers(max(self._least_timed, affordable), 1 if is_hidden else workers)

    def _after_epoch(self) -> None:
        epoch, self._epoch = self._epoch, Epoch()
        has_compiled, self._compilations = compilations() != self._compilations, compilations()
        if not epoch.steps:  # as after a checkpoint from an epoch's end
            return
        if not self._is_warm or (self._max_over_ranks(has_compiled) and len(self.warmup) < _MOST_COMPILING_EPOCHS):
            self.warmup += [*self.timed, epoch]
            self.timed, self._is_warm = [], self.monitor.steps >= self._warmup_steps
            self.monitor.probes = not self._is_warm
            self.held, self._warm_since = [self._held_now()], pauses.clock()
            self.watch.take()
            return
        self.timed.append(epoch)
        spent = self._max_over_ranks(pauses.clock() - self._warm_since)
        if spent > _LAST_START * self.seconds or len(self.timed) == _MOST_EPOCHS:
            self.held.append(self._held_now())
            self._finish()
            raise Done
        self.watch.take()

    def _rest(self, seconds: float) -> None:
        """Untimed. The caller has just taken the stopwatch's laps."""
        time.sleep(min(seconds, _LONGEST_REST_SECONDS))
        self.watch.take()

    def _held_now(self) -> tuple[dict[str, int], int]:
        return container_sizes(self.trainer.lightning_module, self.trainer.callbacks), held_bytes(
            self.trainer.strategy.root_device
        )

    def _max_over_ranks(self, value: float) -> float:
        return max(self.monitor.run.world.gather(value))

    def _accumulated(self) -> int:
        return self.trainer.accumulate_grad_batches

    def _workers(self) -> int:
        applied = self.trainer.trainperf.ledger.applied
        return (applied.workers or 0) if applied.loader == "torch" else 0

    def _validation_loaders(self) -> list[Any]:
        return internals.validation_loaders(self.trainer) if self._epoch.batches else []


def _round_up_to_workers(count: float, workers: int) -> int:
    """Workers deliver their batches together, so only a multiple of their number has a true mean."""
    burst = max(1, workers)
    return burst * math.ceil(count / burst)
