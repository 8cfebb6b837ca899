"""What a script can see of the settings, outside its model, and what happens when one fails."""

import copy
import functools
import gc
import io
import weakref

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from watched import Net, distance, images, plain, watched, watching

from trainperf import Settings
from trainperf.core.replay import replay_step
from trainperf.settings_file import TunedFile

OF_THE_MODEL = {"precision": "bf16", "channels_last": True, "checkpointing": "full", "fused_optimizer": True}


def train(model=None, forward=None, epochs=2, after_step=lambda model: None):
    model, loader = Net() if model is None else model, images()
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    for _ in range(epochs):
        for x, y in loader:
            optimizer.zero_grad()
            cross_entropy(forward(model, x) if forward else model(x), y).backward()
            optimizer.step()
            after_step(model)
    return model


class Spy(Net):
    """Returns its feature map too, and keeps its logits."""

    seen = None

    def forward(self, x):
        features = self.features(x)
        self.logits = self.head(features.mean((2, 3)))
        if len(x) == 6:  # not a replay
            Spy.seen.append((self.logits.dtype, features.is_contiguous()))
        return self.logits, features


def test_the_first_batch_runs_as_written_and_the_script_never_sees_the_settings():
    def forward(model, x):
        logits, features = model(x)
        assert logits.dtype == features.dtype == model.logits.dtype == torch.float32 and features.is_contiguous()
        return logits

    Spy.seen = []
    with watching(OF_THE_MODEL) as watcher:
        model = train(Spy(), forward).eval()
        assert Spy.seen == [(torch.float32, True)] + 7 * [(torch.bfloat16, False)]
        forward(model, torch.randn(6, 3, 8, 8))
        assert Spy.seen[-1][0] == torch.float32  # evaluation keeps the script's precision
    assert not watcher.loop.no_effect and watcher.loop.applied["precision"] == "bf16"


def test_a_saved_or_copied_model_knows_nothing_of_trainperf():
    def look(model):
        torch.save(model, file := io.BytesIO())
        assert b"trainperf" not in file.getvalue()
        assert not any("forward" in vars(layer) for layer in copy.deepcopy(model).modules())

    _, loop = watched(lambda: train(after_step=look), OF_THE_MODEL | {"cache_frozen": True, "lazy_logits": True})
    assert loop.applied["checkpointing"] == "full"


def test_a_model_can_be_exported_while_its_settings_are_in_force():
    with watching(OF_THE_MODEL):
        model, x = train(epochs=1).eval(), torch.randn(2, 3, 8, 8)
        for exported in (torch.jit.script(model), torch.jit.trace(model, x)):
            assert torch.allclose(exported(x), model(x), atol=1e-6)


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(1000, 8), nn.Linear(8, 1000)

    def forward(self, tokens):
        return self.head(self.embedding(tokens))


def test_a_cross_entropy_outside_the_model_is_one_in_a_replay_too():
    def script():
        model = LanguageModel()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for tokens in torch.randint(1000, (12, 4, 16)):
            labels = tokens.masked_fill(tokens % 4 != 0, -100)
            optimizer.zero_grad()
            losses.append(cross_entropy(model(tokens)[:, :-1].flatten(0, 1), labels[:, 1:].flatten()))
            losses[-1].backward()
            optimizer.step()
        return model

    def listen(loop, step, batch):
        with loop.run.using(Settings(lazy_logits=True)) as variant:
            found.append((replay_step(variant, step, batch).loss, variant.ledger.waste))

    found, losses = [], []
    watched(script, on_begin=lambda loop: loop.monitor.on_batch.append(functools.partial(listen, loop)))
    assert "no label" in found[0][1]["lazy_logits"] and found[0][0] == pytest.approx(losses[0].item(), rel=0.1)
    model, loop = watched(script, {"lazy_logits": True})
    assert not loop.no_effect and distance(model, plain(script)) < 1e-6


def test_a_call_that_a_setting_breaks_is_run_again_without_it():
    class Picky(Net):
        calls = 0

        def forward(self, x):
            logits = super().forward(x)
            assert self.calls < 2 or logits.dtype == torch.float32
            self.calls += 1
            return logits

    _, loop = watched(lambda: train(Picky()), {"precision": "bf16"})
    assert "AssertionError" in loop.no_effect["precision"] and loop.monitor.steps == 8


def test_a_setting_that_changes_the_gradient_never_touches_a_real_step():
    class ReadsMemory(Net):
        def forward(self, x):
            features = self.features(x)
            return self.head(features.as_strided((len(x), 4), (256, 3)))

    model, loop = watched(lambda: train(ReadsMemory()), {"channels_last": True})
    assert "channels_last" in loop.ledger.switched_off
    assert distance(model, plain(lambda: train(ReadsMemory()))) == 0


def test_a_gradient_that_bf16_has_ruined_is_not_applied():
    class Overflows(Net):
        calls = 0

        def forward(self, x):
            logits, self.calls = super().forward(x), self.calls + 1
            return logits * float("inf") if self.calls == 3 and logits.dtype == torch.bfloat16 else logits

    model, loop = watched(lambda: train(Overflows()), {"precision": "bf16"})
    assert "not finite" in loop.no_effect["precision"]
    assert all(weight.isfinite().all() for weight in model.parameters())


def own_autocast(model, x):
    with torch.autocast("cpu"):
        return model(x).float()


