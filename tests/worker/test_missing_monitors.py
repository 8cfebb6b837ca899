"""A trial validates where the project would not, and a monitored metric may be missing there."""

import lightning as L
import pytest
import torch
from helpers import trial
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint


class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch, batch_idx):
        return self.layer(batch).square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.layer(batch).square().mean())
        if self.current_epoch % 3 == 2:
            self.log("costly_score", 1.0)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class Broken(EarlyStopping):
    def on_validation_end(self, trainer, pl_module):
        if not trainer.sanity_checking:
            raise RuntimeError("another fault")


def build(arguments, broken=False):
    callbacks = [(Broken if broken else EarlyStopping)("costly_score"), ModelCheckpoint(monitor="costly_score")]
    loader = torch.utils.data.DataLoader(torch.ones(8, 2), 4)
    return L.Trainer(accelerator="cpu", max_epochs=6, callbacks=callbacks, **arguments), Net(), loader, loader


def project(steps, **args):
    return trial(f"{__file__}:build", args=args, task="quality", max_steps=steps)


@pytest.mark.parametrize(
    ("arguments", "steps", "noted"),
    [
        ({"check_val_every_n_epoch": 3}, 3, ["EarlyStopping", "ModelCheckpoint"]),
        ({"check_val_every_n_epoch": 3}, 6, []),
        ({"fast_dev_run": True}, 3, ["EarlyStopping", "ModelCheckpoint"]),
    ],
    ids=str,
)
def test_a_metric_that_only_the_trial_misses_costs_a_note(arguments, steps, noted, work):
    result = work(project(steps, arguments=arguments))
    assert result.status == "ok" and "val/loss" in result.metrics, result.reason
    assert sorted(note.split()[0] for note in result.notes if "costly_score" in note) == noted


@pytest.mark.parametrize(("steps", "broken", "reason"), [(3, False, "costly_score"), (1, True, "another fault")])
def test_the_projects_own_faults_still_end_the_trial(steps, broken, reason, work):
    result = work(project(steps, arguments={}, broken=broken))
    assert result.status == "crashed" and reason in result.reason
