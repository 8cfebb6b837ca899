"""`compile=blocks`: compile the repeated block once.

torch keeps compiled code by function and takes weights as inputs, so equal blocks share their graphs. A second length
makes that dimension dynamic, after which no length compiles again.
"""

import functools
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from trainperf._utils.patch import Undo, override_until_replaced, undo_all
from trainperf._utils.torch_internals import COMPILED_CALL, multiply_recompile_limit, uncompiled_call
from trainperf.errors import NoEffect
from trainperf.techniques.blocks import NO_BLOCKS, parts

# Blocks of one shape may come in this many variants, as with local and global attention in turn.
_MAX_VARIANTS = 2


def compile_blocks(blocks: list[nn.Module]) -> Undo:
    if not blocks:
        raise NoEffect(NO_BLOCKS)
    by_shape = defaultdict(list)
    for block in blocks:
        by_shape[_shape(block)].append(block)
    units = [unit for alike in by_shape.values() for unit in _units(alike)]
    calls: dict[nn.Module, Callable[..., Any]] = {unit: torch.compile(uncompiled_call(unit)) for unit in units}
    for unit in filter(_has_layer_index, units):
        calls[unit] = functools.partial(_unless_caching, calls[unit], uncompiled_call(unit))
        inner = [part for part in _composite_parts(unit) if not _has_layer_index(part)]
        calls |= {part: torch.compile(uncompiled_call(part)) for part in inner}
    # Blocks of one class and several widths, as in a ResNet, would use up each other's allowance of graphs.
    kinds = {(_shape(unit), _rates(unit)) for unit in units}
    undos = [override_until_replaced(unit, COMPILED_CALL, call) for unit, call in calls.items()]
    return undo_all([*undos, multiply_recompile_limit(len(kinds))])


def _units(alike: list[nn.Module]) -> list[nn.Module]:
    """The blocks, or their parts if each has a rate of its own, as under stochastic depth: a graph holds its rates."""
    if len(set(map(_rates, alike))) <= _MAX_VARIANTS:
        return alike
    return [unit for block in alike for unit in _composite_parts(block) or [block]]


def _composite_parts(block: nn.Module) -> list[nn.Module]:
    """A single layer leaves the compiler nothing to fuse."""
    return [part for part in parts(block) if parts(part)]


def _shape(block: nn.Module) -> tuple[Any, ...]:
    return type(block), *(None if nn.parameter.is_lazy(weight) else weight.shape for weight in block.parameters())


def _rates(block: nn.Module) -> tuple[float, ...]:
    return tuple(value for layer in block.modules() for value in vars(layer).values() if isinstance(value, float))


def _has_layer_index(module: nn.Module) -> bool:
    return any(getattr(layer, "layer_idx", None) is not None for layer in module.modules())


def _unless_caching(compiled: Callable[..., Any], plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A Hugging Face block writes to its own place in a key-value cache, so each would get a graph of its own."""
    caches = sys.modules.get("transformers.cache_utils")
    has_cache = caches is not None and any(isinstance(value, caches.Cache) for value in (*args, *kwargs.values()))
    return (plain if has_cache else compiled)(*args, **kwargs)
