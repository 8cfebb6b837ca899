"""A checkpointed model trains exactly as the plain one does, and ends in the same state."""

import abc
import copy
import gc
import itertools
import pickle
import random
import weakref
from dataclasses import dataclass, field

import lightning
import numpy as np
import projects
import pytest
import torch
from helpers import distance, fit
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import trainperf
from trainperf._utils.snapshot import Snapshot
from trainperf.core.adapter import Adapter
from trainperf.core.run import Run
from trainperf.errors import Unsupported
from trainperf.records.applied import Ledger

GLOBAL_LOSSES = []
GLOBAL_GENERATOR = random.Random()


@dataclass
class Memory:
    keys: list = field(default_factory=list)
    total: torch.Tensor | None = None


class Block(nn.Module):
    """A linear layer, and whatever else `act` does."""

    def __init__(self, act):
        super().__init__()
        self.act, self.linear, self.calls, self.losses = act, nn.Linear(4, 4), 0, []
        self.torch_generator, self.numpy_generator = torch.Generator().manual_seed(1), np.random.default_rng(1)
        self.codebook = nn.Parameter(torch.ones(4), requires_grad=False)
        self.register_buffer("bank", torch.ones(2**16 + 4))
        self.runs = itertools.count()  # a replay cannot take this back, so it tells that there was one

    def forward(self, x, memory):
        next(self.runs)
        return self.act(self, x, memory)

    def use_globals(self, x, _):
        GLOBAL_LOSSES.append(self.linear(x).square().mean())
        return (self.linear(x) * GLOBAL_GENERATOR.random()).sin()


class Net(nn.Module):
    def __init__(self, act):
        super().__init__()
        self.stem, self.blocks = nn.Linear(4, 4), nn.ModuleList([Block(act), Block(act)])

    def forward(self, x):
        x, memory = self.stem(x), Memory()
        for block in [*self.blocks, self.blocks[0]]:  # the first is shared
            block.penalty = torch.zeros(())
            x = block(x, memory=memory) + x
            x = x + block.penalty
        lists = [GLOBAL_LOSSES, *(block.losses for block in self.blocks)]
        loss = x.square().mean() + sum(sum(losses) for losses in lists)
        for losses in lists:
            losses.clear()
        return loss


def scaled(factor):
    return lambda block, x, _: (block.linear(x) * factor(block)).sin()


def counter(block):
    block.calls += 1
    return block.calls / 10


def large_buffer(block):
    block.bank.data.mul_(0.9)
    return block.bank[-4:].clone()


def late_codebook(block):
    if counter(block) > 0.4:
        block.codebook.data.mul_(0.9)
    return block.codebook.clone()


def shrinking_weight(block, x, _):
    block.linear.weight.data.mul_(0.9)
    return block.linear(x).sin()


def listed_loss(block, x, _):
    block.losses.append(block.linear(x).square().mean())
    return block.linear(x).sin()


def summed_loss(block, x, _):
    block.penalty += block.linear(x).square().mean()
    return block.linear(x).sin()


def key_cache(block, x, memory):
    memory.keys.append(block.linear(x))
    memory.total = x if memory.total is None else memory.total + x
    return torch.stack(memory.keys).sin().mean(0) * memory.total.cos()


def gradient_hook(block, x, _):
    x.register_hook(lambda grad: grad / 2)
    return block.linear(x).sin()


def inner_checkpoint(block, x, _):
    return checkpoint(block.linear, x.sin(), use_reentrant=False).sin()


ACTS = {
    "torch generator": scaled(lambda block: torch.rand(4, generator=block.torch_generator)),
    "numpy generator": scaled(lambda block: block.numpy_generator.random()),
    "global generators": scaled(lambda _: torch.rand(4) * np.random.rand() * random.random()),
    "module-level state": Block.use_globals,
    "counter": scaled(counter),
    "large buffer": scaled(large_buffer),
    "frozen weight that changes late": scaled(late_codebook),
    "trainable weight": shrinking_weight,
    "listed loss": listed_loss,
    "loss summed in place": summed_loss,
    "cache argument": key_cache,
    "input changed in place": lambda block, x, _: block.linear(x.mul_(0.5)).sin(),
    "rrelu": lambda block, x, _: functional.rrelu(block.linear(x), training=True),
    "gradient hook": gradient_hook,
    "inner checkpoint": inner_checkpoint,
}


def train(make, step=lambda model, x: model(x).backward(), steps=3, **settings):
    lightning.seed_everything(0)
    GLOBAL_GENERATOR.seed(0)
    model = make()
    start = Snapshot(model, frozen_weights=True)
    optimizer = torch.optim.SGD(trainperf.optimize(model, **settings).parameters(), 0.02)
    for _ in range(steps):
        optimizer.zero_grad()
        step(model, torch.randn(5, 4))
        optimizer.step()
    state = {name: value for name, value in start.changes().items() if not name.endswith("forward")}
    draws = [torch.rand(1).item(), np.random.rand(), random.random(), GLOBAL_GENERATOR.random()]
    return model, repr([[p.tolist() for p in model.parameters()], state, draws])


