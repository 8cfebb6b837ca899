"""Logits that have not been computed yet.

They are part of the autograd graph like any others, so every use gives the right values and gradients. Views and
operators that treat each row alike only note what they would do. A classification loss then goes round that graph,
straight from the layer's inputs.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.nn import functional

from trainperf._utils import torch_internals
from trainperf._utils.lazy_tensor import LazyTensor
from trainperf._utils.torch_internals import as_the_caller, tensor_without_memory, without_torch_function
from trainperf._utils.tree import find, tree_map
from trainperf.techniques.lazy_logits.loss import Projection, RowLoss, RowOperator, chunks_for, row_losses

_RESHAPES = {"view", "_unsafe_view"}
_VIEWS = {"alias", "detach", "slice", "select", "transpose", "t", "permute", "squeeze", "unsqueeze", *_RESHAPES}
_ROW_OPERATORS = {"clone", "_to_copy", "add", "sub", "mul", "div", "tanh", "sigmoid", "clamp", "_log_softmax"}
# In inference mode these arrive as they were called, and not as the operators above.
_COMPOSITES = {"reshape", "reshape_as", "view_as", "flatten", "unflatten", "contiguous", "to", "type_as", "narrow"}
_COMPOSITES |= {"log_softmax", "swapaxes", "movedim"}
_FACTORIES = {"new_zeros", "new_ones", "new_full", "new_empty"}
_LOSSES = (functional.cross_entropy, functional.nll_loss)
_NEED_THE_GRADIENT = (torch.Tensor.register_hook, torch.Tensor.retain_grad)
# With fewer labels than this, a training step gains even if all its logits are read.
_SPARSE_LABELS = 0.5
_NOTHING = torch.empty(0)


@dataclass
class Usage:
    """What became of the logits of one call."""

    is_training: bool
    report: Callable[[Usage], None]  # called after a loss, and after a backward pass through all the logits
    labelled: float = 1.0  # the share of the rows
    chunks: int = 0
    was_read: bool = False
    had_full_backward: bool = False

    @property
    def is_read_in_vain(self) -> bool:
        return self.had_full_backward or (self.was_read and not (self.is_training and self.labelled < _SPARSE_LABELS))


class LogitsFamily:
    """The logits of one call, and all the lazy tensors that were made of them."""

    def __init__(self, usage: Usage) -> None:
        self.usage, self.members = usage, list[weakref.ref["LazyLogits"]]()
        self.node: Any = None  # the layer's, in the autograd graph
        self.is_ordinary = False  # from then on no shortcut is taken
        self.needs_gradient = False  # from then on the losses that took one pass their gradient through the logits

    def make_ordinary(self) -> None:
        """Compute them all, and free their inputs. After that, a write to one cannot reach those copied from it."""
        self.is_ordinary = True
        while self.members:
            if (member := self.members.pop()()) is not None:
                member.value()
                member._projection = member._projection._replace(hidden=_NOTHING, weight=_NOTHING, bias=None)


def lazy_linear(projection: Projection, shape: torch.Size, family: LogitsFamily) -> torch.Tensor:
    """The projection's tensors must be copies that nothing will change."""
    logits = _LazyLinear.apply(family, shape, *projection[:3])
    family.node = logits.grad_fn
    return logits


