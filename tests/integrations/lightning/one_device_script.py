"""A script for one device that seeds nothing, with ranks attached. Each word on its command line is a case."""

import os
import random
import sys
import threading
import time
from pathlib import Path

import lightning
import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import trainperf
from trainperf.data import ImageFolderDataModule
from trainperf.errors import TrainperfError
from trainperf.integrations.lightning.attach import attach_what_works

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
QUIET |= {"accelerator": "cpu", "max_epochs": 2}
FEATURES = torch.randn(48, 4)
NAMES = [f"class {row % 4}" for row in range(48)]


class Rows(lightning.LightningDataModule):
    """Each generator has a say in the split, and a set numbers the classes."""

    def __init__(self, by_clock=False, by_set=True):
        super().__init__()
        self.by_clock, self.by_set = by_clock, by_set

    def prepare_data(self):
        random.random(), torch.rand(1)

    def setup(self, stage):
        rows = torch.randperm(48)[np.random.default_rng().permutation(48)][np.random.permutation(48)].tolist()
        (random.Random(time.time_ns()) if self.by_clock else random).shuffle(rows)
        classes = list(set(NAMES)) if self.by_set else sorted(set(NAMES))
        labels = torch.tensor([classes.index(name) for name in NAMES])
        self.data = TensorDataset(FEATURES[rows[:32]], labels[rows[:32]], torch.tensor(rows[:32]))

    def train_dataloader(self):
        return DataLoader(self.data, 8, shuffle=True)


class Net(lightning.LightningModule):
    tensor_parallel_plan = {"layers.0": "colwise", "layers.1": "rowwise"}  # noqa: RUF012

    def __init__(self, failing_rank=None):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        self.seen, self.failing_rank = set(), failing_rank

    def on_train_batch_start(self, batch, batch_idx):
        self.seen |= set(zip(batch[2].tolist(), batch[1].tolist(), strict=True))
        if self.global_rank == self.failing_rank and batch_idx == 1:
            raise KeyError("the script's own mistake")

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def on_train_end(self):
        self.by_rank = [self.seen] * self.trainer.world_size
        if dist.is_initialized():
            dist.all_gather_object(self.by_rank, self.seen)

    def predict_step(self, batch, batch_idx):
        return self.layers(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)


def attached(**settings):
    return trainperf.attach(lightning.Trainer(**QUIET), trainperf.Settings(devices=2, **settings))


def under_exec():
    attach_what_works(trainer := lightning.Trainer(**QUIET), trainperf.Settings(devices=2), ())
    return trainer


def train_and_use(trainer, data=None):
    net, threads = Net(), torch.get_num_threads()
    trainer.fit(net, data or Rows())
    pairs = set().union(*net.by_rank)
    assert len(net.by_rank) == 2 and len(pairs) == 32 and len({(row % 4, label) for row, label in pairs}) == 4
    assert trainer.world_size == 1 and not dist.is_initialized() and trainer.trainperf.applied["devices"] == 2
    assert torch.get_num_threads() == threads and not {"LOCAL_RANK", "MASTER_PORT"} & os.environ.keys()
    assert type(net) is Net and all(type(weight) is nn.Parameter for weight in net.parameters())
    predicted = torch.cat(trainer.predict(dataloaders=DataLoader(TensorDataset(FEATURES), 8), model=net))
    assert torch.allclose(predicted, net.layers(FEATURES), atol=1e-5)
    return net


def forked():
    net = train_and_use(trainer := attached(precision="bf16", micro_batch_size=2))
    trainer.save_checkpoint("last.ckpt")
    assert len(torch.load("last.ckpt")["optimizer_states"][0]["state"]) == 4
    trainer.fit_loop.max_epochs = 3
    trainer.fit(net, Rows())
    assert trainer.global_step == 12


def pickled():
    """A thread rules out a fork. Without `exec` a new process has a hash seed of its own."""
    threading.Thread(target=(done := threading.Event()).wait).start()
    try:
        train_and_use(attached(), Rows(by_set=False))
        (data := Rows()).lock = threading.Lock()
        (trainer := under_exec()).fit(Net(), data)
        assert "cannot pickle" in trainer.trainperf.no_effect["devices"] and trainer.global_step == 8
    finally:
        done.set()


def sharded(**settings):
    net = train_and_use(trainer := attached(**settings), Rows(by_set=False))
    trainer.save_checkpoint("last.ckpt")
    state = torch.load("last.ckpt")["optimizer_states"][0]["state"]
    assert [each["momentum_buffer"].shape for each in state.values()] == [w.shape for w in net.parameters()]


def fsdp():
    sharded(strategy="fsdp")


def tensor_parallel():
    sharded(tensor_parallel=2)


def data_that_differs():
    try:
        attached().fit(Net(), Rows(by_clock=True))
    except TrainperfError as error:
        assert "different training data" in str(error), error
    else:
        raise AssertionError("it trained")
    (trainer := under_exec()).fit(net := Net(), Rows(by_clock=True))
    reason = trainer.trainperf.no_effect["devices"]
    assert len(net.by_rank) == 1 and len(net.seen) == 32 and "different" in reason, reason


def stream():
    class Stream(IterableDataset):
        def __iter__(self):
            return ((FEATURES[row], row % 4, row) for row in range(48))

    (trainer := under_exec()).fit(net := Net(), DataLoader(Stream(), 8))
    assert len(net.seen) == 48 and trainer.global_step == 12 and "devices" in trainer.trainperf.no_effect


def errors():
    for rank, kind in ((0, KeyError), (1, TrainperfError)):
        try:
            under_exec().fit(Net(failing_rank=rank), Rows())
        except kind as error:
            assert "own mistake" in str(error) and (not rank or "in on_train_batch_start" in str(error))
        else:
            raise AssertionError("it trained")


def split_validation():
    from helpers import photo_folder

    class Scoring(Net):
        def on_train_batch_start(self, *_):
            pass

        def training_step(self, batch, batch_idx):
            return self.layers(batch[0]).mean()

        def validation_step(self, batch, batch_idx):
            self.log("mean_label", batch[1].float().mean())

    (trainer := attached()).fit(Scoring(), ImageFolderDataModule(photo_folder("photos", 4, 4), 4, batch_size=2))
    assert trainer.callback_metrics["mean_label"] == 1.5


if __name__ == "__main__":
    for case in sys.argv[1:]:
        globals()[case]()
        with Path("passed").open("a") as file:
            print(case, file=file)
