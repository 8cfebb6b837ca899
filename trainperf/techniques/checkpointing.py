"""Recompute each block's activations in the backward pass instead of keeping them."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainperf.errors import NoEffect
from trainperf.techniques.undo import Undo, override, together

# Larger buffers are constants such as masks, not running statistics.
_MAX_STATISTIC = 2**16


def checkpointing(model: nn.Module, blocks: list[nn.Module], mode: str) -> Undo:
    if not blocks:
        raise NoEffect("the model has no repeated blocks; name some with recipe.blocks or blocks=")
    chosen = blocks if mode == "full" else blocks[::2]
    # No wrapper module, so parameter names stay. A partial, unlike a closure, follows a deep copy of the block.
    undos = [override(b, "forward", functools.partial(_forward, b, vars(b).get("forward"))) for b in chosen]
    for module in model.modules():
        # Hugging Face models would append to their key-value cache a second time.
        config = getattr(module, "config", None)
        if getattr(config, "use_cache", False) and hasattr(config, "__dict__"):
            undos.append(override(config, "use_cache", False))
    return together(undos)


def _forward(block: nn.Module, own: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    def forward(*inputs: Any) -> Any:
        return own(*inputs, **kwargs) if own else type(block).forward(block, *inputs, **kwargs)

    if not torch.is_grad_enabled():
        return forward(*args)
    if torch.compiler.is_compiling():  # the compiler already applies each buffer update once
        return checkpoint(forward, *args, use_reentrant=False)
    if _changes_input(block):
        return checkpoint(lambda x: forward(x.clone()), *args, use_reentrant=False, context_fn=lambda: _replay(block))
    return checkpoint(forward, *args, use_reentrant=False, context_fn=lambda: _replay(block))


def _changes_input(block: nn.Module) -> bool:
    return isinstance(block, nn.Sequential) and getattr(block[0], "inplace", False)


def _replay(block: nn.Module) -> tuple[Any, Any]:
    """Contexts for the forward pass and its replay. The replay updates copies of BatchNorm's statistics."""
    copies = [
        (module, name, buffer.clone())
        for module in block.modules()
        for name, buffer in module._buffers.items()
        if buffer is not None and not nn.parameter.is_lazy(buffer) and buffer.numel() <= _MAX_STATISTIC
    ]
    return contextlib.nullcontext(), _Reusable(lambda: _using(copies))


@contextlib.contextmanager
def _using(copies: list[tuple[nn.Module, str, torch.Tensor]]) -> Iterator[None]:
    originals = [module._buffers[name] for module, name, _ in copies]
    for module, name, copy in copies:
        module._buffers[name] = copy
    try:
        yield
    finally:
        for (module, name, _), original in zip(copies, originals, strict=True):
            module._buffers[name] = original


class _Reusable(contextlib.ExitStack):
    """A gradient penalty or a second backward pass replays the same block again."""

    def __init__(self, make: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        super().__init__()
        self.make = make

    def __enter__(self) -> "_Reusable":
        self.enter_context(self.make())
        return self
