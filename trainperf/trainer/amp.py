"""Mixed precision with real loss scaling on any device."""

from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import MixedPrecision, Precision

from trainperf.errors import Unsupported
from trainperf.measure.memory import local


class Mixed(MixedPrecision):
    """Passed as a plugin: Lightning's own `16-mixed` turns into bf16 on a CPU."""

    def __init__(self, precision: str, device: str) -> None:
        scaler = Scaler(device) if precision == "fp16" else None
        super().__init__("16-mixed" if scaler else "bf16-mixed", device, scaler)
        self.skipped_steps = 0
        self.skipped_last = False

    def optimizer_step(self, optimizer: Any, model: LightningModule, closure: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        if not isinstance(self.scaler, Scaler):
            return super().optimizer_step(optimizer, model, closure, **kwargs)
        if isinstance(optimizer, torch.optim.LBFGS):
            raise Unsupported(
                "precision=fp16 cannot scale the loss for LBFGS, which evaluates it many times. Try bf16."
            )
        # A fused optimizer would unscale inside its kernel, after clipping and hooks have seen scaled gradients.
        optimizer._step_supports_amp_scaling = False
        self.scaler.skipped = False
        output = super().optimizer_step(optimizer, model, closure, **kwargs)
        self.skipped_last = self.scaler.skipped
        self.skipped_steps += self.skipped_last
        return output

    def clip_gradients(self, *args: Any, **kwargs: Any) -> None:
        # Gradients are always unscaled by now, so MixedPrecision's refusal of fused optimizers does not apply.
        Precision.clip_gradients(self, *args, **kwargs)


class Scaler(torch.amp.GradScaler):
    """Says when it skips a step, and makes ranks that hold different shards skip together."""

    skipped = False

    def _maybe_opt_step(self, optimizer: Any, optimizer_state: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        self.skipped = any(found.item() for found in optimizer_state["found_inf_per_device"].values())
        return None if self.skipped else optimizer.step(*args, **kwargs)

    def _unscale_grads_(self, optimizer: Any, inv_scale: Any, found_inf: Any, allow_fp16: bool) -> Any:
        grads = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        if all(local(grad) is grad for grad in grads):
            return super()._unscale_grads_(optimizer, inv_scale, found_inf, allow_fp16)
        with torch.no_grad():
            torch._amp_foreach_non_finite_check_and_unscale_([local(grad) for grad in grads], found_inf, inv_scale)
        dist.all_reduce(found_inf, dist.ReduceOp.MAX)
        return {found_inf.device: found_inf}
