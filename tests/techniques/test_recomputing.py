"""`checkpointing=ops` saves memory and changes no bit. `checkpointing=auto` recomputes as little as fits."""

import copy
import gc
import random
import weakref
from pathlib import Path

import lightning
import pytest
import torch
import torchvision
import transformers
from helpers import QUIET, distance, fit, trial
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.flop_counter import FlopCounterMode

import trainperf
from trainperf._utils import pauses
from trainperf.analysis.space import SEARCHED
from trainperf.commands.tune.tuner import tune_trial
from trainperf.core.auto_memory import last_that_fits
from trainperf.errors import ConfigError, OverBudget
from trainperf.measure.trace import StepTrace
from trainperf.recipes.gpt import GPT
from trainperf.recipes.transformer import Block
from trainperf.recipes.vit import ViT
from trainperf.report.tuning import write_tuning
from trainperf.settings import DEFAULTS
from trainperf.techniques.checkpointing import block_modes, modes_by_memory
from trainperf.worker.selftest.projects import SmallClassifier, mlp

SMALL = {"vocab_size": 30, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def tokens():
    return torch.randint(30, (4, 32))


def llama():
    return transformers.LlamaModel(transformers.LlamaConfig(**SMALL, intermediate_size=128, use_cache=False))


# Each with its input, and the least share of the activations that it must save.
MODELS = {
    "gpt": (lambda: GPT(32, 6), tokens, 0.3),
    "vit": (lambda: ViT(size=32, width=48), lambda: torch.randn(4, 3, 32, 32), 0.3),
    "bert": (lambda: transformers.BertModel(transformers.BertConfig(**SMALL, intermediate_size=128)), tokens, 0.2),
    "llama": (llama, tokens, 0.3),
    "resnet": (lambda: torchvision.models.resnet18(), lambda: torch.randn(4, 3, 32, 32), 0.08),
}


def step(model, inputs, autocast=False):
    """The bytes that the forward pass keeps."""
    torch.manual_seed(1)
    trace = StepTrace(torch.device("cpu"))
    trace.mark("forward")
    with torch.autocast("cpu", enabled=autocast):
        output = model(inputs)
    loss = (output if torch.is_tensor(output) else output[0]).float().sin().mean()
    trace.mark("loss")
    loss.backward()
    trace.stop()
    return trace.kept_between("forward", "loss")[0]


def assert_same_step(plain, ours):
    assert distance(plain, ours) == 0
    for a, b in zip(plain.parameters(), ours.parameters(), strict=True):
        assert a.grad is b.grad is None or torch.equal(a.grad, b.grad)


def pair(make):
    torch.manual_seed(0)
    plain = make()
    return plain, trainperf.optimize(copy.deepcopy(plain), checkpointing="ops")


@pytest.mark.parametrize(("name", "autocast"), [*((name, False) for name in MODELS), ("gpt", True), ("llama", True)])
def test_ops_saves_memory_and_changes_no_bit(name, autocast):
    make, make_inputs, saving = MODELS[name]
    (plain, ours), inputs = pair(make), make_inputs()
    for _ in range(2):  # the first call is checked, and the second is not
        assert step(ours, inputs, autocast) < (1 - (0.2 if autocast else saving)) * step(plain, inputs, autocast)
        assert_same_step(plain, ours)


def test_ops_repeats_no_product():
    totals = []
    for model in pair(lambda: GPT(32, 2)):
        with FlopCounterMode(display=False) as counter:
            model(tokens()).sum().backward()
        totals.append(counter.get_total_flops())
    assert totals[0] == totals[1] > 0


def rounded_through_data(x):
    x = functional.gelu(x)
    x.data.round_()
    return x


def clamped_without_grad(x):
    x = functional.gelu(x)
    with torch.no_grad():
        x.clamp_(max=0.1)
    return x


LINKS = [
    *(functional.gelu, functional.silu, functional.mish, functional.softplus, functional.leaky_relu, functional.relu6),
    *(torch.tanh, torch.sigmoid, torch.relu, functional.hardswish, rounded_through_data, clamped_without_grad),
    lambda x: functional.layer_norm(x, [6]),
    lambda x: functional.layer_norm(x, [6], eps=0.1),
    lambda x: functional.group_norm(x, 2),
    lambda x: functional.rms_norm(x, [6]),
    lambda x: functional.silu(x + 1, inplace=True),
    lambda x: functional.dropout(x, 0.3),
    lambda x: torch.native_dropout(x, 0.5, True)[0],
    lambda x: x * x.sigmoid(),
    lambda x: (0.5 * x) ** 2,
    lambda x: x.T.contiguous().T,
    lambda x: x[:, :3].repeat(1, 2) * x,
    lambda x: x.double().tanh().float(),
    lambda x: x.softmax(-1),
]


class Chain(nn.Module):
    def __init__(self, links):
        super().__init__()
        self.links, self.first, self.last = links, nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, x):
        x = self.first(x)
        for link in self.links:
            x = link(x)
        return self.last(x)


