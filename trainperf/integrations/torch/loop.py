"""What trainperf keeps for a script whose loop it watches. One script may hold several trainings in turn."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from torch import nn

from trainperf.core.reporting import report_after_first_step
from trainperf.core.run import Run
from trainperf.integrations import huggingface
from trainperf.integrations.attachment import BaseAttachment
from trainperf.integrations.torch.passes import LoaderPass
from trainperf.integrations.torch.training import Training
from trainperf.records.applied import Ledger
from trainperf.settings import Settings

if TYPE_CHECKING:
    from trainperf.integrations.torch.watcher import Watcher

AroundPass = Callable[[LoaderPass, Callable[[], Iterator[Any]]], Iterator[Any]]
# In steps. The first check of each training would then cost more than the settings gain, as in meta-learning.
_SHORT_TRAINING, _MAX_SHORT_TRAININGS = 16, 4


class Loop(BaseAttachment):
    def __init__(self, watcher: Watcher) -> None:
        super().__init__()
        self.watcher = watcher
        # Given a pass over a loader and a function that starts it, gives the iterator that the script is to read.
        self.around_pass: AroundPass = lambda _, start: start()
        self.on_first_batch: list[Callable[[], object]] = []  # when it has ended, in each training
        self.on_end: list[Callable[[], object]] = []  # after each training
        self.is_measured = True  # False spares each step the cost of the monitor
        self._loaders_in_use, self._short_trainings = ExitStack(), 0
        watcher.undo.callback(self._loaders_in_use.close)

    def configure(
        self,
        settings: Settings,
        blocks: list[str] | None = None,
        memory_budget: int | None = None,
        is_guarded: bool = True,
        skips_failures: bool = False,
    ) -> None:
        """Begin the training under these settings. Assign `monitor`, `scope` or `reporter` before, if at all."""
        self.settings, self.blocks, self.is_guarded, self.skips_failures = settings, blocks, is_guarded, skips_failures
        self.monitor.memory_budget = memory_budget or self.monitor.memory_budget
        self.start_training()

    @property
    def framework(self) -> str:
        """torch, accelerate, fabric or huggingface."""
        return self.watcher.framework

    @property
    def trainer(self) -> Any:
        """Hugging Face's, while it trains."""
        return self.watcher.trainer

    @property
    def is_prepared(self) -> bool:
        """Whether the first batch has ended, so that the model is known and has its settings."""
        return self.watcher.training is not None and self.watcher.training.is_prepared

    def start_training(self) -> None:
        if self._short_trainings > _MAX_SHORT_TRAININGS:
            self.reporter.say("the script trains many models for a few steps each, so the rest runs as it is written.")
            return
        self.ledger = Ledger(self.settings, self.reporter.announce, skips_failures=self.skips_failures)
        self.watcher.training = training = Training(self, self.ledger)
        self._loaders_in_use.push(training.loaders_undo)
        self.monitor.train_start((self.trainer and huggingface.steps_left(self.trainer)) or math.inf)

    def out_of_scope(self, model: nn.Module) -> dict[str, str]:
        reasons = self.scope.left_out(self.run.settings, model, is_training=True)
        self._is_first_model = self.scope.is_first_model(model)
        if self._is_first_model:
            self.scope.add_first_model(model)
        return reasons

    def report(self, run: Run) -> None:
        """After the next step, which is the first under the settings."""
        for listener in self.on_first_batch:
            listener()
        checks_workload = bool(run.settings.tuned and self._is_first_model)
        if self.reporter.prints or checks_workload:
            report_after_first_step(run, self.reporter, checks_workload)

    def finish(self) -> None:
        """End the training, and undo its settings. All ranks must call this."""
        if not (training := self.watcher.training):
            return
        try:
            if training.batch.has_backward:
                self.monitor.exclude_step()  # nothing says when it ended
                training.end_batch()
            if training.is_prepared:
                with training.steps.apart_from_the_script():
                    if self.is_measured:
                        self.monitor.train_end()
                    for listener in self.on_end:
                        listener()
        finally:
            self.abandon()

    def abandon(self) -> None:
        """Undo the settings, without a word to the other ranks."""
        if not (training := self.watcher.training):
            return
        self.say_outcome()
        self._short_trainings += self.monitor.steps < _SHORT_TRAINING
        self.watcher.training = None
        self.watcher.see_calls(set())
        training.run.undo.close()
        if not training.passes.are_open:
            self._loaders_in_use.close()
        if not self.is_measured:  # the script may want the model's memory back
            del self.monitor.run
            self.ledger = copy.copy(self.ledger)  # without the ways back, which hold the model

    def say_outcome(self) -> None:
        """Some settings prove to have no effect only later, and a training may end before its second step."""
        if self.is_prepared and self.reporter.prints:
            say = self.reporter.say_applied if self.monitor.steps < 2 else self.reporter.say_skipped
            say(self.ledger)
