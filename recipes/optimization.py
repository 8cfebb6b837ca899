"""The optimizer and schedule that the recipes share."""

import math
from typing import Any

import torch
from lightning import LightningModule

_WARMUP_FRACTION = 0.1


def adamw_with_schedule(
    module: LightningModule, lr: float, weight_decay: float, beta2: float = 0.999
) -> dict[str, Any]:
    params = [param for param in module.parameters() if param.requires_grad]
    groups = [
        {"params": [param for param in params if param.dim() > 1], "weight_decay": weight_decay},
        {"params": [param for param in params if param.dim() <= 1], "weight_decay": 0.0},  # biases and norms
    ]
    optimizer = torch.optim.AdamW(groups, lr=lr, betas=(0.9, beta2))
    total = module.trainer.estimated_stepping_batches
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: warmup_cosine(step, total))
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def warmup_cosine(step: int, total: float) -> float:
    if not 0 < total < math.inf:
        return 1.0
    warmup = max(1, round(_WARMUP_FRACTION * total))
    if step < warmup:
        return (step + 1) / warmup
    return 0.5 * (1 + math.cos(math.pi * min(1, (step - warmup) / max(1, total - warmup))))
