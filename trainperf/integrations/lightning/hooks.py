"""Drive a `Run` from Lightning's loop: by a callback where Lightning has a hook, and by wrapping a method elsewhere."""

import contextlib
import functools
import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch

from trainperf._utils.patch import override, wrap
from trainperf._utils.step import Step, loss_of
from trainperf.core.run import Run
from trainperf.errors import Unsupported
from trainperf.integrations.lightning import lightning_internals as internals
from trainperf.integrations.lightning.adapter import LightningAdapter
from trainperf.integrations.lightning.added_ranks import act_as_one_device
from trainperf.integrations.lightning.amp import (
    check_loss_scaling,
    guard_precision,
    look_for_own_halves,
    precision_of,
    set_precision,
    skipped_last_step,
    start_loss_scaling,
    widen_for_hooks,
)
from trainperf.integrations.lightning.checkpoints import ENTRY, VERSION, accept_all_checkpoint_formats
from trainperf.integrations.lightning.lightning_internals import Callback
from trainperf.integrations.lightning.placement import Placement
from trainperf.techniques.precision import choose_precision, is_strict


def start_run(undo: ExitStack, trainer: Any) -> Run:
    """Put an attached trainer's settings in force for one fit, validation, test or prediction, until `undo` closes."""
    attachment, adapter = trainer.trainperf, LightningAdapter(trainer)
    run = Run(
        adapter, attachment.start_ledger(undo, trainer), attachment.monitor, attachment.blocks, attachment.is_guarded
    )
    undo.enter_context(run.undo)
    add_callback(trainer)
    _settle_precision(run, trainer)
    _record_placement(run, trainer)
    accept_all_checkpoint_formats(run.undo, trainer)
    if adapter.is_sharded:  # weights that were gathered in inference mode could not be trained afterwards
        for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            run.undo.callback(override(loop, "inference_mode", False))
    if run.world.overrides_ranks and adapter.is_training:
        adapter.world_size_readers.watch(run.undo)
        act_as_one_device(run.undo, trainer)
    _hook_setup(run, trainer)
    _hook_training_loop(run, trainer)
    return run


def add_callback(trainer: Any) -> None:
    if not any(isinstance(callback, RunCallback) for callback in trainer.callbacks):
        trainer.callbacks.insert(0, RunCallback())  # first, so that a step's time includes the other callbacks


def batch_loss(trainer: Any, outputs: Any) -> torch.Tensor | None:
    """From what `on_train_batch_end` is given. Lightning has divided it by the number of batches in a step."""
    loss = loss_of(outputs)
    return None if loss is None else loss.detach().reshape(()).float() * trainer.accumulate_grad_batches


class RunCallback(Callback):
    """Lightning calls a callback's hooks by name, so this one serves a Trainer of either import."""

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        planned = trainer.estimated_stepping_batches
        trainer.trainperf.monitor.train_start(planned - trainer.global_step if planned > 0 else math.inf)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        trainer.trainperf.run.batch_start(batch, batch_idx)

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: torch.Tensor) -> None:
        trainer.trainperf.run.adapter.has_begun_backward = True
        trainer.trainperf.monitor.before_backward()

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        if not pl_module.automatic_optimization:  # another pass may follow, as in a GAN
            trainer.trainperf.monitor.before_forward()

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        trainer.trainperf.run.guard.before_update(optimizer)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, *_: Any) -> None:
        trainer.trainperf.run.adapter.has_begun_backward = False
        trainer.trainperf.run.record_loss(batch_loss(trainer, outputs))
        widen_for_hooks(trainer.trainperf.run, trainer, outputs or {})

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        widen_for_hooks(trainer.trainperf.run, trainer)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        trainer.trainperf.monitor.validated = 0.0
        widen_for_hooks(trainer.trainperf.run, trainer)

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        monitor = trainer.trainperf.monitor
        with monitor.measuring("The number of validation samples"):
            monitor.count_validation_batch(batch, internals.validation_loaders(trainer)[dataloader_idx], batch_idx)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            trainer.trainperf.monitor.validation_end()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        trainer.trainperf.monitor.train_end()
        trainer.trainperf.reporter.say_skipped(trainer.trainperf.ledger)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # Not in state_dict: Lightning's own Trainer would then ask for this callback.
        monitor = trainer.trainperf.monitor
        checkpoint[ENTRY] = {"version": VERSION, "samples": monitor.samples, "seconds": monitor.seconds}
        if (ledger := trainer.trainperf.ledger).switched_off:
            checkpoint[ENTRY] |= {"switched_off": dict(ledger.switched_off), "strict": is_strict(ledger.asked)}

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        monitor, saved = trainer.trainperf.monitor, checkpoint.get(ENTRY, {})
        monitor.samples, monitor.earlier_seconds = saved.get("samples", 0), saved.get("seconds", 0.0)
        ledger = trainer.trainperf.run.ledger
        for key, reason in saved.get("switched_off", {}).items():
            is_named_now = key == "precision" and saved["strict"] and not is_strict(ledger.asked)
            if key in ledger.asked.changed() and not is_named_now:
                ledger.switch_off(key, reason)


