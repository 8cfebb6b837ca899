"""Keep `.view` working, and writes through `.flatten` and `.reshape` arriving, on tensors that we made NHWC.

Pruning, wrapped optimizers and other code outside the step flatten weights and gradients, and cannot be run again after
a failure. So a tensor that is flattened first goes back to the usual layout, in place. A convolution whose weight has
gone back still computes in NHWC, because its input is.
"""

import functools
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from trainperf._utils import torch_internals
from trainperf._utils.patch import Undo, override

FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
Weights = Callable[[], Iterable[nn.Parameter]]


def allow_views(weights: Weights) -> Undo:
    undo = ExitStack()
    for names, make in ((("view", "view_as"), _viewing), (("flatten", "reshape", "ravel"), _reshaping)):
        for name in names:
            original = getattr(torch.Tensor, name)
            undo.callback(override(torch.Tensor, name, functools.wraps(original)(make(original, weights))))
    return undo.close


def is_view_error(error: BaseException) -> bool:
    return "view size is not compatible" in str(error) or "Cannot view a tensor with shape" in str(error)


def _viewing(original: Any, weights: Weights) -> Callable[..., Any]:
    def view(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(tensor, *args, **kwargs)
        except RuntimeError as error:
            if not (is_view_error(error) and _owns_nhwc_memory(tensor)):
                raise
        _make_contiguous(tensor, _aliased(tensor, weights))
        return original(tensor, *args, **kwargs)

    return view


def _reshaping(original: Any, weights: Weights) -> Callable[..., Any]:
    def reshape(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        # These copy an NHWC tensor without a word. Autograd allows no write to a weight that it is tracking.
        may_be_written = not (tensor.requires_grad and torch.is_grad_enabled())
        if may_be_written and _owns_nhwc_memory(tensor) and (owner := _aliased(tensor, weights)) is not None:
            _make_contiguous(tensor, owner)
        return original(tensor, *args, **kwargs)

    return reshape


def _owns_nhwc_memory(tensor: torch.Tensor) -> bool:
    if type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.dim() not in FORMATS:
        return False
    if tensor.layout != torch.strided or tensor.is_contiguous():
        return False
    if torch_internals.is_view(tensor) or torch_internals.in_function_transform():
        return False
    return tensor.is_contiguous(memory_format=FORMATS[tensor.dim()]) and not torch.compiler.is_compiling()


def _aliased(tensor: torch.Tensor, weights: Weights) -> torch.Tensor | None:
    """The weight or gradient that the tensor is, or is the `.data` of."""
    candidates = (each for weight in weights() for each in (weight, weight.grad) if each is not None)
    return next((each for each in candidates if each.data_ptr() == tensor.data_ptr()), None)


def _make_contiguous(tensor: torch.Tensor, owner: torch.Tensor | None) -> None:
    with torch.inference_mode(tensor.is_inference()):
        tensor.data = tensor.data.contiguous()
        if owner is not None:
            owner.data = tensor.data
