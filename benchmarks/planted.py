"""Projects with one known fault each, for the tests and benchmarks of `bench` and `diagnose`."""

import time

import lightning
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset


class Noise(Dataset):
    def __init__(self, shape, pause):
        self.sample, self.pause = torch.randn(shape), pause

    def __len__(self):
        return 100_000

    def __getitem__(self, i):
        if self.pause:
            time.sleep(self.pause)  # a network drive
        return self.sample, i % 8


class Module(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch, batch_idx):
        return functional.cross_entropy(self.model(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4)


def project(model, shape, batch, pause=0.0, kind=Module):
    return kind(model), DataLoader(Noise(shape, pause), batch)


def mlp(width, depth=2):
    return nn.Sequential(*(part for _ in range(depth) for part in (nn.Linear(width, width), nn.ReLU())))


def cnn(*extra, width=32):
    first = nn.Conv2d(3, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*first, *extra, *second, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 8))


def slow_data():
    return project(mlp(256), (256,), 32, pause=0.002)


def heavy_model():
    return project(cnn(), (3, 64, 64), 32)


def heavy_optimizer():
    return project(mlp(2048), (2048,), 2)


def tiny_step():
    return project(mlp(8), (8,), 2)


def slow_sync():
    """For two ranks: many gradients to send, and little to compute."""

    class Plain(Module):
        def configure_optimizers(self):
            return torch.optim.SGD(self.model[0].parameters(), 1e-4)

    class Spare(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.zeros(8_000_000))

        def forward(self, x):
            return x + self.table[0]

    return project(nn.Sequential(nn.Linear(8, 8), Spare()), (8,), 16, kind=Plain)


def lost_layout():
    """With channels_last=true."""
    return project(cnn(nn.InstanceNorm2d(32)), (3, 64, 64), 32)


class Mixer(nn.Module):
    def forward(self, x):
        return x.transpose(1, 2).reshape(len(x), -1)  # the hidden copy


def hidden_copy():
    return project(nn.Sequential(nn.Linear(8, 512), Mixer(), nn.Linear(512 * 512, 8)), (512, 8), 16)


def leak():
    class Leaking(Module):
        def training_step(self, batch, batch_idx):
            logits = self.model(batch[0])
            self.history.append(logits.detach())
            return functional.cross_entropy(logits, batch[1])

    module, data = project(mlp(512), (512,), 256, kind=Leaking)
    module.history = []
    return module, data


def healthy():
    """With preset=fast."""
    return project(mlp(1024), (1024,), 256)


def small_cnn():
    blocks = [(nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU()) for a, b in ((3, 16), (16, 32), (32, 32))]
    return nn.Sequential(
        *(layer for block in blocks for layer in block), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 8)
    )


def slowed(by=0.0):
    """Each step takes longer by exactly the share `by`: it spins for that share of its own processor time."""

    class Slowed(Module):
        mark = None

        def on_train_batch_end(self, *_):
            if self.mark is not None:
                until = time.thread_time() + by * (time.thread_time() - self.mark)
                while time.thread_time() < until:
                    pass
            self.mark = time.thread_time()

    return project(small_cnn(), (3, 24, 24), 32, kind=Slowed)


# For each fault: the overrides it needs, the bottleneck, and what a finding must say.
CASES = {
    "slow_data": ([], "input", "waits for data"),
    "heavy_model": ([], "compute", None),
    "heavy_optimizer": ([], "optimizer", "The optimizer takes"),
    "tiny_step": ([], "overhead", None),
    "slow_sync": (["devices=2"], "communication", "communication"),
    "lost_layout": (["channels_last=true"], None, "model.4 (InstanceNorm2d) drops channels-last"),
    "hidden_copy": (["allocator=pooled", "fused_optimizer=true"], None, "model.1 makes a hidden copy"),
    "leak": ([], None, "history gets longer"),
    "healthy": (["preset=fast"], "compute", None),
}
