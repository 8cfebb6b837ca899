"""NHWC layout for convolutions."""

from __future__ import annotations

import contextlib
import functools
import traceback
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from trainperf._utils.patch import Undo, undo_all
from trainperf._utils.tree import tree_map
from trainperf.errors import NoEffect, Unsupported
from trainperf.techniques.channels_last_views import FORMATS, allow_views, is_view_error
from trainperf.techniques.fused_optimizer import match_layout

if TYPE_CHECKING:
    from trainperf.core.run import Run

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
    if not (run.settings.channels_last and run.ledger.applied.channels_last):
        return
    # A 5-D batch is more often a stack of images than a video, and must then stay as it is.
    dims = {len(module.kernel_size) + 2 for module in model.modules() if isinstance(module, _CONVOLUTIONS)}

    def convert_batch(batch: Any) -> Any:
        is_off = "channels_last" in run.ledger.switched_off  # the loader may go on giving NHWC
        return channels_first_batch(batch) if is_off else channels_last_batch(batch, dims)

    run.batch_transforms.append(convert_batch)
    if not own:
        run.guard.compare("channels_last", functools.partial(_original_layout, model), channels_first_batch)


def channels_last(model: nn.Module, convert_weights: bool = True) -> Undo:
    """A layer that is added later keeps its layout, and still computes in NHWC because its input is."""
    # Not model.to(memory_format=...): that also reorders 4-D tensors which are not images, and fails on 5-D ones.
    if not any(isinstance(module, _CONVOLUTIONS) for module in model.modules()):
        raise NoEffect("the model has no 2-D or 3-D convolutions")
    weights = _filters(model) if convert_weights else []
    return undo_all([allow_views(weights), *(_convert(weight, FORMATS[weight.dim()]) for weight in weights)])


def channels_first(model: nn.Module) -> Undo:
    return undo_all([_convert(weight, torch.contiguous_format) for weight in _filters(model)])


@contextlib.contextmanager
def _original_layout(model: nn.Module) -> Iterator[None]:
    """For a replay. Afterwards each weight has the very memory that it had."""
    memory = {weight: weight.data for weight in _filters(model) if not weight.is_contiguous()}
    try:
        with torch.inference_mode(False):
            for weight in memory:
                weight.data = weight.data.contiguous()
        yield
    finally:
        for weight, data in memory.items():
            weight.data = data


def is_channels_last(model: nn.Module) -> bool:
    return any(w.is_contiguous(memory_format=FORMATS[w.dim()]) and not w.is_contiguous() for w in _filters(model))


def _filters(model: nn.Module) -> list[nn.Parameter]:
    """Frozen ones too, since they may thaw."""
    weights = (p for module in model.modules() if isinstance(module, _CONVOLUTIONS) for p in module.parameters())
    return [p for p in dict.fromkeys(weights) if not nn.parameter.is_lazy(p) and p.dim() in FORMATS]


def _convert(weight: nn.Parameter, layout: torch.memory_format) -> Undo:
    before = torch.contiguous_format if weight.is_contiguous() else FORMATS[weight.dim()]

    @torch.inference_mode(False)
    def convert(layout: torch.memory_format) -> None:
        weight.data = weight.data.to(memory_format=layout)
        if weight.grad is not None:
            weight.grad = weight.grad.to(memory_format=layout)

    convert(layout)
    return lambda: convert(before)


def channels_last_batch(batch: Any, dims: Collection[int] = (4,)) -> Any:
    """The batch with its images in NHWC. Anything else in it is left as it is."""

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        is_wanted = _is_images(tensor) and tensor.dim() in dims and tensor.is_contiguous()
        return tensor.contiguous(memory_format=FORMATS[tensor.dim()]) if is_wanted else tensor

    return tree_map(batch, torch.Tensor, convert)


def channels_first_batch(batch: Any) -> Any:
    return tree_map(batch, torch.Tensor, lambda tensor: tensor.contiguous() if _is_images(tensor) else tensor)


def _is_images(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and tensor.dim() in FORMATS and tensor.is_floating_point()


def explain_broken_view(error: BaseException) -> Unsupported | None:
    """Turn torch's complaint about `.view` into one that points at the model's line."""
    if not is_view_error(error):
        return None
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((f for f in reversed(frames) if ".view" in (f.line or "")), frames[-1])
    return Unsupported(
        f'channels_last=true breaks `{frame.line}` in "{frame.filename}", line {frame.lineno}. '
        "Use .reshape or .flatten in place of .view there, or set channels_last=false."
    )
