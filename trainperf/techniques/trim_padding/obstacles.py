"""What is looked at in every call: whether it must stay whole, and whether it is like one that has been checked."""

from typing import Any

import torch
from torch import nn

from trainperf._utils import torch_internals
from trainperf._utils.source import is_library
from trainperf.techniques.trim_padding import lazy
from trainperf.techniques.trim_padding.calls import PaddedCall
from trainperf.techniques.trim_padding.masks import CONSTANTS, Path
from trainperf.techniques.trim_padding.packed import Packed

# Hooks of these packages do the same for a group as for the batch.
_TRUSTED_HOOKS = ("trainperf", "torch", "transformers", "peft")


def is_repeated_or_recorded() -> bool:
    """A checkpoint or a CUDA graph around the module needs each call to do the same."""
    is_captured = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return is_captured or torch_internals.is_being_checkpointed() or torch_internals.in_custom_function()


def lazy_arguments(call: PaddedCall) -> dict[Path, Packed]:
    tensors = call.arguments.tensors.items()
    return {path: t.value.packed for path, t in tensors if isinstance(t, lazy.LazyPadding) and t.value.packed}


def obstacle(layers: list[nn.Module], call: PaddedCall) -> str | None:
    for leaf in call.arguments.leaves.values():
        if not isinstance(leaf, (torch.Tensor, *CONSTANTS)):
            return f"is given a {type(leaf).__name__}, which cannot be split"
    for path, known in lazy_arguments(call).items():
        real = known.known.T if call.padding.dims[path].samples == 1 and known.known.dim() == 2 else known.known
        masks = [mask.real for mask in call.padding.masks if mask.real is not None and mask.real.shape == real.shape]
        if not any((real | ~mask).all() for mask in masks):
            return "is given another module's output without its mask"
    hooks = [
        *torch_internals.global_forward_hooks(),
        *(hook for layer in layers[1:] for hook in torch_internals.call_hooks_of(layer)),
    ]
    if not all(map(_is_trusted, hooks)):
        return "has a layer with a hook, which would see each group apart"
    if any(isinstance(layer, nn.modules.lazy.LazyModuleMixin) and layer.has_uninitialized_params() for layer in layers):
        return "has lazy layers"
    return None


def _is_trusted(hook: Any) -> bool:
    hook = getattr(hook, "func", hook)
    return str(getattr(hook, "__module__", "")).partition(".")[0] in _TRUSTED_HOOKS


def kind_of(call: PaddedCall, layers: list[nn.Module]) -> tuple[Any, ...]:
    """A number counts as a switch, which is on unless it is zero."""

    def switch(value: Any, path: Path) -> Any:
        if isinstance(value, torch.Tensor):
            return call.padding.dims.get(path), value.dim()
        return bool(value) if isinstance(value, int | float) or (isinstance(value, str) and len(path) > 1) else value

    own = (vars(layer).values() for layer in layers if not is_library(type(layer).__module__))
    return (
        *((path, switch(leaf, path)) for path, leaf in call.arguments.leaves.items()),
        tuple(lazy_arguments(call)),
        call.padding.is_on_the_left,
        call.padding.samples > 1,
        bytes(layer.training for layer in layers),
        bytes(bool(value) for values in own for value in values if type(value) in (bool, int, float)),
    )
