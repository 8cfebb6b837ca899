"""Computations that are put off, and that find their weights, operands and modes as they were when they do run."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from trainperf._utils import torch_internals
from trainperf._utils.patch import Undo, refill, undo_all
from trainperf._utils.tree import tensors_in, tree_map
from trainperf._utils.weight_writes import before_weight_writes, data_of, set_data

_waiting: weakref.WeakSet[Deferred] = weakref.WeakSet()  # those that have weights


class Deferred:
    """`compute(*operands)`, at most once, on these layers as they are now. Then it lets go of all that it holds.

    Operands are copied at once. A weight is copied only if it is about to change while this still waits.
    """

    def __init__(self, compute: Callable[..., Any], operands: Any = (), layers: Iterable[nn.Module] = ()) -> None:
        self._compute: Callable[..., Any] | None = compute
        self._grad, self._inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        self._casts = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in ("cpu", "cuda")
        ]
        self._operands = tree_map(operands, torch.Tensor, _kept)
        self._tables = [(table, table.copy()) for layer in layers for table in _tables_of(layer)]
        members = [member for _, table in self._tables for member in table.values() if type(member) is nn.Parameter]
        used = [*members, *map(_weight_of, tensors_in(self._operands))]
        self.weights = {id(weight): weight for weight in used if weight is not None}
        self.copies: dict[int, torch.Tensor] = {}
        self._versions = list(map(torch_internals.version_of, self.weights.values()))
        if self.weights:
            _waiting.add(self)

    def has_lost_weights(self) -> bool:
        """Whether something has written to one unannounced, as a `torch._foreach_` function outside an optimizer."""
        pairs = zip(self.weights.items(), self._versions, strict=False)
        return any(key not in self.copies and torch_internals.version_of(now) != then for (key, now), then in pairs)

    def __call__(self) -> Any:
        if self._compute:
            with self._as_it_was():
                self._result = self._compute(*tree_map(self._operands, torch.Tensor, _viewed_anew))
            _waiting.discard(self)
            self._compute, self._operands, self._tables, self.weights, self.copies = None, (), [], {}, {}
        return self._result

    @contextlib.contextmanager
    def _as_it_was(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for table, content in self._tables:
                if table.keys() != content.keys() or any(table[key] is not content[key] for key in table):
                    undo.callback(refill, table, table.copy())
                    refill(table, content)
            for key, copy in self.copies.items():
                undo.callback(set_data, self.weights[key], data_of(self.weights[key]))
                set_data(self.weights[key], copy)
            undo.enter_context(torch.inference_mode(self._inference))
            undo.enter_context(torch.set_grad_enabled(self._grad))
            for kind, dtype, enabled in self._casts:
                if enabled or torch.is_autocast_enabled(kind):  # its cache would mix up the old and the new weights
                    undo.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            yield


def keep_old_weights() -> Undo:
    """Until this is undone, the computations that wait get a copy of each weight before it changes."""
    hook = register_optimizer_step_pre_hook(torch.compiler.disable(_before_step))
    return undo_all([hook.remove, before_weight_writes(lambda weight, _: _copy([weight]))])


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
    def copy_weights() -> None:
        _copy(weight for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None)

    def followed(closure: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            copy_weights()
            return loss

        return functools.wraps(closure)(call) if callable(closure) else closure

    copy_weights()
    if "closure" in kwargs:
        return args, kwargs | {"closure": followed(kwargs["closure"])}
    return ((args[0], followed(args[1])), kwargs) if len(args) == 2 else None


def _copy(weights: Iterable[torch.Tensor]) -> None:
    waiting = list(_waiting)
    for weight in weights if waiting else ():
        if lacking := [each for each in waiting if id(weight) in each.weights and id(weight) not in each.copies]:
            with torch.inference_mode(weight.is_inference()), torch_internals.without_dispatch_modes():
                copy = data_of(weight).clone()
            for each in lacking:
                each.copies[id(weight)] = copy


def _tables_of(layer: nn.Module) -> list[Any]:
    return [vars(layer), *torch_internals.tables_of(layer), *torch_internals.forward_hooks_of(layer)]


def _weight_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The parameter that it is, or is the transpose of, as in a tied output layer."""
    if type(tensor) is not torch.Tensor:
        return tensor if type(tensor) is nn.Parameter else None
    base = torch_internals.base_of(tensor)
    if type(base) is not nn.Parameter or base.dim() != 2 or (tensor.grad_fn is None) == base.requires_grad:
        return None
    return base if (tensor.shape[::-1], tensor.stride()[::-1]) == (base.shape, base.stride()) else None


def _kept(tensor: torch.Tensor) -> torch.Tensor:
    if type(tensor) is not torch.Tensor or _weight_of(tensor) is not None:
        return tensor
    if tensor.requires_grad or tensor.layout != torch.strided or tensor.is_nested or 0 not in tensor.stride():
        return tensor.clone()
    # An expanded mask stays small.
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())].clone().expand(tensor.shape)


def _viewed_anew(tensor: torch.Tensor) -> torch.Tensor:
    weight = _weight_of(tensor)
    return tensor if weight is None or weight is tensor else weight.T