def hooked(model, x):
    if not hasattr(model, "hook"):
        model.hook = model.head.register_forward_hook(lambda *_: None)
    return model(x)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (own_autocast, "by its own choice"),
        (hooked, "forward hooks"),
        (lambda model, x: checkpoint(model, x, use_reentrant=False), "recomputes"),
        (lambda model, x: checkpoint(model, x.requires_grad_(), use_reentrant=True), "recomputes"),
    ],
)
def test_precision_steps_aside(forward, reason):
    model, loop = watched(lambda: train(forward=forward), {"precision": "bf16"})
    assert reason in loop.no_effect["precision"]
    assert distance(model, plain(lambda: train(forward=forward))) == 0


def test_a_gradient_penalty_is_not_compiled():
    def penalised(model, x):
        logits = model(x.requires_grad_())
        (slope,) = torch.autograd.grad(logits.sum(), x, create_graph=True)
        return logits + slope.square().sum()

    model, loop = watched(lambda: train(forward=penalised), {"compile": "default", "channels_last": True})
    assert loop.no_effect == {"compile": "the script takes second derivatives"}
    assert distance(model, plain(lambda: train(forward=penalised))) < 1e-4


def test_a_model_is_let_go_when_the_next_one_trains():
    with watching(OF_THE_MODEL, on_begin=lambda loop: setattr(loop, "is_measured", False)):
        first = weakref.ref(train().head.weight)
        torch.optim.SGD(Net().parameters(), 0.1)
        gc.collect()
        assert first() is None


def test_the_features_of_a_frozen_backbone_are_kept():
    def script():
        layers = [nn.Conv2d(3, 128, 3), nn.ReLU(), nn.Conv2d(128, 128, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
        backbone, head, loader = nn.Sequential(*layers).eval().requires_grad_(False), nn.Linear(128, 4), images()
        optimizer = torch.optim.SGD(head.parameters(), 0.1)
        for _ in range(3):
            for x, y in loader:
                with torch.no_grad():
                    features = backbone(x)
                optimizer.zero_grad()
                cross_entropy(head(features), y).backward()
                optimizer.step()
        return head

    head, loop = watched(script, {"cache_frozen": True}, on_begin=lambda loop: setattr(loop, "is_measured", False))
    assert not loop.no_effect and distance(head, plain(script)) < 1e-6


def test_a_recorded_step_has_the_real_gradient_and_can_try_other_settings():
    def listen(step, batch):
        run = watcher.loop.run
        found.append([run.replay(step, batch, Settings(**each), update=True) for each in ({}, OF_THE_MODEL)])

    found, model = [], Net()
    with watching(on_begin=lambda loop: loop.monitor.on_batch.append(listen)) as watcher:
        optimizer = torch.optim.SGD(model.parameters(), 0.0)
        x, y = next(iter(images()))
        (loss := cross_entropy(model(x), y)).backward()
        optimizer.step()
    ((same, faster),) = found
    assert same.loss == pytest.approx(loss.item()) and faster.loss == pytest.approx(loss.item(), rel=0.05)
    assert same.loss != faster.loss and watcher.loop.monitor.loss == pytest.approx(loss.item())
    assert torch.allclose(torch.as_tensor(same.gradients["head.bias"]).norm(), model.head.bias.grad.norm())


def test_tuned_settings_reach_the_first_model_and_its_like():
    def script():
        layouts = []
        for classes in (4, 5, 4):
            train(Net(classes), after_step=lambda model: layouts.append(model.features[0].weight.is_contiguous()))
        return layouts[7::8]

    settings = Settings(channels_last=True, _tuned=TunedFile("tuned.yaml", ("channels_last",), None))
    assert watched(script, settings)[0] == [False, True, False]


def test_many_short_trainings_are_left_alone():
    with watching({"channels_last": True}):
        layouts = [train(epochs=1).features[0].weight.is_contiguous() for _ in range(7)]
    assert layouts == 5 * [False] + 2 * [True]


def test_an_optimizer_of_an_input_is_no_training():
    with watching() as watcher:
        model, image = Net().requires_grad_(False), torch.randn(1, 3, 8, 8, requires_grad=True)
        optimizer = torch.optim.Adam([image])
        model(image).sum().backward()
        optimizer.step()
    assert watcher.loop is None


def test_lightning_is_left_alone():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            return cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    with watching() as watcher:
        lightning.Trainer(max_steps=2, barebones=True).fit(Module(), images())
    assert watcher.loop is None and nn.Module.__call__ is nn.Module._wrapped_call_impl


@pytest.mark.slow
@pytest.mark.parametrize("what", ["model", "step", "setting"])
def test_compiled_code_is_compiled_once(what, monkeypatch):
    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def script():
        torch.compiler.reset()
        graphs.clear()
        if what == "step":
            return train(forward=torch.compile(lambda model, x: model(x), backend=backend))
        return train(torch.compile(Net(), backend=backend) if what == "model" else Net())

    graphs, real = [], torch.compile
    original = plain(script)
    if what == "setting":
        monkeypatch.setattr(torch, "compile", lambda function, mode: real(function, backend=backend))
    model, loop = watched(script, {"compile": "default", "workers": 0, "fused_optimizer": True})
    assert distance(model, original) < 1e-5 and loop.monitor.steps == 8
    assert len(graphs) <= 1 + (what == "step") and graphs
    assert loop.no_effect.keys() == (set() if what == "setting" else {"compile"})