def assert_same_training(make, **options):
    model, outcome = train(make, **options, checkpointing="full")
    assert outcome == train(make, **options)[1] and "nan" not in outcome
    assert outcome == train(make, **options, checkpointing="ops")[1]
    return model


@pytest.mark.parametrize("name", ACTS)
def test_a_block_is_replayed_exactly_and_leaves_no_second_trace(name):
    model = assert_same_training(lambda: Net(ACTS[name]))
    assert next(model.blocks[1].runs) >= 6 and not GLOBAL_LOSSES


def frozen_before_backward(model, x):
    loss = model(x)
    model.eval().blocks[1].requires_grad_(False)
    loss.backward()
    model.train().blocks[1].linear.requires_grad_(True)


def under_autocast(model, x):
    with torch.autocast("cpu"):
        loss = model(x)
    loss.backward()


def with_gradient_penalty(model, x):
    (gradient,) = torch.autograd.grad(loss := model(x.requires_grad_()), x, create_graph=True)
    (loss + gradient.square().sum()).backward()


def with_other_weights(model, x):
    torch.func.functional_call(model, {name: p / 2 for name, p in model.named_parameters()}, x).backward()


def with_a_passing_hook(model, x):
    with model.blocks[0].linear.register_forward_hook(lambda _, args, output: output.tanh()):
        loss = model(x)
    loss.backward()


def with_math_attention(model, x):
    with sdpa_kernel(SDPBackend.MATH):
        loss = model(x)
    loss.backward()


def attending(block, x, _):
    counter(block)
    x = functional.dropout(block.linear(x), 0.3, block.training)[None, None]
    return functional.scaled_dot_product_attention(x, x, x)[0, 0]


@pytest.mark.parametrize(
    "step", [frozen_before_backward, under_autocast, with_other_weights, with_a_passing_hook, with_math_attention]
)
def test_what_changes_between_the_two_passes_does_not_reach_the_replay(step):
    assert_same_training(lambda: Net(attending), step=step)


def test_a_second_backward_pass_replays_again():
    assert_same_training(lambda: Net(key_cache), step=with_gradient_penalty)


class Looping(nn.Module):
    def __init__(self, call, layer=nn.Tanh):
        super().__init__()
        self.call, self.stem = call, nn.Linear(4, 4)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Dropout(0.2), nn.LazyLinear(4), layer()) for _ in range(2))

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = self.call(block, x)
        return x.square().mean()


@pytest.mark.parametrize(
    "call",
    [
        lambda block, x: x.add_(block(x)),
        lambda block, x: checkpoint(block, x, use_reentrant=False),
        lambda block, x: checkpoint(block, x, use_reentrant=True),
    ],
    ids=["input changed afterwards", "project's checkpoint", "project's reentrant checkpoint"],
)
def test_the_callers_ways(call):
    def make():
        model = Looping(call, lambda: nn.BatchNorm1d(4))
        with torch.no_grad():
            model(torch.randn(5, 4))
        return model

    assert_same_training(make)


def test_lazy_blocks_that_end_in_rrelu():
    assert_same_training(lambda: Looping(lambda block, x: block(x), nn.RReLU))


def test_hooks_collect_once():
    class Counting(lightning.Callback):
        calls = 0

        def count(self, *_):
            self.calls += 1

    def make():
        model, callback, features, calls = Net(scaled(counter)), Counting(), [], 0

        def collect(_, args, output):
            nonlocal calls
            calls += 1
            features.append(output.square().mean())

        for hook in (collect, callback.count):
            model.blocks[1].linear.register_forward_hook(hook)
        model.register_forward_hook(lambda _, args, loss: loss + features.pop())
        model.counts = lambda: (calls, callback.calls, features)
        return model

    assert assert_same_training(make).counts() == (3, 3, [])


def test_randomness_that_cannot_be_replayed_is_refused_by_name():
    with pytest.raises(Unsupported, match=r"cannot recompute blocks\.\d exactly: it gave another output"):
        train(lambda: Net(scaled(lambda block: next(block.runs))), checkpointing="full")


def test_an_input_that_first_changes_late_is_reported():
    def act(block, x, _):
        return block.linear(x.mul_(0.5) if counter(block) > 0.4 else x).sin()

    with pytest.warns(UserWarning, match=r"blocks\.0 exactly: its input was changed in place"):
        train(lambda: Net(act), checkpointing="full")


def test_a_kept_activation_does_not_keep_all_earlier_steps():
    def act(block, x, _):
        block.unused = block.linear(x).sin()
        return block.linear(x).sin()

    model = trainperf.optimize(Net(act), checkpointing="full")
    model(torch.randn(5, 4)).backward()
    first = weakref.ref(model.blocks[1].unused)
    model(torch.randn(5, 4)).backward()
    gc.collect()
    assert first() is None


def test_a_checkpointed_model_can_be_pickled():
    model = trainperf.optimize(Net(key_cache), checkpointing="full")
    x = torch.randn(5, 4)
    assert pickle.loads(pickle.dumps(model))(x) == copy.deepcopy(model)(x) == model(x)


