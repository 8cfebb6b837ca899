"""The LightningModule that the image recipes share."""

from typing import Any

import torch
from lightning import LightningModule
from torch import nn
from torch.nn import functional

from trainperf.recipes.optimization import adamw_with_schedule
from trainperf.records import metrics


class Classifier(LightningModule):
    """Cross-entropy with AdamW, a warm-up and a cosine decay. With `scored=False` it reports no accuracy."""

    def __init__(self, model: nn.Module, lr: float = 1e-3, weight_decay: float = 0.05, scored: bool = True) -> None:
        super().__init__()
        self.model, self.lr, self.weight_decay, self.scored = model, lr, weight_decay, scored

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        output = self.model(images)
        return output[0] if isinstance(output, tuple) else output  # Inception adds auxiliary outputs

    def training_step(self, batch: tuple[torch.Tensor, torch.Tensor], batch_idx: int) -> torch.Tensor:
        images, labels = batch
        return functional.cross_entropy(self(images), labels)

    def validation_step(self, batch: tuple[torch.Tensor, torch.Tensor], batch_idx: int) -> None:
        images, labels = batch
        logits = self(images).float()
        if self.scored:
            accuracy = (logits.argmax(1) == labels).float().mean()
            scores = {metrics.VAL_LOSS: functional.cross_entropy(logits, labels), metrics.VAL_ACCURACY: accuracy}
            self.log_dict(scores, batch_size=len(labels), sync_dist=True)

    def configure_optimizers(self) -> Any:
        return adamw_with_schedule(self, self.lr, self.weight_decay)
