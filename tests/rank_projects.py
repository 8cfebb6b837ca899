"""Projects in which something is decided late, or differs between the ranks."""

import lightning as L
import losses
import numpy as np
import projects
import torch
from lightning.pytorch.callbacks import BaseFinetuning
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def block():
    return nn.Sequential(nn.Linear(6, 6), nn.Tanh())


def stack():
    return nn.Sequential(block(), block(), nn.Linear(6, 4))


class Thaw(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.model[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.model[0], optimizer, lr=0.2)


class ThawedByCallback(projects.Supervised):
    def configure_callbacks(self):
        return Thaw()

    def configure_optimizers(self):
        return torch.optim.SGD(self.model[1:].parameters(), 0.1, momentum=0.9)


class ThawedInTheStep(projects.Supervised):
    def setup(self, stage):
        self.model[1].requires_grad_(False)

    def on_train_batch_start(self, batch, batch_idx):
        self.model[1].requires_grad_(self.global_step >= 2)
        self.model[0].requires_grad_(self.global_step < 4)


class Routed(projects.Supervised):
    """Samples of class 0 take a head of their own, so some ranks use it and others do not. Nothing uses `spare`."""

    def __init__(self, head):
        super().__init__(stack())
        self.heads, self.spare = nn.ModuleList([head(), head()]), nn.Linear(2, 2)

    def training_step(self, batch, batch_idx):
        features, rare = self.model[:2](batch[0]).clone(), batch[1] == 0
        if rare.any():
            features[rare] = self.heads[0](features[rare])
        return F.cross_entropy(self.model[2](features), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9, weight_decay=0.1)


class OnPlateau(projects.Supervised):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.2)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.7)
        return [optimizer], [{"scheduler": scheduler, "monitor": "train_loss", "interval": "step"}]


class ScaledByDevices(projects.Supervised):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1 * self.trainer.world_size)


class Quasi(projects.Supervised):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), 0.1, max_iter=2, line_search_fn="strong_wolfe")


class ByHand(projects.Supervised):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Averaging(projects.Supervised):
    def configure_callbacks(self):
        return L.pytorch.callbacks.StochasticWeightAveraging(0.01)


class Dividing(L.LightningDataModule):
    """Its batch_size is for all devices together."""

    def __init__(self, shards):
        super().__init__()
        self.rows, self.shards = TensorDataset(torch.randn(24, 6), torch.randint(4, (24,))), shards

    def setup(self, stage):
        self.per_device = 8 // self.trainer.world_size

    def train_dataloader(self):
        trainer = self.trainer
        sampler = DistributedSampler(self.rows, trainer.world_size, trainer.global_rank) if self.shards else None
        return DataLoader(self.rows, self.per_device, sampler=sampler)


class Jittered(torch.utils.data.Dataset):
    def __init__(self):
        self.noise = np.random.default_rng(0)

    def __len__(self):
        return 16

    def __getitem__(self, i):
        return torch.tensor([self.noise.random(), np.random.rand(), torch.rand(()), 0, 0, 0], dtype=torch.float32), 0


class CountingDraws(projects.Supervised):
    def on_train_epoch_start(self):
        self.draws = []

    def on_train_batch_start(self, batch, batch_idx):
        self.draws += self.all_gather(batch[0]).reshape(-1, 6).tolist()

    def on_train_epoch_end(self):
        assert [len(set(column)) for column in zip(*self.draws, strict=True)][:3] == [16] * 3


def jittered(workers):
    return CountingDraws(stack()), DataLoader(Jittered(), 8, num_workers=workers)


MODULES = {
    "thawed_by_callback": lambda: ThawedByCallback(stack()),
    "thawed_in_the_step": lambda: ThawedInTheStep(stack()),
    "routed": lambda: Routed(lambda: nn.Linear(6, 6)),
    "routed_through_blocks": lambda: Routed(block),
    "scaled_by_devices": lambda: ScaledByDevices(stack()),
    "by_hand": lambda: ByHand(stack()),
    "averaging": lambda: Averaging(stack()),
}


def build(name):
    if name in losses.LOSSES:
        return losses.scored(name, count=17)  # the last batch leaves one rank without a sample
    if name in ("dividing", "dividing_and_sharding"):
        return projects.Supervised(stack()), Dividing(shards=name != "dividing")
    if name == "quasi":
        return Quasi(nn.Linear(6, 4)), projects.loaders(6, count=8)[0]
    if name == "on_plateau":
        return OnPlateau(stack()), projects.loaders(6, count=48)[0]
    return MODULES[name](), projects.loaders(6)[0]


def own_ranks():
    """Its loss is a sum, which its own ranks average."""
    return losses.Scored("two_sums"), projects.loaders(6, count=48)[0]
