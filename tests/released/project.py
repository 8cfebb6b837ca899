"""The project that the fixtures in this folder were trained on: 48 samples, in order, in 6 batches of 8."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        blocks = [nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2)]
        self.model = nn.Sequential(*blocks, nn.Linear(4, 2))

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.model(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_acc", (self.model(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)


def build():
    inputs = torch.randn(48, 4)
    data = TensorDataset(inputs, (inputs.sum(1) > 0).long())
    return Net(), DataLoader(data, 8), DataLoader(data, 8)
