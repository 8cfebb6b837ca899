"""ResNet-18, or any other torchvision or timm model."""

from typing import Any

from trainperf.recipes.classifier import Classifier
from trainperf.recipes.images import ImageData, image_data
from trainperf.recipes.zoo import named_model


def build(
    data: dict[str, Any] | None = None, model: str = "resnet18", lr: float = 1e-3, weight_decay: float = 0.05
) -> tuple[Classifier, ImageData]:
    images = image_data(**data or {})
    network = named_model(model, images.num_classes, images.transform.size)
    return Classifier(network, lr, weight_decay, scored=not images.synthetic), images
