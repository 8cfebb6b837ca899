"""Train an MLP on a table that is in memory."""

import argparse

import lightning
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset, random_split


class Mlp(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))

    def training_step(self, batch, batch_idx):
        features, label = batch
        return functional.cross_entropy(self.model(features), label)

    def validation_step(self, batch, batch_idx):
        features, label = batch
        logits = self.model(features)
        accuracy = (logits.argmax(1) == label).float().mean()
        self.log_dict({"val_loss": functional.cross_entropy(logits, label), "val_acc": accuracy})

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=45)
    args = parser.parse_args()

    lightning.seed_everything(0)
    features = torch.randn(200_000, 64)
    labels = (features[:, :10] + 0.5 * torch.randn(len(features), 10)).argmax(1)
    train, val = random_split(TensorDataset(features, labels), [0.9, 0.1])
    trainer = lightning.Trainer(max_epochs=args.epochs, enable_progress_bar=False)
    trainer.fit(Mlp(), DataLoader(train, 512, shuffle=True), DataLoader(val, 512))
    print({name: round(float(value), 4) for name, value in trainer.callback_metrics.items()})
