"""The guard on steps as research code writes them: it must leave no trace, raise no false alarm and lose no run."""

import copy
import itertools
import logging
import queue
import subprocess
import sys
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from guarded_projects import HARMS, table
from helpers import distance, fit
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from trainperf._utils.checked_indices import CheckedIndices
from trainperf._utils.patch import undoing
from trainperf._utils.rng import RNGState
from trainperf._utils.snapshot_entries import _large_copies
from trainperf.techniques.channels_last import channels_last

BF16, STRICT = {"precision": "bf16"}, {"precision": "bf16", "guard": "strict"}
pytestmark = pytest.mark.filterwarnings("ignore")


class Base(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Dropout(0.1), nn.Linear(32, 3))
        self.prepare()

    def prepare(self):
        pass

    def loss(self, x, y):
        return F.cross_entropy(self.net(x), y)

    def training_step(self, batch, index):
        return self.loss(*batch)

    def train_dataloader(self):
        return table(9)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)

    def record(self):
        """What else a replay must leave alone."""


class Manual(Base):
    def prepare(self):
        self.automatic_optimization = False

    def update(self, loss):
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        self.optimizers().step()


def train(kind, settings, **arguments):
    module, trainer = fit(lambda: (kind(),), settings, max_epochs=1, **arguments)
    return module, trainer.trainperf.ledger.switched_off


class LazyLayers(Base):
    def prepare(self):
        self.net = nn.Sequential(nn.LazyLinear(32), nn.LazyBatchNorm1d(), nn.Dropout(0.1), nn.LazyLinear(3))


class NestedSchedulers(Manual):
    def training_step(self, batch, index):
        self.update(self.loss(*batch))
        self.lr_schedulers().step()

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        phases = [lr_scheduler.LinearLR(optimizer, total_iters=4), lr_scheduler.CosineAnnealingLR(optimizer, 6)]
        return [optimizer], [lr_scheduler.SequentialLR(optimizer, phases, [4])]


class HiddenOptimizer(Base):
    def prepare(self):
        self.temperature = torch.zeros((), requires_grad=True)
        self.tuner = torch.optim.Adam([self.temperature], 0.1)
        self.decay = lr_scheduler.ExponentialLR(self.tuner, 0.9)

    def training_step(self, batch, index):
        loss = self.loss(*batch)
        self.tuner.zero_grad()
        (self.temperature - loss.detach()).square().backward()
        self.tuner.step()
        self.decay.step()
        return loss * self.temperature.detach().exp()


class AdversarialInputs(Manual):
    def training_step(self, batch, index):
        noise = torch.zeros_like(batch[0], requires_grad=True)
        self.manual_backward(self.loss(batch[0] + noise, batch[1]))
        self.update(self.loss(batch[0] + 0.01 * noise.grad.sign(), batch[1]))


class GraphOverTwoBatches(Manual):
    pending = 0

    def training_step(self, batch, index):
        self.pending = self.pending + self.loss(*batch)
        if index % 2:
            self.update(self.pending)
            self.pending = 0


class GraphFromAHook(Base):
    def prepare(self):
        self.choices = nn.Parameter(torch.zeros(8))

    def on_train_batch_start(self, batch, index):
        self.gates = 8 * self.choices.softmax(0)

    def training_step(self, batch, index):
        return self.loss(batch[0] * self.gates, batch[1])


class HiddenState(Base):
    def prepare(self):
        self.cell, self.state = nn.RNNCell(8, 8), (None,)

    def training_step(self, batch, index):
        hidden = self.cell(batch[0], *self.state)
        self.state = (hidden.detach(),)
        return self.loss(hidden, batch[1])


class Wrapper:
    def __init__(self, inner):
        self.inner, self.steps = inner, 0

    def step(self):
        self.steps += 1
        return self.inner.step() if self.inner else self.steps


class WrappedEnvironment(Base):
    def prepare(self):
        self.environment = None
        for _ in range(8):
            self.environment = Wrapper(self.environment)

    def training_step(self, batch, index):
        return self.loss(*batch) / self.environment.step()


