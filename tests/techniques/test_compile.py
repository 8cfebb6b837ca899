"""Compiled code follows later changes to the model, and a failure to compile does not end the training."""

import contextlib

import projects
import pytest
import torch
from helpers import distance, fit
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

import trainperf
from trainperf._utils.step import Step
from trainperf.core.adapter import Adapter
from trainperf.core.run import Run
from trainperf.records.applied import Ledger


@pytest.fixture
def compiler(monkeypatch):
    """Graphs run as they are, since generating kernels is slow. A pass named in `broken` fails to compile."""
    broken, compile_ = set(), torch.compile

    def for_pass(name):
        def build(graph, inputs):
            if name in broken:
                raise OSError(f"no kernel for the {name} pass\nand many more lines")
            return make_boxed_func(graph)

        return build

    backend = aot_autograd(fw_compiler=for_pass("forward"), bw_compiler=for_pass("backward"))
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile_(function, backend=backend))
    torch.compiler.reset()
    yield broken
    torch.compiler.reset()


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.act, self.second = nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)

    def forward(self, x):
        return x + self.second(self.act(self.first(x)))


def train(change, mode="none"):
    """`change(model, undo)` comes before the third of six steps, and `undo` closes before the fifth."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(Residual(), Residual()))
    model[1][0].first.requires_grad_(False)
    run = Run(Adapter(torch.device("cpu")), Ledger(trainperf.Settings(compile=mode)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with run.undo, contextlib.ExitStack() as undo:
        run.prepare_model(model)
        for index in range(6):
            if index == 2:
                change(model, undo)
            elif index == 4:
                undo.close()
            optimizer.zero_grad()
            loss = run.step(Step("train", model, model), torch.randn(3, 4)).square().mean()
            loss.backward(retain_graph=index == 5)
            optimizer.step()
    return model, run.ledger


def halve(layer, args, output):
    return output / 2


def halve_tanh(layer, args, output):
    return output / 2 if isinstance(layer, nn.Tanh) else output


def inner_hook(model, undo):
    undo.enter_context(model[1][1].act.register_forward_hook(halve))


RARER_CHANGES = {
    "a hook on a block": lambda model, undo: undo.enter_context(model[1][1].register_forward_hook(halve)),
    "a hook on the model": lambda model, undo: undo.enter_context(model.register_forward_hook(halve)),
    "a hook on all layers": lambda _, undo: undo.enter_context(
        nn.modules.module.register_module_forward_hook(halve_tanh)
    ),
    "a backward hook": lambda model, undo: undo.enter_context(
        model[1][1].act.register_full_backward_hook(lambda _, inputs, outputs: (inputs[0] / 2,))
    ),
    "another forward": lambda model, _: setattr(model[1][1].act, "forward", torch.sin),
    "another layer": lambda model, _: setattr(model[1][1], "act", nn.Sigmoid()),
    "a thaw": lambda model, _: model.requires_grad_(),
    "tied weights": lambda model, _: setattr(model[1][1].second, "weight", model[1][1].first.weight),
    "a parametrization": lambda model, _: nn.utils.parametrize.register_parametrization(
        model[1][1].first, "weight", nn.Tanh()
    ),
}


@pytest.mark.parametrize("mode", ["default", "blocks"])
@pytest.mark.parametrize(
    "change",
    [inner_hook, *(pytest.param(each, id=name, marks=pytest.mark.exhaustive) for name, each in RARER_CHANGES.items())],
)
def test_a_later_change_to_the_model_takes_effect(compiler, change, mode):
    model, ledger = train(change, mode)
    assert distance(model, train(change)[0]) < 1e-6 and not ledger.notes


@pytest.mark.parametrize(("failing", "is_late"), [("forward", False), ("backward", True)])
def test_a_failure_to_compile_falls_back_with_one_line(compiler, capfd, failing, is_late):
    def change(model, undo):
        inner_hook(model, undo)
        compiler.add(failing)

    compiler.update([] if is_late else [failing])
    suppressed = torch._dynamo.config.suppress_errors
    model, ledger = train(change, "default")
    assert distance(model, train(inner_hook)[0]) < 1e-6 and ledger.applied.compile == "none"
    (note,) = ledger.notes
    assert note.endswith(f"torch.compile failed with OSError: no kernel for the {failing} pass.")
    assert "Traceback" not in capfd.readouterr().err and torch._dynamo.config.suppress_errors == suppressed


def test_a_gradient_penalty_that_starts_late_ends_the_compiling(compiler):
    class Penalised(projects.Supervised):
        def training_step(self, batch, batch_idx):
            loss = super().training_step([batch[0].requires_grad_(), batch[1]], batch_idx)
            if self.global_step < 2:
                return loss
            return loss + torch.autograd.grad(loss, batch[0], create_graph=True)[0].square().sum()

    def build():
        return Penalised(nn.Sequential(nn.Linear(6, 4), Residual())), projects.loaders(6, count=16)[0]

    with pytest.warns(UserWarning, match="compile=default is switched off.*double backward"):
        module, _ = fit(build, {"compile": "default"})
    assert distance(module, fit(build)[0]) < 1e-6
