"""Outputs whose padded positions are computed only if something reads them.

A `LazyPadding` has the shape of the whole output, and holds its real tokens. A head, a masked mean or a loss needs no
more, as `operators.py` can tell. Anything else makes the module run again on the whole batch, and the operations since
then are repeated on its output. So whatever reads an output gets the right values.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from trainperf._utils import torch_internals
from trainperf._utils.rng import preserve_rng
from trainperf._utils.torch_internals import tensor_without_memory, without_torch_function
from trainperf._utils.tree import find, tree_map, walk
from trainperf.techniques.trim_padding import operators
from trainperf.techniques.trim_padding.deferred import Deferred
from trainperf.techniques.trim_padding.packed import Packed, ReadsPadding, name_of

_METADATA = {"shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "len", "dtype", "device", "layout"}
_METADATA |= {"requires_grad", "grad_fn", "is_leaf", "is_floating_point", "is_complex", "is_inference", "is_cuda"}
_METADATA |= {"is_cpu", "is_meta", "is_sparse", "is_nested", "element_size", "get_device", "is_contiguous", "_version"}
# They take only the shape, the dtype or the device: of their first argument, and of their second.
_LIKE_FIRST = {"new_zeros", "new_ones", "new_full", "new_empty", "new_tensor", "zeros_like", "ones_like", "full_like"}
_LIKE_SECOND = {"expand_as", "view_as", "reshape_as", "type_as", "to"}
_numbers = itertools.count()


class Origin:
    """One call of a module, whose outputs are lazy. It lives as long as any of them does, or a tensor made of them."""

    def __init__(self, on_read: Callable[[Origin, str], object], version: Any, is_rehearsal: bool) -> None:
        """In a rehearsal everything is computed whole, and the rules are tried only to learn whether they suffice."""
        self.on_read, self.version, self.is_rehearsal = on_read, version, is_rehearsal
        self.values: weakref.WeakSet[LazyValue] = weakref.WeakSet()
        self.deferred: weakref.WeakSet[Deferred] = weakref.WeakSet()
        self.viewed: weakref.WeakSet[LazyValue] = weakref.WeakSet()

    def has_written_views(self) -> bool:
        return any(view.is_written() for value in self.viewed for view in value.views)

    def keep(self) -> None:
        """For outputs that may be read at any later time."""
        if self.values:
            self.on_read(self, "kept for later")
            self.complete()

    def complete(self) -> None:
        """In the order in which they were made, and all at once: the reader may be about to write to one of them."""
        for value in sorted(self.values, key=lambda value: value.number):
            value.whole()
            value.packed = None
        self.values.clear()

    def update_views(self) -> None:
        for value in self.viewed:
            if not (value.packed or value.is_rehearsed):
                for view in value.views:
                    view.update(value.whole())


class PlainView:
    """A part without padding, such as the first tokens. It is a copy, where the script expects a view."""

    def __init__(self, tensor: torch.Tensor, select: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """`select` takes it from the whole tensor."""
        self._tensor, self._select = tensor, select
        self._version = torch_internals.version_of(tensor)
        self._base_version: int | None = None

    def is_written(self) -> bool:
        return torch_internals.version_of(self._tensor) != self._version

    def update(self, base: torch.Tensor) -> None:
        """Pass a write to either one on to the other."""
        is_stale = self._base_version not in (None, torch_internals.version_of(base))
        with torch.set_grad_enabled(self._tensor.requires_grad):
            if (self.is_written() or is_stale) and torch_internals.is_view(part := self._select(base)):
                target, source = (part, self._tensor) if self.is_written() else (self._tensor, part)
                target.copy_(source)
        self._version, self._base_version = map(torch_internals.version_of, (self._tensor, base))


class LazyValue:
    """The contents of a lazy tensor. Once it has been read, it is no longer packed."""

    def __init__(self, known: Packed | None, compute: Callable[[], Any], origins: Iterable[Origin]) -> None:
        self.packed, self.origins, self.number = known, frozenset(origins), next(_numbers)
        self.whole = Deferred(compute)
        self.views: list[PlainView] = []
        self.base: tuple[LazyValue, Callable[[Any], Any]] | None = None  # of a view, and how to get from there to it
        for origin in self.origins:
            origin.values.add(self)

    @property
    def is_rehearsed(self) -> bool:
        return any(origin.is_rehearsal for origin in self.origins)

    def add_view(self, view: PlainView) -> None:
        self.views.append(view)
        for origin in self.origins:
            origin.viewed.add(self)

    def read(self, reader: str) -> Any:
        for origin in self.origins:
            if self in origin.values:
                origin.on_read(origin, f"read by {reader}")
                origin.complete()
            origin.update_views()
        return self.whole()


class LazyPadding(torch.Tensor):
    value: LazyValue

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if name == "get":  # a property
            name = getattr(func.__self__, "__name__", "")
            func = torch.Tensor.detach if name == "data" else func
        lazies = list(find((args, kwargs), LazyPadding))
        if all(each.value.packed for each in lazies):
            if name in _METADATA:
                with without_torch_function():
                    return func(*args, **kwargs)
            position = 0 if name in _LIKE_FIRST else 1 if name in _LIKE_SECOND else len(args)
            if position < len(args) and isinstance(like := args[position], LazyPadding):
                stand_in = torch.empty((), dtype=like.dtype, device=like.device).expand(like.shape)
                return func(*args[:position], stand_in, *args[position + 1 :], **kwargs)
            if name == "register_hook":
                return _register_hook(args[0].value, args[1])
        for value in (each.value for each in lazies if each.value.packed):
            if any(origin.has_written_views() for origin in value.origins):
                value.read("a write to a view")
        # Autograd would attach a Function's node to a lazy result, where the rows could not find it.
        if any(each.value.packed for each in lazies) and not torch_internals.in_custom_function():
            with contextlib.suppress(ReadsPadding):
                return _without_padding(func, args, kwargs, [each.value for each in lazies])
        args, kwargs = read((args, kwargs), f"`{name}`")
        result = func(*args, **kwargs)
        for origin in {origin for each in lazies for origin in each.value.origins}:
            origin.update_views()
        return result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = _replaced((args, kwargs or {}), lambda value: value.read(str(func)).detach())
        return func(*args, **kwargs)


def _replaced(node: Any, function: Callable[[LazyValue], Any]) -> Any:
    return tree_map(node, LazyPadding, lambda tensor: function(tensor.value))


def holds_lazy(node: Any) -> bool:
    return any(type(each) is LazyPadding or id(each) in _unread for each in walk(node))


def read(node: Any, reader: str) -> Any:
    """With ordinary tensors in place of the lazy ones."""
    return _replaced(node, lambda value: value.read(reader))


def whole(node: Any) -> Any:
    """The same, for a computation of our own."""
    return _replaced(node, lambda value: value.whole())


def _without_padding(func: Any, args: Any, kwargs: Any, values: list[LazyValue]) -> Any:
    is_rehearsed = any(value.is_rehearsed for value in values)
    known_args, known_kwargs = _replaced((args, kwargs), lambda value: value.packed or value.whole())
    try:
        with preserve_rng() if is_rehearsed else contextlib.nullcontext():
            result = operators.apply(func, known_args, known_kwargs)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # if the call is at fault, it raises again on the whole tensors
        raise ReadsPadding from error
    results = result if isinstance(result, tuple) else (result,)
    origins = [origin for value in values for origin in value.origins]
    is_needed = is_rehearsed or any(isinstance(each, Packed) for each in results)
    repeated = Deferred(lambda *given: func(*whole(given[0]), **whole(given[1])), (args, kwargs) if is_needed else ())
    for origin in origins:
        origin.deferred.add(repeated)

    def lazily(known: Any, at: int | None) -> Any:
        compute = repeated if at is None else lambda: repeated()[at]
        is_rearranged = operators.rearranges(func) and isinstance(args[0], LazyPadding)
        if not isinstance(known, Packed):
            tensor = compute() if is_rehearsed else known
            if is_rearranged and operators.may_be_view(func, args):
                base, select = _base_of_view(func, args, kwargs, at)
                base.add_view(PlainView(tensor, select))
            return tensor
        is_view = is_rearranged or any(value.packed and known.rows is value.packed.rows for value in values)
        lazy = lazy_tensor(known, compute, origins, keeps_rows=not is_view)
        if is_view and isinstance(args[0], LazyPadding):
            lazy.value.base = _base_of_view(func, args, kwargs, at)
        return lazy

    if not isinstance(result, tuple):
        return lazily(result, None)
    return type(result)([lazily(each, at) for at, each in enumerate(result)])


def _base_of_view(func: Any, args: Any, kwargs: Any, at: int | None) -> tuple[LazyValue, Callable[[Any], Any]]:
    """The function does not hold the base, which would otherwise wait for the garbage collector."""
    (base, earlier), rest = args[0].value.base or (args[0].value, lambda tensor: tensor), args[1:]

    def select(tensor: torch.Tensor) -> Any:
        found = func(earlier(tensor), *rest, **kwargs)
        return found if at is None else found[at]

    return base, select


def lazy_tensor(
    known: Packed, compute: Callable[[], torch.Tensor], origins: list[Origin], keeps_rows: bool = True
) -> LazyPadding:
    """`keeps_rows` puts the known rows into the whole tensor, where dropout would give others."""
    is_rehearsed = any(origin.is_rehearsal for origin in origins)
    value = LazyValue(known, (lambda: known.filled(compute())) if keeps_rows and not is_rehearsed else compute, origins)
    source = value.whole() if is_rehearsed else known.rows
    return _RowsInGraph.apply(source, value) if source.requires_grad else _wrap(value)


def _wrap(value: LazyValue) -> LazyPadding:
    assert value.packed
    rows, like = value.packed.rows, torch.empty(value.packed.shape, device="meta")
    tensor: LazyPadding = tensor_without_memory(LazyPadding, like, rows.dtype, rows.device)
    tensor.value = value
    return tensor


class _RowsInGraph(torch.autograd.Function):
    """Gives the lazy tensor a place in the graph, for what `__torch_function__` never sees: DDP and Functions."""

    @staticmethod
    def forward(ctx: Any, source: torch.Tensor, value: LazyValue) -> LazyPadding:
        ctx.value, ctx.packed = value, value.packed
        return _wrap(value)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        if ctx.value.is_rehearsed:
            return gradient, None
        rows = ctx.packed.rows_of(gradient)
        if not ctx.packed.holds_on_padding(gradient == 0):
            rest = gradient - ctx.packed.with_rows(rows).filled()
            torch.autograd.backward(ctx.value.read("backward"), rest, retain_graph=True)
        return rows, None


def _register_hook(value: LazyValue, hook: Callable[[torch.Tensor], torch.Tensor | None]) -> Any:
    """Unless the padding is read, its gradient is zero."""
    assert value.packed
    if value.is_rehearsed:
        return value.whole().register_hook(hook)
    known, dim = value.packed.known, value.packed.dim

    def on_rows(rows: torch.Tensor) -> torch.Tensor | None:
        gradient = Packed(rows, known, dim)
        changed = hook(gradient.filled())
        return None if changed is None else gradient.rows_of(changed)

    return value.packed.rows.register_hook(on_rows)


def lazy_object(sample: Any, compute: Callable[[], Any], origin: Origin) -> Any:
    """An object like `sample`, such as a key-value cache, which gets its attributes when one is first used."""
    stand_in: Any = object.__new__(_lazy_class(type(sample)))  # type: ignore[arg-type]
    _unread[id(stand_in)] = LazyValue(None, compute, [origin]), frozenset(vars(sample))
    weakref.finalize(stand_in, _unread.pop, id(stand_in), None)
    return stand_in


_unread: dict[int, tuple[LazyValue, frozenset[str]]] = {}


@functools.cache
def _lazy_class(kind: type) -> type:
    def fill(stand_in: Any) -> None:
        stand_in.__class__ = kind
        real = _unread.pop(id(stand_in))[0].read(kind.__name__)
        vars(stand_in).update(vars(real) | vars(stand_in))

    def attribute(stand_in: Any, name: str) -> Any:
        if name in _unread[id(stand_in)][1] or name == "__reduce_ex__":  # by which it is copied and pickled
            fill(stand_in)
        return object.__getattribute__(stand_in, name)

    return type(kind)(kind.__name__, (kind,), {"__getattribute__": attribute, "__slots__": ()})
