"""What trainperf keeps on a Trainer, as `trainer.trainperf`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn

from trainperf._utils import values
from trainperf.core.monitor import Monitor
from trainperf.core.run import Run
from trainperf.errors import ConfigError
from trainperf.integrations.lightning import lightning_internals as internals
from trainperf.integrations.lightning.amp import precision_of, set_precision
from trainperf.integrations.lightning.checkpoints import save_sharded
from trainperf.integrations.lightning.hooks import add_callback
from trainperf.integrations.lightning.placement import Placement, place
from trainperf.records.applied import Ledger
from trainperf.records.rules import check_rules
from trainperf.settings import Settings


def _warn(note: str) -> None:
    rank_zero_warn(str(note))


@dataclass(eq=False)
class Attachment:
    settings: Settings
    # The project's own choices, from before any setting was applied.
    own_placement: Placement
    own_precision: str | None
    monitor: Monitor
    blocks: list[str] | None = None
    # Gives another loader in place of each of the project's, before the settings apply to it.
    replace_loader: Callable[[Any], Any] | None = None
    is_guarded: bool = True  # False in trials that time or compare settings: no periodic checks, and errors raise
    ledger: Ledger = field(init=False)

    def __post_init__(self) -> None:
        self.start_ledger()

    def start_ledger(self) -> None:
        """Each new note is then also a warning."""
        self.ledger = Ledger(self.settings, _warn)

    @property
    def run(self) -> Run:
        """The current run, or the latest."""
        return self.monitor.run

    @property
    def metrics(self) -> dict[str, float]:
        """Speed, memory and loss scaling in the latest fit, under the usual names."""
        return dict(self.monitor.metrics)

    @property
    def applied(self) -> dict[str, Any]:
        """The value that each setting really had, whether it was given or was the project's own."""
        return self.ledger.applied.as_dict()

    @property
    def no_effect(self) -> dict[str, str]:
        """The settings that changed nothing here, each with the reason."""
        return dict(self.ledger.no_effect)

    @property
    def notes(self) -> list[str]:
        """Where the settings override the project, change the maths, or are likely to disappoint."""
        return list(map(str, self.ledger.notes))


def configure(
    environment: Any,
    trainer: Any,
    settings: Settings,
    blocks: list[str] | None = None,
    memory_budget: str | int | None = None,
    sharded_checkpoints: bool = False,
) -> Attachment:
    """Change the trainer's devices, strategy and precision, and keep the other settings for its runs.

    `environment` is the Lightning plugin that describes ranks which exist already, or None.
    """
    if not isinstance(trainer, internals.package_of(trainer).Trainer):
        raise ConfigError(f"attach takes a Lightning Trainer first, and not {type(trainer).__name__}.")
    budget = values.parse_value("memory_budget", memory_budget, values.optional(values.byte_size))
    if not (attachment := getattr(trainer, "trainperf", None)):
        own_precision = precision_of(trainer) if internals.has_chosen_precision(trainer) else None
        attachment = Attachment(Settings(), Placement.of(trainer), own_precision, Monitor())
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
        trainer.save_checkpoint = functools.partial(_save_sharded, trainer)
    add_callback(trainer)
    trainer.trainperf = attachment
    return attachment


def _save_sharded(trainer: Any, filepath: Any, weights_only: bool | None = None, storage_options: Any = None) -> None:
    save_sharded(internals.dump_checkpoint(trainer, weights_only), filepath, trainer.strategy)
    trainer.strategy.barrier()
