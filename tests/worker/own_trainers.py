"""Build functions whose Trainers, callbacks, loggers and metrics matter."""

from pathlib import Path

import lightning as L
import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader


class Freeze(L.Callback):
    def __init__(self, name):
        self.name = name

    def setup(self, trainer, module, stage):
        module.get_parameter(self.name).requires_grad = False


class Net(L.LightningModule):
    def __init__(self, logs="val_loss", dropout=0.0, logger_class=None):
        super().__init__()
        self.layer, self.dropout = torch.nn.Linear(2, 1), torch.nn.Dropout(dropout)
        for weight in self.parameters():
            torch.nn.init.ones_(weight)
        self.logs, self.logger_class = logs, logger_class
        self.distance, self.r2 = torchmetrics.MeanAbsoluteError(), torchmetrics.R2Score()

    def training_step(self, batch, batch_idx):
        return self.layer(self.dropout(batch)).square().mean()

    def on_train_epoch_end(self):
        Path(self.logger.log_dir, "sample.txt").write_text(type(self.logger).__name__)
        self.logger.experiment.add_image("sample", None)

    def validation_step(self, batch, batch_idx):
        predicted = self.layer(batch)[:, 0]
        self.distance(predicted, batch[:, 0])
        logged = {"val_gap": self.distance, "val_r2": self.r2(predicted, batch[:, 0])}
        self.log(self.logs, logged.get(self.logs, predicted.square().mean()))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD([weight for weight in self.parameters() if weight.requires_grad], 0.01)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, self.trainer.estimated_stepping_batches + 1)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def plain(shuffle=False, **options):
    data = torch.linspace(0, 1, 32).view(16, 2)
    return Net(**options), DataLoader(data, 4, shuffle=shuffle), DataLoader(data, 8)


def with_trainer(arguments, monitor=None, mode="min", **options):
    callbacks = [EarlyStopping(monitor, mode=mode, patience=100)] if monitor else []
    return L.Trainer(accelerator="cpu", callbacks=callbacks, **arguments), *plain(**options)


def saving(folder, fails=False):
    module, *data = plain()
    callbacks = [ModelCheckpoint(folder, monitor="val_loss", save_last="link"), OnExceptionCheckpoint(folder)]
    if fails:
        module.on_validation_end = lambda: 1 / 0
    trainer = L.Trainer(accelerator="cpu", max_epochs=3, callbacks=callbacks, logger=CSVLogger(Path(folder).parent))
    return module, *data, trainer
