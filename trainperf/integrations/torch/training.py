"""Drive one `Run` from what the watcher sees.

A batch begins with its first call of a model. It ends when, after a backward pass, the script asks its loader for
the next one, or calls a model again once the optimizers have stepped. The first batch runs as it was written and is
recorded. The settings of the model apply when it ends, and are checked on it before they touch a real step.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer

from trainperf._utils import torch_internals
from trainperf._utils.offload import save_on_host
from trainperf._utils.schedule import CheckSchedule
from trainperf.core.run import Run
from trainperf.integrations import accelerate
from trainperf.integrations.torch import models
from trainperf.integrations.torch.adapter import OUTSIDE_THE_MODEL, LoopAdapter
from trainperf.integrations.torch.calls import Call, Inputs, Recording, by_name, parameter_names
from trainperf.integrations.torch.passes import LoaderPass, Passes
from trainperf.integrations.torch.steps import Steps
from trainperf.records.applied import Ledger
from trainperf.settings import INPUT_KEYS
from trainperf.techniques.precision import AUTOCAST_DTYPES

if TYPE_CHECKING:
    from trainperf.integrations.torch.loop import Loop

_PRECISIONS = {dtype: name for name, dtype in AUTOCAST_DTYPES.items()}
_MAX_CALLS = 512  # that are recorded in one batch
# So many steps in a row of an optimizer of other weights mean that the script has gone on to another training.
_STEPS_OF_ANOTHER_TRAINING = 3


@dataclass(eq=False, slots=True)
class _Batch:
    is_open: bool = False
    source: LoaderPass | None = None
    recording: Recording | None = None
    has_grad: bool = False
    has_backward: bool = False
    stepped: set[int] = field(default_factory=set)
    was_skipped: bool = False
    is_over: bool = False  # if a model is called again


@dataclass(slots=True)
class _Called:
    """What is known of a module that the script calls."""

    names: list[str]
    is_frozen: bool
    trains_in_eval_mode: bool = False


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
        self.is_prepared = False
        self._called: dict[nn.Module, _Called] = {}  # in training batches
        self._layers: set[nn.Module] = set()
        self._methods: set[tuple[type, str]] = set()
        self._optimizers: dict[int, Optimizer] = {}
        self._schedule, self._is_due = CheckSchedule(), True
        self._loss: torch.Tensor | None = None  # the sum over the current optimizer step
        self._stepping: Optimizer | None = None
        self._evaluated: nn.Module | None = None  # the latest, if that was with gradients
        self._was_interrupted, self._other_steps = True, 0
        self.leave_out(left_out)
        self._record_placement()

    def leave_out(self, reasons: dict[str, str]) -> None:
        run = self.run
        run.settings = run.ledger.asked = run.loaders.settings = run.settings.without(*reasons)
        for key, reason in reasons.items():
            run.ledger.skip(key, reason)

    # Calls of models

    def call(self, module: nn.Module, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        has_grad = torch.is_grad_enabled()
        if name != "compute_loss" and (known := self._called.get(module)) is None and models.is_wrapper(module):
            self._enter_wrapper(module, has_grad)
            return function(*args, **kwargs)
        known = self._called.get(module) or self._meet(module)
        is_training = known is not None and self._is_training(module, known, has_grad)
        if self.batch.is_over and self._stepping is None and (is_training or known):
            self.end_batch() if is_training and has_grad else self._end_batch_on_this_rank()
        self.watcher.in_call = True
        self.passes.unused *= known is None
        try:
            if known is None:
                return function(*args, **kwargs)
            names = ["inputs"] if name == "compute_loss" else known.names
            call, inputs = Call(module, function, len(args), has_grad), by_name(names, args, kwargs)
            if self.adapter.own_precision or not self.is_prepared:
                call.autocast = self._autocast_of(module)
            return self._train(call, known, name, inputs) if is_training else self._evaluate(call, inputs)
        finally:
            self.watcher.in_call = False

    def note_recomputed(self, module: nn.Module) -> None:
        if not self.is_prepared and module in self._called:
            self.adapter.is_recomputed = True

    def _enter_wrapper(self, wrapper: nn.Module, has_grad: bool) -> None:
        if self.batch.is_over and self._stepping is None and has_grad:  # no check may begin within DDP's forward
            self.end_batch()
        if not self.is_prepared:
            self._methods.add((type(wrapper), "__call__"))
            if isinstance(wrapper, nn.parallel.DistributedDataParallel):
                self.adapter.ddp = wrapper

    def _meet(self, module: nn.Module) -> _Called | None:
        """None for a module that is no part of this training, such as a loss or an averaged copy of the model."""
        is_part = models.unwrap(module) in self._layers if self.is_prepared else True
        if not is_part or not (weights := list(module.parameters())):
            return None
        known = _Called(parameter_names(module), not any(weight.requires_grad for weight in weights))
        if self.is_prepared:
            self._called[module] = known
        return known

    def _is_training(self, module: nn.Module, known: _Called, has_grad: bool) -> bool:
        batch, passes = self.batch, self.passes
        if batch.has_grad and not batch.is_over:
            return True
        if passes.is_validating and not (has_grad and module.training and passes.train is None):
            return False
        if known.is_frozen:
            return True
        if has_grad:
            return module.training or known.trains_in_eval_mode or not self.is_prepared
        return module.training and passes.latest is not None  # as for pseudo-labels

    def _train(self, call: Call, known: _Called, name: str, inputs: Inputs) -> Any:
        if not self.batch.is_open:
            self._start_batch(inputs)
        batch = self.batch
        batch.has_grad |= call.has_grad and not known.is_frozen
        if batch.has_backward:
            self.monitor.before_forward()
        if not self.is_prepared:
            self._discover(call, known, name)
        if (recording := batch.recording) and len(recording.calls) < _MAX_CALLS:
            recording.add(call, inputs)
        else:
            recording = None
        if self.steps.is_needed and not torch_internals.in_function_transform():
            output = self.steps.call("train", call, inputs)
        elif self.is_prepared:
            output = call.run(inputs)
        else:
            with self._as_written(call):
                output = call.run(inputs)
        if recording:
            recording.watch(call, output)
        return output

    def _evaluate(self, call: Call, inputs: Inputs) -> Any:
        self._drop_batch()
        self._was_interrupted, self._evaluated = True, call.module if call.has_grad else None
        if (this := self.passes.latest) is not None:
            self.passes.note_validation(this)
        # One rank may evaluate alone, and a technique's experiment needs them all.
        if self.steps.is_needed and this and this.has_settings and self.run.world.size == 1:
            return self.steps.call("validate", call, inputs)
        return self.steps.as_written(call.run(inputs))

    def _discover(self, call: Call, known: _Called, name: str) -> None:
        adapter, module = self.adapter, call.module
        known.trains_in_eval_mode = not module.training
        if (
            name == "__call__"
            and (owner := models.forward_under_way())
            and (type(owner), "forward") not in self._methods
        ):
            self._methods.add((type(owner), "forward"))
            self.watcher.see_calls({(nn.Module, "__call__"), (type(owner), "forward")})
            self._drop_recording()  # the next batch shows the whole call
        self._called[module] = known
        self._methods |= {(type(module), name)} if name != "compute_loss" else set()
        adapter.own_precision = adapter.own_precision or _PRECISIONS.get(call.autocast)  # type: ignore[arg-type]
        adapter.is_recomputed |= torch_internals.is_being_checkpointed()
        if torch_internals.in_function_transform():
            adapter.why_hidden = "the model is called within a transform of torch.func"
        if not known.is_frozen:
            self.run.device = adapter.device = self.monitor.clock.device = next(module.parameters()).device

    def _as_written(self, call: Call) -> contextlib.ExitStack:
        undo = contextlib.ExitStack()
        if (
            torch_internals.uncompiled(call.module) is not call.module
        ):  # or it would be compiled again without our patch
            self.watcher.see_calls(set())
            undo.callback(self.watcher.see_calls, self._methods | {(nn.Module, "__call__")})
        elif self.run.settings.checkpointing != "none" and self.run.device.type == "cuda":
            undo.enter_context(save_on_host())  # the script may not fit without the setting
        return undo

    def _autocast_of(self, module: nn.Module) -> torch.dtype | None:
        device = self.run.device.type
        if torch.is_autocast_enabled(device):
            return torch.get_autocast_dtype(device)
        if self.is_prepared:
            return AUTOCAST_DTYPES.get(self._inner_precision or "")
        self._inner_precision = accelerate.precision_of(module)
        return AUTOCAST_DTYPES.get(self._inner_precision or "")

    _inner_precision: str | None = None

    # Loaders, backward passes and optimizers

    def before_load(self, this: LoaderPass, is_first: bool = False) -> None:
        batch, self._stepping = self.batch, None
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
            if self._evaluated in self._called:  # the script has not called `train()` again
                self._called[self._evaluated].trains_in_eval_mode = True
            self._start_batch({})
        batch = self.batch
        if not batch.has_backward and (source := batch.source) and (source.is_open or source.stage == "train"):
            self.passes.note_training(source)
        batch.has_backward = batch.has_grad = True
        if batch.source is None and len(self._optimizers or self.watcher.optimizers) == 1:
            batch.is_over = True
        if batch.recording:
            batch.recording.before_backward(roots)
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            loss = loss.detach().reshape(()).float()
            self._loss = loss if self._loss is None else self._loss + loss.to(self._loss.device)
        self.monitor.before_backward()

    def before_update(self, optimizer: Optimizer, has_closure: bool) -> None:
        if has_closure and self._stepping is None:
            if models.key_of(optimizer) in self.batch.stepped:
                self.end_batch()
            self._stepping = optimizer
        elif self.steps.is_needed and self._optimizers.get(models.key_of(optimizer)) is optimizer:
            with self.watcher.paused():
                self.run.guard.before_update(optimizer)

    def after_update(self, optimizer: Optimizer, may_be_skipped: bool = False) -> None:
        """With `may_be_skipped`, a GradScaler has been asked to step it, and may have."""
        if self._stepping is optimizer:
            self._stepping = None
        batch, key = self.batch, models.key_of(optimizer)
        if self.is_prepared and key not in self._optimizers and not self._adopt(optimizer):
            self._other_steps += not may_be_skipped
            if (
                self._other_steps >= _STEPS_OF_ANOTHER_TRAINING
                and self.run.world.size == 1
                and not self.watcher.trainer
            ):
                self.loop.finish()
            return
        if not batch.is_open or (may_be_skipped and key in batch.stepped):
            return
        if not batch.has_backward and batch.source:  # the script has set the gradients itself
            self.passes.note_training(batch.source)
        if not self.is_prepared:
            self._optimizers.setdefault(key, optimizer)
        is_again, self._other_steps = key in batch.stepped, 0
        batch.stepped.add(key)
        batch.has_backward, batch.was_skipped = True, batch.was_skipped or may_be_skipped
        batch.is_over = is_again or len(batch.stepped) >= len(self._optimizers if self.is_prepared else self._find())

    def _find(self) -> dict[int, Optimizer]:
        """The optimizers of the modules that were called, and any other that has stepped."""
        weights = {id(weight) for module in self._called for weight in module.parameters()}
        mine = [each for each in self.watcher.optimizers if not weights.isdisjoint(map(id, models.weights_of(each)))]
        return {models.key_of(each): each for each in mine or self.watcher.optimizers[-1:]} | self._optimizers

    def _adopt(self, optimizer: Optimizer) -> bool:
        """A script may make a new optimizer for the same model, as when it thaws layers."""
        weights = set(map(id, models.weights_of(optimizer)))
        if weights.isdisjoint(map(id, self.run.model.parameters())):
            return False
        kept = {k: each for k, each in self._optimizers.items() if weights.isdisjoint(map(id, models.weights_of(each)))}
        self._optimizers, self.run.optimizers = kept | {models.key_of(optimizer): optimizer}, list(kept.values())
        self.run.prepare_optimizer(optimizer)
        return True

    # Batches

    def _start_batch(self, inputs: Inputs) -> None:
        run, batch, passes = self.run, self.batch, self.passes
        if self._was_interrupted:
            self._was_interrupted = False
            self.monitor.clock.resume()
        batch.is_open, batch.source, passes.latest = True, passes.latest, None
        is_checked = self._is_due and any(key not in OUTSIDE_THE_MODEL for key in run.settings.changed())
        if is_checked or self.monitor.on_batch or not self.is_prepared:
            batch.recording = Recording()
        only = next(iter(inputs.values())) if len(inputs) == 1 else None
        this = batch.source or passes.train
        with self.watcher.paused():
            run.batch_start(only if isinstance(only, Mapping) else inputs, this.trained if this else 0)

    def end_batch(self) -> None:
        """All ranks must call this."""
        batch, run, was_prepared = self.batch, self.run, self.is_prepared
        if not batch.is_open:
            return
        try:
            if batch.recording and batch.has_backward:
                with self.steps.apart_from_the_script():
                    self._examine(batch.recording)
            if batch.stepped:
                run.record_loss(self._loss)
                self._loss = None
                self.adapter.skipped_steps += batch.was_skipped
            self._is_due |= (
                self._schedule.is_due() and run.guard.is_periodic and was_prepared
            ) or run.guard.wants_another_check
            with self.steps.apart_from_the_script() if self.monitor.on_step else self.watcher.paused():
                run.batch_end()
        finally:
            self._drop_recording()
            self.batch = _Batch()
        if self.is_prepared and not was_prepared:
            self.loop.report(run)

    def _end_batch_on_this_rank(self) -> None:
        """Where the other ranks may not follow, it stays open until the next batch, and is not timed."""
        self.end_batch() if self.run.world.size == 1 else self.monitor.exclude_step()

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

    def _examine(self, recording: Recording) -> None:
        run, monitor = self.run, self.monitor
        if is_first := not self.is_prepared:
            self._prepare(recording)
        can_repeat = bool(recording.calls) and not self.adapter.why_hidden
        if not all(run.world.gather(can_repeat)):
            return
        step, batch = self.steps.replayable(recording, 0.0 if self._loss is None else float(self._loss))
        for listener in list(monitor.on_batch):
            listener(step, batch)
        if self._is_due and (is_first or not monitor.is_tracing):
            self._is_due = False
            monitor.exclude_step()
            run.guard.check(step, batch)

    def _prepare(self, recording: Recording) -> None:
        run, adapter = self.run, self.adapter
        self._called = {call.module: self._called[call.module] for call in recording.calls}
        adapter.inspect(list(self._called))
        adapter.has_several_calls = len(recording.calls) > 1
        run.world, self._optimizers, model = adapter.world, self._find(), models.as_one(self._called)
        self.is_prepared, self._layers = True, set(model.modules())
        self.watcher.see_calls(self._methods)
        reasons = adapter.left_out(run.settings) | self.loop.out_of_scope(model)
        if run.loaders.train.loader is None and not self.batch.source:
            loader_keys = (key for key in INPUT_KEYS if key in run.settings.changed())
            reasons |= dict.fromkeys(loader_keys, "the training batches come from no DataLoader")
        self.leave_out(reasons)
        self._record_placement()
        models.keep_copies_clean(run.undo, model)
        self.steps.apply_precision()
        run.prepare_model(model)
        run.prepare_optimizer(*self._optimizers.values())
        run.prepare_step()
        is_guarded = run.guard.has_work and any(key not in OUTSIDE_THE_MODEL for key in run.settings.changed())
        self.steps.is_needed = bool(run.step_wrappers or run.batch_transforms or is_guarded or self.steps.autocasts)

    def _record_placement(self) -> None:
        adapter, ranks = self.adapter, self.adapter.local_ranks
        strategy = "fsdp" if adapter.is_sharded_by_script else "ddp"
        nodes = adapter.world.size // ranks
        self.run.ledger.record(accelerator=adapter.device.type, devices=ranks, num_nodes=nodes, strategy=strategy)
