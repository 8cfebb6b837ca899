"""ResNet-18, or any other torchvision or timm model."""

from typing import Any

from trainperf.recipes.classifier import Classifier
from trainperf.recipes.images import ImageData, facts_of, image_data


def build(
    data: Any = None, model: str = "resnet18", lr: float = 1e-3, weight_decay: float = 0.05, **options: Any
) -> tuple[Classifier, ImageData]:
    """`options` are those of Classifier, such as `pretrained` and `optimizer`."""
    images = image_data(data)
    return Classifier(model, lr, weight_decay, **facts_of(images), **options), images
