"""What differs under Accelerate, whose wrappers otherwise call torch's own loaders, modules and optimizers."""

import sys
from typing import Any


def _state() -> dict[str, Any]:
    module = sys.modules.get("accelerate.state")
    return module.AcceleratorState._shared_state if module else {}


def is_in_use() -> bool:
    return bool(_state().get("_mixed_precision"))


def precision_of(model: Any) -> str | None:
    """Accelerate's autocast lies inside the model's `forward`, so it does not show when the model is called."""
    is_prepared = any("_original_forward" in vars(module) for module in model.modules())
    return _state().get("_mixed_precision") if is_prepared else None
