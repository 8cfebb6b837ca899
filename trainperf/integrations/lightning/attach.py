"""Apply settings to a Trainer that someone else made."""

import os
from collections.abc import Collection
from contextlib import ExitStack
from typing import Any, TypeVar

from trainperf._utils.patch import wrap
from trainperf.core.reporting import report_after_first_step
from trainperf.core.scope import RANK_KEYS
from trainperf.errors import ConfigError, describe_error
from trainperf.integrations.lightning import lightning_internals as internals
from trainperf.integrations.lightning.added_ranks import log_over_all_ranks
from trainperf.integrations.lightning.attachment import Attachment, configure
from trainperf.integrations.lightning.hooks import start_run
from trainperf.integrations.lightning.rehearsal import settle_auto
from trainperf.settings import Settings
from trainperf.techniques.order import explain_error

AnyTrainer = TypeVar("AnyTrainer")
# What to do without when a Trainer cannot be configured, the smallest loss first.
_DISPENSABLE = (
    *[(key,) for key in ("compile", "micro_batch_size", "precision", "tensor_parallel", "strategy", "accelerator")],
    RANK_KEYS,
    ("accelerator", *RANK_KEYS),
    ("compile", "micro_batch_size", "precision", "accelerator", *RANK_KEYS),
)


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


def attach_what_works(trainer: Any, settings: Settings, required: Collection[str], *options: Any) -> Attachment:
    """`attach` under `exec`: a setting that fails, now or in a run, is dropped unless it is `required`."""
    given, failure = settings.given().keys() - set(required), None
    for keys in dict.fromkeys(tuple(key for key in group if key in given) for group in ((), *_DISPENSABLE)):
        try:
            attachment = attach_in(None, trainer, settings.without(*keys), *options)
        except Exception as error:
            failure = failure or error
            continue
        attachment.skips_failures, attachment.required = True, frozenset(required)
        attachment.dropped |= dict.fromkeys(keys, describe_error(failure)) if failure else {}
        return attachment
    assert failure
    raise failure if isinstance(failure, ConfigError) else ConfigError(f"{describe_error(failure)}.")


def enter_run(undo: ExitStack, trainer: Any) -> None:
    """Put an attached trainer's settings in force until `undo` closes."""
    run, reporter = start_run(undo, trainer), trainer.trainperf.reporter
    if run.world.original_ranks == 1 < run.world.size:
        log_over_all_ranks(run.undo, trainer)
    checks_workload = bool(run.settings.tuned and trainer.trainperf.scope.is_first_model(trainer.lightning_module))
    if run.adapter.is_training and (reporter.prints or checks_workload):
        report_after_first_step(run, reporter, checks_workload)
    if reporter.prints:  # some settings prove to have no effect only later, and a run may end before its first step
        undo.callback(reporter.say_skipped, run.ledger)
    elif not run.adapter.is_training and run.settings.tuned:
        reporter.say_skipped(run.ledger)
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
            ledger = trainer.trainperf.run.ledger
            # Once a setting is off, an error that persists is the script's own.
            explained = None if ledger.switched_off else explain_error(error, ledger)
            if explained and not ledger.skips_failures:
                raise explained from error
            if explained:
                error.add_note(f"trainperf: {explained}")
            raise
