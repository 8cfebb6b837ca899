"""What differs under Lightning Fabric."""

import sys
from typing import Any

_PACKAGES = ("lightning.fabric", "lightning_fabric")


def _classes(name: str) -> tuple[type, ...]:
    modules = (sys.modules.get(f"{package}.wrappers") for package in _PACKAGES)
    return tuple(getattr(module, name) for module in modules if module)


def is_in_use() -> bool:
    """`fabric.setup` makes a subclass for each optimizer."""
    return any(kind.__subclasses__() for kind in _classes("_FabricOptimizer"))


def is_wrapper(module: Any) -> bool:
    """It casts the inputs and enters autocast, and then calls the model."""
    return isinstance(module, _classes("_FabricModule"))
