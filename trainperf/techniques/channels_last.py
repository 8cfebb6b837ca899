"""NHWC layout for convolutions."""

import traceback
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import nn

from trainperf.errors import NoEffect, Unsupported
from trainperf.techniques.undo import Undo

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
_CONVOLUTIONS = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def channels_last(model: nn.Module, convert_weights: bool = True) -> Undo:
    # Not model.to(memory_format=...): that also reorders 4-D tensors which are not images, and fails on 5-D ones.
    convolutions = [module for module in model.modules() if isinstance(module, _CONVOLUTIONS)]
    if not convolutions:
        raise NoEffect("the model has no 2-D or 3-D convolutions")
    ready = [p for conv in convolutions for p in conv.parameters() if not nn.parameter.is_lazy(p)]
    weights = [p for p in ready if convert_weights and p.dim() in _FORMATS]
    for weight in weights:
        weight.data = weight.data.to(memory_format=_FORMATS[weight.dim()])

    def undo() -> None:
        for weight in weights:
            weight.data = weight.data.to(memory_format=torch.contiguous_format)

    return undo


def channels_last_batch(batch: Any) -> Any:
    """The batch with its images in NHWC. Anything else in it is left as it is."""

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dim() in _FORMATS and tensor.is_floating_point() and tensor.is_contiguous():
            changes.append((tensor, tensor.contiguous(memory_format=_FORMATS[tensor.dim()])))
            return changes[-1][1]
        return tensor

    changes: list[tuple[torch.Tensor, torch.Tensor]] = []
    converted = apply_to_collection(batch, torch.Tensor, convert, allow_frozen=True)
    return converted if changes else batch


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
