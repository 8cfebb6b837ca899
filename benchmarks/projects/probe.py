"""Train a linear classifier on the features of a frozen ResNet-18."""

import argparse

import lightning
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset
from torchvision import models

CLASSES, SIZE = 10, 96


class Patterns(Dataset):
    """Each picture is its class's coarse pattern under noise."""

    def __init__(self, count, seed):
        patterns = torch.rand(CLASSES, 3, 4, 4, generator=torch.Generator().manual_seed(0))
        generator = torch.Generator().manual_seed(seed)
        self.labels = torch.randint(CLASSES, (count,), generator=generator)
        coarse = 0.4 * patterns[self.labels] + 0.6 * torch.rand(count, 3, 4, 4, generator=generator)
        self.images = (255 * functional.interpolate(coarse, SIZE, mode="bilinear")).to(torch.uint8)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return (self.images[index] / 255 - 0.45) / 0.225, self.labels[index]


class LinearProbe(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone = models.resnet18()
        self.backbone.fc = nn.Identity()
        self.backbone.requires_grad_(False).eval()
        self.head = nn.Sequential(nn.BatchNorm1d(512, affine=False), nn.Linear(512, CLASSES))

    def forward(self, images):
        return self.head(self.backbone(images))

    def training_step(self, batch, batch_idx):
        loss = functional.cross_entropy(self(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.log("val_loss", functional.cross_entropy(logits, batch[1]))
        self.log("val_acc", (logits.argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.head.parameters(), 1e-3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--samples", type=int, default=1920, help="training pictures; a quarter as many validate")
    args = parser.parse_args()

    lightning.seed_everything(0)
    train = DataLoader(Patterns(args.samples, seed=1), 32, shuffle=True)
    val = DataLoader(Patterns(args.samples // 4, seed=2), 32)
    trainer = lightning.Trainer(max_epochs=args.epochs, logger=False, enable_checkpointing=False)
    trainer.fit(LinearProbe(), train, val)
    print({name: round(float(value), 4) for name, value in trainer.callback_metrics.items()})
