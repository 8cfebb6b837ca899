"""`Run` and step replay, driven by a plain loop with no framework."""

import copy
import random
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

from trainperf._utils.no_randomness import DisableRandomness
from trainperf._utils.rng import RNGState
from trainperf._utils.step import Step
from trainperf.core.adapter import Adapter
from trainperf.core.auto_memory import MemoryPlanner
from trainperf.core.monitor import Monitor
from trainperf.core.run import Run
from trainperf.measure.sketch import relative_error, sketches
from trainperf.records.applied import Ledger
from trainperf.settings import Settings


class WithStepFunction(Adapter):
    def check_splitting(self, uses_micro_batches):
        pass


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 128), nn.GELU(), nn.Dropout(dropout), nn.Linear(128, 16))

    def forward(self, x):
        return x + self.layers(x)


class Tagger(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embedding, self.head = nn.Embedding(20, 16), nn.Linear(16, 4)
        self.blocks, self.calls = nn.Sequential(*(Block(dropout) for _ in range(3))), 0

    def loss(self, batch):
        self.calls += 1
        logits = self.head(self.blocks(self.embedding(batch.pop("input_ids"))))
        return functional.cross_entropy(logits.float().flatten(0, 1), batch["labels"].flatten())


def samples():
    mask = torch.arange(48) < torch.randint(3, 20, (32, 1))
    tokens, labels = torch.randint(1, 20, mask.shape) * mask, torch.randint(4, mask.shape).where(mask, -100)
    return [
        {"input_ids": t, "attention_mask": m.long(), "labels": y} for t, m, y in zip(tokens, mask, labels, strict=True)
    ]


def train(on_batch=None, dropout=0.0, optimizer=torch.optim.SGD, budget=None, **settings):
    """All that an adapter has to do."""
    torch.manual_seed(0)
    model = Tagger(dropout)
    optimizer = optimizer(model.parameters(), 0.01)
    run = Run(WithStepFunction(torch.device("cpu")), Ledger(Settings(**settings)), Monitor(budget))
    with run.undo:
        run.prepare_model(model)
        loader = run.prepare_dataloader(DataLoader(samples(), 8))
        run.prepare_optimizer(optimizer)
        run.prepare_step()
        run.monitor.train_start(len(loader))
        for index, batch in enumerate(loader):
            run.loaders.receive(batch)
            step = Step("train", model.loss, model.loss, zero_grad=optimizer.zero_grad)
            if on_batch:
                run.count_samples(batch, index)
                on_batch(run, step, batch, index)
            run.batch_start(batch, index)
            loss = run.step(step, run.prepare_batch(batch))
            if not run.calls_zero_grad:
                optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.batch_end()
        run.monitor.train_end()
    return run


def weights(run):
    return torch.cat([weight.detach().flatten() for weight in run.model.parameters()])


EXACT = {"micro_batch_size": 2, "trim_padding": True, "checkpointing": "full", "fused_optimizer": True}


@pytest.mark.parametrize("keys", [*([key] for key in EXACT), list(EXACT)], ids="+".join)
def test_a_plain_loop_trains_the_same(keys):
    settings = {key: EXACT[key] for key in keys}
    run, plain = train(**settings), train()
    assert {key: getattr(run.ledger.applied, key) for key in keys} == settings and not run.ledger.notes
    assert torch.allclose(weights(run), weights(plain), atol=1e-6) and run.model.calls == 4
    assert run.monitor.samples == 32 and run.monitor.metrics["memory/peak_mb"] > 0


@pytest.mark.parametrize("seed", range(12))
def test_replays_leave_no_trace(seed):
    draw, choices = random.Random(seed), EXACT | {"precision": "bf16", "attention": "math"}
    base = {key: EXACT[key] for key in draw.sample(list(EXACT), seed % 3)}

    def replay(run, step, batch, index):
        settings = {key: choices[key] for key in draw.sample(list(choices), draw.randrange(4))}
        settings |= {"checkpointing": "none", "fused_optimizer": False} if draw.random() < 0.3 else {}
        gradients, random_state = [weight.grad for weight in run.model.parameters()], RNGState()
        assert run.replay(step, batch, Settings(**settings), update=draw.random() < 0.5).gradients
        assert all(weight.grad is grad for weight, grad in zip(run.model.parameters(), gradients, strict=True))
        assert not random_state.changed()

    run, plain = (train(each, 0.3, torch.optim.AdamW, **base) for each in (replay, None))
    assert torch.equal(weights(run), weights(plain)) and run.model.calls == plain.model.calls
    assert run.ledger.applied == plain.ledger.applied


def test_a_replay_serves_an_optimizer_that_calls_its_closure_again():
    def replay(run, step, batch, index):
        run.optimizers = [torch.optim.LBFGS(run.model.parameters(), max_iter=3)]
        calls = []
        run.replay(step._replace(function=lambda batch: calls.append(1) or step.function(batch)), batch, update=True)
        assert len(calls) == 2 * 3 and not run.optimizers[0].state

    assert torch.equal(weights(train(replay)), weights(train()))


def test_a_step_that_raises_leaves_no_trace():
    def replay(run, step, batch, index):
        def failing(batch):
            step.function(batch).backward()
            run.model.head = nn.Identity()
            raise KeyError

        with pytest.raises(KeyError):
            run.replay(step._replace(function=failing), batch, Settings(checkpointing="full"), update=True)

    assert torch.equal(weights(train(replay, 0.3)), weights(train(None, 0.3)))


@pytest.mark.parametrize("update", [False, True])
def test_a_replay_gives_what_the_step_would_under_each_setting(update):
    def replay(run, step, batch, index):
        model = copy.deepcopy(run.model)
        model.zero_grad()
        with DisableRandomness():
            loss = model.loss(dict(batch))
            loss.backward()
        gradients = sketches((name, weight.grad) for name, weight in model.named_parameters())
        for key, value in (EXACT | {"precision": "bf16"}).items():
            result = run.replay(step, batch, Settings(**{key: value}), update=update, within=DisableRandomness())
            error = relative_error(result.gradients, gradients)
            assert 1e-4 < error < 0.05 if key == "precision" else error < 1e-5
            assert result.loss == pytest.approx(loss.item(), rel=0.01 if key == "precision" else 1e-5)
            assert result.changes == {"calls": index + 1} and result.seconds > 0
            assert (result.peak_bytes is not None) == update

    train(replay, 0.3)


@pytest.mark.parametrize("in_force", ["none", "full"])
def test_a_replay_measures_the_memory_that_a_real_step_needs(in_force):
    peaks = {}

    def replay(run, step, batch, index):
        for value in ("none", "full") if not index else ():
            peaks[value] = run.replay(step, batch, Settings(checkpointing=value), update=True).peak_bytes / 2**20

    train(replay, optimizer=torch.optim.AdamW, checkpointing=in_force)
    assert peaks["full"] < 0.7 * peaks["none"]
    for value, peak in peaks.items():
        real = train(optimizer=torch.optim.AdamW, checkpointing=value).monitor.metrics["memory/peak_mb"]
        assert peak == pytest.approx(real, rel=0.02)


def test_auto_can_be_settled_in_the_run_itself():
    peaks = {size: train(micro_batch_size=size).monitor.metrics["memory/peak_mb"] for size in (2, 4)}

    def settle(run, step, batch, index):
        if not index:
            MemoryPlanner(run, run, step, batch, free=1000).settle()
            run.prepare_step()

    run = train(settle, budget=int(2**20 * peaks[4]), micro_batch_size="auto")
    assert run.ledger.applied.micro_batch_size == 2 and run.monitor.metrics["memory/peak_mb"] == peaks[2]


def test_the_core_and_a_plain_loop_load_no_lightning():
    script = """
import importlib, pkgutil, sys, torch, trainperf

for name in ("core", "techniques", "measure", "data"):
    package = importlib.import_module(f"trainperf.{name}")
    for module in pkgutil.walk_packages(package.__path__, f"trainperf.{name}.") if name != "data" else ():
        importlib.import_module(module.name)
model = trainperf.optimize(torch.nn.Conv2d(2, 2, 2), channels_last=True)
for batch in trainperf.Meter().watch([torch.ones(1, 2, 2, 2)]):
    model(batch)
assert "trainperf.techniques.micro_batches.step" in sys.modules
print([name for name in sys.modules if name.partition(".")[0] in ("lightning", "pytorch_lightning", "lightning_fabric")])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.strip() == "[]", done.stderr
