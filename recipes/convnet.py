"""A small convolutional network that trains in seconds."""

from typing import Any

from torch import nn

from trainperf.recipes.classifier import Classifier
from trainperf.recipes.hparams import describe
from trainperf.recipes.images import ImageData, facts_of, image_data


class ConvBlock(nn.Sequential):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(
            nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(2, ceil_mode=True),
        )


class ConvNet(nn.Sequential):
    def __init__(self, num_classes: int = 10, width: int = 32) -> None:
        super().__init__(
            ConvBlock(3, width),
            ConvBlock(width, 2 * width),
            ConvBlock(2 * width, 4 * width),
            nn.AdaptiveAvgPool2d(2),
            nn.Flatten(),
            nn.Linear(16 * width, num_classes),
        )


def build(
    data: Any = None,
    model: str | None = None,
    width: int = 32,
    lr: float = 3e-3,
    weight_decay: float = 0.05,
    **options: Any,
) -> tuple[Classifier, ImageData]:
    """`options` are those of Classifier, such as `pretrained` and `optimizer`."""
    images = image_data(data)
    network = model or describe(ConvNet, num_classes=images.num_classes, width=width)
    return Classifier(network, lr, weight_decay, **facts_of(images), **options), images
