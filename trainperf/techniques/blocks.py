"""Find the repeated modules of a model: the units to checkpoint, compile and shard."""

from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn

from trainperf.errors import ConfigError, did_you_mean

NO_BLOCKS = "the model has no repeated blocks; name some with recipe.blocks or blocks="


def find_blocks(model: nn.Module, names: Sequence[str] | None = None) -> list[nn.Module]:
    """The blocks in order, none inside another. `names` are class names or paths such as `layers.*`."""
    if names:
        return _outermost(_named(model, [names] if isinstance(names, str) else names))
    return list(dict.fromkeys(block for child in _repeated(model) for block in _innermost_blocks(child)))


def parts(model: nn.Module) -> list[nn.Module]:
    """The children that hold weights and can be called, looking through lists and dicts of modules."""
    callable_children = []
    for child in model.children():
        if type(child).forward is nn.Module.forward:
            callable_children += parts(child)
        elif _has_weights(child):
            callable_children.append(child)
    return callable_children


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _is_composite(module: nn.Module) -> bool:
    """Made of layers, and called as a whole. Attention layers read their children's weights directly.

    A layer with a parametrization or with one of peft's adapters is still one layer.
    """
    if isinstance(module, nn.MultiheadAttention) or any(hasattr(module, a) for a in ("parametrizations", "base_layer")):
        return False
    return type(module).forward is not nn.Module.forward and bool(parts(module))


def _repeated(module: nn.Module) -> list[nn.Module]:
    """The outermost modules that have a sibling of their own class."""
    kinds = Counter(type(child) for child in module.children() if _is_composite(child))
    repeated = []
    for child in module.children():
        repeated += [child] if _is_composite(child) and kinds[type(child)] > 1 else _repeated(child)
    return repeated


def _innermost_blocks(block: nn.Module) -> list[nn.Module]:
    """A stage that is mostly a stack of blocks is replaced by those, since smaller units save more."""
    is_stack = isinstance(block, nn.Sequential) and all(map(_is_composite, block))
    inner = list(block.children()) if is_stack else _repeated(block)
    if 2 * sum(map(_weights, inner)) <= _weights(block):
        return [block]
    return [unit for child in inner for unit in _innermost_blocks(child)]


def _weights(module: nn.Module) -> int:
    return sum(1 if nn.parameter.is_lazy(p) else p.numel() for p in module.parameters())


def _named(model: nn.Module, names: Sequence[str]) -> list[nn.Module]:
    modules = {path: module for path, module in model.named_modules() if path}

    def matches(path: str, name: str) -> bool:
        return type(modules[path]).__name__ == name or fnmatchcase(path, name)

    for name in names:
        if not any(matches(path, name) for path in modules):
            known = [*modules, *(type(module).__name__ for module in modules.values())]
            raise ConfigError(f"blocks: the model has no module or class named {name}.{did_you_mean(name, known)}")
    chosen = [module for path, module in modules.items() if any(matches(path, name) for name in names)]
    return [unit for m in chosen for unit in (parts(m) if type(m).forward is nn.Module.forward else [m])]


def _outermost(modules: list[nn.Module]) -> list[nn.Module]:
    inner = {child for module in modules for child in module.modules() if child is not module}
    return [module for module in dict.fromkeys(modules) if module not in inner]
