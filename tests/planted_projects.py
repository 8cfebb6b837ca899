"""Projects with a planted cost, fault or habit, which `bench`, `diagnose` and `tune` must find or respect."""

import os
import time
from pathlib import Path

import lightning
import torch
from projects import Supervised, is_replayed, loaders, mlp, tempting
from torch import nn
from torch.utils.data import DataLoader, Dataset, SequentialSampler, TensorDataset


def doubled():
    data = TensorDataset(torch.randn(32, 6, dtype=torch.float64), torch.randint(4, (32,)))
    return mlp()[0].double(), DataLoader(data, 8)


class Fetching(Supervised):
    """Its step takes the batches from an iterator of its own."""

    def on_train_start(self):
        self.batches = (batch for _ in range(10**6) for batch in loaders(6)[0])

    def training_step(self, batch, batch_idx):
        return super().training_step(next(self.batches), batch_idx)


def fetching():
    return Fetching(mlp()[0].model), *loaders(6)


def without_randomness():
    """No seed can change it."""
    model = torch.nn.Linear(6, 4)
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    loader = DataLoader(TensorDataset(torch.eye(6).repeat(4, 1), torch.arange(24) % 6 % 4), 8)
    return Supervised(model), loader, loader


class Pausing(Dataset):
    def __init__(self, count, seconds=0.0):
        self.count, self.seconds = count, seconds

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return torch.full((6,), index % 4 / 4), index % 4


class SlowToStart(SequentialSampler):
    def __iter__(self):
        time.sleep(0.3)
        return super().__iter__()


class Plotter(lightning.Callback):
    def on_validation_end(self, trainer, pl_module):
        time.sleep(0.3)


class Collecting(Supervised):
    """Keeps 2 MB from each step."""

    def __init__(self, model, clears):
        super().__init__(model)
        self.outputs, self.clears = [], clears

    def training_step(self, batch, batch_idx):
        self.outputs.append(torch.zeros(2**19))
        time.sleep(0.01)
        return super().training_step(batch, batch_idx)

    def on_train_epoch_end(self):
        if self.clears:
            self.outputs.clear()


class SlowToSave(Supervised):
    def on_save_checkpoint(self, checkpoint):
        time.sleep(0.3)


class NeedsAll(Supervised):
    """Its validation cannot be cut short."""

    seen = 0

    def validation_step(self, batch, batch_idx):
        self.seen += 1

    def on_validation_epoch_end(self):
        assert self.seen % 50 == 0, "some batches are missing"


def with_a_chore(chore):
    """Twenty epochs of ten steps, in which one thing takes most of the time."""
    train = Pausing(80)
    modules = {"checkpoints": SlowToSave, "whole validation": NeedsAll}
    trainer = lightning.Trainer(
        max_epochs=20,
        callbacks=[Plotter()] if chore == "callbacks" else [],
        accelerator="cpu",
        enable_progress_bar=False,
        num_sanity_val_steps=0,
    )
    val = DataLoader(Pausing(400, 0.005) if "validation" in chore else Pausing(8), 8)
    sampler = SlowToStart(train) if chore == "epoch start" else None
    return modules.get(chore, Supervised)(mlp()[0].model), DataLoader(train, 8, sampler=sampler), val, trainer


def collecting(clears):
    return Collecting(mlp()[0].model, clears), DataLoader(Pausing(800), 8)


def without_validation():
    module, train, _ = tempting()
    return Supervised(module.model, lr=0.01), train


class Stalling(Supervised):
    """Hangs in any replay."""

    def training_step(self, batch, batch_idx):
        if is_replayed(self):
            Path(self.trainer.default_root_dir, "stalled").touch()
        time.sleep(600 if is_replayed(self) else 0.01)
        return super().training_step(batch, batch_idx)


def stalling():
    return Stalling(mlp()[0].model), *loaders(6)


