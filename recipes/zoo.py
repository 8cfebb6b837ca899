"""Any torchvision or timm model, by name."""

from typing import Any

from torch import nn

from trainperf.errors import ConfigError
from trainperf.recipes.extras import downloading, require, require_torchvision


def named_model(name: str, num_classes: int, size: int, pretrained: bool = False) -> nn.Module:
    """torchvision's is taken where both have the name, unless it begins with `timm/`.

    A pretrained model has a new last layer, and the `mean` and `std` that it expects in `pretrained_cfg`.
    """
    models = require_torchvision().models
    if name in models.list_models(models):
        return _from_torchvision(name, num_classes, size, pretrained)
    timm = require("timm", extra="timm")
    arguments = {"model_name": name.removeprefix("timm/"), "num_classes": num_classes, "pretrained": pretrained}
    with downloading(name):
        try:
            return timm.create_model(**arguments, img_size=size)
        except TypeError:  # convolutional models take any size, and no such argument
            return timm.create_model(**arguments)


def _from_torchvision(name: str, num_classes: int, size: int, pretrained: bool) -> nn.Module:
    models = require_torchvision().models
    sized = {"image_size": size} if name.startswith("vit_") else {}
    try:
        model: Any = models.get_model(name, num_classes=num_classes, **sized)
    except AssertionError as error:
        raise ConfigError(f"recipe.model={name} cannot take data.size={size}: {error}") from None
    if not pretrained:
        return model
    weights = models.get_model_weights(name).DEFAULT
    with downloading(name, "Check the connection, or take timm's weights, as in recipe.model=timm/resnet18."):
        published = models.get_model(name, weights=weights)
    state, own = published.state_dict(), model.state_dict()
    if sized:
        state = models.vision_transformer.interpolate_embeddings(size, model.patch_size, state)
    # Only the layers that give class scores differ in shape.
    model.load_state_dict({k: v for k, v in state.items() if v.shape == own[k].shape}, strict=False)
    model.pretrained_cfg = {"mean": weights.transforms().mean, "std": weights.transforms().std}
    if getattr(published, "transform_input", False):  # Inception and GoogLeNet rescale their input to this
        model.pretrained_cfg = {"mean": [0.5] * 3, "std": [0.5] * 3}
    return model


def last_layer(model: Any) -> nn.Module:
    """The layer or layers that give the class scores."""
    if hasattr(model, "get_classifier"):  # timm. A distilled model has two
        head = model.get_classifier()
        return nn.ModuleList(head) if isinstance(head, tuple) else head
    return [layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d)][-1]
