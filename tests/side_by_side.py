"""Train one model as it is written and under some settings, in a plain loop on a `Run`, and compare each step."""

import contextlib
import copy
from dataclasses import dataclass, field

import torch
from torch.utils.data import DataLoader

from trainperf._utils.step import Step
from trainperf.core.adapter import Adapter
from trainperf.core.monitor import Monitor
from trainperf.core.run import Run
from trainperf.records.applied import Ledger
from trainperf.settings import Settings


@dataclass
class Training:
    ledger: Ledger
    model: torch.nn.Module
    steps: list = field(default_factory=list)  # the loss, and all gradients in one vector
    validations: list = field(default_factory=list)


def train(
    model,
    loss,
    data,
    settings,
    *,
    epochs=3,
    batch_size=4,
    collate=None,
    before_step=None,
    weights=None,
    context=contextlib.nullcontext,
    budget=None,
    device="cpu",
    guarded=True,
):
    """`loss(model, batch)`. Validation is on the first two batches' samples, and leaves the layers' modes as they were."""
    torch.manual_seed(0)
    model = copy.deepcopy(model).to(device)
    optimizer = torch.optim.SGD(weights(model) if weights else model.parameters(), 0.01)
    monitor = Monitor(budget, probes=False)
    run = Run(Adapter(torch.device(device)), Ledger(Settings(**settings)), monitor, guarded=guarded)
    training = Training(run.ledger, model)

    def function(batch):
        with context():
            return loss(model, batch)

    def train_batch(batch):
        model.zero_grad()
        (value := run.step(step, batch)).backward()
        gradients = [torch.zeros_like(w) if w.grad is None else w.grad for w in model.parameters()]
        training.steps.append((value.item(), torch.cat([each.flatten().float() for each in gradients])))
        optimizer.step()

    step, validation = Step("train", function, function), Step("validate", function, function)
    with run.undo:
        run.prepare_model(model)
        loader = run.prepare_dataloader(DataLoader(data, batch_size, shuffle=True, collate_fn=collate))
        run.prepare_optimizer(optimizer)
        monitor.train_start(epochs * len(loader))
        for _ in range(epochs):
            for index, batch in enumerate(loader):
                if before_step:
                    before_step(model, len(training.steps))
                run.batch_start(batch, index)
                run.guard.train(step, run.prepare_batch(batch), train_batch)
                run.batch_end()
            modes = {layer: layer.training for layer in model.modules()}
            model.eval()
            with torch.inference_mode():
                for batch in DataLoader([data[i] for i in range(2 * batch_size)], batch_size, collate_fn=collate):
                    training.validations.append(run.step(validation, run.prepare_batch(batch)).item())
            for layer, mode in modes.items():
                layer.training = mode
    assert not any("forward" in vars(layer) for layer in model.modules())
    return training


def compare(model, loss, data, settings, tolerance=1e-4, **options):
    """Returns the training under the settings, once every loss and gradient has matched."""
    plain, tried = (train(model, loss, data, each, **options) for each in ({}, settings))
    for number, (expected, found) in enumerate(zip(plain.steps, tried.steps, strict=True)):
        error = (found[1] - expected[1]).norm() / expected[1].norm()
        assert abs(found[0] - expected[0]) <= tolerance * abs(expected[0]), (number, tried.ledger.no_effect)
        assert error <= tolerance, (number, error, tried.ledger.no_effect)
    torch.testing.assert_close(tried.validations, plain.validations, rtol=tolerance, atol=0)
    return tried
