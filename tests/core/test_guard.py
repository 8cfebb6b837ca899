"""The guard, under Lightning. bf16 is emulated on a CPU that lacks it, so these run anywhere."""

import functools
import itertools
import random
import subprocess
import sys
from pathlib import Path

import lightning as L
import projects
import pytest
import torch
from guarded_projects import HARMS, Backward, Classifier, classifier, table
from helpers import QUIET, distance, fit
from lightning.pytorch.loggers import CSVLogger
from omegaconf import OmegaConf
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import trainperf
from trainperf._utils.no_randomness import SameRandomness
from trainperf._utils.rng import RNGState
from trainperf._utils.schedule import CheckSchedule

BF16, STRICT = {"precision": "bf16"}, {"precision": "bf16", "guard": "strict"}
pytestmark = pytest.mark.filterwarnings("ignore")


def switched_off(trainer):
    return trainer.trainperf.ledger.switched_off


def test_checks_grow_rarer_and_keep_no_rhythm():
    schedule = CheckSchedule()
    due = [call for call in range(20_000) if schedule.is_due()]
    assert due[0] == 0 and sum(call < 1000 for call in due) <= 10 and due[-1] > 18_000
    assert all({call % period for call in due[:16]} == set(range(period)) for period in (2, 3, 4))


@pytest.mark.parametrize("start", [0, 12])
@pytest.mark.parametrize("harm", HARMS)
def test_a_harm_ends_a_tuned_precision(harm, start):
    with pytest.warns(match="precision=bf16 is switched off for the rest of the run"):
        module, trainer = fit(functools.partial(classifier, harm=harm, start=start), STRICT, max_epochs=1)
    step = module.dtypes.index(torch.float32) if "error" not in harm else start
    assert start <= step <= (start and 22) + 4 and set(module.dtypes[step + 1 :]) == {torch.float32}
    assert trainer.applied["precision"] == "fp32" and trainer.metrics["guard/precision_off_at_step"] in range(
        step - 1, step + 2
    )
    assert all(weight.isfinite().all() for weight in module.parameters())


@pytest.mark.parametrize("harm", ["exploding gradient", "error", "error in the backward pass"])
def test_a_fault_at_the_start_costs_not_one_step(harm):
    build = functools.partial(classifier, harm=harm)
    assert distance(fit(build, BF16, max_epochs=1)[0], fit(build, max_epochs=1)[0]) == 0


def test_a_kernel_that_reads_unwritten_memory_is_caught_before_the_first_step(monkeypatch):
    def leaves_a_gap(gradient):
        torch.zeros(50_000).sum()  # so that, left alone, the block would hold zeros
        return gradient + torch.empty(50_000)[25_000:][: gradient.numel()].view_as(gradient).to(gradient.dtype)

    monkeypatch.setitem(HARMS, "gap", lambda x: Backward.apply(x, leaves_a_gap))
    module, _ = fit(lambda: (Classifier(harm="gap"), table(2)), BF16, max_epochs=1)
    assert set(module.dtypes) == {torch.float32}


def test_a_precision_given_by_name_stays_when_it_only_rounds():
    module, trainer = fit(functools.partial(classifier, harm="cancellation"), BF16, max_epochs=1)
    assert not switched_off(trainer) and set(module.dtypes) == {torch.bfloat16}


