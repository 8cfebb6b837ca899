"""What a trial knows of a loop that the script has written out itself, with or without Accelerate or Fabric."""

import math
from typing import TYPE_CHECKING, Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from trainperf._utils.patch import override, wrap
from trainperf.measure.stopwatch import Stopwatch
from trainperf.records.trial import Result
from trainperf.worker.context import steps_in
from trainperf.worker.loop.ending import LoopExit
from trainperf.worker.loop.source import Length, LoopStatement, length_of, loops_around_caller
from trainperf.worker.survey.prediction import Overhead

if TYPE_CHECKING:
    from trainperf.worker.loop.worker import LoopWorker


class PlainLoop:
    """Create it at the first training batch. The length is known after the second step."""

    def __init__(self, worker: "LoopWorker") -> None:
        self.worker, self.monitor, self.passes = worker, worker.monitor, worker.passes
        self.length, self.accumulation = Length(), 1
        self._loops: list[list[LoopStatement]] = []  # in the first step, and in the second
        self._exit: LoopExit | None = None
        self._batches = 0  # in the current step
        self.passes.repeats = worker.is_endless and not worker.validates and worker.may_repeat_passes
        self.passes.on_repeat.append(_hold_schedulers)
        self.passes.on_start.append(lambda: self._watch_exit(False))
        self.passes.on_end.append(lambda: self._watch_exit(True))
        worker.on.batch_start.append(self._start_batch)
        self.monitor.on_step.insert(0, self._after_step)

        @wrap(None, worker.training, "after_update")
        def after_update(original: Any, *args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            if len(self._loops) == self.monitor.steps < 2:
                self._read_loops()
            # The step is counted only when the next begins, and none may.
            self._watch_exit(self.monitor.steps + 2 >= self.length.steps or self.monitor.steps < 2)

    @property
    def steps_per_epoch(self) -> int | None:
        source = self.passes.seen.train
        if source and not self._is_over_loader:
            return steps_in(source.length or math.inf, self.accumulation)
        return steps_in(self.length.steps_per_epoch, 1) or steps_in(self._loader_length or math.inf, self.accumulation)

    @property
    def has_own_epochs(self) -> bool:
        """Whether each epoch is a pass over a DataLoader, which the script is sure to begin anew."""
        return self._is_over_loader

    def end_epoch(self, needs_another: bool) -> bool:
        # A loop that counts its steps calls `next`, and need not expect the loader to end.
        is_cuttable = self.passes.seen.train and self._loops and self._loops[0] and not self._loops[0][0].counts
        has_another = len(self._loops[0] if is_cuttable else ()) > 1 and self.passes.seen.epoch + 1 < self.length.epochs
        self.passes.is_cut = bool(is_cuttable and (has_another or not needs_another))
        return self.passes.is_cut

    def end_training(self) -> None:
        """After the last step that the trial allows."""
        self.monitor.train_end()
        self.worker.stop()

    def finish(self) -> None:
        """After the training of a trial that is to tell what was learned."""

    def time_overhead(self, watch: Stopwatch) -> Overhead:
        return Overhead()

    def add_quality(self, result: Result) -> bool:
        """False if there is no validation to take it from."""
        return False

    @property
    def _loader_length(self) -> int | None:
        return source.length if (source := self.passes.seen.train) else None

    @property
    def _is_over_loader(self) -> bool:
        return bool(self.passes.seen.train and self._loops and self._loops[0] and self._loops[0][0].is_over_loader)

    def _read_loops(self) -> None:
        loops, frame = loops_around_caller(self._loader_length)
        self._loops.append(loops)
        self.accumulation = max(self.accumulation, self._batches)
        self.length = length_of(self._loops[0], loops, self.accumulation) if len(self._loops) == 2 else Length()
        if frame and not self._exit:
            node = loops[-1].node
            self._exit = LoopExit(frame, range(node.lineno, (node.end_lineno or 0) + 1), self.worker.end_script)

    def _start_batch(self, _: object) -> None:
        self._batches += 1
        self._watch_exit(False)

    def _after_step(self) -> None:
        self._batches = 0

    def _watch_exit(self, is_on: bool) -> None:
        if self._exit:
            self._exit.watch(is_on)


def _hold_schedulers() -> None:
    """A schedule such as OneCycleLR raises once it has passed its last step."""
    kinds: list[type] = [LRScheduler, ReduceLROnPlateau]
    for kind in kinds:
        kinds += kind.__subclasses__()
        override(kind, "step", lambda *_, **__: None)
