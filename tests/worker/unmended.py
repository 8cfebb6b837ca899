"""Projects that each need one of trainperf's precautions, and a way to take that precaution away.

`build` runs in a trial's own process, so what it patches ends with the trial.
"""

import functools
from dataclasses import dataclass
from unittest import mock

import lightning as L
import numpy as np
import projects
import torch
from projects import Supervised, loaders
from torch import nn
from torch.nn import functional as F
from torch.utils.data import BatchSampler, DataLoader, Dataset, Sampler, default_collate

from trainperf._utils import snapshot_entries as entries
from trainperf.core.run import Run
from trainperf.data.loader import interceptor, prepare, rebuild, samplers, watched_reads
from trainperf.integrations.lightning import amp, hooks, lightning_internals
from trainperf.integrations.lightning.added_ranks import WorldSizeReaders
from trainperf.techniques import checkpointing_full, fused_optimizer, order
from trainperf.techniques.micro_batches import experiment, rules, step, terms, weights

MICRO, RANKS, WORKERS = {"micro_batch_size": 2}, {"devices": 2}, {"workers": 2}
RECOMPUTE = {"checkpointing": "full"}


def network():
    return projects.mlp()[0].model


def nothing(*_, **__):
    return None


class TwoTerms(Supervised):
    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        return F.cross_entropy(logits, batch[1]) + 0.05 * logits.square().sum()


class FewTargets(Supervised):
    def training_step(self, batch, batch_idx):
        counted = (batch[0][:, 0] > 0.3).float()
        return (F.cross_entropy(self(batch[0]), batch[1], reduction="none") * counted).sum() / counted.sum().clamp(
            min=1
        )


class Annealed(Supervised):
    calls = 0

    def training_step(self, batch, batch_idx):
        self.calls += 1
        return F.cross_entropy(self(batch[0]) / (1 + 0.1 * self.calls), batch[1])


class Thawing(Supervised):
    def setup(self, stage):
        self.model[0].requires_grad_(False)

    def on_train_epoch_start(self):
        self.model[0].requires_grad_(self.current_epoch > 0)


class Plateau(Supervised):
    def training_step(self, batch, batch_idx):
        # Its mean over an epoch falls. Over the even samples, which are one rank's, it rises.
        self.log("score", (10 + self.current_epoch * (1 - 3 * batch[2].float())).mean(), on_epoch=True, on_step=False)
        return super().training_step(batch, batch_idx)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "score"}}


def plateau():
    rows = [(torch.randn(6), i % 4, i % 2) for i in range(16)]
    return Plateau(network()), DataLoader(rows, 8)


class Divided(L.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.samples = loaders(6)[0].dataset

    def train_dataloader(self):
        return DataLoader(self.samples, 8 // self.trainer.world_size)


class ScaledRate(Supervised):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05 * self.trainer.world_size)


class Block(nn.Module):
    def __init__(self, habit):
        super().__init__()
        self.habit, self.linear, self.calls = habit, nn.Linear(6, 6), 0
        self.norm = nn.BatchNorm1d(6) if habit == "buffers" else nn.Identity()
        self.generator = torch.Generator().manual_seed(1) if habit == "generator" else None

    def forward(self, x):
        y = self.norm(self.linear(x))
        if self.habit in ("generator", "dropout"):
            return x + y * (torch.rand(y.shape, generator=self.generator) > 0.5)
        if self.habit == "attribute":
            self.calls += self.training
            return x + (y / (1 + 0.2 * self.calls)).tanh()
        return F.rrelu(y, training=self.training) if self.habit == "rrelu" else x + y.tanh()


def blocks(habit):
    return Supervised(nn.Sequential(Block(habit), Block(habit), nn.Linear(6, 4))), *loaders(6)


class Augmented(Dataset):
    def __init__(self, generator):
        self.inputs, self.generator, self.scale = torch.randn(21, 6), generator, 1.0

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, i):
        noise = {"own": lambda: self.own.normal(), "global": lambda: torch.randn(()), None: lambda: 0}[self.generator]()
        return self.scale * self.inputs[i] + 0.1 * noise, i % 4


class SeededByIndex(Augmented):
    def __getitem__(self, i):
        return self.inputs[i] + np.random.default_rng([torch.initial_seed(), i]).normal(), i % 4


def augmented(generator):
    dataset = Augmented(generator)
    dataset.own = np.random.default_rng(0)
    return Supervised(network()), DataLoader(dataset, 8, shuffle=True)


def doubled(rows):
    inputs, labels = default_collate(rows)
    return 2 * inputs, labels


class Curriculum(Supervised):
    def __init__(self):
        super().__init__(network())
        self.loader = DataLoader(Augmented(None), 8, shuffle=True)

    def train_dataloader(self):
        return self.loader

    def on_train_start(self):
        self.loader.dataset.scale = 0.5

    def on_train_epoch_start(self):
        if self.current_epoch:
            self.loader.collate_fn = doubled

    validation_step = None


class ByEpoch(Sampler):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 21

    def __iter__(self):
        return iter(np.random.default_rng(self.epoch).permutation(21).tolist())


class TwoUpdates(Supervised):
    def __init__(self):
        super().__init__(network(), 0.5)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for _ in range(3):
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            self.optimizers().step()