SCORES = np.zeros(100_000)


class LargeArrays(Base):
    def prepare(self):
        SCORES[:] = 0

    def training_step(self, batch, index):
        SCORES[index] += 1
        return self.loss(*batch)

    def record(self):
        return SCORES.sum(), SCORES.flags.writeable


class OwnLogs(Base):
    def prepare(self):
        self.file, self.events = open("held.txt", "w"), queue.Queue()
        Path("appended.txt").write_text("")
        logger = logging.getLogger("research_code")
        logger.handlers, logger.level = [logging.FileHandler("logged.txt", "w")], logging.INFO

    def training_step(self, batch, index):
        print(index, file=self.file, flush=True)
        with Path("appended.txt").open("a") as file:
            file.write(f"{index}\n")
        logging.getLogger("research_code").info(index)
        self.events.put(index)
        self.trainer.should_stop = len(batch[0]) < 32
        return self.loss(*batch)

    def record(self):
        self.file.close()
        logging.getLogger("research_code").handlers.pop().close()
        return [Path(f"{name}.txt").read_text() for name in ("held", "appended", "logged")], list(self.events.queue)


class MinesHardSamples(Base):
    def prepare(self):
        self.loader = table(9)
        self.loader.dataset.hard = []

    def train_dataloader(self):
        return self.loader

    def training_step(self, batch, index):
        self.trainer.train_dataloader.dataset.hard.append(index)
        return self.loss(*batch)

    def record(self):
        return self.loader.dataset.hard


class CleansItsOwnGradients(Base):
    def training_step(self, batch, index):
        logits = self.net(batch[0])
        return F.cross_entropy(logits, batch[1]) + ((logits * 0).sqrt().sum() if index == 3 else 0)

    def on_before_optimizer_step(self, optimizer):
        for weight in self.parameters():
            weight.grad.nan_to_num_(0, 0, 0)


class FeaturesForHooks(Base):
    def prepare(self):
        self.probe, self.bank = nn.Linear(3, 3), []

    def training_step(self, batch, index):
        self.bank.append({"features": (logits := self.net(batch[0])).detach()})
        return {"loss": F.cross_entropy(logits, batch[1]), "features": logits.detach()}

    def on_train_batch_end(self, outputs, batch, index):
        self.probe(outputs["features"])

    def on_train_epoch_end(self):
        torch.linalg.svdvals(torch.cat([entry["features"] for entry in self.bank]))


