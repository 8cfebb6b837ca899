"""Hear that a parameter is about to be written to. A version count tells only afterwards, and never of `.data`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from trainperf._utils.patch import Undo, override, undo_all

_DATA: Any = torch.Tensor.data
_IN_PLACE = ["copy_", "add_", "sub_", "mul_", "div_", "lerp_", "addcmul_", "addcdiv_", "clamp_", "zero_", "fill_"]
_IN_PLACE += ["masked_fill_", "normal_", "uniform_", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__setitem__"]

# Is given the parameter, and the alias if that is what `.data` is handing out.
Listener = Callable[[torch.Tensor, torch.Tensor | None], object]
_listeners: list[Listener] = []
_patches: list[Undo] = []


def before_weight_writes(listener: Listener) -> Undo:
    """Call it whenever the `.data` of an `nn.Parameter` is taken or set, and before its methods that work in place."""
    if not _listeners:
        members = {name: _announcing(getattr(torch.Tensor, name)) for name in _IN_PLACE}
        members["data"] = property(_get_data, _announcing(_DATA.__set__))
        _patches.append(undo_all(override(nn.Parameter, name, member) for name, member in members.items()))
    _listeners.append(listener)

    def undo() -> None:
        _listeners.remove(listener)
        if not _listeners:
            _patches.pop()()

    return undo


def data_of(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor.data`, unheard."""
    return _DATA.__get__(tensor)


def set_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """`tensor.data = data`, unheard."""
    _DATA.__set__(tensor, data)


def _announce(weight: torch.Tensor, alias: torch.Tensor | None) -> None:
    if type(weight) is nn.Parameter and not torch.compiler.is_compiling():
        for listener in _listeners:
            listener(weight, alias)


def _get_data(weight: torch.Tensor) -> torch.Tensor:
    _announce(weight, alias := data_of(weight))
    return alias


def _announcing(method: Callable[..., Any]) -> Any:
    @functools.wraps(method)
    def announcing(weight: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        _announce(weight, None)
        return method(weight, *args, **kwargs)

    return announcing
