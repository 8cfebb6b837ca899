"""Semantic segmentation: a decoder from segmentation_models_pytorch on any timm encoder."""

import functools
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule
from torch import nn
from torch.nn import functional
from torchmetrics import MeanMetric, MetricCollection
from torchmetrics.classification import MulticlassAccuracy, MulticlassJaccardIndex

from trainperf.data.image_folder.masks import IGNORE_INDEX
from trainperf.errors import ConfigError, describe_error, did_you_mean
from trainperf.recipes.extras import downloading, require
from trainperf.recipes.hparams import describe
from trainperf.recipes.instantiate import create_data
from trainperf.recipes.masks import MaskData
from trainperf.recipes.optimization import optimizer_with_schedule


class Segmenter(LightningModule):
    """Cross-entropy over the pixels. `model` is the encoder: a timm name, a hub name or a folder that timm saved."""

    def __init__(
        self,
        classes: list[str],
        model: str = "resnet18",
        architecture: str = "unet",
        pretrained: bool = False,
        size: int = 256,
        lr: float = 1e-3,
        weight_decay: float = 0.05,
        optimizer: Any = None,
        scheduler: Any = None,
    ) -> None:
        super().__init__()
        classes, optimizer, scheduler = list(classes), describe(optimizer), describe(scheduler)
        model, source = _timm_names(model)  # a checkpoint names the architecture, and needs no folder
        self.save_hyperparameters(ignore=["pretrained"])
        self.classes = classes
        self.model = _network(architecture, source if pretrained else model, pretrained, len(classes), size)
        options: Any = {"num_classes": len(classes), "ignore_index": IGNORE_INDEX, "validate_args": False}
        scores: Any = {
            "miou": MulticlassJaccardIndex(**options),
            "pixel_accuracy": MulticlassAccuracy(average="micro", **options),
        }
        self.val_scores = MetricCollection(scores, prefix="val/", compute_groups=False)
        self.test_scores = self.val_scores.clone(prefix="test/")
        self.val_loss, self.test_loss = MeanMetric(nan_strategy="disable"), MeanMetric(nan_strategy="disable")

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.model(images)

    def training_step(self, batch: tuple[torch.Tensor, torch.Tensor], batch_idx: int) -> torch.Tensor:
        images, masks = batch
        total, pixels = _loss_and_pixels(self(images), masks)
        return total / pixels.clamp(min=1)  # every pixel of a batch may be ignored

    def validation_step(self, batch: tuple[torch.Tensor, torch.Tensor], batch_idx: int) -> None:
        self._evaluate(batch, "val", self.val_loss, self.val_scores)

    def test_step(self, batch: tuple[torch.Tensor, torch.Tensor], batch_idx: int) -> None:
        self._evaluate(batch, "test", self.test_loss, self.test_scores)

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> dict[str, Any]:
        """Under `masks`, each pixel's position in `classes`.

        For MaskData's `predict_dataloader`, each mask has the size of its image's file, which `paths` names.
        """
        if not isinstance(batch, Mapping):
            return {"masks": self(batch if isinstance(batch, torch.Tensor) else batch[0]).argmax(1)}
        pairs = zip(self(batch["images"]).float().split(1), batch["sizes"].tolist(), strict=True)
        masks = [functional.interpolate(logits, size, mode="bilinear")[0].argmax(0) for logits, size in pairs]
        return {"masks": masks, "paths": batch["paths"]}

    def configure_optimizers(self) -> Any:
        hp = self.hparams
        return optimizer_with_schedule(self, hp["lr"], hp["weight_decay"], hp["optimizer"], hp["scheduler"])

    def _evaluate(self, batch: Any, stage: str, loss: MeanMetric, scores: MetricCollection) -> None:
        images, masks = batch
        logits = self(images)
        total, pixels = _loss_and_pixels(logits, masks)
        loss.update(total / pixels.clamp(min=1), pixels)
        scores.update(logits.argmax(1), masks)
        self.log_dict({f"{stage}/loss": loss, **dict(scores.items())}, batch_size=len(masks))


def build(
    data: Any = None,
    model: str = "resnet18",
    architecture: str = "unet",
    pretrained: bool = False,
    lr: float = 1e-3,
    weight_decay: float = 0.05,
    optimizer: Any = None,
    scheduler: Any = None,
) -> tuple[Segmenter, MaskData]:
    data = create_data(data, "masks", MaskData)
    if len(data.classes) < 2:
        raise ConfigError(
            f"Segmentation needs two classes or more, and the masks in {data.root} have "
            f"{''.join(data.classes) or 'none'}. Check the masks and data.ignore_index."
        )
    size = data.transform.size
    return Segmenter(data.classes, model, architecture, pretrained, size, lr, weight_decay, optimizer, scheduler), data


def _loss_and_pixels(logits: torch.Tensor, masks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    total = functional.cross_entropy(logits.float(), masks, ignore_index=IGNORE_INDEX, reduction="sum")
    return total, (masks != IGNORE_INDEX).sum()


def _timm_names(model: str) -> tuple[str, str]:
    """timm's name for the architecture, and its name for the weights."""
    model = str(model).removeprefix("local-dir:").removeprefix("hf-hub:").removeprefix("hf_hub:")
    timm, folder = require("timm", extra="segmentation"), Path(os.path.expanduser(model))
    if (folder / "config.json").is_file():
        config, source = folder / "config.json", f"local-dir:{folder}"
    elif "/" in (name := model.removeprefix("timm/")):
        with downloading(model):
            config = Path(require("huggingface_hub", extra="segmentation").hf_hub_download(model, "config.json"))
        source = f"hf-hub:{model}"
    elif timm.is_model(name):
        return name, name
    else:
        raise ConfigError(f"recipe.model={model} is not a timm model.{did_you_mean(name, timm.list_models())}")
    if not (name := json.loads(config.read_bytes()).get("architecture")):
        raise ConfigError(f"recipe.model={model} was not saved by timm. Name a timm model, such as resnet18.")
    return name, source


def _network(architecture: str, encoder: str, pretrained: bool, classes: int, size: int) -> nn.Module:
    smp = require("segmentation_models_pytorch", extra="segmentation")
    known = list(smp.MODEL_ARCHITECTURES_MAPPING)
    if architecture.lower() not in known:
        raise ConfigError(f"recipe.architecture={architecture} is not one of {', '.join(known)}.")

    create = functools.partial(smp.create_model, architecture, f"tu-{encoder}", pretrained or None, classes=classes)
    with downloading(encoder):
        try:
            try:
                network = create(img_size=size)
            except TypeError:  # convolutional encoders take any size, and no such argument
                network = create()
        except (AssertionError, RuntimeError, TypeError, ValueError) as error:
            raise ConfigError(
                f"recipe.model={encoder} cannot be the encoder of {architecture}. Choose another, or for a plain "
                f"Vision Transformer recipe.architecture=dpt. {describe_error(error)}."
            ) from None
    if network.requires_divisible_input_shape and size % network.encoder.output_stride:
        raise ConfigError(f"{architecture} needs data.size to be a multiple of {network.encoder.output_stride}.")
    return network