class SparseAndComplex(Base):
    def prepare(self):
        self.table, self.filter = nn.Embedding(10_000, 8, sparse=True), nn.Parameter(torch.ones(5, dtype=torch.cfloat))

    def training_step(self, batch, index):
        x = batch[0] + self.table(batch[1] * 4500)
        return self.loss(torch.fft.irfft(torch.fft.rfft(x) * self.filter.conj()), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize(
    "kind",
    [
        *(LazyLayers, NestedSchedulers, HiddenOptimizer, AdversarialInputs, GraphOverTwoBatches, GraphFromAHook),
        *(HiddenState, WrappedEnvironment, LargeArrays, OwnLogs, CleansItsOwnGradients, SparseAndComplex),
        MinesHardSamples,
    ],
)
def test_it_is_checked_without_a_trace(kind):
    def outcome(settings):
        module, switched_off = train(kind, settings)
        return module, (switched_off, module.record(), RNGState())

    (guarded, seen), (plain, expected) = outcome(STRICT), outcome(BF16 | {"guard": "none"})
    assert seen == expected and not seen[0] and distance(guarded, plain) == 0


class RestartsItsLoader(Base):
    def prepare(self):
        self.extra = DataLoader(table(3).dataset, 32, shuffle=True, generator=torch.Generator().manual_seed(0))
        self.batches = iter(self.extra)

    def training_step(self, batch, index):
        try:
            extra = next(self.batches)
        except Exception:
            self.batches = iter(self.extra)
            extra = next(self.batches)
        return self.loss(*batch) + self.loss(*extra)


class OpensALoader(RestartsItsLoader):
    def training_step(self, batch, index):
        return self.loss(*next(iter(self.extra)))


class ReadsAQueue(Base):
    def prepare(self):
        self.factors = queue.Queue()
        for factor in range(1, 100):
            self.factors.put(1 / factor)

    def training_step(self, batch, index):
        return self.loss(*batch) * self.factors.get()


class LoopsOverAGenerator(Base):
    def prepare(self):
        self.factors = (1 / factor for factor in range(1, 100))

    def training_step(self, batch, index):
        return self.loss(*batch) * sum(itertools.islice(self.factors, 2))


@pytest.mark.parametrize("kind", [RestartsItsLoader, OpensALoader, ReadsAQueue, LoopsOverAGenerator])
def test_a_replay_uses_up_no_data(kind):
    with pytest.warns(match="does not check precision, since the step takes data from"):
        guarded, _ = train(kind, BF16)
    assert distance(guarded, train(kind, BF16 | {"guard": "none"})[0]) == 0


def test_a_dataset_that_the_module_holds_is_not_copied():
    class Holding(Base):
        def prepare(self):
            self.rows = np.ones((1000, 100))

    rows = train(Holding, STRICT)[0].rows
    assert rows not in _large_copies and rows.flags.writeable


def test_each_loaders_batch_is_halved():
    class TwoLoaders(Base):
        def train_dataloader(self):
            return {"labelled": DataLoader(table(2).dataset, 8), "unlabelled": table(8)}

        def training_step(self, batch, index):
            return sum(self.loss(*part) for part in batch.values())

    sizes = set()
    with nn.modules.module.register_module_forward_hook(lambda _, args, out: sizes.add((len(out), out.dtype))):
        assert not train(TwoLoaders, STRICT)[1]
    assert {size for size, dtype in sizes if dtype == torch.float32} == {4, 16}


@pytest.mark.parametrize("through_backward", [True, False])
def test_a_harm_is_seen_without_manual_backward(through_backward):
    class Direct(Manual):
        def training_step(self, batch, index):
            loss = F.cross_entropy(HARMS["reversed gradient"](self.net(batch[0])), batch[1])
            self.zero_grad()
            if through_backward:
                loss.backward()
            else:
                self.net[0].weight.grad = torch.autograd.grad(loss, self.net[0].weight)[0]
            self.optimizers().step()

    assert "points the other way" in train(Direct, BF16)[1]["precision"]


def test_one_sample_that_rounding_sends_to_another_expert_is_no_fault():
    class Routing(Base):
        def prepare(self):
            self.experts = nn.ModuleList(nn.Linear(8, 3) for _ in range(2))

        def training_step(self, batch, index):
            logits = self.net(batch[0])
            is_first = batch[0][:, 0] == batch[0].new_tensor(self.marked)
            expert = self.experts[int(logits.dtype == torch.float32 and is_first.any())]
            return F.cross_entropy(logits + 0.01 * expert(batch[0]), batch[1])

        def on_train_batch_start(self, batch, index):
            self.marked = float(batch[0][0, 0])

    assert not train(Routing, BF16)[1]


def test_a_nan_between_checks_reaches_neither_buffers_nor_hooks():
    class Overflowing(Base):
        def training_step(self, batch, index):
            hidden = self.net[0](batch[0])
            hidden = HARMS["division by a rounded zero"](hidden) if index == 3 else hidden
            return F.cross_entropy(self.net[1:](hidden), batch[1])

        def on_before_optimizer_step(self, optimizer):
            nn.utils.clip_grad_norm_(self.parameters(), 1, error_if_nonfinite=True)
            assert all(weight.grad is not None for weight in self.parameters())

    module, switched_off = train(Overflowing, BF16)
    assert "not finite" in switched_off["precision"] and module.global_step == 9
    assert all(tensor.isfinite().all() for tensor in module.state_dict().values())


def test_a_batch_that_is_run_again_is_as_the_loader_gave_it():
    class Consuming(Base):
        def training_step(self, batch, index):
            labels = batch.pop()
            batch[0] += 100
            assert batch[0].max() < 150
            logits = self.net(batch[0])
            return F.cross_entropy(HARMS["error"](logits) if index == 3 else logits, labels)

    assert "expected float32" in train(Consuming, BF16)[1]["precision"]


def test_hooks_get_the_dtype_that_the_script_expects():
    assert not train(FeaturesForHooks, STRICT)[1]


def test_a_hidden_state_follows_a_precision_that_ends():
    class Failing(HiddenState):
        def training_step(self, batch, index):
            if index == 3:
                HARMS["error"](self.net(batch[0]))
            return super().training_step(batch, index)

    module, switched_off = train(Failing, BF16)
    assert "expected float32" in switched_off["precision"] and module.state[0].dtype == torch.float32


@pytest.mark.parametrize(
    "use",
    [
        lambda x, index: x[index],
        lambda x, index: x[:, index],
        lambda x, index: x.index_select(0, index),
        lambda x, index: x.scatter_add(0, index[None], x[:1]),
        lambda x, index: F.cross_entropy(x, index),
    ],
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_index_beyond_part_of_a_batch_is_stopped_before_its_kernel(use, device):
    x = torch.ones(4, 4, device=device)
    with CheckedIndices():
        use(x, torch.arange(4, device=device))
        x[x[0] > 0, torch.tensor(-4)]
        with pytest.raises(IndexError, match="out of bounds for a size of 4"):
            use(x, torch.arange(4, device=device) * 2)


@pytest.mark.parametrize("cut", [lambda x: x[1:3], lambda x: x[2], lambda x: x[1, 1:], lambda x: x[::2][1]])
@pytest.mark.parametrize("flatten", [lambda x: x.view(-1), lambda x: x.flatten()])
def test_a_hook_can_flatten_a_slice_of_a_channels_last_weight(cut, flatten):
    def pruned(layer):
        read = flatten(cut(layer.weight)).tolist()
        flatten(cut(layer.weight.data))[::2] = 0
        return read, layer.weight.tolist()

    plain = nn.Conv2d(3, 4, (2, 5))
    with undoing(channels_last(changed := copy.deepcopy(plain))):
        assert pruned(changed) == pruned(plain)


def test_a_hook_can_write_to_each_filter_in_turn():
    with undoing(channels_last(layer := nn.Conv2d(3, 4, 3))):
        for row in layer.weight.data:
            row.view(-1)[9] = 7
    assert layer.weight[:, 1, 0, 0].tolist() == [7] * 4


def test_safetensors_can_save_channels_last_weights():
    from safetensors.torch import load_file, save_file

    with undoing(channels_last(layer := nn.Conv2d(3, 4, 3))):
        save_file(layer.state_dict(), "layer.safetensors")
    assert torch.equal(load_file("layer.safetensors")["weight"], layer.weight)


RANKS = """
import torch
from guarded_projects import HARMS, Classifier, table
from helpers import fit
from trainperf.core import guard

guard._SECONDS_FOR_ALL_RANKS_TO_FAIL = 3


class Failing(Classifier):
    gathers = False

    def training_step(self, batch, index):
        loss = super().training_step(batch, index)
        if index == self.start and self.global_rank in self.ranks:
            HARMS["error"](self.head(torch.ones(32)))
        if self.gathers:
            self.all_gather(loss.detach())
        return loss


def train(ranks):
    return fit(lambda: (Failing(start=3, ranks=ranks), table(12)), {"precision": "bf16"}, devices=2, max_epochs=1)[1]


# A check comes before the ranks' usual time to agree.
assert train(ranks=(1,)).applied["precision"] == "fp32"
Failing.gathers = True
assert train(ranks=(0, 1)).applied["precision"] == "fp32"
print("fell back twice", flush=True)
train(ranks=(0,))
"""


@pytest.mark.slow
def test_a_failure_on_some_ranks_leaves_none_in_the_wrong_collective(monkeypatch):
    Path("ranks.py").write_text(RANKS)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    done = subprocess.run([sys.executable, "ranks.py"], capture_output=True, text=True, timeout=300)
    assert "fell back twice" in done.stdout and "TypeError: expected float32" in done.stderr, done.stderr
