"""Put the settings in force for one fit, validation, test or prediction. All of it is taken back afterwards."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from trainperf._utils import torch_internals
from trainperf._utils.patch import override, wrap
from trainperf.errors import Unsupported
from trainperf.integrations.lightning import graphs, ranks
from trainperf.integrations.lightning import lightning_internals as internals
from trainperf.integrations.lightning.amp import precision_of, set_precision, skipped_last_step
from trainperf.integrations.lightning.attachment import Attachment
from trainperf.integrations.lightning.checkpoints import read_every_form
from trainperf.integrations.lightning.loaders import Loaders
from trainperf.integrations.lightning.partial_use import allow_partial_use
from trainperf.integrations.lightning.placement import Placement
from trainperf.integrations.lightning.sharding import Sharded
from trainperf.integrations.lightning.splitting.step import split_steps
from trainperf.integrations.lightning.trimming.steps import Trimmer
from trainperf.integrations.lightning.world import World
from trainperf.records.applied import Ledger
from trainperf.records.notes import NoteKind
from trainperf.records.rules import check_rules, is_sharded
from trainperf.techniques.attention import explain_missing_kernel
from trainperf.techniques.channels_last import channels_last_batch, explain_broken_view
from trainperf.techniques.compile import explain_overwritten_output, records_graphs
from trainperf.techniques.order import Techniques, apply_to_model, apply_to_optimizers, apply_to_process
from trainperf.techniques.precision import best_precision, has_hardware

# What torch says when /dev/shm is full: as it reserves a batch, as it writes one, and as a worker dies of it.
_OUT_OF_SHARED_MEMORY = ("unable to allocate shared memory", "unable to write to file </torch_", "out of shared memory")


def apply_for_run(undo: ExitStack, trainer: Any, fit_to_memory: Callable[[Any, Loaders], None]) -> None:
    """`fit_to_memory` settles `micro_batch_size=auto` and `checkpointing=auto`."""
    attachment: Attachment = trainer.trainperf
    settings, fitting = attachment.settings, trainer.state.fn == "fit"
    if fitting:
        check_rules(settings.with_changes(num_nodes=trainer.num_nodes), trainer.world_size)
        attachment.start_ledger()
    ledger = attachment.ledger
    world = World(trainer, attachment.own_placement, settings.tensor_parallel)
    loaders, techniques = Loaders(world, ledger, undo), Techniques(ledger, undo)
    trimmer = Trimmer(loaders)
    _settle_precision(trainer, attachment)
    _record_placement(trainer, attachment)
    attachment.monitor.watch(undo, loaders)
    read_every_form(undo, trainer)
    if isinstance(trainer.strategy, Sharded):
        # Weights that were gathered in inference mode could not be trained afterwards.
        for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            undo.callback(override(loop, "inference_mode", False))
    _hold_schedulers_on_skipped_steps(undo, trainer)
    if world.is_ours and fitting:
        world.watch_readers(undo)
        ranks.act_as_one_device(undo, trainer)

    @wrap(undo, trainer.strategy, "setup")
    def set_up(original: Any, trainer: Any) -> None:
        # configure_model has run and weights are restored; DDP and the optimizers are yet to come.
        if fitting and "auto" in (settings.micro_batch_size, settings.checkpointing):
            fit_to_memory(trainer, loaders)
        _prepare_model(trainer, techniques, loaders)
        if settings.trim_padding:
            trimmer.cover_evaluation(undo)
        original(trainer)

    @internals.around_loader_preparation(undo, trainer)
    def prepare_loader(original: Any, loader: Any, shuffle: bool, mode: Any) -> Any:
        if attachment.replace_loader:
            loader = attachment.replace_loader(loader)
        return loaders.prepare(loader, mode, lambda plain: original(plain, shuffle, mode))

    started = False

    @wrap(undo, trainer.fit_loop, "on_run_start")
    def start(original: Any) -> None:
        nonlocal started
        if not started:  # Lightning's tuners run the loop more than once
            started = True
            _prepare_steps(trainer, techniques, loaders)
            if settings.trim_padding:  # around the splitting, which so sees a batch that is trimmed already
                trimmer.cover_training(undo)
        original()


def _settle_precision(trainer: Any, attachment: Attachment) -> None:
    ledger, device = attachment.ledger, trainer.strategy.root_device
    if "precision" not in ledger.asked.given():
        ledger.record(precision=precision_of(trainer))
        return
    precision = best_precision(device) if ledger.asked.precision == "auto" else ledger.asked.precision
    set_precision(trainer, precision)
    ledger.record(precision=precision)
    if attachment.own_precision:
        ledger.note_override("precision", attachment.own_precision)
    if precision in ("bf16", "fp16") and not has_hardware(precision, device):
        ledger.note(NoteKind.EMULATED, f"{precision} is emulated: this device has no {precision} instructions.")


def _record_placement(trainer: Any, attachment: Attachment) -> None:
    ledger, own, now = attachment.ledger, attachment.own_placement, Placement.of(trainer)
    asked = ledger.asked
    strategy = asked.strategy if isinstance(trainer.strategy, Sharded) else now.strategy
    ledger.record(accelerator=now.accelerator, devices=now.on_node, num_nodes=now.num_nodes, strategy=strategy)
    if asked.strategy == "fsdp" and now.ranks == asked.tensor_parallel:
        ledger.skip("strategy", "there is one data-parallel rank, so nothing to shard over")
    if own.ranks > 1:  # one device is seldom a choice
        ledger.note_override("devices", own.on_node)
        ledger.note_override("num_nodes", own.num_nodes)
        ledger.note_override("strategy", own.strategy)


def _prepare_model(trainer: Any, techniques: Techniques, loaders: Loaders) -> None:
    module, strategy, ledger = trainer.lightning_module, trainer.strategy, techniques.ledger
    apply_to_process(techniques, strategy.root_device)
    ledger.record(threads=torch.get_num_threads())
    is_sharded_already = isinstance(strategy, Sharded) and any(map(torch_internals.is_sharded, module.parameters()))
    if not is_sharded_already:
        mesh = strategy.make_mesh() if isinstance(strategy, Sharded) else None
        # A language model often computes its own loss, and compiled code would hide the count of valid tokens.
        counts_tokens = loaders.may_split and any(isinstance(layer, nn.Embedding) for layer in module.modules())
        blocks, obstacle = trainer.trainperf.blocks, graphs.why_no_graphs(trainer, loaders)
        apply_to_model(techniques, module, strategy.root_device, blocks, mesh, counts_tokens, obstacle)
        if ledger.asked.compile != "none" and records_graphs(ledger.applied.compile, strategy.root_device):
            graphs.mark_each_batch(techniques.undo, trainer)

    if ledger.asked.channels_last and ledger.applied.channels_last:

        @wrap(techniques.undo, strategy, "batch_to_device")
        def move(original: Any, *args: Any, **kwargs: Any) -> Any:
            return channels_last_batch(original(*args, **kwargs))


def _prepare_steps(trainer: Any, techniques: Techniques, loaders: Loaders) -> None:
    world = loaders.world
    apply_to_optimizers(techniques, trainer.lightning_module, trainer.optimizers)
    if loaders.resizes and len(internals.training_loaders(trainer)) > 1:
        raise Unsupported("batch_size, micro_batch_size and devices need one training loader, and there are several.")
    if world.is_ours:
        ranks.draw_apart(world.rank)
    if isinstance(trainer.strategy, Sharded) and world.ranks > 1:
        allow_partial_use(techniques.undo, trainer)
    if loaders.splits_steps or world.is_ours:
        split_steps(techniques.undo, loaders, trainer.trainperf.monitor)
        _note_batch_norm(techniques.undo, loaders)


def _note_batch_norm(undo: ExitStack, loaders: Loaders) -> None:
    trainer, world = loaders.trainer, loaders.world
    has_other_ranks = world.ranks != world.own_ranks and not internals.syncs_batch_norm(trainer.strategy)
    if not (loaders.splits_steps or has_other_ranks):
        return

    @wrap(undo, trainer.fit_loop, "advance")
    def start_epoch(original: Any) -> None:  # a frozen backbone may thaw in any of them
        layers = trainer.lightning_module.modules()
        if any(isinstance(layer, torch_internals.BatchNorm) and layer.training for layer in layers):
            text = "BatchNorm sees only part of each batch, so this is not quite the same training."
            loaders.ledger.note(NoteKind.BATCH_NORM, text)
        original()


def _hold_schedulers_on_skipped_steps(undo: ExitStack, trainer: Any) -> None:
    @wrap(undo, trainer.fit_loop.epoch_loop, "update_lr_schedulers")
    def update(original: Any, interval: str, update_plateau_schedulers: bool) -> None:
        if interval != "step" or not skipped_last_step(trainer):
            original(interval, update_plateau_schedulers)


def explain(error: RuntimeError, ledger: Ledger) -> Unsupported | None:
    """The setting behind an error of torch's, if there is one."""
    asked, precision = ledger.asked, ledger.applied.precision
    if any(sign in str(error) for sign in _OUT_OF_SHARED_MEMORY):
        return Unsupported(
            "The loader's workers ran out of shared memory. Enlarge /dev/shm (in Docker, --shm-size=8g), "
            "or use workers=0 or a smaller prefetch."
        )
    if asked.channels_last and (explained := explain_broken_view(error)):
        return explained
    if asked.compile != "none" and (explained := explain_overwritten_output(error, asked.compile)):
        return explained
    if asked.precision != "fp32" and "could not create a primitive" in str(error):
        cause = str(error).partition(". ")[0]
        return Unsupported(f"precision={precision}: this CPU has no kernel for the model ({cause}). Use fp32.")
    if is_sharded(asked) and "mixed torch.Tensor and DTensor" in str(error):
        return Unsupported(
            "Sharded weights met plain ones, as they do when a hook keeps an averaged copy. Use strategy=ddp."
        )
    if asked.attention != "auto":
        return explain_missing_kernel(error, asked.attention)
    return None
