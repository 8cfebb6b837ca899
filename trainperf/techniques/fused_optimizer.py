"""Switch an optimizer that already exists to its fused kernel, keeping its groups and schedulers."""

import torch
from torch.optim import SGD, Adagrad, Adam, Optimizer

from trainperf.errors import NoEffect
from trainperf.techniques.undo import Undo


def fused_optimizer(optimizers: list[Optimizer]) -> Undo:
    """GradScaler is not told, so it still unscales first and clipping and hooks see true gradients."""
    obstacles = [_obstacle(optimizer) for optimizer in optimizers]
    if all(obstacles):
        raise NoEffect(next(iter(obstacles), None) or "the module has no optimizer")
    before = []
    for optimizer, obstacle in zip(optimizers, obstacles, strict=True):
        if obstacle:
            continue
        for group in optimizer.param_groups:
            before.append((group, {key: group.get(key) for key in ("fused", "foreach")}))
            group.update(fused=True, foreach=None)
        _match_state(optimizer)

    def undo() -> None:
        for group, flags in before:
            group.update(flags)

    return undo


def _obstacle(optimizer: Optimizer) -> str | None:
    name = type(optimizer).__name__
    groups = optimizer.param_groups
    params = [p for group in groups for p in group["params"]]
    if not isinstance(optimizer, Adam | SGD | Adagrad):  # AdamW is an Adam
        return f"torch has no fused kernel for {name}"
    if all(group.get("fused") for group in groups):
        return f"{name} is fused already"
    if not isinstance(optimizer, Adam) and any(hasattr(p, "placements") for p in params):
        return f"on sharded weights torch fuses Adam and AdamW, and not {name}"
    if isinstance(optimizer, Adagrad) and any(not p.is_cpu for p in params):
        return "torch fuses Adagrad on a CPU only"
    if any(group.get("differentiable") for group in groups) or not all(p.is_floating_point() for p in params):
        return f"torch cannot fuse {name} when it is differentiable or has complex weights"
    return None


def _match_state(optimizer: Optimizer) -> None:
    """Fused kernels walk raw memory, so state from a checkpoint must have its weight's layout and device."""
    for param, state in optimizer.state.items():
        for key, value in state.items():
            if key == "step":
                state[key] = torch.as_tensor(value, dtype=torch.float32, device=param.device)
            elif torch.is_tensor(value) and value.shape == param.shape and value.stride() != param.stride():
                state[key] = torch.empty_like(param).copy_(value)
