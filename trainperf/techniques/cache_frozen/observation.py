"""Run a frozen layer, and see whether it does anything but compute its outputs."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from trainperf._utils import torch_internals
from trainperf._utils.intercept import as_written
from trainperf._utils.lazy_tensor import LazyTensor
from trainperf._utils.rng import RNGState
from trainperf._utils.snapshot_entries import has_plain_memory
from trainperf.measure.flops import flops_of
from trainperf.techniques.cache_frozen.calls import (
    FrozenCall,
    FrozenOutput,
    Link,
    OutputForm,
    Refusal,
    TensorForm,
    take_apart,
)
from trainperf.techniques.cache_frozen.contents import TensorContents
from trainperf.techniques.cache_frozen.state import LayerState

# Whole layers in one operator, as nn.TransformerEncoderLayer runs without gradients.
_FUSED_LAYERS = ("_transformer_encoder_layer_fwd", "_native_multi_head_attention")


def refusal_on_sight(state: LayerState) -> Refusal | None:
    if any(isinstance(module, torch_internals.BatchNorm) and module.training for module in state.modules):
        return Refusal("has BatchNorm in training mode", changes_buffers=True)
    if state.has_inner_hooks:
        return Refusal("has hooks on its layers", hides_inner_layers=False)
    if not state.contents.is_complete or any(isinstance(module, torch.jit.ScriptModule) for module in state.modules):
        return Refusal("has weights or code whose changes cannot be seen")
    return None


def observe(call: FrozenCall, given: list[torch.Tensor], may_need_grad: bool) -> tuple[Any, Refusal | None]:
    """Make the call for real, and fill in its outcome and outputs. After a refusal, the caller is owed its output."""
    signature, state = call.signature, call.signature.state
    inputs = [
        each.call.compute()[each.output].clone() if isinstance(each, Link) else each.tensor for each in call.inputs
    ]
    args, kwargs = call.arguments.fill(inputs)
    before, tensors = take_apart((args, kwargs), is_output=False)[0].description, TensorContents(state.tensors)
    tensors.have_changed(tensors.look(0))
    random_state = RNGState(holders=state.generators)
    with as_written(), _OperatorWatch() as watch:
        output = call.forward(*args, **kwargs)
    structure, outputs = take_apart(output, is_output=True)
    written = [place for place, each in enumerate(inputs) if each.untyped_storage().data_ptr() in watch.written]
    returned = [(place, at) for place in written for at, each in enumerate(outputs) if each is inputs[place]]
    is_in_place = len(written) == len(returned) == 1 and isinstance(call.inputs[written[0]], Link) and not may_need_grad

    refusal = None
    if watch.has_drawn or random_state.changed():
        refusal = Refusal("draws random numbers, as dropout does in training mode")
    elif tensors.have_changed(tensors.look(float("inf"))):
        refusal = Refusal("changes its own buffers", changes_buffers=True)
    elif not state.holds():
        refusal = Refusal("changes its own attributes", hides_inner_layers=False)
    elif (written and not is_in_place) or take_apart((args, kwargs), is_output=False)[0].description != before:
        refusal = Refusal("changes its input in place", hides_inner_layers=False)
    elif structure.description is None or not outputs:
        refusal = Refusal("returns something other than tensors", hides_inner_layers=False)
    elif not may_need_grad and any(each.requires_grad for each in outputs):
        refusal = Refusal("returns a tensor that needs a gradient")
    if refusal:
        for place, each in enumerate(given):
            if isinstance(each, FrozenOutput) and isinstance(call.inputs[place], Link):
                each.value()
                each.source = inputs[place]  # the layer may have changed, kept or returned it
        return output, refusal
    signature.overwrites = returned[0] if is_in_place else None
    call.outputs = [each.value() if isinstance(each, LazyTensor) else each.detach() for each in outputs]
    call.outcome = OutputForm(structure, list(map(TensorForm.of, outputs)), watch.flops)
    return output, None


class _OperatorWatch(torch_internals.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.flops, self.has_drawn, self.written = 0, False, set[int]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "overloadpacket", func).__name__
        if torch.is_inference_mode_enabled() and hasattr(func, "decompose"):  # there `linear` arrives as it is
            with self:
                if (output := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return output
        written = filter(has_plain_memory, torch_internals.written_tensors(func, args, kwargs))
        self.written |= {each.untyped_storage().data_ptr() for each in written if each.numel()}
        self.has_drawn |= kwargs.get("generator") is not None
        output = func(*args, **kwargs)
        with contextlib.suppress(RuntimeError):  # a nested tensor has no shape
            if name in _FUSED_LAYERS:
                weights = (each for each in args if isinstance(each, torch.nn.Parameter))
                self.flops += 2 * args[0].numel() // args[0].size(-1) * sum(map(torch.numel, weights))
            self.flops += flops_of(name, args, output)
        return output