def _settle_precision(run: Run, trainer: Any) -> None:
    ledger, precision = run.ledger, choose_precision(run.ledger, run.device)
    with ledger.attempt("precision"):
        set_precision(trainer, precision)
    if precision is None or "precision" in ledger.no_effect:
        set_precision(trainer, None)
        ledger.record(precision=precision_of(trainer))
    elif own := trainer.trainperf.own_precision:
        ledger.note_override("precision", own)
    guard_precision(run, trainer)


def _record_placement(run: Run, trainer: Any) -> None:
    ledger, asked, own, now = run.ledger, run.settings, trainer.trainperf.own_placement, Placement.of(trainer)
    strategy = asked.strategy if run.adapter.is_sharded else now.strategy
    ledger.record(accelerator=now.accelerator, devices=now.on_node, num_nodes=now.num_nodes, strategy=strategy)
    if asked.strategy == "fsdp" and now.ranks == asked.tensor_parallel:
        ledger.skip("strategy", "there is one data-parallel rank, so nothing to shard over")
    if own.ranks > 1:  # one device is seldom a deliberate choice
        ledger.note_override("devices", own.on_node)
        ledger.note_override("num_nodes", own.num_nodes)
        ledger.note_override("strategy", own.strategy)


def _hook_setup(run: Run, trainer: Any) -> None:
    steps = _StepHooks(run, trainer)

    @wrap(run.undo, trainer.strategy, "setup")
    def set_up(original: Any, trainer: Any) -> None:
        # configure_model has run and weights are restored. DDP and the optimizers are yet to come.
        run.prepare_model(trainer.lightning_module)
        steps.hook_evaluation()
        original(trainer)

    @internals.around_loader_preparation(run.undo, trainer)
    def prepare_loader(original: Any, loader: Any, shuffle: bool, mode: Any) -> Any:
        if replace_loader := trainer.trainperf.replace_loader:
            loader = replace_loader(loader)
        stage = "validate" if mode == "sanity_check" else mode.value
        return run.prepare_dataloader(loader, stage, lambda plain: original(plain, shuffle, mode))

    @functools.cache  # Lightning's tuners run the loop more than once
    def prepare_training() -> None:
        run.prepare_optimizer(*trainer.optimizers)
        check_loss_scaling(run, trainer)
        look_for_own_halves(run, trainer)
        if run.loaders.resizes and len(internals.training_loaders(trainer)) > 1:
            raise Unsupported("batch_size, micro_batch_size and devices need one training loader, not several.")
        run.prepare_step()
        steps.hook_training()

    @wrap(run.undo, trainer.fit_loop, "on_run_start")
    def start(original: Any) -> None:
        prepare_training()
        original()


def _hook_training_loop(run: Run, trainer: Any) -> None:
    loop = trainer.fit_loop.epoch_loop

    @wrap(run.undo, loop, "on_run_start")
    def start_epoch(original: Any, fetcher: Any) -> None:
        run.monitor.clock.resume()  # restarting the loader is part of training
        original(fetcher)

    @wrap(run.undo, loop, "on_advance_end")
    def end_batch(original: Any, fetcher: Any) -> None:
        run.batch_end()
        start_loss_scaling(run, trainer)
        original(fetcher)

    @wrap(run.undo, loop.val_loop, "run")
    def validate(original: Any) -> Any:
        results = original()
        run.monitor.clock.resume()
        return results

    @wrap(run.undo, loop, "update_lr_schedulers")
    def hold_schedulers_on_skipped_steps(original: Any, interval: str, update_plateau_schedulers: bool) -> None:
        if interval != "step" or not skipped_last_step(trainer):
            original(interval, update_plateau_schedulers)


