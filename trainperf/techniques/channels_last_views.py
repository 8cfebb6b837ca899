"""Keep `.view` working, and writes through `.flatten` and `.reshape` arriving, on tensors that we made NHWC.

Pruning, wrapped optimizers and other code outside the step flatten weights and gradients, and cannot be run again after
a failure. So a tensor that is flattened first goes back to the usual layout, in place. A convolution whose weight has
gone back still computes in NHWC, because its input is.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from trainperf._utils import torch_internals
from trainperf._utils.patch import Undo, override
from trainperf._utils.safetensors_internals import allow_any_layout

FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
# The weights that we converted. `optimize` never undoes that, so they are held weakly.
_weights = WeakIdKeyDictionary()
_is_patched: list[bool] = []


def allow_views(weights: list[nn.Parameter]) -> Undo:
    undo = ExitStack()
    _weights.update(dict.fromkeys(weights))
    if not _is_patched:
        _is_patched.append(True)
        undo.callback(_is_patched.clear)
        undo.callback(allow_any_layout())
        for names, make in ((("view", "view_as"), _viewing), (("flatten", "reshape", "ravel"), _reshaping)):
            for name in names:
                original = getattr(torch.Tensor, name)
                undo.callback(override(torch.Tensor, name, functools.wraps(original)(make(original))))
    return undo.close


def is_view_error(error: BaseException) -> bool:
    return "view size is not compatible" in str(error) or "Cannot view a tensor with shape" in str(error)


def _viewing(original: Any) -> Callable[..., Any]:
    def view(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(tensor, *args, **kwargs)
        except RuntimeError as error:
            if not (is_view_error(error) and _has_nhwc_memory(tensor)):
                raise
            base = torch_internals.base_of(tensor)
            if base is not tensor and _is_tracked(tensor):
                if not base.is_leaf:  # a slice of an activation, so this is the step, which the guard can run again
                    raise
                tensor = tensor.contiguous()
            elif not _make_contiguous(tensor, _aliased(base)):
                raise
        return original(tensor, *args, **kwargs)

    return view


def _reshaping(original: Any) -> Callable[..., Any]:
    def reshape(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        # These copy an NHWC tensor without a word. Autograd allows no write to a weight that it is tracking.
        may_be_written = not _is_tracked(tensor) and _has_nhwc_memory(tensor)
        if may_be_written and (owner := _aliased(torch_internals.base_of(tensor))) is not None:
            _make_contiguous(tensor, owner)
        return original(tensor, *args, **kwargs)

    return reshape


def _is_tracked(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def _has_nhwc_memory(tensor: torch.Tensor) -> bool:
    """Whether it is an NHWC tensor or a slice of one."""
    if torch.compiler.is_compiling() or type(tensor) not in (torch.Tensor, nn.Parameter):
        return False
    base = torch_internals.base_of(tensor)
    if base.dim() not in FORMATS or base.layout != torch.strided or base.is_nested:
        return False
    if torch_internals.in_function_transform() or tensor.dtype != base.dtype:
        return False
    if base.is_contiguous():  # in a loop over slices, the first has changed the base, and left the others behind
        is_left_behind = base is not tensor and tensor.untyped_storage().data_ptr() != base.untyped_storage().data_ptr()
        return is_left_behind and tensor.untyped_storage().nbytes() == base.nbytes
    return base.is_contiguous(memory_format=FORMATS[base.dim()])


def _aliased(tensor: torch.Tensor) -> torch.Tensor | None:
    """The weight or gradient that the tensor is, or is the `.data` of."""
    candidates = (each for weight in list(_weights) for each in (weight, weight.grad) if each is not None)
    return next((each for each in candidates if each.data_ptr() == tensor.data_ptr()), None)


def _make_contiguous(tensor: torch.Tensor, owner: torch.Tensor | None) -> bool:
    """Of a slice, its base. False, and nothing is changed, for a view that would not be one in the usual layout."""
    base = torch_internals.base_of(tensor)
    layouts = FORMATS[base.dim()], torch.contiguous_format
    old, new = (torch.empty(base.shape, device="meta", memory_format=layout).stride() for layout in layouts)

    def moved(offset: int) -> int:
        result = 0
        for dim in (0, *range(2, base.dim()), 1):
            if base.shape[dim] > 1:
                index, offset = divmod(offset, old[dim])
                result += index * new[dim]
        return result

    start = int(tensor.storage_offset() - base.storage_offset())
    spans = [(size - 1, step) for size, step in zip(tensor.shape, tensor.stride(), strict=True)]
    end = moved(start + sum(count * step for count, step in spans))
    if end != moved(start) + sum(count * moved(step) for count, step in spans):
        return False
    with torch.inference_mode(base.is_inference()):
        base.data = base.data.contiguous()
        if tensor is not base:
            tensor.data = base.data.as_strided(tensor.shape, [moved(step) for _, step in spans], moved(start))
        if owner is not None:
            owner.data = base.data
    return True
