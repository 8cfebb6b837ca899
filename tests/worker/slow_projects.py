"""Projects whose costs are pauses, and which count what a trial spends."""

import os
import time
from pathlib import Path

import projects
import torch
from projects import Supervised
from torch.utils.data import DataLoader, TensorDataset


class SlowSamples(TensorDataset):
    def __getitem__(self, index):
        time.sleep(0.1)
        return super().__getitem__(index)


class SlowSteps(Supervised):
    def configure_model(self):
        time.sleep(self.setup_seconds)

    def training_step(self, batch, batch_idx):
        self.count("steps")
        time.sleep(self.step_seconds)
        if batch_idx == 0 and self.current_epoch:
            time.sleep(2)  # as for a batch of longer texts
            work_in_the_kernel(0.5)  # as when pages are copied
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.count("batches")
        return super().validation_step(batch, batch_idx)

    def count(self, what):
        with Path(self.marks, what).open("a") as file:
            file.write(".")


def work_in_the_kernel(seconds):
    end = os.times().system + seconds
    while os.times().system < end:
        os.urandom(2**20)


def slow(marks, step, setup=0, workers=0, validation_workers=0):
    module = SlowSteps(projects.mlp()[0].model)
    module.marks, module.step_seconds, module.setup_seconds = marks, step, setup
    tensors = torch.randn(160, 6), torch.randint(4, (160,))
    train = DataLoader(TensorDataset(*tensors), 4, num_workers=workers)
    return module, train, DataLoader(SlowSamples(*tensors), 4, num_workers=validation_workers)
