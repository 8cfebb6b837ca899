"""Loops of many shapes are found, counted and sped up, and train as they did."""

import copy
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from watched import Images, Net, distance, images, plain, watched


def sgd(*models):
    return torch.optim.SGD([weight for model in models for weight in model.parameters()], 0.05, momentum=0.9)


def step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def validate(model, loader):
    model.eval()
    with torch.no_grad():
        for x, _ in loader:
            model(x)
    model.train()


def usual():
    model, train, val = Net(), images(shuffle=True), images(12)
    optimizer = sgd(model)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for _ in range(2):
        for x, y in train:
            optimizer.zero_grad()
            cross_entropy(model(x), y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        schedule.step()
        validate(model, val)
    return model


def peeks_and_validates_first():
    model, train, val = Net(), images(shuffle=True), images(12)
    optimizer = sgd(model)
    next(iter(val)), next(iter(train))
    validate(model, val)
    for _ in range(2):
        for x, y in train:
            step(optimizer, cross_entropy(model(x), y))
    return model


def validates_with_gradients():
    model, train, val = Net(), images(), images(12)
    optimizer = sgd(model)
    for _ in range(2):
        for x, y in train:
            step(optimizer, cross_entropy(model(x), y))
        for x, _ in val:
            model(x)
    return model


def forgets_train_mode():
    model, train, val = Net(), images(), images(12)
    optimizer = sgd(model)
    for _ in range(2):
        for x, y in train:
            step(optimizer, cross_entropy(model(x), y))
        validate(model, val)
        model.eval()
    return model


def validates_within_an_epoch():
    model, val = Net(), images(12)
    optimizer = sgd(model)
    for _ in range(2):
        for index, (x, y) in enumerate(images(shuffle=True)):  # a new loader each time
            step(optimizer, cross_entropy(model(x), y))
            if index % 2:
                validate(model, val)
    return model


def calls_forward():
    model, train = Net(), images()
    optimizer = sgd(model)
    for _ in range(2):
        for x, y in train:
            step(optimizer, cross_entropy(model.forward(x), y))
    return model


def calls_parts():
    model, train = Net(), images()
    optimizer, criterion = sgd(model), nn.CrossEntropyLoss()
    for _ in range(2):
        for x, y in train:
            features = model.features(x).view(len(x), 4, -1)
            step(optimizer, criterion(model.head(features.mean(2)), y))
    return model


def accumulates():
    model, train = Net(), images()
    optimizer = sgd(model)
    for _ in range(2):
        for index, (x, y) in enumerate(train):
            (cross_entropy(model(x), y) / 2).backward()
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
    return model


def has_no_loader():
    model, data = Net(), Images().images
    optimizer = sgd(model)
    for number in range(4):
        if number % 2 == 0:
            validate(model, [(data[:6], None)])
        for _ in range(2):
            rows = torch.randint(24, (6,))
            (cross_entropy(model(data[rows]), rows % 4) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def keeps_its_batches():
    model = Net()
    optimizer = sgd(model)
    for x, y in list(images()) * 2:
        step(optimizer, cross_entropy(model(x), y))
    return model


def takes_batches_by_hand():
    model, train = Net(), images(shuffle=True)
    optimizer, batches = sgd(model), itertools.chain.from_iterable(itertools.repeat(train))
    for _ in range(8):
        x, y = next(batches)
        step(optimizer, cross_entropy(model(x), y))
    return model


def loads_ahead():
    class Ahead(DataLoader):
        def __iter__(self):
            batches = super().__iter__()
            batch = next(batches)
            for following in batches:
                yield batch
                batch = following
            yield batch

    model, train = Net(), Ahead(Images(), 6, shuffle=True)
    optimizer = sgd(model)
    for _ in range(2):
        for x, y in train:
            step(optimizer, cross_entropy(model(x), y))
    return model


def uses_a_closure():
    model, train = Net(), images()
    optimizer = torch.optim.LBFGS(model.parameters(), 0.01, max_iter=2)
    for _ in range(2):
        for x, y in train:

            def closure(x=x, y=y):
                optimizer.zero_grad()
                (loss := cross_entropy(model(x), y)).backward()
                return loss

            optimizer.step(closure)
    return model


def is_a_gan():
    generator, critic, train = nn.Sequential(nn.ConvTranspose2d(2, 3, 8), nn.Tanh()), Net(1), images()
    for_generator, for_critic = sgd(generator), sgd(critic)
    for _ in range(2):
        for x, _ in train:
            fake = generator(torch.randn(len(x), 2, 1, 1))
            for_critic.zero_grad()
            critic(x).sigmoid().mean().neg().backward()
            critic(fake.detach()).sigmoid().mean().backward()
            for_critic.step()
            step(for_generator, critic(fake).sigmoid().mean().neg())
    return nn.ModuleList([generator, critic])


def has_a_teacher_and_an_average():
    teacher, model, train = Net().eval(), Net(), images()
    optimizer, average = sgd(model), copy.deepcopy(model)
    for _ in range(2):
        for x, _ in train:
            with torch.no_grad():
                target = teacher(x).softmax(1)
            step(optimizer, cross_entropy(model(x), target))
            torch._foreach_lerp_([p.data for p in average.parameters()], [p.data for p in model.parameters()], 0.1)
        validate(average, images(12))
    return nn.ModuleList([model, average])


def probes_a_backbone():
    model, train = Net(), images()
    optimizer = sgd(model)
    model(torch.zeros(2, 3, 8, 8))  # to see that it works
    for _ in range(2):
        model.features.eval()
        for x, y in train:
            with torch.no_grad():
                features = model.features(x).mean((2, 3))
            step(optimizer, cross_entropy(model.head(features), y))
    return model


def draws_saliency_maps():
    model, train = Net(), images()
    optimizer = sgd(model)
    for _ in range(2):
        model.train()
        for x, y in train:
            step(optimizer, cross_entropy(model(x), y))
        model.eval()
        for x, _ in images(12):
            model(x.requires_grad_()).sum().backward()
    return model


def loads_in_a_thread():
    model, train = Net(), images()
    optimizer = sgd(model)
    for _ in range(2):
        with ThreadPoolExecutor(1) as pool:
            for x, y in pool.submit(list, train).result():
                step(optimizer, cross_entropy(model(x), y))
    return model


def wraps_its_optimizer():
    class TwoPasses(torch.optim.Optimizer):
        def __init__(self, weights):
            super().__init__(weights, {"lr": 0.05})
            self.base = torch.optim.SGD(self.param_groups)

    model, train = Net(), images()
    optimizer = TwoPasses(model.parameters())
    for _ in range(2):
        for x, y in train:
            cross_entropy(model(x), y).backward()
            step(optimizer.base, cross_entropy(model(x.flip(3)), y))
    return model


def scales_its_loss():
    model, train, scaler = Net(), images(), torch.amp.GradScaler("cpu", 2.0**10)
    optimizer = sgd(model)
    for epoch in range(2):
        for index, (x, y) in enumerate(train):
            optimizer.zero_grad()
            loss = cross_entropy(model(x), y)
            scaler.scale(loss * (1e38 if (epoch, index) in ((0, 0), (1, 1)) else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
    return model


def changes_its_optimizer():
    model, train = Net(), images()
    for _ in range(2):
        optimizer = sgd(model)
        for x, y in train:
            step(optimizer, cross_entropy(model(x), y))
    return model


# With the optimizer steps that each makes, on 48 samples.
SHAPES = dict.fromkeys(
    [
        *(usual, peeks_and_validates_first, validates_with_gradients, forgets_train_mode, validates_within_an_epoch),
        *(calls_forward, calls_parts, keeps_its_batches, takes_batches_by_hand, loads_ahead, uses_a_closure),
        *(is_a_gan, has_a_teacher_and_an_average, scales_its_loss, changes_its_optimizer),
        *(probes_a_backbone, draws_saliency_maps, loads_in_a_thread, wraps_its_optimizer),
    ],
    8,
) | {accumulates: 4, has_no_loader: 4}
every_shape = pytest.mark.parametrize("script", SHAPES, ids=lambda script: script.__name__)


@every_shape
def test_a_watched_loop_is_counted_and_trains_bit_for_bit(script):
    steps = []
    model, loop = watched(
        script, on_begin=lambda loop: loop.monitor.on_batch.append(lambda *given: steps.append(given))
    )
    assert distance(model, plain(script)) == 0
    assert (loop.monitor.steps, loop.monitor.samples) == (SHAPES[script], 48)
    assert len(steps) >= 7
    assert loop.run.replay(*steps[-1], update=True).gradients


@pytest.mark.slow
@every_shape
def test_the_settings_of_the_model_apply(script):
    settings = {"channels_last": True, "checkpointing": "full", "fused_optimizer": True}
    model, loop = watched(script, settings, skips_failures=True)
    assert loop.no_effect.keys() == ({"fused_optimizer"} if script is uses_a_closure else set())
    assert distance(model, plain(script)) < 1e-4


@pytest.mark.slow
@every_shape
def test_workers_change_nothing(script):
    model, loop = watched(script, {"workers": 1, "persistent_workers": True}, skips_failures=True)
    assert distance(model, plain(script)) == 0
    assert ("workers" in loop.no_effect) == (script in (has_no_loader, loads_in_a_thread))