class _LazyLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, family: LogitsFamily, shape: torch.Size, hidden: Any, weight: Any, bias: Any) -> torch.Tensor:
        ctx.usage = family.usage
        ctx.set_materialize_grads(False)  # DDP passes every output of the model through a node of its own
        if family.usage.is_training:
            ctx.save_for_backward(hidden, weight)
        projection = Projection(hidden, weight, bias)
        rows = torch.arange(len(hidden), device=hidden.device).view(*shape[:-1], 1)

        def compute() -> torch.Tensor:
            family.usage.was_read = True
            return projection.product().view(shape)

        meta = torch.empty(shape, dtype=hidden.dtype, device="meta")
        return LazyLogits(meta, hidden.dtype, family, projection, rows, len(shape) - 1, compute)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[Any, ...]:
        if gradient is None:
            return (None,) * 5
        ctx.usage.had_full_backward = True
        ctx.usage.report(ctx.usage)
        (hidden, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad[2:]
        rows = gradient.reshape(len(hidden), -1)
        products = (lambda: rows @ weight, lambda: rows.T @ hidden, lambda: rows.sum(0))
        return None, None, *(product() if needed else None for product, needed in zip(products, wanted, strict=True))


class _EitherWay(torch.autograd.Function):
    """Passes the rows' gradient round the logits, unless theirs has been asked for since the loss was computed."""

    @staticmethod
    def forward(ctx: Any, losses: torch.Tensor, logits: LazyLogits, places: Any, labels: Any, loss: RowLoss) -> Any:
        ctx.family, ctx.loss = logits._family, loss
        ctx.save_for_backward(logits, places, labels)
        return losses.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        if not ctx.family.needs_gradient:
            return gradient, None, None, None, None
        (logits, places, labels), needs_graph = ctx.saved_tensors, torch.is_grad_enabled()
        with torch.enable_grad():
            copy = logits.clone()  # the hooks of the logits are to run once
            losses = ctx.loss(copy.movedim(1, -1).flatten(0, -2)[places].to(gradient.dtype), labels)
        return None, *torch.autograd.grad(losses, copy, gradient, create_graph=needs_graph), None, None, None


class LazyLogits(LazyTensor):
    """`_rows` has this tensor's shape, but for a 1 at `_class_dim`. It says which row of the projection is where."""

    def __new__(
        cls, meta: torch.Tensor, dtype: torch.dtype, family: LogitsFamily, projection: Projection, *_: Any
    ) -> Any:
        return tensor_without_memory(cls, meta, dtype, projection.hidden.device)

    def __init__(
        self,
        meta: torch.Tensor,
        dtype: torch.dtype,
        family: LogitsFamily,
        projection: Projection,
        rows: torch.Tensor,
        class_dim: int,
        compute: Callable[[], torch.Tensor],
    ) -> None:
        self._meta, self._family, self._projection = meta, family, projection
        self._rows, self._class_dim = rows, class_dim
        self._value: torch.Tensor | Callable[[], torch.Tensor] = compute
        family.members.append(weakref.ref(self))

    def value(self, is_shared: bool = False) -> torch.Tensor:
        if not isinstance(self._value, torch.Tensor):
            with torch.inference_mode(False), torch.no_grad(), torch.autocast(self._rows.device.type, enabled=False):
                self._value = self._value()
        if is_shared:
            self._family.make_ordinary()
        return self._value

    @classmethod
    @torch_internals.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with without_torch_function():
            if (
                func in _LOSSES
                and type(args[0]) is cls
                and (loss := args[0]._loss(func, args[1], **kwargs)) is not None
            ):
                return loss
            wanted = args[0] if func in _NEED_THE_GRADIENT else args[1] if func is torch.autograd.grad else ()
            for lazy in find((wanted, kwargs.get("inputs")), cls):
                lazy._family.is_ordinary = lazy._family.needs_gradient = True
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, kwargs, result = func.overloadpacket.__name__, kwargs or {}, None
        if args and type(lazy := args[0]) is cls and not lazy._family.is_ordinary and "out" not in kwargs:
            if name in _COMPOSITES:
                result = func.decompose(*args, **kwargs)
            elif name in _VIEWS:
                result = lazy._view(func, args[1:], kwargs)
            elif name in _ROW_OPERATORS:
                result = lazy._apply(func, args[1:], kwargs)
            elif name in _FACTORIES:
                result = func(torch.empty(0, dtype=lazy.dtype, device=lazy.device), *args[1:], **kwargs)
            elif name == "index":
                result = lazy._pick(args[1])
            elif name == "index_select" and args[1] == 0 and args[2].dim() == 1:
                result = lazy._pick([args[2]])
        if result is None or result is NotImplemented:
            return super().__torch_dispatch__(func, types, args, kwargs)
        return result

    def _view(self, func: Any, args: Any, kwargs: dict[str, Any]) -> LazyLogits | None:
        meta, classes = func(self._meta, *args, **kwargs), len(self._projection.weight)
        if meta.dtype != self._meta.dtype or not meta.dim():
            return None
        if func.overloadpacket.__name__ in _RESHAPES:
            if self._class_dim != self._meta.dim() - 1 or meta.shape[-1] != classes:
                return None
            rows, class_dim = self._rows.reshape(*meta.shape[:-1], 1), meta.dim() - 1
        else:  # the classes' dimension is known by its stride
            rows = func(self._rows.expand(self._meta.shape), *args, **kwargs)
            dims = [dim for dim in range(rows.dim()) if (rows.shape[dim], rows.stride(dim)) == (classes, 0)]
            if len(dims) != 1:
                return None
            rows, class_dim = rows.narrow(dims[0], 0, 1), dims[0]

        def compute() -> torch.Tensor:
            return func(self.value(), *args, **kwargs)

        with torch.inference_mode(self.is_inference()):  # a view shares its base's version counter
            return LazyLogits(meta, self.dtype, self._family, self._projection, rows, class_dim, compute)

    def _apply(self, func: Any, args: Any, kwargs: dict[str, Any]) -> LazyLogits | None:
        name, device, is_last = func.overloadpacket.__name__, self.device, self._class_dim == self._meta.dim() - 1
        if kwargs.get("device", device) != device or kwargs.get("layout", torch.strided) != torch.strided:
            return None
        if name == "_log_softmax" and not (is_last and args[0] in (-1, self._class_dim) and self.is_contiguous()):
            return None
        for operand in find(args, torch.Tensor):
            is_bias = is_last and operand.shape[-1:] == (operand.numel(),) == self._meta.shape[-1:]
            is_plain = type(operand) in (torch.Tensor, torch.nn.Parameter) and operand.dim() <= self._meta.dim()
            if not (is_plain and (is_bias or operand.numel() == 1)):
                return None
        # An operand may be a weight. The copy keeps its value, and is made with autograd, to pass its gradient on.
        with as_the_caller():
            args = tree_map(args, torch.Tensor, lambda each: (each.flatten() if each.dim() else each).clone())
        on_rows = {key: value for key, value in kwargs.items() if key != "memory_format"}
        operator = RowOperator(func, (-1, *args[1:]) if name == "_log_softmax" else args, on_rows)
        empty = torch.empty(0, len(self._projection.weight), dtype=self.dtype, device=device)
        if not (dtype := func(empty, *operator.args, **on_rows).dtype).is_floating_point:
            return None
        projection = self._projection
        if name != "clone":
            projection = projection._replace(operators=(*projection.operators, operator))
        meta = self._meta.clone(memory_format=kwargs.get("memory_format") or torch.preserve_format)

        def compute() -> torch.Tensor:
            return func(self.value(), *args, **kwargs)

        return LazyLogits(meta, dtype, self._family, projection, self._rows, self._class_dim, compute)

    def _pick(self, indices: list[torch.Tensor | None]) -> LazyLogits | None:
        """As in `logits[labels != -100]`. Reading the result computes only its own rows."""
        dims = sum(index.dim() if index is not None and index.dtype == torch.bool else 1 for index in indices)
        if dims > self._class_dim or self._class_dim != self._meta.dim() - 1 or not self.is_contiguous():
            return None
        rows, projection = torch.ops.aten.index(self._rows, indices), self._projection
        meta = torch.empty(*rows.shape[:-1], len(projection.weight), device="meta")

        def compute() -> torch.Tensor:
            return projection.finish(projection.of_rows(rows.flatten()).product()).view(meta.shape)

        return LazyLogits(meta, self.dtype, self._family, projection, rows, meta.dim() - 1, compute)

    def _loss(
        self,
        function: Any,
        target: torch.Tensor,
        weight: torch.Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        **options: Any,
    ) -> torch.Tensor | None:
        """None where it takes the ordinary way, which also raises torch's own errors."""
        usage, rows = self._family.usage, self._rows.squeeze(self._class_dim)
        is_legacy = options.get("size_average") is not None or options.get("reduce") is not None
        is_usual = (
            reduction in ("none", "mean", "sum") and not is_legacy and not getattr(weight, "requires_grad", False)
        )
        has_classes = self._class_dim == 1 and target.dtype == torch.long and target.shape == rows.shape
        if not (is_usual and has_classes and target.device == rows.device and self._has_plain_history()):
            return None
        target, is_summed = target.flatten(), reduction != "none"
        places = (target != ignore_index).nonzero()[:, 0]  # the one time that a GPU is waited for
        usage.labelled = len(places) / len(self._projection.hidden)
        if not len(places) or usage.is_read_in_vain:
            return None
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.requires_grad):
            projection, labels = self._projection.of_rows(rows.flatten()[places]), target[places]
            chunks = chunks_for(projection, len(places), is_summed)
            loss = functools.partial(function, weight=weight, ignore_index=ignore_index, reduction="none", **options)
            losses = row_losses(projection, labels, loss, chunks, is_summed)
            if torch.is_grad_enabled():
                losses = _EitherWay.apply(losses, self, places, labels, loss)
            usage.chunks = len(chunks)
            usage.report(usage)
            if not is_summed:
                return losses.new_zeros(len(target)).index_copy(0, places, losses).view(rows.shape)
            total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
            if reduction == "mean":
                total = total / (len(places) if weight is None else weight[labels].sum(dtype=total.dtype))
            return total.to(losses.dtype)

    def _has_plain_history(self) -> bool:
        """False after a custom backward pass, such as gradient reversal, or a step that was hidden from autograd."""
        family = self._family
        if family.is_ordinary or torch_internals.is_being_checkpointed():
            return False
        if not (self.requires_grad and torch.is_grad_enabled()):
            return True
        node: Any = self.grad_fn
        while node is not None and node.next_functions and not isinstance(node, BackwardCFunction):
            node = node.next_functions[0][0]
        return node is not None and node is family.node
