"""A fused optimizer updates as the usual one does, whatever happens to its weights during training."""

import copy
import functools

import lightning
import projects
import pytest
import torch
from helpers import distance, fit
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch import nn

import trainperf
from trainperf.core.adapter import Adapter
from trainperf.core.run import Run
from trainperf.records.applied import Ledger

OPTIMIZERS = {
    "SGD": functools.partial(torch.optim.SGD, lr=0.05, momentum=0.9, dampening=0.3),
    "AdamW": functools.partial(torch.optim.AdamW, lr=0.01, amsgrad=True),
    "Adagrad": functools.partial(torch.optim.Adagrad, lr=0.05, initial_accumulator_value=0.1),
}


def convolutions():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, 4, 3, padding=1))


def step(model, optimizer, after_backward=lambda: None):
    def closure():
        optimizer.zero_grad()
        model(torch.linspace(-1, 1, 150).view(2, 3, 5, 5)).square().mean().backward()
        after_backward()

    optimizer.step(closure)


def thaw(model, optimizer, index):
    model[0].requires_grad_(index >= 2)
    step(model, optimizer)


def add_layer(model, optimizer, index):
    if index == 2:
        optimizer.add_param_group({"params": model.append(nn.Conv2d(4, 4, 3))[-1].parameters()})
    step(model, optimizer)


def replace_gradient(model, optimizer, index):
    def transposed():
        model[0].weight.grad = model[0].weight.grad.mT.contiguous().mT

    step(model, optimizer, transposed)


def load_state(model, optimizer, index):
    if index == 2:
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    step(model, optimizer)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("event", [thaw, add_layer, replace_gradient, load_state])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_fusing_survives(kind, event, channels_last):
    models = []
    for settings in ({}, {"fused_optimizer": True, "channels_last": channels_last}):
        model = convolutions()
        optimizer = OPTIMIZERS[kind](model.parameters())
        trainperf.optimize(model, optimizer, **settings)
        for index in range(5):
            event(model, optimizer, index)
        models.append(model)
    assert distance(*models) < 1e-5
    assert all(group["fused"] for group in optimizer.param_groups)
    assert not any(group["fused"] for group in optimizer.state_dict()["param_groups"])


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_the_projects_fused_optimizer_follows_a_change_of_layout_there_and_back(kind):
    def train(**settings):
        model, run = convolutions(), Run(Adapter(torch.device("cpu")), Ledger(trainperf.Settings(**settings)))
        optimizer = OPTIMIZERS[kind](model.parameters(), fused=True)
        step(model, optimizer)
        with run.undo:
            run.prepare_model(model)
            run.prepare_optimizer(optimizer)
            step(model, optimizer)
            saved = copy.deepcopy(optimizer.state_dict())
        step(model, optimizer)
        optimizer.load_state_dict(saved)
        step(model, optimizer)
        return model

    assert distance(train(channels_last=True), train()) < 1e-5


def test_a_sparse_gradient_takes_the_usual_kernel():
    weights = [nn.Parameter(torch.ones(3, 2)) for _ in range(2)]
    for weight, fused in zip(weights, (False, True), strict=True):
        optimizer = torch.optim.SGD([weight], 0.1)
        trainperf.optimize(nn.ParameterList([weight]), optimizer, fused_optimizer=fused)
        nn.functional.embedding(torch.tensor([1]), weight, sparse=True).sum().backward()
        optimizer.step()
    assert torch.equal(*weights) and weights[1][1, 0].item() == pytest.approx(0.9)


def test_a_callback_thaws_a_layer_under_fused_sgd():
    class Thaw(lightning.Callback):
        def on_train_epoch_start(self, trainer, module):
            next(module.parameters()).requires_grad_(trainer.current_epoch > 0)

    fused, trainer = fit(projects.mlp, {"fused_optimizer": True}, callbacks=[Thaw()])
    assert trainer.optimizers[0].defaults["momentum"] and trainer.applied["fused_optimizer"]
    assert distance(fused, fit(projects.mlp, callbacks=[Thaw()])[0]) < 1e-6


class Slow(torch.optim.Optimizer):
    """Like the usual Lookahead, it never calls `Optimizer.__init__`, and keeps more than dicts in its state."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.defaults = inner, inner.param_groups, inner.defaults
        self.state = {weight: weight.detach().clone() for group in self.param_groups for weight in group["params"]}

    def step(self, closure=None):
        self.inner.step(closure)
        for weight, slow in self.state.items():
            weight.data.copy_(slow.lerp_(weight.data, 0.8))

    def zero_grad(self):
        self.inner.zero_grad()

    def state_dict(self):
        return self.inner.state_dict()


class TwoPasses(torch.optim.Optimizer):
    """Like SAM, it shares its groups with the optimizer inside."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner, self.param_groups = inner, inner.param_groups

    def step(self, closure):
        closure()
        self.inner.step(closure)


class Forwarding:
    """Like the wrappers for LARS, it is no Optimizer."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def step(self, closure):
        closure()
        self.inner.step()


@pytest.mark.parametrize(
    "wrap", [Slow, TwoPasses, Forwarding, LightningOptimizer, lambda inner: Forwarding(Slow(inner))]
)
def test_a_wrapped_optimizer_is_fused_inside_and_can_be_switched_off(wrap):
    def train(**settings):
        model, run = convolutions(), Run(Adapter(torch.device("cpu")), Ledger(trainperf.Settings(**settings)))
        outer = wrap(inner := OPTIMIZERS["AdamW"](model.parameters()))
        stepped = inner if wrap is LightningOptimizer else outer  # that one steps only within a Trainer
        step(model, stepped)
        with run.undo:
            run.prepare_model(model)
            run.prepare_optimizer(outer)
            step(model, stepped)
            assert bool(inner.param_groups[0]["fused"]) == bool(settings)
            assert not outer.state_dict()["param_groups"][0]["fused"]
            run.ledger.switch_off("fused_optimizer", "a test")
            step(model, stepped)
            assert not inner.param_groups[0]["fused"]
        step(model, stepped)
        return model

    assert distance(train(fused_optimizer=True, channels_last=True), train()) < 1e-5


def test_a_subclass_with_a_step_of_its_own_is_left_alone():
    class Signed(torch.optim.SGD):
        def step(self, closure=None):
            raise NotImplementedError

    model = convolutions()
    with pytest.warns(UserWarning, match="Signed has a step of its own"):
        trainperf.optimize(model, optimizer := Signed(model.parameters()), fused_optimizer=True)
    assert not optimizer.param_groups[0]["fused"]


def test_a_state_in_another_dtype_takes_the_usual_kernel():
    def train(fused):
        model = convolutions()
        trainperf.optimize(model, optimizer := OPTIMIZERS["SGD"](model.parameters()), fused_optimizer=fused)
        for _ in range(3):
            step(model, optimizer)
            for state in optimizer.state.values():
                state["momentum_buffer"] = state["momentum_buffer"].double()
        return model

    assert distance(train(True), train(False)) < 1e-6


def test_a_failure_on_the_second_optimizer_leaves_the_first_as_it_was():
    model = convolutions()
    first, second = (OPTIMIZERS["AdamW"](model[index].parameters()) for index in (0, 2))
    second.state[model[2].weight]["step"] = "unreadable"
    run = Run(Adapter(torch.device("cpu")), Ledger(trainperf.Settings(fused_optimizer=True), skips_failures=True))
    run.prepare_model(model)
    run.prepare_optimizer(first, second)
    step(model, first)
    assert "fused_optimizer" in run.ledger.no_effect
    assert not first.param_groups[0]["fused"] and not second.param_groups[0]["fused"]
