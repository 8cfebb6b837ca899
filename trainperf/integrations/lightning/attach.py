"""Apply settings to a Trainer that someone else made."""

import functools
import os
from contextlib import ExitStack
from typing import Any, TypeVar

from trainperf._utils import values
from trainperf.errors import ConfigError
from trainperf.integrations.lightning import lightning_internals as internals
from trainperf.integrations.lightning.amp import precision_of, set_precision
from trainperf.integrations.lightning.attachment import Attachment
from trainperf.integrations.lightning.autosize import fit_to_memory
from trainperf.integrations.lightning.checkpoints import save_sharded
from trainperf.integrations.lightning.monitor import Monitor
from trainperf.integrations.lightning.placement import Placement, place
from trainperf.integrations.lightning.run import apply_for_run, explain
from trainperf.records.rules import check_rules
from trainperf.settings import Settings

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


def attach_in(
    environment: Any,
    trainer: Any,
    settings: Settings,
    blocks: list[str] | None = None,
    memory_budget: str | int | None = None,
    sharded_checkpoints: bool = False,
) -> Attachment:
    """`attach`, in ranks that exist already. `environment` is the Lightning plugin that describes them, or None."""
    if not isinstance(trainer, internals.package_of(trainer).Trainer):
        raise ConfigError(f"attach takes a Lightning Trainer first, and not {type(trainer).__name__}.")
    budget = values.parsed("memory_budget", memory_budget, values.optional(values.size))
    attachment = getattr(trainer, "trainperf", None) or _first_attachment(trainer)
    settings = attachment.settings.with_changes(**settings.given())
    wanted = attachment.own_placement.under(settings)
    check_rules(settings.with_changes(num_nodes=wanted.num_nodes), wanted.ranks, training=False)
    place(trainer, wanted, settings, environment)
    # `auto` waits for the run: asking a GPU what it supports would start CUDA before ranks are forked.
    if "precision" in settings.given() and settings.precision != "auto":
        set_precision(trainer, settings.precision)

    attachment.settings, attachment.blocks = settings, blocks or attachment.blocks
    attachment.start_ledger()
    attachment.monitor.memory_budget = budget or attachment.monitor.memory_budget
    if sharded_checkpoints:
        attachment.sharded_checkpoints = True
        trainer.save_checkpoint = functools.partial(_save_sharded, trainer)
    if attachment.monitor not in trainer.callbacks:
        trainer.callbacks.insert(0, attachment.monitor)
    trainer.trainperf = attachment
    internals.around_every_run(trainer, _run)
    return attachment


def _first_attachment(trainer: Any) -> Attachment:
    precision = precision_of(trainer) if internals.has_chosen_precision(trainer) else None
    return Attachment(Settings(), Placement.of(trainer), precision, Monitor())


def enter_run(undo: ExitStack, trainer: Any) -> None:
    """Put an attached trainer's settings in force until `undo` closes."""
    apply_for_run(undo, trainer, functools.partial(fit_to_memory, attach_in))


def _run(run: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as undo:
        enter_run(undo, trainer)
        try:
            return run(trainer, *args, **kwargs)
        except RuntimeError as error:
            if explained := explain(error, trainer.trainperf.ledger):
                raise explained from error
            raise


def _save_sharded(trainer: Any, filepath: Any, weights_only: bool | None = None, storage_options: Any = None) -> None:
    save_sharded(internals.dump_checkpoint(trainer, weights_only), filepath, trainer.strategy)
    trainer.strategy.barrier()
