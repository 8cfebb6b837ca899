"""Projects that are awkward for the equivalence check."""

import datetime
import os
import time
from pathlib import Path

import lightning as L
import numpy as np
import projects
import pytorch_lightning as pl
import torch
from projects import Supervised, loaders
from torch.nn import functional as F
from torch.utils.data import DataLoader

from trainperf.worker.equivalence import rank_group


def network():
    return projects.mlp()[0].model


class Writing(Supervised):
    def on_train_epoch_end(self):
        self.note("epoch")
        torch.save(self.global_step, Path(self.folder, "step.pt"))
        assert torch.load(Path(self.folder, "step.pt")) == self.global_step
        if self.global_step < 6:  # only the check's epochs are this short
            os.remove(Path(self.folder, "precious"))

    def on_train_end(self):
        os.mkdir(Path(self.marks, "ended"))

    def note(self, text):
        with open(Path(self.folder, "log"), "a") as log:
            print(text, file=log)


class Alarm(L.Callback):
    def on_exception(self, trainer, module, exception):
        os.mkdir(Path(module.marks, "alarm"))


def writing(marks):
    module = Writing(network())
    logger = L.pytorch.loggers.CSVLogger("logs")
    module.folder, module.marks = logger.save_dir, marks
    Path(module.folder, "precious").touch()
    return module, *loaders(6, count=80), L.Trainer(max_epochs=2, callbacks=[Alarm()], logger=logger, accelerator="cpu")


class Unseeded(Supervised):
    def training_step(self, batch, batch_idx):
        noise = np.random.default_rng().normal(size=batch[0].shape)
        return F.cross_entropy(self(batch[0] + torch.from_numpy(noise).float()), batch[1])


def unseeded_step():
    return Unseeded(network()), *loaders(6)


class UnseededSamples(torch.utils.data.Dataset):
    def __len__(self):
        return 10**9

    def __getitem__(self, i):
        return torch.from_numpy(np.random.default_rng().normal(size=6)).float(), i % 4


def unseeded_data():
    module = Supervised(network())
    module.model[0].weight.data += torch.from_numpy(np.random.default_rng().normal(size=(16, 6))).float()
    return module, DataLoader(UnseededSamples(), 8)


class Cramped(Supervised):
    def training_step(self, batch, batch_idx):
        if len(batch[0]) > 4 and not torch.is_autocast_enabled("cpu"):
            raise torch.OutOfMemoryError("out of memory")
        return super().training_step(batch, batch_idx)


def cramped():
    return Cramped(network()), *loaders(6, count=64, batch=16)


class Older(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = network()

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.model(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=self.trainer.estimated_stepping_batches)
        assert self.trainer.estimated_stepping_batches == 10
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]


def older():
    trainer = pl.Trainer(
        max_epochs=2, accumulate_grad_batches=2, gradient_clip_val=0.1, logger=False, accelerator="cpu"
    )
    return Older(), loaders(6, count=77)[0], trainer


class Tempting(Supervised):
    """Two settings spare it a pause. Channels-last also doubles its gradients, which no replay and no metric shows."""

    def training_step(self, batch, batch_idx):
        fused, harmed = (
            self.trainer.optimizers[0].param_groups[0].get("fused"),
            not self.model[0].weight.is_contiguous(),
        )
        time.sleep(0.03 * (not harmed) + 0.03 * (not fused))
        return (2 if harmed and not projects.is_replayed(self) else 1) * super().training_step(batch, batch_idx)

    def configure_optimizers(self):
        return projects.with_a_pause(super().configure_optimizers())

    validation_step = None


def tempting():
    module, train, _ = projects.tempting()
    return Tempting(module.model), train


class Choosing(Supervised):
    """Its loss doubles once a score passes a threshold. Channels-last moves the score past it."""

    def __init__(self, model, threshold):
        super().__init__(model)
        self.scores, self.threshold = torch.nn.Parameter(torch.ones(1000), requires_grad=False), threshold

    def training_step(self, batch, batch_idx):
        error = 0 if self.model[0].weight.is_contiguous() else 1.5 * self.threshold
        is_tipped = self.scores.max() - 1 + error > self.threshold
        return (2 if is_tipped else 1) * super().training_step(batch, batch_idx)

    validation_step = None


def choosing(threshold):
    module, train, _ = projects.tempting()
    return Choosing(module.model, threshold), train


class FailingOnOneRank(Supervised):
    def on_train_epoch_start(self):
        is_in_check = self.trainer.world_size > 1 and not self.trainer.trainperf.monitor.probes
        if is_in_check and self.global_rank == self.failing_rank:
            raise KeyError("this rank's own")


def failing_on_one_rank(rank):
    rank_group._TIMEOUT = datetime.timedelta(seconds=3)
    module = FailingOnOneRank(network())
    module.failing_rank = rank
    return module, *loaders(6)
