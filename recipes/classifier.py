"""The LightningModule that the image classifiers share."""

import copy
from typing import Any, Self

import torch
from lightning import LightningModule
from torch import nn
from torch.nn import functional
from torchmetrics import Metric
from torchmetrics.classification import MulticlassAccuracy

from trainperf.errors import ConfigError
from trainperf.recipes.hparams import class_and_arguments, describe, plain
from trainperf.recipes.optimization import optimizer_with_schedule
from trainperf.recipes.zoo import last_layer, named_model

Batch = tuple[torch.Tensor, torch.Tensor]


class Classifier(LightningModule):
    """Cross-entropy on `(images, labels)`.

    Args:
        model: The name of a torchvision or timm model, or `describe(NetworkClass, **arguments)`. A network itself
            works too, and must then be given to `load_from_checkpoint` again.
        scored: Whether to report the validation and test metrics.
        classes: The name of each class.
        inputs: The `size`, `mean` and `std` of the images that this module is given.
        model_inputs: The `mean` and `std` that the network expects, if they differ. Pretrained weights set it.
        pretrained: Load the published weights. It is not saved, since a checkpoint has its own.
        freeze_backbone: Train only the last layer. The rest stays in eval mode, so its BatchNorm is frozen too.
        mixup: The alpha of the Beta distribution by which pairs of images are blended.
        ema: The decay of a moving average of the weights, which then serves in eval mode.
    """

    def __init__(
        self,
        model: nn.Module | str | dict[str, Any],
        lr: float = 1e-3,
        weight_decay: float = 0.05,
        scored: bool = True,
        *,
        classes: list[str] | None = None,
        inputs: dict[str, Any] | None = None,
        model_inputs: dict[str, Any] | None = None,
        pretrained: bool = False,
        freeze_backbone: bool = False,
        label_smoothing: float = 0.0,
        mixup: float = 0.0,
        ema: float = 0.0,
        optimizer: Any = None,
        scheduler: Any = None,
    ) -> None:
        super().__init__()
        for key, share in {"label_smoothing": label_smoothing, "ema": ema}.items():
            if not 0 <= share < 1:
                raise ConfigError(f"recipe.{key}={share} is not valid: use a number from 0 to below 1.")
        network: Any = _network(model, classes, inputs, pretrained)
        self.model: nn.Module = network
        if pretrained:
            model_inputs = {key: list(network.pretrained_cfg[key]) for key in ("mean", "std")}
        inputs, optimizer, scheduler = plain(inputs), describe(optimizer), describe(scheduler)
        self.save_hyperparameters(ignore=["pretrained", *(["model"] if model is self.model else [])])
        # Done here and not in the data, so that a reloaded module is right on a fresh DataModule.
        self.rescale = _Rescale(inputs, model_inputs) if inputs and "mean" in inputs and model_inputs else nn.Identity()
        if freeze_backbone:
            self.model.requires_grad_(False)
            last_layer(self.model).requires_grad_(True)
            self.train()
        self.ema = copy.deepcopy(self.model).requires_grad_(False) if ema else None
        count = max(2, len(classes or ()))  # a micro average is the same for any count
        self.val_accuracy = MulticlassAccuracy(count, average="micro", validate_args=False)
        self.test_accuracy = self.val_accuracy.clone()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        network = self.model if self.training or self.ema is None else self.ema
        output = network(self.rescale(images))
        return output[0] if isinstance(output, tuple) else output  # Inception adds auxiliary outputs

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.hparams["freeze_backbone"]:
            self.model.eval()
        return self

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Mixup is done here, on the whole batch, so that micro-batches do not change which images are blended."""
        if not (self.hparams["mixup"] and self.training):
            return batch
        (images, labels), alpha = batch, float(self.hparams["mixup"])
        share = torch.distributions.Beta(alpha, alpha).sample().item()
        blended = share * images + (1 - share) * images.roll(1, 0)
        return blended, labels, labels.roll(1), torch.full(labels.shape, share, device=labels.device)

    def training_step(self, batch: tuple[torch.Tensor, ...], batch_idx: int) -> torch.Tensor:
        images, labels, *mixed = batch
        targets, logits = labels, self(images)
        if mixed:
            others, shares = mixed
            own, other = (functional.one_hot(part, logits.shape[1]) for part in (labels, others))
            targets = shares[:, None] * own + (1 - shares[:, None]) * other
        return functional.cross_entropy(logits, targets, label_smoothing=self.hparams["label_smoothing"])

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        self._steps_before_batch = self.global_step

    @torch.no_grad()
    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        steps = self.global_step
        if self.ema is None or steps == self._steps_before_batch:
            return
        decay = min(self.hparams["ema"], steps / (steps + 9))  # so that a short run is not mostly its initial weights
        currents = (*self.model.parameters(), *self.model.buffers())
        for average, current in zip((*self.ema.parameters(), *self.ema.buffers()), currents, strict=True):
            if average.is_floating_point():
                average.lerp_(current, 1 - decay)
            else:
                average.copy_(current)

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._evaluate("val", self.val_accuracy, *batch)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self._evaluate("test", self.test_accuracy, *batch)

    def _evaluate(self, split: str, accuracy: Metric, images: torch.Tensor, labels: torch.Tensor) -> None:
        logits = self(images).float()
        if self.hparams["scored"]:
            accuracy.update(logits.argmax(1), labels)
            self.log(f"{split}/loss", functional.cross_entropy(logits, labels), batch_size=len(labels), sync_dist=True)
            self.log(f"{split}/accuracy", accuracy, batch_size=len(labels), prog_bar=True)

    def predict_step(self, batch: Batch | torch.Tensor, batch_idx: int = 0) -> torch.Tensor:
        """The probability of each class, for images with or without their labels."""
        return self(batch if isinstance(batch, torch.Tensor) else batch[0]).float().softmax(1)

    def configure_optimizers(self) -> Any:
        saved = self.hparams
        return optimizer_with_schedule(self, saved["lr"], saved["weight_decay"], saved["optimizer"], saved["scheduler"])


class _Rescale(nn.Module):
    """From one normalisation to another."""

    scale: torch.Tensor
    shift: torch.Tensor

    def __init__(self, given: dict[str, Any], wanted: dict[str, Any]) -> None:
        super().__init__()
        mean, std, new_mean, new_std = (torch.tensor(side[key]) for side in (given, wanted) for key in ("mean", "std"))
        self.is_needed = not (torch.equal(mean, new_mean) and torch.equal(std, new_std))
        self.register_buffer("scale", (std / new_std).view(-1, 1, 1), persistent=False)
        self.register_buffer("shift", ((mean - new_mean) / new_std).view(-1, 1, 1), persistent=False)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return images * self.scale + self.shift if self.is_needed else images


def _network(model: Any, classes: list[str] | None, inputs: dict[str, Any] | None, pretrained: bool) -> nn.Module:
    if isinstance(model, str):
        if not classes:
            raise ConfigError(f"Classifier({model!r}) needs the names of the classes, as in classes=['cat', 'dog'].")
        return named_model(model, len(classes), inputs["size"] if inputs else 224, pretrained)
    if pretrained:
        raise ConfigError("recipe.pretrained=true needs a published model, as in recipe.model=timm/resnet18.")
    if isinstance(model, nn.Module):
        return model
    kind, arguments = class_and_arguments(model, nn.Module)
    return kind(**arguments)