def pieces_as_batches(run, loader, stage, _):
    if stage != "train":
        return loader
    size = run.loaders.micro_batch_size
    run.adapter.trainer.accumulate_grad_batches = loader.batch_size // size
    with mock.patch.object(prepare._Preparation, "_resize", nothing):
        return run.loaders.prepare(rebuild.copy_with(loader, **rebuild.resized(loader, size)))


def with_hooks(self, loss):
    self.trainer.strategy.backward(loss, self.trainer.optimizers[0])


@dataclass
class Case:
    settings: dict
    project: object
    # Each is an owner, the name of its attribute, and what takes the attribute's place.
    patches: list


def supervised(kind):
    return lambda: (kind(network()), *loaders(6))


BY_SAMPLES = [(rules.LossRules, "reduction_of", lambda *_: terms.Reduction.SAMPLES)]
TRUSTING = (checkpointing_full.BlockHistory, "report_inexact", nothing)
NO_LINK = [(interceptor.LoaderInterceptor, "follow_original", nothing)]
CASES = {
    "summed loss": Case(MICRO, projects.summed_module, BY_SAMPLES),
    "counts": Case(MICRO, projects.class_weights, BY_SAMPLES),
    "terms": Case(
        MICRO, supervised(TwoTerms), [(experiment, "read_terms", lambda loss, _: terms.read_terms(loss, None))]
    ),
    "empty pieces": Case(MICRO, supervised(FewTargets), [(terms, "_sums_nothing", lambda *_: False)]),
    "per-call state": Case(MICRO, supervised(Annealed), [(step, "Snapshot", lambda *_, **__: None)]),
    "pieces as batches": Case(
        MICRO, projects.mlp, [(Run, "prepare_dataloader", pieces_as_batches), (order, "split_step", nothing)]
    ),
    "hooks for each piece": Case(MICRO, projects.mlp, [(hooks._StepHooks, "_backward", with_hooks)]),
    "link under micro-batches": Case(MICRO, Curriculum, NO_LINK),
    "thawed weights": Case(RANKS, supervised(Thawing), [(order, "sync_late_weights", nothing)]),
    "plateau": Case(RANKS, plateau, [(lightning_internals, "around_plateau_metric", lambda *_: nothing)]),
    "divided batch": Case(
        RANKS,
        lambda: (Supervised(network()), Divided()),
        [(WorldSizeReaders, "_original_batch_size", lambda _, size: size)],
    ),
    "scaled rate": Case(RANKS, supervised(ScaledRate), [(WorldSizeReaders, "watch", nothing)]),
    "uneven shares": Case(RANKS, projects.mlp, [(weights.LossWeights, "_weight", lambda *_: 1.0)]),
    "ranks' generators": Case(RANKS, lambda: augmented("global"), [(order, "seed_ranks_differently", nothing)]),
    "one shuffle": Case(
        RANKS, projects.mlp, [(samplers.ShardedBatchSampler, "_from_first_rank", lambda self: iter(self.batches))]
    ),
    "sampler's epoch": Case(
        RANKS,
        lambda: (Supervised(network()), DataLoader(Augmented(None), batch_sampler=BatchSampler(ByEpoch(), 8, False))),
        [(samplers.ShardedBatchSampler, "set_epoch", nothing)],
    ),
    "block's generator": Case(
        RECOMPUTE, lambda: blocks("generator"), [TRUSTING, (entries.GeneratorState, "restore", nothing)]
    ),
    "block's attribute": Case(
        RECOMPUTE, lambda: blocks("attribute"), [TRUSTING, (entries.Attributes, "restore", nothing)]
    ),
    "block's buffers": Case(
        RECOMPUTE, lambda: blocks("buffers"), [TRUSTING, (entries.TensorValues, "restore", nothing)]
    ),
    "masks, beside micro-batches": Case(
        RECOMPUTE | MICRO,
        lambda: blocks("dropout"),
        [
            TRUSTING,
            (
                checkpointing_full,
                "checkpoint",
                functools.partial(checkpointing_full.checkpoint, preserve_rng_state=False),
            ),
        ],
    ),
    "rrelu": Case(
        RECOMPUTE,
        lambda: blocks("rrelu"),
        [TRUSTING, (checkpointing_full, "set_checkpoint_early_stop", lambda _: torch.enable_grad())],
    ),
    "late momentum": Case(
        {"fused_optimizer": True}, supervised(Thawing), [(fused_optimizer, "_prepare", lambda *_: True)]
    ),
    "autocast cache": Case(
        {"precision": "bf16"},
        lambda: (TwoUpdates(), *loaders(6)),
        [(amp.Mixed, "autocast_context_manager", lambda _: torch.autocast("cpu", torch.bfloat16))],
    ),
    "workers' generators": Case(WORKERS, lambda: augmented("own"), [(watched_reads, "reseed_generators", nothing)]),
    "workers' seed": Case(
        {"persistent_workers": True},
        lambda: (Supervised(network()), DataLoader(SeededByIndex(None), 8, num_workers=1)),
        [(watched_reads, "seed_as_worker", lambda *_: torch.manual_seed(0))],
    ),
    "link under workers": Case(WORKERS, Curriculum, NO_LINK),
}


def build(case, mended):
    for owner, name, stand_in in () if mended else CASES[case].patches:
        mock.patch.object(owner, name, stand_in).start()
    return CASES[case].project()
