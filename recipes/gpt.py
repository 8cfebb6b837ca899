"""A decoder that predicts the next byte of text."""

import math
from typing import Any

import torch
from lightning import LightningModule
from torch import nn
from torch.nn import functional

from trainperf.errors import ConfigError, Unsupported, did_you_mean
from trainperf.recipes.optimization import adamw_with_schedule
from trainperf.recipes.text import IGNORE_INDEX, VOCAB_SIZE, TextData, text_data
from trainperf.recipes.transformer import Block
from trainperf.records import metrics

# Width, depth and heads. `gpt2` has the blocks of GPT-2's smallest model.
SIZES = {"tiny": (128, 6, 4), "small": (256, 8, 8), "medium": (512, 8, 8), "gpt2": (768, 12, 12)}


class GPT(nn.Module):
    def __init__(self, width: int = 128, depth: int = 6, heads: int = 4, context: int = 128) -> None:
        super().__init__()
        self.heads = heads
        self.tokens, self.positions = nn.Embedding(VOCAB_SIZE, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads, causal=True) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, VOCAB_SIZE, bias=False)
        for name, param in self.named_parameters():
            if param.dim() > 1:
                # Layers that add to the residual stream start smaller, as in GPT-2.
                residual = name.endswith(("mix.weight", "down.weight"))
                nn.init.normal_(param, std=0.02 / math.sqrt(2 * depth if residual else 1))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        return self.head(self.norm(self.blocks(x)))


class LanguageModel(LightningModule):
    def __init__(self, model: GPT, lr: float = 2e-3, weight_decay: float = 0.1, scored: bool = True) -> None:
        super().__init__()
        self.model, self.lr, self.weight_decay, self.scored = model, lr, weight_decay, scored

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(ids)

    def training_step(self, batch: dict[str, torch.Tensor], batch_idx: int) -> torch.Tensor:
        logits = self.model(batch["input_ids"])
        return functional.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten(), ignore_index=IGNORE_INDEX)

    def validation_step(self, batch: dict[str, torch.Tensor], batch_idx: int) -> None:
        valid = batch["labels"] != IGNORE_INDEX
        logits, labels = self.model(batch["input_ids"])[valid].float(), batch["labels"][valid]
        if self.scored:
            accuracy = (logits.argmax(1) == labels).float().mean()
            scores = {metrics.VAL_LOSS: functional.cross_entropy(logits, labels), metrics.VAL_ACCURACY: accuracy}
            self.log_dict(scores, batch_size=len(labels), sync_dist=True)

    def on_validation_epoch_end(self) -> None:
        if self.scored:
            self.log(metrics.VAL_PERPLEXITY, self.trainer.callback_metrics[metrics.VAL_LOSS].exp(), sync_dist=True)

    def configure_optimizers(self) -> Any:
        return adamw_with_schedule(self, self.lr, self.weight_decay, beta2=0.95)

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        self.clip_gradients(optimizer, 1.0 if gradient_clip_val is None else gradient_clip_val, gradient_clip_algorithm)

    def tensor_parallel_plan(self, ranks: int) -> dict[str, str]:
        if self.model.heads % ranks:
            raise Unsupported(f"tensor_parallel={ranks} does not divide the model's {self.model.heads} heads.")
        styles = dict.fromkeys(("query", "key", "value", "up"), "colwise") | dict.fromkeys(("mix", "down"), "rowwise")
        return {f"model.blocks.*.{layer}": style for layer, style in styles.items()}


def build(
    data: dict[str, Any] | None = None, size: str = "tiny", lr: float | None = None, weight_decay: float = 0.1
) -> tuple[LanguageModel, TextData]:
    if size not in SIZES:
        raise ConfigError(f"recipe.size={size} is not one of {', '.join(SIZES)}.{did_you_mean(size, SIZES)}")
    text = text_data(**data or {})
    width, depth, heads = SIZES[size]
    lr = 0.256 / width if lr is None else lr  # wider models need smaller steps
    return LanguageModel(GPT(width, depth, heads, text.context), lr, weight_decay, scored=not text.synthetic), text
