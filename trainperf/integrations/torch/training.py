"""Drive one `Run` from what the watcher sees.

A batch begins with its first call of a model. It ends when, after a backward pass, the script asks its loader for
the next one, or calls a model again once the optimizers have stepped. The first batch runs as it was written and is
recorded. The settings of the model apply when it ends, and are checked on it before they touch a real step.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer

from trainperf._utils import torch_internals
from trainperf._utils.schedule import CheckSchedule
from trainperf.core.run import Run
from trainperf.integrations.torch import models
from trainperf.integrations.torch.adapter import OUTSIDE_THE_MODEL, LoopAdapter
from trainperf.integrations.torch.calls import Inputs, RecordedCall, by_name
from trainperf.integrations.torch.parts import Called, Parts
from trainperf.integrations.torch.passes import LoaderPass, Passes
from trainperf.integrations.torch.recording import CallRecording
from trainperf.integrations.torch.steps import Steps
from trainperf.measure.batches import count_samples
from trainperf.records.applied import Ledger
from trainperf.settings import INPUT_KEYS

if TYPE_CHECKING:
    from trainperf.integrations.torch.loop import Loop

# So many steps in a row of an optimizer of other weights mean that the script has gone on to another training.
_STEPS_OF_ANOTHER_TRAINING = 3
_MAX_CALLS_WITHOUT_GRAD = 64
# Where nobody reads the figures, the monitor is still needed until it has probed a step.
_MEASURED_STEPS = 3


@dataclass(eq=False, slots=True)
class _Batch:
    is_open: bool = False
    source: LoaderPass | None = None
    recording: CallRecording | None = None
    has_grad: bool = False
    has_backward: bool = False
    stepped: set[int] = field(default_factory=set)
    was_skipped: bool = False
    is_over: bool = False  # if a model is called again


class Training:
    def __init__(self, loop: Loop, ledger: Ledger) -> None:
        self.loop, self.watcher, self.monitor = loop, loop.watcher, loop.monitor
        weights = [weight for optimizer in self.watcher.optimizers[-1:] for weight in models.weights_of(optimizer)]
        self.adapter = LoopAdapter(self, weights[0].device if weights else torch.device("cpu"))
        left_out = self.adapter.left_out(ledger.asked)
        ledger.asked = ledger.asked.without(*left_out)
        self.run = run = Run(self.adapter, ledger, loop.monitor, loop.blocks, loop.is_guarded)
        self.loaders_undo = run.undo.pop_all()  # a pass may outlive its training
        run.model = models.Models()
        self.batch, self.passes, self.steps = _Batch(), Passes(self), Steps(run, self.adapter, self.watcher)
        self.is_prepared = self._is_quiet = False
        self.parts = Parts(run, self.adapter, self.watcher)
        self._schedule, self._is_due = CheckSchedule(), True
        self._loss: torch.Tensor | None = None  # the sum over the current optimizer step
        self._stepping: Optimizer | None = None
        self._evaluated: nn.Module | None = None  # the latest, if that was with gradients
        self._was_interrupted, self._has_stray_backward, self._other_steps = True, False, 0
        self.leave_out(left_out)
        self.run.ledger.record(**self.adapter.placement())

    def leave_out(self, reasons: dict[str, str]) -> None:
        run = self.run
        run.settings = run.ledger.asked = run.loaders.settings = run.settings.without(*reasons)
        self._changes_model = any(key not in OUTSIDE_THE_MODEL for key in run.settings.changed())
        for key, reason in reasons.items():
            run.ledger.skip(key, reason)

    def is_followed_by(self, optimizer: Optimizer) -> bool:
        """Whether this new optimizer begins another training, as the next fold of a cross-validation does."""
        is_between_passes = self.is_prepared and self._may_end and not self.passes.are_open
        return is_between_passes and not models.trains(optimizer, self.run.model)

    @property
    def _may_end(self) -> bool:
        """One rank alone may train a probe, and a Trainer says itself when its training ends."""
        return self.run.world.size == 1 and not self.watcher.trainer

    # Calls of models

    def call(self, module: nn.Module, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        has_grad, parts, is_over = torch.is_grad_enabled(), self.parts, self.batch.is_over and self._stepping is None
        if (known := parts.called.get(module)) is None and name != "compute_loss" and models.is_wrapper(module):
            if is_over and has_grad:  # no check may begin within DDP's forward
                self.end_batch()
            parts.add_wrapper(module)
            return function(*args, **kwargs)
        known = known or parts.meet(module)
        is_training = known is not None and self._is_training(module, known, has_grad)
        if is_over and known:
            self.end_batch() if is_training and has_grad else self._end_batch_on_this_rank()
        self.watcher.in_call = True
        try:
            if known is None:
                return function(*args, **kwargs)
            self.passes.unused = 0
            call = RecordedCall(module, function, len(args), has_grad)
            inputs = by_name(["inputs"] if name == "compute_loss" else known.names, args, kwargs)
            if self.adapter.own_precision or not self.is_prepared:
                call.autocast = parts.autocast_of(module)
            return self._train(call, known, name, inputs) if is_training else self._evaluate(call, inputs)
        finally:
            self.watcher.in_call = False

    def _is_training(self, module: nn.Module, known: Called, has_grad: bool) -> bool:
        batch, passes = self.batch, self.passes
        is_aside = not has_grad and (passes.is_validating or not (module.training or known.trains_in_eval_mode))
        if batch.has_grad and not batch.is_over and not (batch.has_backward and is_aside):
            return True
        if passes.is_validating and not (has_grad and module.training and passes.train is None):
            return False
        if known.is_frozen:
            return True
        if has_grad:
            return module.training or known.trains_in_eval_mode or not self.is_prepared
        # As for pseudo-labels, or the features for a linear probe.
        return passes.latest is not None and (module.training or known.runs_without_grad or not self.is_prepared)

    def _train(self, call: RecordedCall, known: Called, name: str, inputs: Inputs) -> Any:
        if not self.batch.is_open:
            self._start_batch(inputs)
        batch = self.batch
        batch.has_grad |= call.has_grad and not known.is_frozen
        if batch.has_backward:
            self.monitor.before_forward()
        if not self.is_prepared and not self.parts.add(call, known, name):
            self._drop_recording()  # the next batch will show the whole call
        if batch.recording and not batch.has_grad and len(batch.recording.calls) > _MAX_CALLS_WITHOUT_GRAD:
            self._drop_recording()  # as when features are extracted for the whole dataset first
        recording = batch.recording if batch.recording and batch.recording.add(call, inputs) else None
        if self.steps.is_needed and not torch_internals.in_function_transform():
            output = self.steps.call("train", call, inputs)
        elif self.is_prepared:
            output = call.run(inputs)
        else:
            with self.parts.as_written(call):
                output = call.run(inputs)
        if recording:
            recording.watch(call, output)
        return output

    def _evaluate(self, call: RecordedCall, inputs: Inputs) -> Any:
        self._drop_batch()
        if self.batch.is_open:
            self.monitor.exclude_step()
        self._was_interrupted, self._evaluated = True, call.module if call.has_grad else None
        if (this := self.passes.latest) is not None:
            self.passes.note_validation(this)
        # One rank may evaluate alone, and a technique's experiment needs them all.
        if self.steps.is_needed and this and this.has_settings and self.run.world.size == 1:
            return self.steps.call("validate", call, inputs)
        return self.steps.as_written(call.run(inputs))

    # Loaders, backward passes and optimizers

    def before_load(self, this: LoaderPass, is_first: bool = False) -> None:
        batch, self._stepping = self.batch, None
        if is_first and not self.is_prepared:  # the script may have tried its model out
            self._drop_batch()
        if this.stage != "train":
            if batch.has_backward:
                self._end_batch_on_this_rank()
            self._was_interrupted = True
            return
        if batch.has_backward or batch.stepped or (batch.has_grad and batch.source is this and this.trained):
            self.end_batch()
        elif batch.is_open and (batch.source is this or is_first):
            if batch.source and (self.passes.train or not (batch.has_grad and self.watcher.is_in_train_mode)):
                self.passes.note_validation(batch.source)
            self._drop_batch()
        if (is_first or self._was_interrupted) and not self.batch.is_open:
            self._was_interrupted = False
            self.monitor.clock.resume()

    def before_backward(self, roots: Any, loss: Any) -> None:
        if self.watcher.in_call and not self.is_prepared:
            self.adapter.why_hidden = "the model's forward runs the backward pass too"
        if not self.batch.is_open:
            if self._evaluated is not None or self.passes.is_validating:  # as for a saliency map, unless a step follows
                self._has_stray_backward = True
                return
            self._start_batch({})
        batch = self.batch
        if not batch.has_backward and (source := batch.source) and (source.is_open or source.stage == "train"):
            self.passes.note_training(source)
        batch.has_backward = batch.has_grad = True
        if batch.source is None and len(self.parts.optimizers or self.watcher.optimizers) == 1:
            batch.is_over = True
        if batch.recording:
            batch.recording.before_backward(roots)
        is_wanted = not self._is_quiet or batch.recording or self.steps.autocasts
        if is_wanted and isinstance(loss, torch.Tensor) and loss.numel() == 1:
            loss = loss.detach().reshape(()).float()
            self._loss = loss if self._loss is None else self._loss + loss.to(self._loss.device)
        self.monitor.before_backward()

    def before_update(self, optimizer: Optimizer, has_closure: bool) -> None:
        if has_closure and self._stepping is None:
            if models.key_of(optimizer) in self.batch.stepped:
                self.end_batch()
            self._stepping = optimizer
        elif self.steps.is_needed and self.parts.optimizers.get(models.key_of(optimizer)) is optimizer:
            with self.watcher.paused():
                self.run.guard.before_update(optimizer)

    def after_update(self, optimizer: Optimizer, may_be_skipped: bool = False) -> None:
        """With `may_be_skipped`, a GradScaler has been asked to step it, and may have."""
        if self._stepping is optimizer:
            self._stepping = None
        batch, key = self.batch, models.key_of(optimizer)
        if self.is_prepared and key not in self.parts.optimizers and not self.parts.adopt(optimizer):
            self._other_steps += not may_be_skipped
            if self._may_end and self._other_steps >= _STEPS_OF_ANOTHER_TRAINING:
                self.loop.finish()
            return
        if self._has_stray_backward and not batch.is_open:  # the script has not called `train()` again
            if self._evaluated in self.parts.called:
                self.parts.called[self._evaluated].trains_in_eval_mode = True
            self._start_batch({})
        if not batch.is_open or (may_be_skipped and key in batch.stepped):
            return
        if not batch.has_backward and batch.source:  # the script may set the gradients itself
            self.passes.note_training(batch.source)
        if not self.is_prepared:
            self.parts.optimizers.setdefault(key, optimizer)
        is_again, self._other_steps = key in batch.stepped, 0
        batch.stepped.add(key)
        batch.has_backward, batch.was_skipped = True, batch.was_skipped or may_be_skipped
        optimizers = self.parts.optimizers if self.is_prepared else self.parts.find_optimizers()
        batch.is_over = is_again or len(batch.stepped) >= len(optimizers)

    # Batches

    def _start_batch(self, inputs: Inputs) -> None:
        run, batch, passes = self.run, self.batch, self.passes
        if self._was_interrupted:
            self._was_interrupted = False
            self.monitor.clock.resume()
        self._evaluated, self._has_stray_backward = None, False
        batch.is_open, batch.source, passes.latest = True, passes.latest, None
        if (self._is_due and run.guard.watched) or self.monitor.on_batch or not self.is_prepared:
            batch.recording = CallRecording(self.steps.used)
        if self._is_quiet and not batch.recording:
            self.monitor.samples += run.share.total
            return
        only = next(iter(inputs.values())) if len(inputs) == 1 else None
        this = batch.source or passes.train
        start = run.count_samples if self._is_quiet else run.batch_start
        samples = only if isinstance(only, Mapping) else inputs
        # A loader that the script has only read through says nothing of this batch.
        start(samples, this.trained if this else 0, None if this or passes.are_open else count_samples(samples))

    def end_batch(self) -> None:
        """All ranks must call this."""
        batch, run, was_prepared = self.batch, self.run, self.is_prepared
        if not batch.is_open:
            return
        try:
            if batch.recording and batch.has_backward:
                with self.steps.apart_from_the_script():
                    self._examine(batch.recording)
            is_time = self._schedule.is_due() and run.guard.is_periodic and was_prepared
            self._is_due |= is_time or run.guard.wants_another_check
            self._finish_batch()
        finally:
            self._drop_recording()
            self.batch = _Batch()
        if self.is_prepared and not was_prepared:
            self.loop.report(run)
        if not (self._is_quiet or self.loop.is_measured) and self.monitor.steps > _MEASURED_STEPS and was_prepared:
            self._is_quiet = True
            if not self._changes_model:
                self.watcher.see_calls(set())

    def _finish_batch(self) -> None:
        batch, run, loss = self.batch, self.run, self._loss
        if batch.stepped:
            self._loss, self.adapter.skipped_steps = None, self.adapter.skipped_steps + batch.was_skipped
        if self._is_quiet:
            self.monitor.steps += bool(batch.stepped)
            if batch.stepped and loss is not None:
                run.guard.record_loss(loss)
            with self.steps.on_own_device():
                run.guard.batch_end()
        else:
            run.record_loss(loss if batch.stepped else None)
            with self.steps.apart_from_the_script() if self.monitor.on_step else self.steps.on_own_device():
                run.batch_end()

    def _end_batch_on_this_rank(self) -> None:
        """Where the other ranks may not follow, it stays open until the next batch, and is not timed."""
        if self.run.world.size == 1:
            self.end_batch()
        else:
            self.batch.is_over = True
            self.monitor.exclude_step()

    def _drop_batch(self) -> None:
        """No backward pass has followed its calls, so it was an evaluation."""
        if self.batch.is_open and not self.batch.has_backward:
            self._drop_recording()
            self.monitor.drop_batch()
            self.batch, self._was_interrupted = _Batch(), True

    def _drop_recording(self) -> None:
        if self.batch.recording:
            self.batch.recording.close()
        self.batch.recording = None

    def _examine(self, recording: CallRecording) -> None:
        run, monitor = self.run, self.monitor
        recording.drop_unused_calls()
        if is_first := not self.is_prepared:
            self._prepare(recording)
        can_repeat = bool(recording.calls) and recording.is_complete and not self.adapter.why_hidden
        if not all(run.world.gather(can_repeat)):
            return
        step, batch = self.steps.replayable(recording, 0.0 if self._loss is None else float(self._loss))
        for listener in list(monitor.on_batch):
            listener(step, batch)
        if self._is_due and (is_first or not monitor.is_tracing):
            self._is_due = False
            monitor.exclude_step()
            run.guard.check(step, batch)

    def _prepare(self, recording: CallRecording) -> None:
        run, adapter = self.run, self.adapter
        model, self.is_prepared = self.parts.settle(recording), True
        run.world = adapter.world
        reasons = adapter.left_out(run.settings) | self.loop.out_of_scope(model)
        if run.loaders.train.loader is None and not self.batch.source:
            loader_keys = (key for key in INPUT_KEYS if key in run.settings.changed())
            reasons |= dict.fromkeys(loader_keys, "the training batches come from no DataLoader")
        self.leave_out(reasons)
        self.run.ledger.record(**self.adapter.placement())
        if self._changes_model:
            models.keep_copies_clean(run.undo, model)
        self.steps.apply_precision()
        run.prepare_model(model)
        run.prepare_optimizer(*self.parts.optimizers.values())
        run.prepare_step()
        is_guarded = run.guard.has_work and self._changes_model
        self.steps.is_needed = bool(run.step_wrappers or run.batch_transforms or is_guarded or self.steps.autocasts)
