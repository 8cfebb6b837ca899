"""Optimizers and loss scaling."""

from typing import Any

import torch

from trainperf._utils.torch_internals.distributed import is_sharded, local


class WatchedScaler(torch.amp.GradScaler):
    """Says when it skips a step, and makes ranks that hold different shards skip together."""

    skipped = False

    def _maybe_opt_step(self, optimizer: Any, optimizer_state: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        self.skipped = any(overflow.item() for overflow in optimizer_state["found_inf_per_device"].values())
        return None if self.skipped else optimizer.step(*args, **kwargs)

    def _unscale_grads_(self, optimizer: Any, inv_scale: Any, found_inf: Any, allow_fp16: bool) -> Any:
        grads = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        if not any(map(is_sharded, grads)):
            return super()._unscale_grads_(optimizer, inv_scale, found_inf, allow_fp16)
        with torch.no_grad():
            torch._amp_foreach_non_finite_check_and_unscale_([local(grad) for grad in grads], found_inf, inv_scale)
        torch.distributed.all_reduce(found_inf, torch.distributed.ReduceOp.MAX)
        return {found_inf.device: found_inf}


def unscale_before_step(optimizer: Any) -> None:
    """Tell GradScaler and Lightning not to leave the unscaling to a fused optimizer's kernel."""
    optimizer._step_supports_amp_scaling = False


def takes_hooks(optimizer: Any) -> bool:
    """False for an optimizer that never called `Optimizer.__init__`."""
    return "_optimizer_step_pre_hooks" in getattr(optimizer, "__dict__", ())


def fuses_unscaling(optimizer: torch.optim.Optimizer, fuses: bool) -> bool:
    """Tell GradScaler whether the optimizer unscales gradients in its own kernel. Returns the former answer."""
    before = vars(optimizer).get("_step_supports_amp_scaling", False)  # absent unless it was made fused
    vars(optimizer)["_step_supports_amp_scaling"] = fuses
    return before
