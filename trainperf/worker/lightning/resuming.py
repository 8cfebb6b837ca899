"""Checkpoints at the ends of epochs, from which a trial goes on exactly as if it had never stopped."""

import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from trainperf._utils import pauses
from trainperf._utils.files import writing
from trainperf._utils.patch import wrap
from trainperf._utils.rng import RNGState
from trainperf.errors import TrainperfError
from trainperf.integrations.lightning import lightning_internals as internals
from trainperf.integrations.lightning.lightning_internals import Callback

# The next save waits this many times as long as the last one took, so that saving costs about 5% of the run.
_TIME_SHARE = 20


class ResumeCallback(Callback):
    """Lightning restores the weights, optimizer and loops. This adds the random state, and chooses when to save."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._due = 0.0
        self._saved: list[dict[str, Any]] | None = None
        self._undo = ExitStack()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        loop = trainer.fit_loop

        @wrap(self._undo, loop, "on_advance_end")
        def end_epoch(original: Any) -> None:
            original()  # only now have all schedulers stepped and all counters moved on
            if not loop.done and trainer.strategy.broadcast(pauses.clock() >= self._due):
                start = pauses.clock()
                try:
                    self._save(trainer)
                except Exception as error:  # a project that never saves may hold what cannot be pickled
                    if isinstance(error, TrainperfError) or trainer.world_size > 1:  # the others wait for this rank
                        raise
                    self._due = math.inf
                else:
                    self._due = start + _TIME_SHARE * (pauses.clock() - start)

        if self._saved is None:
            return
        if trainer.global_rank < len(self._saved):  # the first rank's state decides the order of the data
            _restore(self._saved[trainer.global_rank], trainer)
        # Lightning has already begun this epoch's loader, with the wrong random state. Let it begin again.
        internals.begin_epoch_again(trainer)

    def _save(self, trainer: Any) -> None:
        with writing(self.path), ExitStack() as undo:
            # They are not needed, and may hold credentials or objects that `weights_only` refuses.
            for owner in (trainer.lightning_module, trainer.datamodule):
                if owner is not None:
                    undo.callback(internals.without_hyperparameters(owner))
            trainer.save_checkpoint(self.path, weights_only=False)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["trainperf"]["random"] = trainer.trainperf.run.world.gather(_capture(trainer))

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._saved = checkpoint.get("trainperf", {}).get("random")

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._undo.close()


def _generators(trainer: Any) -> list[torch.Generator]:
    loaders = internals.training_loaders(trainer)
    owners = [owner for loader in loaders for owner in (loader, getattr(loader, "sampler", None))]
    return [held for owner in owners if isinstance(held := getattr(owner, "generator", None), torch.Generator)]


def _capture(trainer: Any) -> dict[str, Any]:
    """In types that load with `weights_only`."""
    loaders = [generator.get_state() for generator in _generators(trainer)]
    return RNGState(trainer.strategy.root_device).state_dict() | {"loaders": loaders}


def _restore(state: dict[str, Any], trainer: Any) -> None:
    RNGState(trainer.strategy.root_device).load_state_dict(state)
    for generator, saved in zip(_generators(trainer), state["loaders"], strict=False):
        generator.set_state(saved)
