"""Projects with ways of their own, which `diagnose` and `tune` must respect."""

import torch
from projects import Supervised, loaders, mlp
from torch.utils.data import DataLoader, TensorDataset


def doubled():
    data = TensorDataset(torch.randn(32, 6, dtype=torch.float64), torch.randint(4, (32,)))
    return mlp()[0].double(), DataLoader(data, 8)


class Picky(Supervised):
    """Trains only on the first Trainer that it meets in a process."""

    first = None

    def on_train_start(self):
        Picky.first = Picky.first or self.trainer
        assert self.trainer is Picky.first, "not my trainer"


def picky():
    return Picky(mlp()[0].model), *loaders(6)


def without_randomness():
    """No seed can change it."""
    model = torch.nn.Linear(6, 4)
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    loader = DataLoader(TensorDataset(torch.eye(6).repeat(4, 1), torch.arange(24) % 6 % 4), 8)
    return Supervised(model), loader, loader