class Regression(L.LightningModule):
    """bf16 has steps of 4 near 600, which matters once the error is small."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 1)
        nn.init.constant_(self.layer.bias, 600)

    def training_step(self, batch, index):
        return F.mse_loss(self.layer(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


def test_a_tuned_precision_serves_until_rounding_matters():
    def build():
        x = torch.randn(256 * 70, 4)
        return Regression(), DataLoader(TensorDataset(x, 600 + 30 * x.sum(1, keepdim=True)), 256)

    module, trainer = fit(build, STRICT, max_epochs=1)
    assert 5 < trainer.metrics["guard/precision_off_at_step"] < 60
    assert float((module.layer.weight.detach() - 30).abs().max()) < 0.05


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("project", ["classifier", "batchnorm_cnn", "transformer", "gan"])
def test_no_false_alarm(project, seed):
    def build():
        torch.manual_seed(seed)
        return classifier() if project == "classifier" else getattr(projects, project)()

    assert not switched_off(
        fit(build, STRICT | {"channels_last": True}, max_epochs=1 if project == "classifier" else 7)[1]
    )


CALLS = []
COUNT = 0


class Restless(Classifier):
    """Its step changes everything that a step can."""

    def __init__(self):
        super().__init__()
        self.teacher = nn.Linear(32, 3).requires_grad_(False)
        self.register_buffer("bank", torch.zeros(100_000))
        self.config = OmegaConf.create({"loss": {"weights": [1.0]}})

    def training_step(self, batch, index):
        global COUNT
        COUNT += 1
        CALLS.append(len(batch[0]))
        print("a step")
        self.bank[index] += random.random()
        self.teacher.weight.lerp_(self.head.weight.detach(), 0.1)
        self.teacher.bias.data = self.teacher.bias.data * 0.9
        self.head.weight.data.mul_(0.99)
        self.scheduler.step()
        self.config.loss.weights[0] *= 0.9
        batch[0].mul_(self.config.loss.weights[0])
        self.trainer.callbacks[-1].seen += 1
        self.logger.log_metrics({"direct": 1}, self.global_step)
        batch[0].add_(torch.randn_like(batch[0]), alpha=0.1)
        self.log("loss", loss := super().training_step(batch, index), on_epoch=True)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": self.scheduler, "frequency": 1000}}


class Counter(L.Callback):
    seen = 0


@pytest.mark.parametrize("accumulate", [1, 4])
def test_the_checks_leave_no_trace(accumulate, capsys):
    def train(name, settings, **arguments):
        global COUNT
        COUNT, CALLS[:], counter, logger = 0, [], Counter(), CSVLogger(name)
        arguments |= {"callbacks": [counter], "logger": logger, "accumulate_grad_batches": accumulate, "max_epochs": 1}
        module, trainer = fit(lambda: (Restless(), table()), settings, **arguments)
        direct = sum(bool(row.split(",")[0]) for row in Path(logger.log_dir, "metrics.csv").read_text().splitlines())
        seen = COUNT, list(CALLS), counter.seen, direct, capsys.readouterr().out, RNGState()
        return module, (*seen, float(trainer.callback_metrics["loss_epoch"]), module.dtypes)

    (guarded, seen), (plain, expected) = train("a", STRICT), train("b", BF16 | {"guard": "none"})
    assert distance(guarded, plain) == 0 and seen == expected and expected[0] == 30


def test_a_step_that_optimizes_by_itself_is_checked_without_a_trace():
    class Manual(Classifier):
        def __init__(self, **options):
            super().__init__(**options)
            self.automatic_optimization = False

        def training_step(self, batch, index):
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(batch, index))
            self.optimizers().step()

    checked, trainer = fit(lambda: (Manual(), table()), STRICT, max_epochs=1)
    assert distance(checked, fit(lambda: (Manual(), table()), BF16 | {"guard": "none"}, max_epochs=1)[0]) == 0
    assert trainer.global_step == 30 and not switched_off(trainer)
    assert "gradient" in switched_off(fit(lambda: (Manual(harm="exploding gradient"), table(2)), BF16)[1])["precision"]


def test_a_step_with_an_iterator_of_its_own_loses_no_item():
    class SemiSupervised(Classifier):
        def training_step(self, batch, index):
            self.taken.append(next(self.unlabelled))
            return super().training_step(batch, index)

    def build():
        module = SemiSupervised()
        module.unlabelled, module.taken = itertools.count(), []
        return module, table(8)

    for settings, dtype in ((BF16, torch.bfloat16), (STRICT, torch.float32)):
        module, _ = fit(build, settings, max_epochs=1)
        assert module.taken == list(range(8)) and set(module.dtypes) == {dtype}


def test_no_forward_pass_is_larger_than_half_of_the_runs_own():
    sizes = set()
    hook = nn.modules.module.register_module_forward_hook(lambda _, args, out: sizes.add((len(out), out.dtype)))
    with hook:
        fit(lambda: (Classifier(), table(8)), STRICT, max_epochs=1)
    assert sizes == {(32, torch.bfloat16), (16, torch.bfloat16), (16, torch.float32)}


def test_the_projects_own_error_is_raised_as_it_is():
    class Failing(Classifier):
        def training_step(self, batch, index):
            if len(self.dtypes) == self.start:
                self.dtypes.append(None)  # so it would not fail a second time
                raise KeyError("mine")
            return super().training_step(batch, index)

    for start in (0, 3):
        with pytest.raises(KeyError, match="mine") as caught:
            fit(lambda start=start: (Failing(start=start), table(8)), STRICT)
        assert caught.value.__context__ is None and caught.traceback[-1].name == "training_step"


def test_a_checkpoint_keeps_a_setting_off():
    build = functools.partial(classifier, harm="cancellation")
    fit(build, STRICT, max_epochs=1)[1].save_checkpoint("last.ckpt")
    for settings, dtype in ((STRICT, torch.float32), (BF16, torch.bfloat16)):
        trainer, module = trainperf.Trainer(settings, max_epochs=2, accelerator="cpu", **QUIET), Classifier()
        trainer.fit(module, table(), ckpt_path="last.ckpt")
        assert set(module.dtypes) == {dtype}


def test_it_goes_back_to_the_scripts_own_fp16_with_loss_scaling():
    plugin = L.pytorch.plugins.MixedPrecision("16-mixed", "cpu")
    trainer = trainperf.attach(L.Trainer(max_epochs=1, accelerator="cpu", plugins=plugin, **QUIET), STRICT)
    trainer.fit(module := Classifier(harm="division by a rounded zero"), table(8))
    assert set(module.dtypes) == {torch.float16} and trainer.trainperf.metrics["amp/loss_scale"] > 1


def test_fp16_is_checked_under_loss_scaling():
    class Faint(Classifier):
        def training_step(self, batch, index):
            return super().training_step(batch, index) * 1e-6  # without scaling, its gradients would be zero

    assert not switched_off(fit(lambda: (Faint(), table(8)), {"precision": "fp16", "guard": "strict"})[1])


def test_validation_and_numpy_get_what_the_script_expects():
    class Collecting(Classifier):
        def on_train_epoch_end(self):
            self.array = torch.ones(1, dtype=self.dtypes[-1]).numpy()

    module, _ = fit(lambda: (Collecting(), table(2), table(1)), STRICT, max_epochs=1)
    assert module.validated == {torch.float32} and module.array.dtype == "float32"
    with pytest.raises(TypeError):
        torch.ones(1, dtype=torch.bfloat16).numpy()


def test_a_failure_in_validation_falls_back_too():
    class Validating(Classifier):
        def validation_step(self, batch, index):
            HARMS["error"](self(batch[0]))

    module, trainer = fit(lambda: (Validating(), table(2), table(1)), BF16, max_epochs=1)
    assert "TypeError: expected float32" in switched_off(trainer)["precision"] and set(module.dtypes) == {torch.float32}


@pytest.mark.parametrize("draw", [torch.randn_like, nn.Dropout(0.5), lambda x: x.clone().uniform_(), torch.bernoulli])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_same_numbers_are_drawn_in_any_precision_and_layout(draw, device):
    def drawn(x):
        torch.manual_seed(0)
        with SameRandomness():
            return draw(x)

    x = torch.full((4, 8, 5, 5), 0.5, device=device)
    rounded = drawn(x.bfloat16().contiguous(memory_format=torch.channels_last))
    assert torch.equal(drawn(x).bfloat16(), rounded) and rounded.std() > 0.1


RANKS = """
import functools, sys, torch
from guarded_projects import classifier
from helpers import fit

for harm in ("reversed gradient", "error"):
    build = functools.partial(classifier, harm=harm, start=8, ranks=(1,))
    module, trainer = fit(build, {"precision": "bf16"}, devices=2, max_epochs=2)
    weights = trainer.strategy.all_gather(module.head.weight.detach())
    assert torch.equal(*weights) and trainer.applied["precision"] == "fp32" and module.dtypes[-1] == torch.float32
"""


@pytest.mark.slow
def test_ranks_agree_on_what_only_one_has_seen(monkeypatch):
    Path("ranks.py").write_text(RANKS)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    done = subprocess.run([sys.executable, "ranks.py"], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
