"""The optimizer and schedule that the recipes share."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

from lightning import LightningModule
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from trainperf.errors import ConfigError
from trainperf.recipes.hparams import class_and_arguments, describe
from trainperf.records import metrics


def optimizer_with_schedule(
    module: LightningModule,
    lr: float,
    weight_decay: float,
    optimizer: Any = None,
    scheduler: Any = None,
    betas: Sequence[float] = (0.9, 0.999),
) -> dict[str, Any]:
    """What `configure_optimizers` returns. By default AdamW with `betas`, a warm-up and a cosine decay.

    A scheduler steps after each optimizer step, and is given the run's length if it takes `total_steps`.
    """
    kind, arguments = class_and_arguments(describe(optimizer) or describe(AdamW, betas=betas), Optimizer)
    weight_decay = arguments.pop("weight_decay", weight_decay)
    params = [param for param in module.parameters() if param.requires_grad]
    groups = [
        {"params": [param for param in params if param.dim() > 1], "weight_decay": weight_decay},
        {"params": [param for param in params if param.dim() <= 1], "weight_decay": 0.0},  # biases and norms
    ]
    if "betas" in arguments:
        arguments["betas"] = tuple(arguments["betas"])
    made = _make(kind, [group for group in groups if group["params"]], {"lr": lr} | arguments)

    kind, arguments = class_and_arguments(describe(scheduler or WarmupCosine), LRScheduler)
    if "total_steps" in inspect.signature(kind).parameters:
        arguments.setdefault("total_steps", module.trainer.estimated_stepping_batches)
    timing = {"monitor": metrics.VAL_LOSS} if issubclass(kind, ReduceLROnPlateau) else {"interval": "step"}
    return {"optimizer": made, "lr_scheduler": {"scheduler": _make(kind, made, arguments), **timing}}


def _make(kind: Any, first: Any, arguments: dict[str, Any]) -> Any:
    try:
        return kind(first, **arguments)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{kind.__name__}: {str(error).rstrip('.')}.") from None


class WarmupConstant(LRScheduler):
    """Rises linearly over the first `warmup` share of the steps. Constant throughout if the run has no known end."""

    def __init__(self, optimizer: Optimizer, total_steps: float = math.inf, warmup: float = 0.1) -> None:
        if not 0 <= warmup <= 1:
            raise ConfigError(f"warmup={warmup} is not valid: use a share of the steps, from 0 to 1.")
        self.total_steps, self.warmup = total_steps, warmup
        super().__init__(optimizer)

    def decay(self, progress: float) -> float:
        return 1.0

    def get_lr(self) -> list[Any]:
        step, total, factor = self.last_epoch, self.total_steps, 1.0
        if 0 < total < math.inf:
            rising = max(1, round(self.warmup * total)) if self.warmup else 0
            progress = min(1, (step - rising) / max(1, total - rising))
            factor = (step + 1) / rising if step < rising else self.decay(progress)
        return [lr * factor for lr in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        """Without the length, so that a resumed run that was made longer does not go on at a rate of zero."""
        return {key: value for key, value in super().state_dict().items() if key not in ("total_steps", "warmup")}


class WarmupCosine(WarmupConstant):
    def decay(self, progress: float) -> float:
        return 0.5 * (1 + math.cos(math.pi * progress))


class WarmupLinear(WarmupConstant):
    def decay(self, progress: float) -> float:
        return 1 - progress
