"""A decoder that predicts the next byte of text."""

import math
from typing import Any

import torch
from lightning import LightningModule
from torch import nn
from torch.nn import functional
from torchmetrics import Metric
from torchmetrics.classification import MulticlassAccuracy

from trainperf.errors import ConfigError, Unsupported, did_you_mean
from trainperf.recipes.hparams import describe
from trainperf.recipes.instantiate import create_data
from trainperf.recipes.optimization import optimizer_with_schedule
from trainperf.recipes.text import IGNORE_INDEX, VOCAB_SIZE, TextData, text_data
from trainperf.recipes.transformer import Block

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
    """`model` is the arguments of a GPT. A GPT itself works too, and must be given to `load_from_checkpoint` again."""

    def __init__(
        self,
        model: GPT | dict[str, int],
        lr: float = 2e-3,
        weight_decay: float = 0.1,
        scored: bool = True,
        *,
        optimizer: Any = None,
        scheduler: Any = None,
    ) -> None:
        super().__init__()
        optimizer, scheduler = describe(optimizer), describe(scheduler)
        self.save_hyperparameters(ignore=[] if isinstance(model, dict) else ["model"])
        self.model = GPT(**model) if isinstance(model, dict) else model
        self.val_accuracy = MulticlassAccuracy(VOCAB_SIZE, average="micro", validate_args=False)
        self.test_accuracy = self.val_accuracy.clone()

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(ids)

    def training_step(self, batch: dict[str, torch.Tensor], batch_idx: int) -> torch.Tensor:
        logits = self.model(batch["input_ids"])
        return functional.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten(), ignore_index=IGNORE_INDEX)

    def validation_step(self, batch: dict[str, torch.Tensor], batch_idx: int) -> None:
        self._evaluate("val", self.val_accuracy, batch)

    def test_step(self, batch: dict[str, torch.Tensor], batch_idx: int) -> None:
        self._evaluate("test", self.test_accuracy, batch)

    def _evaluate(self, split: str, accuracy: Metric, batch: dict[str, torch.Tensor]) -> None:
        valid = batch["labels"] != IGNORE_INDEX
        logits, labels = self.model(batch["input_ids"])[valid].float(), batch["labels"][valid]
        if self.hparams["scored"]:
            accuracy.update(logits.argmax(1), labels)
            self.log(f"{split}/loss", functional.cross_entropy(logits, labels), batch_size=len(labels), sync_dist=True)
            self.log(f"{split}/accuracy", accuracy, batch_size=len(labels), prog_bar=True)

    def on_validation_epoch_end(self) -> None:
        self._log_perplexity("val")

    def on_test_epoch_end(self) -> None:
        self._log_perplexity("test")

    def _log_perplexity(self, split: str) -> None:
        if self.hparams["scored"]:
            self.log(f"{split}/perplexity", self.trainer.callback_metrics[f"{split}/loss"].exp(), sync_dist=True)

    def predict_step(self, batch: dict[str, torch.Tensor] | torch.Tensor, batch_idx: int = 0) -> torch.Tensor:
        """The likeliest next byte at each position."""
        return self.model(batch if isinstance(batch, torch.Tensor) else batch["input_ids"]).argmax(2)

    def configure_optimizers(self) -> Any:
        keys = ("lr", "weight_decay", "optimizer", "scheduler")
        return optimizer_with_schedule(self, **{key: self.hparams[key] for key in keys}, betas=(0.9, 0.95))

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
    data: Any = None,
    size: str = "tiny",
    lr: float | None = None,
    weight_decay: float = 0.1,
    optimizer: Any = None,
    scheduler: Any = None,
) -> tuple[LanguageModel, TextData]:
    if size not in SIZES:
        raise ConfigError(f"recipe.size={size} is not one of {', '.join(SIZES)}.{did_you_mean(size, SIZES)}")
    if isinstance(data, dict) and data.get("name") == "synthetic":  # that option's own DataModule holds images
        data = text_data(**{key: value for key, value in data.items() if key not in ("_target_", "classes")})
    text = create_data(data, "text", TextData)
    width, depth, heads = SIZES[size]
    lr = 0.256 / width if lr is None else lr  # wider models need smaller steps
    shape = {"width": width, "depth": depth, "heads": heads, "context": text.context}
    return LanguageModel(shape, lr, weight_decay, not text.synthetic, optimizer=optimizer, scheduler=scheduler), text
