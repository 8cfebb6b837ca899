"""A given setting overrides the project's own choice. An absent one leaves it, and `applied` shows it."""

import contextlib
import dataclasses
from collections.abc import Callable

import pytest
import torch
from torch import nn

from trainperf import Settings
from trainperf._utils.torch_internals import allows_tf32
from trainperf.core.adapter import Adapter
from trainperf.core.run import Run
from trainperf.records.applied import Ledger
from trainperf.records.notes import NoteKind
from trainperf.techniques import precision


class Project(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.inner = nn.Conv2d(2, 2, 2), Witness()
        self.optimizer = torch.optim.Adam(self.parameters())
        self.gradient_checkpointing = False


class Witness(nn.Module):
    def forward(self, x):
        return x + 1 if torch.compiler.is_compiling() else x + 0


@pytest.fixture(autouse=True)
def global_flags():
    yield
    torch.backends.cudnn.benchmark = False
    torch.set_float32_matmul_precision("highest")


@contextlib.contextmanager
def applying(project, **settings):
    run = Run(Adapter(torch.device("cpu")), Ledger(Settings(**settings)))
    with run.undo:
        run.prepare_model(project)
        run.prepare_optimizer(project.optimizer)
        yield run.ledger


@dataclasses.dataclass
class Choice:
    key: str
    value: object
    make: Callable
    is_on: Callable


def compiled(make):
    return Choice("compile", "default", make, lambda p: bool(p.inner(torch.zeros(()))))


def tf32(make):
    return Choice("precision", "tf32", make, lambda _: allows_tf32())


CHOICES = [
    Choice(
        "fused_optimizer",
        True,
        lambda p: setattr(p, "optimizer", torch.optim.Adam(p.parameters(), fused=True)),
        lambda p: p.optimizer.param_groups[0]["fused"],
    ),
    Choice(
        "cudnn_benchmark",
        True,
        lambda _: setattr(torch.backends.cudnn, "benchmark", True),
        lambda _: torch.backends.cudnn.benchmark,
    ),
    Choice(
        "channels_last",
        True,
        lambda p: p.to(memory_format=torch.channels_last),
        lambda p: not p.conv.weight.is_contiguous(),
    ),
    Choice(
        "checkpointing",
        "full",
        lambda p: setattr(p, "gradient_checkpointing", True),
        lambda p: p.gradient_checkpointing,
    ),
    compiled(lambda p: setattr(p, "inner", torch.compile(p.inner, backend="eager"))),
    compiled(lambda p: p.inner.compile(backend="eager")),
    compiled(lambda p: setattr(p.inner, "forward", torch.compile(p.inner.forward, backend="eager"))),
    tf32(lambda _: torch.set_float32_matmul_precision("high")),
    tf32(lambda _: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")),
]


@pytest.mark.parametrize("choice", CHOICES, ids=lambda choice: choice.key)
def test_the_projects_own_choice(choice, monkeypatch):
    monkeypatch.setattr(precision, "has_hardware", lambda *_: True)
    project, default = Project(), getattr(Settings(), choice.key)
    choice.make(project)
    with applying(project, **{choice.key: default}) as ledger:
        assert not choice.is_on(project) and getattr(ledger.applied, choice.key) == default
        expected = f"{choice.key}={default} overrides the project's own {choice.value}.".lower()
        assert [(note, note.kind) for note in ledger.notes] == [(expected, NoteKind.OVERRIDE)]
    with applying(project) as ledger:
        assert choice.is_on(project) and getattr(ledger.applied, choice.key) == choice.value and not ledger.notes


def test_asking_for_what_the_project_does_already():
    project = Project()
    CHOICES[0].make(project)
    with applying(project, fused_optimizer=True) as ledger:
        assert ledger.applied.fused_optimizer and not ledger.notes
        assert ledger.no_effect == {"fused_optimizer": "Adam is fused already"}


def test_default_values_override_nothing_in_a_plain_project():
    with applying(Project(), **Settings().as_dict()) as ledger:
        expected = Settings(threads=torch.get_num_threads()).as_dict()
        assert ledger.applied.as_dict() == expected and not ledger.notes and not ledger.no_effect


def test_an_optimizer_that_is_no_longer_fused_works_with_loss_scaling():
    project, scaler = Project(), torch.amp.GradScaler("cpu", init_scale=4)
    CHOICES[0].make(project)
    before = project.conv.bias.detach().clone()
    with applying(project, fused_optimizer=False):
        scaler.scale(project.conv.bias.sum()).backward()
        scaler.step(project.optimizer)
    torch.testing.assert_close(project.conv.bias, before - 0.001)
