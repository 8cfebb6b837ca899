"""Train a two-layer CNN on Fashion-MNIST, with random crops and flips."""

import argparse
import gzip
from pathlib import Path

import lightning
import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms


class Fashion(Dataset):
    def __init__(self, folder, prefix, transform):
        def read(name, header):
            return np.frombuffer(gzip.open(Path(folder, f"{prefix}-{name}-ubyte.gz")).read(), np.uint8, offset=header)

        self.images, self.labels = read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8)
        self.transform = transform

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.images[index])), int(self.labels[index])


class Cnn(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        layers = [nn.Conv2d(1, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU(), nn.Flatten()]
        self.model, self.criterion = nn.Sequential(*layers, nn.Linear(32 * 7 * 7, 10)), nn.CrossEntropyLoss()

    def training_step(self, batch, batch_idx):
        loss = self.criterion(self.model(batch[0]), batch[1])
        self.log("train/loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        logits = self.model(batch[0])
        self.log("val/loss", self.criterion(logits, batch[1]))
        self.log("val/acc", (logits.argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 2e-3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--epochs", type=int, default=8)
    args = parser.parse_args()

    lightning.seed_everything(0)
    floats = [transforms.ToTensor(), transforms.Normalize((0.286,), (0.353,))]
    augment = [transforms.RandomCrop(28, padding=2), transforms.RandomHorizontalFlip()]
    train = Fashion(args.data, "train", transforms.Compose(augment + floats))
    val = Fashion(args.data, "t10k", transforms.Compose(floats))
    trainer = lightning.Trainer(max_epochs=args.epochs, enable_progress_bar=False)
    trainer.fit(Cnn(), DataLoader(train, 128, shuffle=True), DataLoader(val, 256))
    print({name: round(float(value), 4) for name, value in trainer.callback_metrics.items()})
