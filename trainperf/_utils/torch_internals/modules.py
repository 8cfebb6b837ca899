"""The tables, hooks and marks that torch keeps in a module."""

import itertools
from typing import Any

import torch
from torch import nn

BatchNorm = nn.modules.batchnorm._BatchNorm
Convolution = nn.modules.conv._ConvNd
# The attribute in which `Module.compile` keeps the compiled call.
COMPILED_CALL = "_compiled_call_impl"
# What torch itself keeps in a module's `__dict__`: its parameters, children, hooks and mode.
MODULE_ATTRIBUTES = frozenset({*vars(nn.Module()), COMPILED_CALL})
FSDP_ATTRIBUTE_PREFIXES = ("__composable_api_", "_is_fsdp_", "_fsdp_")
_HOOK_TABLES = [name for name, value in vars(nn.Module()).items() if "hooks" in name and isinstance(value, dict)]
_HOOK_TABLES += ["_non_persistent_buffers_set"]


def is_bookkeeping(attribute: str) -> bool:
    """Whether this attribute of a module is torch's own business: FSDP's, a recurrent layer's or the compiler's."""
    return attribute.startswith((*FSDP_ATTRIBUTE_PREFIXES, "_flat_weight", COMPILED_CALL))


def is_managed_by_fsdp(module: nn.Module) -> bool:
    return vars(module).get("_is_fsdp_managed_module", False)


def is_persistent(module: nn.Module, name: str) -> bool:
    """Whether a buffer goes into the state dict."""
    return name not in module._non_persistent_buffers_set


def hook_tables_of(owner: nn.Module | torch.Tensor) -> list[Any]:
    """Every table of hooks. A module's also include the set of its buffers that stay out of the state dict."""
    if isinstance(owner, torch.Tensor):
        return [owner._backward_hooks or {}, owner._post_accumulate_grad_hooks or {}]
    return list(map(vars(owner).get, _HOOK_TABLES, itertools.repeat({})))


def tables_of(module: nn.Module) -> list[Any]:
    """The module's own tables of parameters, buffers and children."""
    return [module._parameters, module._buffers, module._modules]


def forward_hooks_of(module: nn.Module) -> list[dict[int, Any]]:
    """The module's own tables of the hooks that run before and after its `forward`."""
    return [module._forward_pre_hooks, module._forward_hooks]


def has_global_hooks() -> bool:
    """Whether a hook is registered for all modules at once."""
    kinds = "forward_pre", "forward", "backward_pre", "backward"
    return any(getattr(nn.modules.module, f"_global_{kind}_hooks") for kind in kinds)


def uncompiled(module: Any) -> Any:
    """The module inside what `torch.compile` returned, or the module itself."""
    return getattr(module, "_orig_mod", module)


def uncompiled_call(module: nn.Module) -> Any:
    """What calling the module runs: its hooks and its `forward`."""
    return module._call_impl


def global_forward_hooks() -> list[Any]:
    return [*nn.modules.module._global_forward_pre_hooks.values(), *nn.modules.module._global_forward_hooks.values()]


def call_hooks_of(module: nn.Module) -> list[Any]:
    """The hooks that run for each call of the module, in the forward pass or the backward pass."""
    tables = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return [hook for table in tables for hook in table.values()]