def test_any_chain_of_cheap_operators_gives_the_same_gradients():
    draw = random.Random(0)
    chains = [draw.choices(LINKS, k=draw.randint(1, 6)) for _ in range(150)] + [[lambda x: x * x.sigmoid()] * 40]
    for links in chains:
        models, inputs = pair(lambda links=links: nn.Sequential(Chain(links), Chain(links))), torch.randn(5, 6)
        for model in models * 2:
            torch.manual_seed(1)
            model(inputs).sin().sum().backward()
        assert_same_step(*models)


def test_a_saved_tensor_that_is_changed_in_place_is_still_an_error():
    for model in pair(lambda: nn.Sequential(*(Chain([lambda x: x.sigmoid().add_(1)]) for _ in range(2)))):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            model(torch.randn(5, 6)).sum().backward()


@pytest.mark.slow
def test_a_graph_that_is_dropped_frees_its_tensors_at_once():
    _, model = pair(lambda: GPT(32, 2))
    storages = []
    model.blocks[0].up.register_forward_hook(lambda _, args, out: storages.append(weakref.ref(out.untyped_storage())))
    gc.disable()
    try:
        output = model(tokens())
        assert storages[0]() is not None
        del output
        assert storages[0]() is None
    finally:
        gc.enable()


def test_a_recomputed_blocks_input_is_freed_without_the_garbage_collector():
    model = trainperf.optimize(nn.Sequential(*(Block(32, 2, causal=False) for _ in range(2))), checkpointing="full")
    storages = []
    model[0].register_forward_hook(lambda _, args, output: storages.append(weakref.ref(output.untyped_storage())))
    gc.disable()
    try:
        for _ in range(2):
            model(torch.randn(2, 4, 32)).sum().backward()
        assert [storage() for storage in storages] == [None, None]
    finally:
        gc.enable()


def stack():
    layers = [Block(32, 2, causal=False) for _ in range(4)]
    data = TensorDataset(torch.randn(32, 64, 32), torch.randint(4, (32,)))
    return SmallClassifier(*layers, nn.Flatten(), nn.Linear(64 * 32, 4)), DataLoader(data, 8)


def run(budget=None, **settings):
    options = {"memory_budget": int(budget * 2**20)} if budget else {}
    module, trainer = fit(stack, settings, max_epochs=1, limit_val_batches=0, **options)
    return module, trainer, trainer.trainperf.metrics["memory/peak_mb"]


