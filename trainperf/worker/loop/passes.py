"""Turn a script's passes over its DataLoaders into a trial's events, and cut them short or let them go on for ever."""

import math
from collections.abc import Callable, Iterator
from threading import get_ident
from typing import Any

from trainperf.integrations.torch.passes import LoaderPass, Passes
from trainperf.worker.context import Listeners, Worker


class TrialPasses:
    def __init__(self, worker: Worker, seen: Passes) -> None:
        self.worker, self.on, self.seen, self.thread = worker, worker.on, seen, get_ident()
        self.limit: Callable[[int, float], float] = lambda loader, length: length  # for validation
        self.repeats = False  # whether a training pass that has run out begins again, unknown to the script
        self.is_evaluating: bool | None = None  # for a framework that says where its validations begin and end
        self.on_repeat, self.on_start, self.on_end = Listeners(), Listeners(), Listeners()
        self.is_cut = False
        self.validation_loaders: list[Any] = []  # since the latest step
        self._epoch = 0
        worker.monitor.on_step.insert(0, self._after_step)

    def around(self, this: LoaderPass, start: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        latest, position = self.seen.train, None
        self.on_start()
        this.stage = "validate" if self.is_evaluating else this.stage
        if this.stage == "train" and (latest is None or latest.loader is this.loader or not latest.is_open):
            self._start_epoch(self.seen.epoch + (latest is not None))
        elif this.stage != "train" and self.worker.monitor.steps:
            position = len(self.validation_loaders)
            self.validation_loaders.append(this.loader)
            if self.is_evaluating is None:
                self.on.validation_start()
        return _TrialPass(self, this, start, position)

    def _start_epoch(self, epoch: int) -> None:
        if epoch > self._epoch:
            self._epoch, self.is_cut = epoch, False
            self.on.epoch_end()
        self.on.loader_start()
        self.on.epoch_start()

    def _after_step(self) -> None:
        self.validation_loaders = []
        if self.seen.epoch > self._epoch:  # its pass was not taken for training when it began
            self._start_epoch(self.seen.epoch)


class _TrialPass:
    """`position` is that among the validation loaders, for a pass that is taken to validate."""

    def __init__(
        self, passes: TrialPasses, this: LoaderPass, start: Callable[[], Iterator[Any]], position: int | None
    ) -> None:
        self._inner = start()
        self._passes, self._this, self._start, self._position = passes, this, start, position
        self._length, self._given, self._has_ended = this.length or math.inf, 0, False
        self._limit = math.inf if position is None else passes.limit(position, self._length)

    def __iter__(self) -> "_TrialPass":
        return self

    def __getattr__(self, name: str) -> Any:
        """Loaders that save their position reach into their iterator."""
        if name == "_inner" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._inner, name)

    def __next__(self) -> Any:
        passes = self._passes
        if get_ident() != passes.thread:  # it loads ahead, so its moments say nothing of the steps
            return next(self._inner)
        if self._has_ended:
            raise StopIteration
        validates = self._position is not None and not self._this.trained
        try:
            return self._next_to_validate() if validates else self._next_in_training()
        except StopIteration:
            self._has_ended, self._inner = True, iter(())  # its workers end now, as after a whole pass
            if validates and passes.is_evaluating is None:
                passes.on.validation_end()
            passes.on_end()
            raise

    def _next_in_training(self) -> Any:
        passes, has_trained = self._passes, self._this.trained
        if passes.is_cut and has_trained:
            raise StopIteration
        try:
            return next(self._inner)
        except StopIteration:
            if not (passes.repeats and has_trained):
                raise
        passes.on_repeat()
        passes.on.epoch_end()
        passes.on.epoch_start()
        self._inner = self._start()
        return next(self._inner)

    def _next_to_validate(self) -> Any:
        passes = self._passes
        if self._given:
            passes.worker.recorder.report_validating(self._given, self._length)
            passes.on.validation_batch_end(self._position)
        if self._given >= self._limit and self._limit < self._length:
            raise StopIteration
        batch = next(self._inner)
        self._given += 1
        passes.on.validation_batch_start(self._position)
        return batch
