"""Take over the calls of one module's `forward`."""

import contextlib
import operator
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from trainperf._utils.patch import Undo, override_until_replaced

# Is given the original `forward`, and the call's positional and keyword arguments.
Handler = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class Depth(threading.local):
    """How many `with depth():` blocks this thread is in. Unlike a flag on a module, no replay takes it back."""

    value = 0

    def __bool__(self) -> bool:
        return self.value > 0

    @contextlib.contextmanager
    def __call__(self, counts: bool = True) -> Iterator[None]:
        self.value += counts
        try:
            yield
        finally:
            self.value -= counts


# Within this, layers return plain tensors with all their values, whatever technique has wrapped them.
as_written = Depth()


def intercept(module: nn.Module, handler: Handler) -> Undo:
    """The module's hooks run as ever. Compiled code, and a copy or pickle of the module, get the original."""
    wrapper = InterceptedForward(module, handler)
    restore = override_until_replaced(module, "forward", wrapper)

    def undo() -> None:
        wrapper.handler = None  # the project may have wrapped our wrapper
        restore()

    return undo


class InterceptedForward:
    def __init__(self, module: nn.Module, handler: Handler) -> None:
        self.module, self.replaced = module, vars(module).get("forward")
        self.handler: Handler | None = handler

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.replaced or types.MethodType(type(self.module).forward, self.module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self.handler is None or as_written or torch.jit.is_tracing():
            return self.__wrapped__(*args, **kwargs)
        return self.handler(self.__wrapped__, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        # The new module has no attributes yet when this is called, so `getattr` finds its class's method.
        return (operator.getitem, ((self.replaced,), 0)) if self.replaced else (getattr, (self.module, "forward"))
