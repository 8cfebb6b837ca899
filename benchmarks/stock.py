"""Training as it is usually written, with no thought of trainperf."""

import lightning
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader
from torchvision import datasets, models, transforms

NORMALISE = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
CLASSES = 12
QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


def image_folder(root, size, workers=2, batch_size=32, **options):
    steps = [transforms.RandomResizedCrop(size), transforms.RandomHorizontalFlip(), transforms.ToTensor(), NORMALISE]
    images = datasets.ImageFolder(f"{root}/train", transforms.Compose(steps))
    return DataLoader(images, batch_size, shuffle=True, num_workers=workers, drop_last=True, **options)


def validation_folder(root, size, workers=2, batch_size=32):
    steps = [transforms.Resize(size * 8 // 7), transforms.CenterCrop(size), transforms.ToTensor(), NORMALISE]
    return DataLoader(datasets.ImageFolder(f"{root}/val", transforms.Compose(steps)), batch_size, num_workers=workers)


def three_layer_cnn():
    layers = []
    for inputs, outputs in ((3, 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, CLASSES))


def network(name):
    return three_layer_cnn() if name == "cnn" else models.get_model(name, num_classes=CLASSES)


class Classifier(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch, batch_idx):
        return functional.cross_entropy(self.model(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_acc", (self.model(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3)


def build(root, model="cnn", size=64):
    return Classifier(network(model)), image_folder(root, size), validation_folder(root, size)


class Stopwatch(lightning.Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.step(len(batch["labels"] if isinstance(batch, dict) else batch[1]))


def trainer_arguments(step):
    return QUIET | {"limit_val_batches": 0, "max_epochs": 10_000, "callbacks": [Stopwatch(step)]}
