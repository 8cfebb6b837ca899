"""A Vision Transformer whose patches suit the image size."""

from typing import Any

import torch
from torch import nn

from trainperf.recipes.classifier import Classifier
from trainperf.recipes.hparams import describe
from trainperf.recipes.images import ImageData, facts_of, image_data, inputs_of
from trainperf.recipes.transformer import Block


class ViT(nn.Module):
    def __init__(
        self, num_classes: int = 10, size: int = 224, width: int = 192, depth: int = 6, heads: int = 3
    ) -> None:
        super().__init__()
        patch = min(size, 16, max(4, size // 8))
        self.patches = nn.Conv2d(3, width, patch, stride=patch)
        self.positions = nn.Parameter(0.02 * torch.randn(1, (size // patch) ** 2, width))
        self.blocks = nn.Sequential(*(Block(width, heads, causal=False) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, num_classes)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        tokens = self.patches(images).flatten(2).transpose(1, 2).contiguous() + self.positions
        return self.head(self.norm(self.blocks(tokens)).mean(1))


def build(
    data: Any = None,
    model: str | None = None,
    width: int = 192,
    depth: int = 6,
    heads: int = 3,
    lr: float = 1e-3,
    weight_decay: float = 0.05,
    **options: Any,
) -> tuple[Classifier, ImageData]:
    """`options` are those of Classifier, such as `pretrained` and `optimizer`."""
    images = image_data(data)
    shape = {"size": inputs_of(images)["size"], "width": width, "depth": depth, "heads": heads}
    network = model or describe(ViT, num_classes=images.num_classes, **shape)
    return Classifier(network, lr, weight_decay, **facts_of(images), **options), images
