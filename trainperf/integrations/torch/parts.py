"""Learn from a loop's first batch which modules and optimizers take part in its training."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.optim import Optimizer

from trainperf._utils import torch_internals
from trainperf._utils.offload import save_on_host
from trainperf.core.run import Run
from trainperf.integrations import accelerate
from trainperf.integrations.torch import models
from trainperf.integrations.torch.adapter import LoopAdapter
from trainperf.integrations.torch.calls import RecordedCall, parameter_names
from trainperf.integrations.torch.recording import CallRecording
from trainperf.techniques.precision import AUTOCAST_DTYPES

if TYPE_CHECKING:
    from trainperf.integrations.torch.watcher import Watcher

_PRECISIONS: dict[torch.dtype | None, str] = {dtype: name for name, dtype in AUTOCAST_DTYPES.items()}
_EVERY_MODULE = {(nn.Module, "__call__")}


@dataclass(slots=True)
class Called:
    """What is known of a module that the script calls."""

    names: list[str]  # of its arguments
    is_frozen: bool  # whether no optimizer trains it
    trains_in_eval_mode: bool = False
    runs_without_grad: bool = False  # in training


class Parts:
    """Until `settle`, the calls of all modules are watched. After it, only those of the classes that were called."""

    def __init__(self, run: Run, adapter: LoopAdapter, watcher: Watcher) -> None:
        self.run, self.adapter, self.watcher = run, adapter, watcher
        self.called: dict[nn.Module, Called] = {}
        self.optimizers: dict[int, Optimizer] = {}  # by `models.key_of`
        self._layers: set[nn.Module] | None = None
        self._methods: set[tuple[type, str]] = set()
        self._inner_autocast: torch.dtype | None = None

    def meet(self, module: nn.Module) -> Called | None:
        """None for a module that is no part of this training, such as a loss or an averaged copy of the model."""
        is_part = self._layers is None or models.unwrap(module) in self._layers
        if not is_part or not (weights := list(module.parameters())):
            return None
        known = Called(parameter_names(module), not any(map(self.watcher.is_trained, weights)))
        if self._layers is not None:
            self.called[module] = known
        return known

    def add(self, call: RecordedCall, known: Called, name: str) -> bool:
        """False if it is only a part of a `forward` that the script has called directly, which is then watched too."""
        adapter, module = self.adapter, call.module
        known.trains_in_eval_mode, self.called[module] = not module.training, known
        self._methods |= {(type(module), name)} if name != "compute_loss" else set()
        adapter.own_precision = _PRECISIONS.get(call.autocast, adapter.own_precision)
        adapter.is_recomputed |= torch_internals.is_being_checkpointed()
        if torch_internals.in_function_transform():
            adapter.why_hidden = "the model is called within a transform of torch.func"
        if not known.is_frozen:
            self.run.device = adapter.device = self.run.monitor.clock.device = next(module.parameters()).device
        owner = models.forward_under_way() if name == "__call__" else None
        if owner is None or (type(owner), "forward") in self._methods:
            return True
        self._methods.add((type(owner), "forward"))
        self._see_every_call()
        return False

    def add_wrapper(self, wrapper: nn.Module) -> None:
        if self._layers is None:
            self._methods.add((type(wrapper), "__call__"))
            if isinstance(wrapper, nn.parallel.DistributedDataParallel):
                self.adapter.ddp = wrapper

    def note_recomputed(self, module: nn.Module) -> None:
        self.adapter.is_recomputed |= self._layers is None and module in self.called

    def as_written(self, call: RecordedCall) -> contextlib.ExitStack:
        """The context of a call in the first batch."""
        undo = contextlib.ExitStack()
        if torch_internals.uncompiled(call.module) is not call.module:  # or it would compile again without our patch
            self.watcher.see_calls(set())
            undo.callback(self._see_every_call)
        elif self.run.settings.checkpointing != "none" and self.run.device.type == "cuda":
            undo.enter_context(save_on_host())  # the script may not fit without the setting
        return undo

    def autocast_of(self, module: nn.Module) -> torch.dtype | None:
        """The script's own, in a call that begins now."""
        if torch.is_autocast_enabled(device := self.run.device.type):
            return torch.get_autocast_dtype(device)
        if self._layers is None:
            self._inner_autocast = AUTOCAST_DTYPES.get(accelerate.precision_of(module) or "")
        return self._inner_autocast

    def settle(self, recording: CallRecording) -> nn.Module:
        """Returns the model, or one module that holds them all."""
        self.called = {call.module: self.called[call.module] for call in recording.calls}
        for call in recording.calls:
            self.called[call.module].runs_without_grad |= not call.has_grad
        self.adapter.inspect(list(self.called))
        self.adapter.differentiates_twice = recording.has_second_derivative
        if not recording.is_complete:
            self.adapter.why_hidden = "the calls of the model are too many to record, or their arguments have no copy"
        self.optimizers, model = self.find_optimizers(), models.as_one(self.called)
        self._layers = set(model.modules())
        self.watcher.see_calls(self._methods)
        return model

    def find_optimizers(self) -> dict[int, Optimizer]:
        """Those of the modules that were called, and any other that has stepped."""
        weights, alive = {id(each) for module in self.called for each in module.parameters()}, self.watcher.optimizers
        mine = [each for each in alive if not weights.isdisjoint(map(id, models.weights_of(each)))]
        return {models.key_of(each): each for each in mine or alive[-1:]} | self.optimizers

    def adopt(self, optimizer: Optimizer) -> bool:
        """Whether it is a new optimizer for the same model, as when the script thaws layers."""
        if not models.trains(optimizer, self.run.model):
            return False
        weights = set(map(id, models.weights_of(optimizer)))
        kept = {k: each for k, each in self.optimizers.items() if weights.isdisjoint(map(id, models.weights_of(each)))}
        for module, known in self.called.items():
            known.is_frozen = not any(map(self.watcher.is_trained, module.parameters()))
        self.optimizers, self.run.optimizers = kept | {models.key_of(optimizer): optimizer}, list(kept.values())
        with self.watcher.paused():
            self.run.prepare_optimizer(optimizer)
        return True

    def _see_every_call(self) -> None:
        self.watcher.see_calls(_EVERY_MODULE | {method for method in self._methods if method[1] == "forward"})
