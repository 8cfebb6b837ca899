"""Modules, losses, callbacks, loaders and settings, composed at random: each trains as in plain Lightning, or is refused."""

import random
import warnings

import lightning
import losses
import pytest
import torch
from helpers import QUIET, distance
from lightning.pytorch import callbacks
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, WeightedRandomSampler, default_collate

import trainperf

pytestmark = pytest.mark.slow

COMBINATIONS = 200


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.value, self.gate, self.norm = nn.Linear(8, 8), nn.Linear(8, 8), nn.LayerNorm(8)

    def forward(self, x):
        return self.norm(x + self.value(x) * self.gate(x).sigmoid())


class Tallying(Gated):
    """Its output depends on a buffer that the step sets, and it counts its samples."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.seen += len(x) * self.training
        return super().forward(x)


def convolution():
    return nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.GroupNorm(1, 2), nn.Tanh())


def attention():
    return nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, activation="gelu", batch_first=True)


BODIES = {
    "gated": lambda: [Gated(), Gated()],
    "tallying": lambda: [Tallying(), Tallying()],
    "shared": lambda: [Gated()] * 2 + [Gated()],
    "convolutions": lambda: [nn.Unflatten(1, (2, 2, 2)), convolution(), convolution(), nn.Flatten()],
    "attention": lambda: [nn.Unflatten(1, (2, 4)), attention(), attention(), nn.Flatten()],
}
# With momentum and a large epsilon, a wrong gradient moves the weights in proportion, and rounding does not.
OPTIMIZERS = {
    "sgd": lambda params: torch.optim.SGD(params, 0.03, momentum=0.9, weight_decay=0.01),
    "adamw": lambda params: torch.optim.AdamW(params, 0.03, eps=0.5),
    "adagrad": lambda params: torch.optim.Adagrad(params, 0.03, eps=0.5),
    "rmsprop": lambda params: torch.optim.RMSprop(params, 0.02, eps=0.5),
}
SCHEDULES = {
    "none": lambda optimizer, trainer: [],
    "cycle": lambda optimizer, trainer: {
        "scheduler": torch.optim.lr_scheduler.CosineAnnealingLR(
            optimizer, 3 + max(0, trainer.estimated_stepping_batches)
        ),
        "interval": "step",
    },
    "epochs": lambda optimizer, trainer: torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5),
    "plateau": lambda optimizer, trainer: {
        "scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9),
        "monitor": "train_loss",
    },
}


class Composed(losses.Scored):
    def __init__(self, loss, body, optimizer, schedule):
        super().__init__(loss)
        self.net = nn.Sequential(nn.Linear(6, 8), *BODIES[body](), nn.Linear(8, 4))
        self.optimizer, self.schedule, self.events = optimizer, schedule, []

    def validation_step(self, batch, batch_idx):
        self.events.append(("validated", self.global_step, len(batch[0])))

    def on_train_batch_start(self, batch, batch_idx):
        self.events.append(("trained", batch_idx, batch[1].tolist(), self.optimizers().param_groups[0]["lr"]))

    def configure_optimizers(self):
        optimizer = OPTIMIZERS[self.optimizer](self.parameters())
        schedule = SCHEDULES[self.schedule](optimizer, self.trainer)
        return [optimizer], [schedule] if schedule else []


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def halved(rows):
    inputs, targets = default_collate(rows)
    return inputs / 2, targets


class Doubling(DataLoader):
    def __iter__(self):
        return ((2 * inputs, targets) for inputs, targets in super().__iter__())


LOADERS = {
    "in order": lambda rows, size: DataLoader(rows, size),
    "shuffled": lambda rows, size: DataLoader(rows, size, shuffle=True),
    "whole batches": lambda rows, size: DataLoader(rows, size, shuffle=True, drop_last=True),
    "own generator": lambda rows, size: DataLoader(rows, size, True, generator=torch.Generator().manual_seed(1)),
    "weighted": lambda rows, size: DataLoader(rows, size, sampler=WeightedRandomSampler([1.0] * len(rows), 19)),
    "collated": lambda rows, size: DataLoader(rows, size, shuffle=True, collate_fn=halved),
    "subclass": lambda rows, size: Doubling(rows, size, shuffle=True),
    "stream": lambda rows, size: DataLoader(Stream(rows), size),
    "buckets": lambda rows, size: DataLoader(rows, batch_sampler=[[0, 1, 2, 3, 4], [6, 7, 12], [14, 15, 16, 18]]),
}


def thaw(trainer, module):
    module.net[0].requires_grad_(trainer.current_epoch > 0)


def shrink(trainer, module, *_):
    module.net[-1].weight.data.mul_(0.98)


CALLBACKS = {
    "none": list,
    "thaw": lambda: [callbacks.LambdaCallback(on_train_epoch_start=thaw)],
    "each batch": lambda: [callbacks.LambdaCallback(on_train_batch_end=shrink)],
    "each backward": lambda: [
        callbacks.LambdaCallback(on_after_backward=lambda _, module: module.net[-1].bias.grad.clamp_(-0.05, 0.05))
    ],
    "early stopping": lambda: [
        callbacks.EarlyStopping("train_loss", min_delta=9, patience=1, check_on_train_epoch_end=True)
    ],
}
ARGUMENTS = [
    {},
    {"accumulate_grad_batches": 2},
    {"gradient_clip_val": 0.3},
    {"gradient_clip_val": 0.02, "gradient_clip_algorithm": "value"},
    {"val_check_interval": 2, "check_val_every_n_epoch": None},
    {"limit_train_batches": 2, "reload_dataloaders_every_n_epochs": 1},
    {"max_steps": 4},
]
SETTINGS = {
    "micro_batch_size": [1, 2, 4, 4],
    "checkpointing": ["full", "selective"],
    "channels_last": [True],
    "fused_optimizer": [True],
    "attention": ["math"],
    "threads": [1],
    "workers": [1, 2],
    "batch_size": [4, 12],
}
CHANCES = {"micro_batch_size": 0.7, "workers": 0.1, "batch_size": 0.2}


def train(choice, settings):
    lightning.seed_everything(choice["seed"])
    module = Composed(*(choice[key] for key in ("loss", "body", "optimizer", "schedule")))
    targets = torch.randint(4, (21,)).masked_fill(torch.arange(21) % 7 == 5, -100)
    rows, arguments = TensorDataset(torch.randn(21, 6), targets), choice["arguments"]
    asked = choice["settings"].get("batch_size")
    size = asked // arguments.get("accumulate_grad_batches", 1) if asked and settings is None else 8
    loader = LOADERS[choice["loader"]](rows, size)
    trainer = lightning.Trainer(
        **QUIET, **arguments, max_epochs=3, accelerator="cpu", callbacks=CALLBACKS[choice["callbacks"]]()
    )
    if settings is not None:
        trainperf.attach(trainer, trainperf.Settings(**settings))
    with warnings.catch_warnings(action="ignore"):
        trainer.fit(module, loader, DataLoader(rows, 16))
    return module, trainer


def compose(seed):
    rng = random.Random(seed)
    parts = {"loss": losses.DECOMPOSABLE, "body": BODIES, "optimizer": OPTIMIZERS, "schedule": SCHEDULES}
    parts |= {"loader": LOADERS, "callbacks": CALLBACKS, "arguments": ARGUMENTS}
    settings = {key: rng.choice(values) for key, values in SETTINGS.items() if rng.random() < CHANCES.get(key, 0.4)}
    choice = {name: rng.choice(list(options)) for name, options in parts.items()}
    if choice["loader"] == "own generator" and "limit_train_batches" in choice["arguments"]:
        # Workers read the sampler ahead, so an epoch that is cut short draws more from its generator.
        settings.pop("workers", None)
    return choice | {"settings": settings, "seed": seed}


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=pytest.mark.slow) if n >= 30 else n for n in range(COMBINATIONS)]
)
def test_equal_to_plain_lightning_or_refused_by_name(seed):
    choice = compose(seed)
    try:
        module, trainer = train(choice, choice["settings"])
    except trainperf.Unsupported as refusal:
        assert choice["loader"] in ("buckets", "stream") and any(key in str(refusal) for key in choice["settings"])
        return
    plain, plain_trainer = train(choice, None)
    assert module.events == plain.events and trainer.global_step == plain_trainer.global_step, choice
    assert all(param.isfinite().all() for param in plain.parameters()), choice
    assert distance(module, plain) < 1e-4, choice
    assert [note for note in trainer.trainperf.ledger.notes if note.kind != "override"] == [], choice