@pytest.mark.filterwarnings("ignore:checkpointing")
@pytest.mark.slow
def test_auto_recomputes_as_little_as_fits():
    values = modes_by_memory(4)
    peaks = {value: run(checkpointing=value)[2] for value in values}
    plain = run()[0]
    for wanted in ("full", "2full+2ops", "0full+2ops"):
        budget = 1.025 * peaks[wanted]
        module, trainer, peak = run(budget, checkpointing="auto")
        assert trainer.applied["checkpointing"] == [value for value in values if peaks[value] <= 0.98 * budget][-1]
        assert peak <= budget and distance(plain, module) == 0
    trainer = run(checkpointing="auto")[1]
    assert "fits without it" in trainer.no_effect["checkpointing"] and trainer.applied["checkpointing"] == "none"
    with pytest.raises(OverBudget, match="With every block recomputed"):
        run(0.8 * peaks["full"], checkpointing="auto")
    _, trainer, peak = run(0.8 * peaks["full"], checkpointing="auto", micro_batch_size="auto")
    assert peak <= 0.8 * peaks["full"] and trainer.applied["micro_batch_size"] < 8


class ByHand(SmallClassifier):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


class Fetching(SmallClassifier):
    def training_step(self, dataloader_iter):
        return super().training_step(next(dataloader_iter)[0], 0)


class Started(SmallClassifier):
    def on_train_epoch_start(self):
        self.factor = 2

    def training_step(self, batch, batch_idx):
        return self.factor * super().training_step(batch, batch_idx)


@pytest.mark.parametrize("kind", [ByHand, Fetching, Started])
def test_auto_replays_any_kind_of_step(kind):
    def build():
        module, loader = stack()
        return kind(*module.model), loader

    plain, trainer = fit(build, {}, max_epochs=1)
    budget = int(0.8 * trainer.metrics["memory/peak_mb"] * 2**20)
    module, trainer = fit(build, {"checkpointing": "auto"}, max_epochs=1, memory_budget=budget)
    assert trainer.applied["checkpointing"] not in ("none", "full") and distance(plain, module) == 0


def test_ops_says_when_it_finds_nothing_to_recompute():
    with pytest.warns(UserWarning, match="checkpointing had no effect: the blocks keep no result"):
        assert fit(mlp, {"checkpointing": "ops"})[1].applied["checkpointing"] == "none"


@pytest.mark.exhaustive
def test_auto_in_a_trial_is_checked_as_it_settled_and_tune_finds_it_too(untracked):
    session = untracked

    def asked(settings=None, **options):
        return trial(f"{__file__}:stack", settings, max_steps=4, **options)

    peaks = [session.run(asked({"checkpointing": value}), value).metrics["memory/peak_mb"] for value in ("full", "ops")]
    budget = f"{0.3 * peaks[0] + 0.7 * peaks[1]}MiB"
    result = session.run(asked({"checkpointing": "auto"}, check=True, memory_budget=budget), "auto")
    assert "full+" in result.applied["checkpointing"] and result.equivalence.verdict == "same"
    fixed = {key: [DEFAULTS[key]] for key in SEARCHED if key != "checkpointing"}
    tuning = tune_trial(session, asked(memory_budget=budget, budget=90), fixed, pauses.clock())
    assert any("full+" in tried.label for tried in tuning.trials)
    write_tuning(Path("tuning.html"), tuning)
    assert "peak memory, MB" in Path("tuning.html").read_text()


def test_auto_needs_a_backward_pass_and_a_trainer():
    module, loader = stack()
    trainer = trainperf.attach(lightning.Trainer(accelerator="cpu", **QUIET), trainperf.Settings(checkpointing="auto"))
    assert trainer.validate(module, loader, verbose=False)[0]["val_loss"] > 0
    with pytest.raises(ConfigError, match="needs a Trainer"):
        trainperf.optimize(module, checkpointing="auto")


@pytest.mark.parametrize("may_leap", [False, True])
def test_the_search_finds_the_last_that_fits(may_leap):
    for blocks in range(1, 14):
        values = modes_by_memory(blocks)
        modes = [block_modes(trainperf.Settings(checkpointing=value).checkpointing, blocks) for value in values]
        assert [2 * each.count("full") + each.count("ops") for each in modes] == list(range(2 * blocks, -1, -1))
        for last, expected in enumerate(values):
            assert last_that_fits(values, values[: last + 1].__contains__, may_leap) == expected
