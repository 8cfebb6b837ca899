"""Train ResNet-18 on an ImageFolder."""

import argparse

import lightning
import torch
from torch.nn import functional
from torch.utils.data import DataLoader
from torchvision import datasets, models, transforms

NORMALISE = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


class Folders(lightning.LightningDataModule):
    def __init__(self, root, size):
        super().__init__()
        augment = [transforms.RandomResizedCrop(size), transforms.RandomHorizontalFlip()]
        crop = [transforms.Resize(size * 8 // 7), transforms.CenterCrop(size)]
        self.train, self.val = (
            datasets.ImageFolder(f"{root}/{split}", transforms.Compose([*steps, transforms.ToTensor(), NORMALISE]))
            for split, steps in (("train", augment), ("val", crop))
        )

    def train_dataloader(self):
        return DataLoader(self.train, 32, shuffle=True, num_workers=2, drop_last=True)

    def val_dataloader(self):
        return DataLoader(self.val, 32, num_workers=2)


class ResNet(lightning.LightningModule):
    def __init__(self, classes):
        super().__init__()
        self.model = models.resnet18(num_classes=classes)

    def training_step(self, batch, batch_idx):
        return functional.cross_entropy(self.model(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        logits = self.model(batch[0])
        self.log("val_loss", functional.cross_entropy(logits, batch[1]))
        self.log("val_acc", (logits.argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="holds train/ and val/, each with a folder for each class")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--size", type=int, default=64)
    args = parser.parse_args()

    lightning.seed_everything(0)
    data = Folders(args.data, args.size)
    trainer = lightning.Trainer(max_epochs=args.epochs, enable_progress_bar=False)
    trainer.fit(ResNet(len(data.train.classes)), datamodule=data)
    print({name: round(float(value), 4) for name, value in trainer.callback_metrics.items()})
