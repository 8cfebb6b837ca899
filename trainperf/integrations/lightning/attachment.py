"""What trainperf keeps on a Trainer, as `trainer.trainperf`."""

import functools
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from trainperf._utils import values
from trainperf.core.scope import Scope
from trainperf.errors import ConfigError
from trainperf.integrations.attachment import BaseAttachment
from trainperf.integrations.lightning import lightning_internals as internals
from trainperf.integrations.lightning.amp import precision_of, set_precision
from trainperf.integrations.lightning.checkpoints import save_sharded
from trainperf.integrations.lightning.hooks import add_callback
from trainperf.integrations.lightning.launcher import launch_added_ranks, use_own_devices
from trainperf.integrations.lightning.placement import Placement, place
from trainperf.records.applied import Ledger
from trainperf.records.rules import check_rules
from trainperf.settings import Settings


@dataclass(eq=False, kw_only=True)
class Attachment(BaseAttachment):
    # The project's own choices, from before any setting was applied.
    own_placement: Placement
    own_precision: str | None
    dropped: dict[str, str] = field(default_factory=dict)  # under `exec`: what failed outside a run, with the reasons
    required: frozenset[str] = frozenset()  # keys that stand for the script's own choice, and so reach every run

    def __post_init__(self) -> None:
        self.forget_runs()

    def forget_runs(self) -> None:
        """Settings that are attached after a fit are meant for what follows."""
        self.ledger, self.scope, self._has_fit = Ledger(self.settings), Scope(), False

    def start_ledger(self, undo: ExitStack, trainer: Any) -> Ledger:
        """For the run that begins. It asks for the settings that `scope` gives that run."""
        model, is_training, scope = trainer.lightning_module, trainer.state.fn == "fit", self.scope
        left_out = scope.left_out(self.settings, model, is_training)
        left_out = {key: reason for key, reason in left_out.items() if key not in self.required}
        if not is_training:
            left_out |= self.ledger.switched_off
        elif self.skips_failures and self.settings.precision == "int8" and not scope.has_evaluated:
            left_out["precision"] = "int8 is for inference only"  # after an evaluation, the weights are int8 for good
        settings = self.settings.without(*left_out)
        if is_training:
            check_rules(settings.with_changes(num_nodes=trainer.num_nodes), trainer.world_size)

        ledger = Ledger(settings, self.reporter.announce, skips_failures=self.skips_failures)
        if is_training or not scope.has_fit:  # what follows a fit is as the script wrote it, which is no news
            ledger.no_effect |= self.dropped | left_out
        if is_training or not self._has_fit:
            self.ledger, self._has_fit = ledger, is_training
        else:
            ledger.notes = self.ledger.notes
        if not is_training:
            scope.has_evaluated = True
        elif scope.is_first_model(model):
            scope.add_first_model(model)
            undo.callback(scope.add_first_model, model)
        return ledger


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
    internals.require_supported(trainer)
    budget = values.parse_value("memory_budget", memory_budget, values.optional(values.byte_size))
    if not (attachment := getattr(trainer, "trainperf", None)):
        own_precision = precision_of(trainer) if internals.has_chosen_precision(trainer) else None
        attachment = Attachment(own_placement=Placement.of(trainer), own_precision=own_precision)
    settings = attachment.settings.joined(settings)
    wanted = attachment.own_placement.under(settings)
    check_rules(settings.with_changes(num_nodes=wanted.num_nodes), wanted.ranks, training=False)
    use_own_devices(trainer)
    own = internals.connector_of(trainer)
    place(trainer, wanted, settings, environment)
    if environment is None:
        launch_added_ranks(trainer, own, wanted)
    # `auto` waits for the run: asking a GPU what it supports would start CUDA before ranks are forked.
    if "precision" in settings.given() and settings.precision != "auto":
        set_precision(trainer, settings.precision)

    attachment.settings, attachment.blocks = settings, blocks or attachment.blocks
    attachment.forget_runs()
    attachment.monitor.memory_budget = budget or attachment.monitor.memory_budget
    if sharded_checkpoints:
        trainer.save_checkpoint = functools.partial(_save_sharded, trainer)
    add_callback(trainer)
    trainer.trainperf = attachment
    return attachment


def _save_sharded(trainer: Any, filepath: Any, weights_only: bool | None = None, storage_options: Any = None) -> None:
    save_sharded(internals.dump_checkpoint(trainer, weights_only), filepath, trainer.strategy)
    trainer.strategy.barrier()
