"""Trainings that 16 bits harm, or that fail under them, from a given step on."""

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset


class Backward(torch.autograd.Function):
    """A kernel whose backward pass is wrong in 16 bits."""

    @staticmethod
    def forward(ctx, x, spoil):
        ctx.spoil = spoil
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return (gradient if gradient.dtype == torch.float32 else ctx.spoil(gradient)), None


def noisy(gradient):
    return gradient + 3 * gradient.std() * torch.randn_like(gradient)


def only_in_float32(x):
    if x.dtype != torch.float32:
        raise TypeError("expected float32")
    return x


# Each takes the place of the identity on a layer's output.
HARMS = {
    "exploding gradient": lambda x: Backward.apply(x, lambda gradient: gradient * 1e6),
    "vanishing gradient": lambda x: Backward.apply(x, torch.zeros_like),
    "reversed gradient": lambda x: Backward.apply(x, torch.neg),
    "noisy gradient": lambda x: Backward.apply(x, noisy),
    "cancellation": lambda x: (x + 1000) - 1000,
    "division by a rounded zero": lambda x: x * 1e-3 / ((x.new_ones(()) + 1e-3) - 1),
    "error": only_in_float32,
    "error in the backward pass": lambda x: Backward.apply(x, only_in_float32),
}


class Classifier(L.LightningModule):
    def __init__(self, harm=None, start=0, ranks=(0, 1)):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Dropout(0.1)), nn.Linear(32, 3)
        self.harm, self.start, self.ranks, self.dtypes, self.validated = harm, start, ranks, [], set()

    def forward(self, x):
        hidden = self.body(x)
        if self.harm and self.global_step >= self.start and self.global_rank in self.ranks and self.training:
            hidden = HARMS[self.harm](hidden)
        return self.head(hidden.tanh())

    def training_step(self, batch, index):
        logits = self(batch[0])
        self.dtypes.append(logits.dtype)
        return F.cross_entropy(logits, batch[1])

    def validation_step(self, batch, index):
        self.validated.add(self(batch[0]).dtype)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def table(batches=30):
    x = torch.randn(32 * batches, 8)
    return DataLoader(TensorDataset(x, x[:, :3].argmax(1)), 32)


def classifier(**options):
    return Classifier(**options), table(), table(1)
