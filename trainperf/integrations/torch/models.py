"""Find the models of a loop among the modules that it calls, and keep trainperf out of copies of them."""

import contextlib
import copy
import functools
import importlib
import sys
import types
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from trainperf._utils import torch_internals
from trainperf._utils.patch import wrap
from trainperf.integrations import fabric

_ABSENT = object()
_EXPORTERS = (("torch.jit", "script"), ("torch.jit", "trace"), ("torch.export", "export"), ("torch.onnx", "export"))


class Models(nn.ModuleDict):
    """Those of a loop that calls several, such as a generator and a discriminator."""


def is_wrapper(module: nn.Module) -> bool:
    """It calls the model as the script would, so it is that call which is recorded."""
    return isinstance(module, DistributedDataParallel) or fabric.is_wrapper(module)


def unwrap(module: Any) -> nn.Module:
    while True:
        inner = module.module if isinstance(module, DistributedDataParallel) else torch_internals.uncompiled(module)
        if inner is module:
            return module
        module = inner


def as_one(called: Iterable[nn.Module]) -> nn.Module:
    modules = list(dict.fromkeys(map(unwrap, called)))
    inner = {layer for module in modules for layer in module.modules() if layer is not module}
    outermost = [module for module in modules if module not in inner]
    if len(outermost) == 1:
        return outermost[0]
    return Models({f"{type(module).__name__}_{number}": module for number, module in enumerate(outermost)})


def weights_of(optimizer: Optimizer) -> list[Any]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def trains(optimizer: Optimizer, model: nn.Module) -> bool:
    return not set(map(id, weights_of(optimizer))).isdisjoint(map(id, model.parameters()))


def key_of(optimizer: Optimizer) -> int:
    """An optimizer and the one that it wraps have the same."""
    return next((id(group["params"][0]) for group in optimizer.param_groups if group["params"]), 0)


def forward_under_way() -> nn.Module | None:
    """The module whose `forward` the script has called directly, if that is what is calling now."""
    frame: Any = sys._getframe(1)
    found = None
    while frame := frame.f_back:
        if frame.f_code.co_name == "forward" and frame.f_code.co_varnames[:1] == ("self",):
            owner = frame.f_locals.get("self")
            found = owner if isinstance(owner, nn.Module) and not is_wrapper(owner) else found
    return found


def keep_copies_clean(undo: ExitStack, model: nn.Module) -> None:
    """Call it before the settings apply. A script saves, copies or exports its model while they are in force."""
    before = {id(layer): (layer, dict(vars(layer))) for layer in model.modules()}

    @wrap(undo, nn.Module, "__getstate__")
    def get_state(original: Any, module: nn.Module) -> Any:
        state = original(module)
        return _without_ours(state, before[id(module)][1]) if id(module) in before else state

    def export(original: Any, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], nn.Module) and any(id(layer) in before for layer in args[0].modules()):
            shared = {id(tensor): tensor for tensor in (*args[0].parameters(), *args[0].buffers())}
            with contextlib.suppress(Exception):
                args = (copy.deepcopy(args[0], shared), *args[1:])
        return original(*args, **kwargs)

    for package, name in _EXPORTERS:
        wrap(undo, importlib.import_module(package), name)(export)


def _without_ours(state: dict[str, Any], before: dict[str, Any]) -> dict[str, Any]:
    clean = {}
    for name, value in state.items():
        if _is_ours(value):
            value = before.get(name, _ABSENT)
        elif "hooks" in name and isinstance(value, dict) and any(map(_is_ours, value.values())):
            value = type(value)((key, hook) for key, hook in value.items() if not _is_ours(hook))
        if value is not _ABSENT:
            clean[name] = value
    return clean


def _is_ours(value: Any) -> bool:
    if not callable(value) or isinstance(value, nn.Module):
        return False
    while isinstance(value, functools.partial | types.MethodType):
        value = value.func if isinstance(value, functools.partial) else value.__func__
    home = value.__globals__.get("__name__", "") if isinstance(value, types.FunctionType) else type(value).__module__
    return home.startswith("trainperf.") and not home.startswith("trainperf.recipes")