class _StepHooks:
    """Only what some technique uses is wrapped, so that a step costs no more than it must."""

    def __init__(self, run: Run, trainer: Any) -> None:
        self.run, self.trainer = run, trainer
        self.loader_index = 0
        self.zero_grad: Any = None

    def hook_evaluation(self) -> None:
        run, strategy = self.run, self.trainer.strategy
        if run.step_wrappers or run.batch_transforms:
            wrap(run.undo, strategy, "batch_to_device")(self._to_device)
        for stage in ("validate", "test", "predict") if run.step_wrappers else ():
            wrap(run.undo, strategy, run.adapter.step_methods[stage])(functools.partial(self._step, stage))
        for stage in ("validate", "test", "predict") if run.guard.has_work else ():
            wrap(run.undo, strategy, run.adapter.step_methods[stage])(functools.partial(self._evaluate, stage))

    def hook_training(self) -> None:
        run, trainer = self.run, self.trainer
        if run.loaders.train.interceptor:
            wrap(run.undo, trainer.precision_plugin, "convert_input")(self._receive)
        if run.step_wrappers:
            wrap(run.undo, trainer.strategy, "training_step")(functools.partial(self._step, "train"))
        if run.guard.has_work:
            epoch_loop = trainer.fit_loop.epoch_loop
            for loop in (epoch_loop.automatic_optimization, epoch_loop.manual_optimization):
                wrap(run.undo, loop, "run")(self._train)
        if run.calls_zero_grad:
            internals.take_over_zero_grad(run.undo, trainer, functools.partial(setattr, self, "zero_grad"))
        if run.around_backward:
            wrap(run.undo, trainer.strategy, "backward")(self._manual_backward)
        if run.after_backward:
            wrap(run.undo, trainer.precision_plugin, "post_backward")(self._post_backward)

    def _receive(self, original: Any, batch: Any) -> Any:
        if self.trainer.training and len(internals.training_loaders(self.trainer)) == 1:
            self.run.loaders.receive(batch)
        return original(batch)

    def _to_device(self, original: Any, batch: Any, device: Any = None, dataloader_idx: int = 0) -> Any:
        self.loader_index = dataloader_idx  # a step is told it only if it asks
        return self.run.prepare_batch(original(batch, device, dataloader_idx))

    def _train(self, original: Any, *args: Any) -> Any:
        """The last of `args` holds the arguments of `training_step` by name, the batch first."""
        if not self.run.monitor.in_batch:  # Lightning's tuners take the callbacks away
            return original(*args)
        arguments = args[-1]
        (name, batch), *rest = arguments.items()

        def train_batch(samples: Any) -> Any:
            arguments[name] = samples
            return original(*args)

        step = self._make_step("train", self.trainer.strategy.training_step, [value for _, value in rest])
        return self.run.guard.train(step, batch, train_batch)

    def _evaluate(self, stage: str, original: Any, batch: Any, *args: Any) -> Any:
        step = self._make_step(stage, original, args)
        return self.run.guard.retrying(step, batch, step.forward)

    def _step(self, stage: str, original: Any, batch: Any, *args: Any) -> Any:
        if stage == "train" and not self.run.monitor.in_batch:
            self.run.count_samples(batch, self.trainer.fit_loop.epoch_loop.batch_idx)
        return self.run.step(self._make_step(stage, original, args), batch)

    def _make_step(self, stage: str, forward: Any, args: Sequence[Any]) -> Step:
        method = getattr(self.trainer.lightning_module, self.run.adapter.step_methods[stage])
        return Step(
            stage,
            function=lambda samples: method(samples, *args),
            forward=lambda samples: forward(samples, *args),
            loader_index=self.loader_index,
            zero_grad=self.zero_grad,
            backward=self._backward,
            no_sync=getattr(self.trainer.strategy, "block_backward_sync", contextlib.nullcontext),
        )

    def _backward(self, loss: torch.Tensor) -> None:
        trainer, scaler = self.trainer, getattr(self.trainer.precision_plugin, "scaler", None)
        loss = loss / trainer.accumulate_grad_batches
        trainer.precision_plugin.backward(scaler.scale(loss) if scaler else loss, self.run.model, trainer.optimizers[0])

    def _manual_backward(self, original: Any, loss: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        assert self.run.around_backward
        with self.run.around_backward(loss) as weighted:
            return original(weighted, *args, **kwargs)

    def _post_backward(self, original: Any, *args: Any) -> Any:
        for hook in self.run.after_backward:
            hook()
        return original(*args)
