"""Settings as a callback, for configs that can only add callbacks."""

from contextlib import ExitStack
from typing import Any

import lightning
import pytorch_lightning

from trainperf.errors import Unsupported
from trainperf.integrations.lightning.attach import attach_in, enter_run
from trainperf.integrations.lightning.placement import Placement
from trainperf.records.rules import is_sharded
from trainperf.settings import Settings


class ApplySettings(lightning.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """Does what `attach` does, from a LightningCLI or Hydra config of either import.

    Lightning has placed its ranks before it calls a callback, so this cannot change the devices or the strategy.

    Args:
        settings: The path of a settings file, such as `tuned.yaml`.
        blocks: As for `attach`.
        memory_budget: As for `attach`.
    """

    def __init__(self, settings: str, blocks: list[str] | None = None, memory_budget: str | int | None = None) -> None:
        self.settings, self.blocks, self.memory_budget = Settings.of(settings), blocks, memory_budget
        self._undo = ExitStack()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if hasattr(trainer, "trainperf"):  # by an earlier run, `trainperf exec` or a trial, whose settings hold
            return
        own = Placement.of(trainer)
        if own.under(self.settings) != own or is_sharded(self.settings):
            raise Unsupported(
                "A callback comes too late to change the devices or the strategy. "
                "Use `trainperf exec FILE -- COMMAND`, or trainperf.Trainer."
            )
        trainer.callbacks = list(trainer.callbacks)  # Lightning is going through the list
        attach_in(None, trainer, self.settings, self.blocks, self.memory_budget)
        enter_run(self._undo, trainer)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._undo.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._undo.close()