@pytest.mark.parametrize("name", ["torch generator", "cache argument", "counter", "rrelu"])
def test_a_block_that_the_compiler_gives_back_is_still_replayed_exactly(name):
    def step(model, x):
        torch.compile(model, backend="aot_eager")(x).backward()

    torch.compiler.reset()
    compiled, plain = train(lambda: Net(ACTS[name]), step, checkpointing="full")[0], train(lambda: Net(ACTS[name]))[0]
    assert distance(compiled, plain) < 1e-6 and compiled.blocks[0].calls == plain.blocks[0].calls


def test_hugging_faces_cache_is_filled_once():
    class Cached(lightning.Callback):
        def on_train_start(self, trainer, module):
            model = next(m for m in module.modules() if type(m).__name__ == "GPT2Model")
            model.register_forward_hook(lambda _, args, output: setattr(self, "output", output))

        def on_after_backward(self, trainer, module):
            assert self.output.past_key_values.get_seq_length() == self.output.last_hidden_state.shape[1]

    module, _ = fit(projects.hugging_face, {"checkpointing": "full"}, callbacks=[Cached()])
    assert distance(module, fit(projects.hugging_face)[0]) == 0


def test_with_micro_batches_and_dropout():
    def build():
        return projects.cnn(dropout=0.3)

    module, trainer = fit(build, {"checkpointing": "full", "micro_batch_size": 4})
    assert distance(module, fit(build, {"micro_batch_size": 4})[0]) == 0 and not trainer.notes


class Holder(abc.ABC):  # noqa: B024
    def __init__(self, x):
        self.store = {"x": x}


def test_blocks_that_pass_one_object_along_and_overwrite_it():
    graph = abc.ABCMeta("Graph", (Holder,), {})  # made as PyTorch Geometric makes its batch's class
    assert graph.__module__ == "abc"

    class Layer(nn.Sequential):
        def forward(self, batch):
            batch.store["x"] = self[0](batch.store["x"]).sin()
            return batch

    class Network(projects.Supervised):
        def forward(self, x):
            return self.model(graph(x)).store["x"]

    def build():
        return Network(nn.Sequential(*(Layer(nn.Linear(6, 6)) for _ in range(3)))), projects.loaders(6)[0]

    module, trainer = fit(build, {"checkpointing": "full"})
    assert not trainer.no_effect and distance(module, fit(build)[0]) == 0


class Unrepeatable(nn.Module):
    """Once it is faulty, `fault` acts on its input."""

    def __init__(self, fault):
        super().__init__()
        self.linear, self.fault, self.is_faulty = nn.Linear(6, 6), fault, False

    def forward(self, x):
        return self.linear(self.fault(x) if self.is_faulty else x).sin()


class Failing(projects.Supervised):
    def __init__(self, fault, start):
        blocks = nn.Sequential(Unrepeatable(fault), Unrepeatable(fault))
        super().__init__(nn.Sequential(nn.Linear(6, 6), blocks, nn.Linear(6, 4)))
        self.start = start

    def on_train_batch_start(self, *_):
        for block in self.model[1]:
            block.is_faulty = self.global_step >= self.start


def other_in_backward(x):
    """As a block that reads what the step changes outside the model between its two passes."""
    return x * (1 if torch._C._current_graph_task_id() == -1 else 2)


def longer_in_backward(x):
    return x if torch._C._current_graph_task_id() == -1 else x.tanh().exp()


@pytest.mark.parametrize(
    ("fault", "start", "more"),
    [
        (other_in_backward, 0, {"guard": "strict"}),
        (lambda x: x.mul_(0.5), 3, {}),
        (lambda x: x.mul_(0.5), 3, {"micro_batch_size": 4}),
        (longer_in_backward, 3, {}),
    ],
)
def test_a_block_that_cannot_be_recomputed_ends_the_checkpointing_and_spoils_no_step(fault, start, more):
    def build():
        return Failing(fault, start), projects.loaders(6)[0]

    with pytest.warns(UserWarning, match="checkpointing=full is switched off"):
        module, trainer = fit(build, {"checkpointing": "full"} | more)
    assert distance(module, fit(build)[0]) < 1e-6 and len(trainer.notes) == 1


@pytest.mark.parametrize("mode", ["full", "ops"])
def test_switching_off_keeps_a_forward_that_the_project_has_wrapped_since(mode):
    model = nn.Sequential(Unrepeatable(None), Unrepeatable(None))
    run = Run(Adapter(torch.device("cpu")), Ledger(trainperf.Settings(checkpointing=mode)))
    run.prepare_model(model)
    ours = model[0].forward
    model[0].forward = theirs = lambda x: 2 * ours(x)
    run.ledger.switch_off("checkpointing", "a test")
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        model[0](torch.ones(1, 6))
    assert model[0].forward is theirs and "forward" not in vars(model[1]) and [*saved[-1].shape] == [1, 6]
