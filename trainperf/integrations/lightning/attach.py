"""Apply settings to a Trainer that someone else made."""

import os
from contextlib import ExitStack
from typing import Any, TypeVar

from trainperf._utils.patch import wrap
from trainperf.integrations.lightning import lightning_internals as internals
from trainperf.integrations.lightning.attachment import Attachment, configure
from trainperf.integrations.lightning.hooks import start_run
from trainperf.integrations.lightning.rehearsal import settle_auto
from trainperf.settings import Settings
from trainperf.techniques.order import explain_error

AnyTrainer = TypeVar("AnyTrainer")


def attach(
    trainer: AnyTrainer,
    settings: Settings | str | os.PathLike[str] | None = None,
    *,
    blocks: list[str] | None = None,
    memory_budget: str | int | None = None,
    sharded_checkpoints: bool = False,
) -> AnyTrainer:
    """Apply settings to a Trainer of `lightning` or `pytorch_lightning`, and return it.

    A key that the settings give overrides the trainer's own choice, and an absent key leaves it. What was measured
    and applied is then in `trainer.trainperf`: see its `metrics`, `applied`, `no_effect` and `notes`.

    Args:
        trainer: Any Trainer that is not running. On one that is attached already, the new keys join the old.
        settings: Settings, or the path of a settings file. The default changes nothing.
        blocks: Class names or paths (`layers.*`) of the modules to checkpoint and shard. Default: the repeated ones.
        memory_budget: A limit on `memory/peak_mb`, such as "16GB". The settings at "auto" keep within it.
        sharded_checkpoints: Save folders to which each rank writes its own shards, in place of single files.
    """
    attach_in(None, trainer, Settings.of(settings), blocks, memory_budget, sharded_checkpoints)
    return trainer


def attach_in(environment: Any, trainer: Any, settings: Settings, *options: Any) -> Attachment:
    """`attach`, in ranks that may exist already. The arguments are those of `configure`."""
    attachment = configure(environment, trainer, settings, *options)
    internals.around_every_run(trainer, _run)
    return attachment


def enter_run(undo: ExitStack, trainer: Any) -> None:
    """Put an attached trainer's settings in force until `undo` closes."""
    run = start_run(undo, trainer)
    if run.adapter.is_training and "auto" in (run.settings.micro_batch_size, run.settings.checkpointing):

        @wrap(undo, trainer.strategy, "setup")
        def set_up(original: Any, trainer: Any) -> None:
            settle_auto(run, trainer)
            original(trainer)


def _run(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as undo:
        enter_run(undo, trainer)
        try:
            return original(trainer, *args, **kwargs)
        except RuntimeError as error:
            if explained := explain_error(error, trainer.trainperf.ledger):
                raise explained from error
            raise
