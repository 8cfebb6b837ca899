"""Train a three-layer CNN on folders of JPEGs, which a Dataset of its own opens."""

import argparse
from pathlib import Path

import lightning
import torch
import torchmetrics
from PIL import Image
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms


class Photographs(Dataset):
    def __init__(self, root, transform):
        self.paths, self.transform = sorted(Path(root).glob("*/*.jpg")), transform
        self.classes = sorted({path.parent.name for path in self.paths})

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        path = self.paths[index]
        return self.transform(Image.open(path).convert("RGB")), self.classes.index(path.parent.name)


class Classifier(lightning.LightningModule):
    def __init__(self, classes):
        super().__init__()
        layers = []
        for inputs, outputs in ((3, 16), (16, 32), (32, 64)):
            layers += [nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]
        self.model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=classes)

    def training_step(self, batch, batch_idx):
        images, labels = batch
        return functional.cross_entropy(self.model(images), labels)

    def validation_step(self, batch, batch_idx):
        images, labels = batch
        logits = self.model(images)
        self.accuracy(logits, labels)
        self.log("val_loss", functional.cross_entropy(logits, labels))
        self.log("val_accuracy", self.accuracy)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="holds train/ and val/, each with a folder for each class")
    parser.add_argument("--epochs", type=int, default=14)
    parser.add_argument("--workers", type=int, default=0)
    args = parser.parse_args()

    lightning.seed_everything(0)
    floats = [transforms.ToTensor(), transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
    augment = [transforms.Resize(72), transforms.RandomCrop(64), transforms.RandomHorizontalFlip()]
    train = Photographs(f"{args.data}/train", transforms.Compose(augment + floats))
    val = Photographs(
        f"{args.data}/val", transforms.Compose([transforms.Resize(72), transforms.CenterCrop(64), *floats])
    )
    loaders = [DataLoader(part, 32, shuffle=part is train, num_workers=args.workers) for part in (train, val)]
    trainer = lightning.Trainer(max_epochs=args.epochs, enable_progress_bar=False)
    trainer.fit(Classifier(len(train.classes)), *loaders)
    print({name: round(float(value), 4) for name, value in trainer.callback_metrics.items()})