class FailingWhenFused(Supervised):
    def training_step(self, batch, batch_idx):
        time.sleep(0.012 * self.model[0].weight.is_contiguous())
        if self.trainer.optimizers[0].param_groups[0].get("fused"):
            self.fail()
        return super().training_step(batch, batch_idx)


def failing_when_fused(how):
    """Channels-last spares it a pause."""

    def out_of_memory():
        raise torch.OutOfMemoryError("CUDA out of memory.")

    module, *data = tempting()
    module = FailingWhenFused(module.model)
    module.fail = {"hangs": lambda: time.sleep(600), "dies": os.abort, "memory": out_of_memory}[how]
    return module, *data


def in_percent_near_one():
    """Its accuracy passes 1% only on the second seed."""
    module, *data = mlp()
    percent = 1.2 if torch.initial_seed() == 1 else 0.9
    module.validation_step = lambda *_: module.log("val_acc", percent, batch_size=1)
    return module, *data


class Computing(Pausing):
    def __getitem__(self, index):
        sum(range(50_000))
        return super().__getitem__(index)


def computing_on(core):
    os.sched_setaffinity(0, [core])
    return mlp()[0], DataLoader(Computing(10_000), 8)


class PausingSGD(torch.optim.SGD):
    def step(self, closure=None):
        loss = super().step(closure)
        time.sleep(0.03)
        return loss


class PausingInEachPhase(Supervised):
    def training_step(self, batch, batch_idx):
        time.sleep(0.01)
        loss = super().training_step(batch, batch_idx)
        loss.register_hook(lambda _: time.sleep(0.02))
        return loss

    def on_train_batch_end(self, *_):
        time.sleep(0.04)

    def configure_optimizers(self):
        return PausingSGD(self.parameters(), 0.01)


def pausing_in_each_phase():
    """A step sleeps 10 ms in the forward pass, 20 in the backward pass, 30 in the optimizer, 40 in a hook and 48 for data."""
    return PausingInEachPhase(mlp()[0].model), DataLoader(Pausing(10_000, 0.006), 8)


class SlowWithoutWorkers(Pausing):
    def __init__(self, *args):
        super().__init__(*args)
        self.training_process = os.getpid()

    def __getitem__(self, index):
        time.sleep(0.05 if os.getpid() == self.training_process else 0)
        return super().__getitem__(index)


def slow_without_workers():
    """At most 20 samples a second without workers. With them it is so much faster that no load can hide the gain."""
    return mlp()[0], DataLoader(SlowWithoutWorkers(4096), 4)


class Held(Supervised):
    """Waits in its fifth step for the file `go`, and writes down when it began and ended."""

    def on_fit_start(self):
        (self.folder / "start").write_text(str(time.monotonic()))

    def training_step(self, batch, batch_idx):
        time.sleep(0.05)
        while self.global_step == 4 and not (self.folder / "go").exists():
            (self.folder / "held").touch()
            time.sleep(0.01)
        return super().training_step(batch, batch_idx)

    def on_train_end(self):
        (self.folder / "end").write_text(str(time.monotonic()))


def held(folder):
    module = Held(mlp()[0].model)
    module.folder = Path(folder)
    return module, *loaders(6)


def with_dropout():
    model = nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.5), nn.Linear(8, 4))
    return Supervised(model), *loaders(6)


def ruined_by_rounding():
    """The signal is a small difference between large outputs."""

    class Offset(nn.Linear):
        def forward(self, inputs):
            offset = torch.tensor([4110.0, 4090, 4100, 4140])
            return nn.functional.linear(inputs, self.weight, self.bias + offset).float() - offset

    return Supervised(Offset(6, 4)), *loaders(6)


class ComputingSteps(Supervised):
    """Its steps take `seconds` of the processor, so they stand still while it is frozen."""

    def training_step(self, batch, batch_idx):
        end = time.thread_time() + self.seconds
        while time.thread_time() < end:
            pass
        return super().training_step(batch, batch_idx)


def computing(seconds):
    module = ComputingSteps(mlp()[0].model)
    module.seconds = seconds
    return module, DataLoader(Pausing(800), 8)
