"""NHWC layout for convolutions."""

from __future__ import annotations

import traceback
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from trainperf._utils.patch import Undo, undo_all
from trainperf._utils.tree import tree_map
from trainperf.errors import NoEffect, Unsupported
from trainperf.techniques.fused_optimizer import match_layout

if TYPE_CHECKING:
    from trainperf.core.run import Run

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
_CONVOLUTIONS = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def apply_channels_last(run: Run) -> None:
    @run.undo.callback
    def restore_optimizer_state() -> None:
        for optimizer in run.optimizers if run.changed_layout else ():
            match_layout(optimizer)

    model, own = run.model, is_channels_last(run.model)
    # FSDP2 holds weights contiguously. Only the inputs change then, and the convolutions follow them.
    convert_weights = not (run.adapter.is_sharded and run.world.ranks > 1)
    run.apply("channels_last", channels_last, model, convert_weights, own=own, switch_off=lambda: channels_first(model))
    run.changed_layout = is_channels_last(model) != own
    if run.settings.channels_last and run.ledger.applied.channels_last:
        run.batch_transforms.append(channels_last_batch)


def channels_last(model: nn.Module, convert_weights: bool = True) -> Undo:
    """A layer that is added later keeps its layout, and still computes in NHWC because its input is."""
    # Not model.to(memory_format=...): that also reorders 4-D tensors which are not images, and fails on 5-D ones.
    if not any(isinstance(module, _CONVOLUTIONS) for module in model.modules()):
        raise NoEffect("the model has no 2-D or 3-D convolutions")
    weights = _filters(model) if convert_weights else []
    return undo_all([_convert(weight, _FORMATS[weight.dim()]) for weight in weights])


def channels_first(model: nn.Module) -> Undo:
    return undo_all([_convert(weight, torch.contiguous_format) for weight in _filters(model)])


def is_channels_last(model: nn.Module) -> bool:
    return any(w.is_contiguous(memory_format=_FORMATS[w.dim()]) and not w.is_contiguous() for w in _filters(model))


def _filters(model: nn.Module) -> list[nn.Parameter]:
    """Frozen ones too, since they may thaw."""
    weights = (p for module in model.modules() if isinstance(module, _CONVOLUTIONS) for p in module.parameters())
    return [p for p in dict.fromkeys(weights) if not nn.parameter.is_lazy(p) and p.dim() in _FORMATS]


def _convert(weight: nn.Parameter, layout: torch.memory_format) -> Undo:
    before = torch.contiguous_format if weight.is_contiguous() else _FORMATS[weight.dim()]

    def convert(layout: torch.memory_format) -> None:
        weight.data = weight.data.to(memory_format=layout)
        if weight.grad is not None:
            weight.grad = weight.grad.to(memory_format=layout)

    convert(layout)
    return lambda: convert(before)


def channels_last_batch(batch: Any) -> Any:
    """The batch with its images in NHWC. Anything else in it is left as it is."""

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        is_dense = tensor.layout == torch.strided and not tensor.is_nested
        if not (is_dense and tensor.dim() in _FORMATS and tensor.is_floating_point() and tensor.is_contiguous()):
            return tensor
        return tensor.contiguous(memory_format=_FORMATS[tensor.dim()])

    return tree_map(batch, torch.Tensor, convert)


def explain_broken_view(error: BaseException) -> Unsupported | None:
    """Turn torch's complaint about `.view` into one that points at the model's line."""
    message = str(error)
    if "view size is not compatible" not in message and "Cannot view a tensor with shape" not in message:
        return None
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((f for f in reversed(frames) if ".view" in (f.line or "")), frames[-1])
    return Unsupported(
        f'channels_last=true breaks `{frame.line}` in "{frame.filename}", line {frame.lineno}. '
        "Use .reshape or .flatten in place of .view there, or set channels_last=false."
    )
