"""Any torchvision or timm model, by name."""

import torchvision
from torch import nn

from trainperf.errors import ConfigError


def named_model(name: str, num_classes: int, size: int) -> nn.Module:
    """Untrained. torchvision's is taken where both have the name, unless it begins with `timm/`."""
    if name in torchvision.models.list_models(torchvision.models):
        sized = {"image_size": size} if name.startswith("vit_") else {}
        try:
            return torchvision.models.get_model(name, num_classes=num_classes, **sized)
        except AssertionError as error:
            raise ConfigError(f"recipe.model={name} cannot take data.size={size}: {error}") from None
    try:
        import timm
    except ImportError:
        raise ConfigError(f"torchvision has no model {name}. For timm's, install trainperf's `timm` extra.") from None
    name = name.removeprefix("timm/")
    try:
        return timm.create_model(name, num_classes=num_classes, img_size=size)
    except TypeError:  # convolutional models take any size, and no such argument
        return timm.create_model(name, num_classes=num_classes)
