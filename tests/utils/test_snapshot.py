import contextlib
import random
from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn.utils import parametrizations, prune

from trainperf._utils import snapshot_entries as entries
from trainperf._utils.rng import RNGState
from trainperf._utils.snapshot import OptimizerSnapshot, Snapshot


@dataclass
class Running:
    total: float = 0.0
    seen: list = field(default_factory=list)


@dataclass(slots=True)
class Slotted:
    calls: int = 0


class Busy(nn.Module):
    """Its forward pass changes every kind of state, and returns a digest of it all."""

    def __init__(self):
        super().__init__()
        self.norm, self.accuracy = nn.BatchNorm1d(2), torchmetrics.MeanMetric()
        self.teacher = nn.Parameter(torch.zeros(2), requires_grad=False)
        self.register_buffer("bank", torch.zeros(2**17))
        self.register_buffer("mask", torch.full((2**17,), float("nan")))
        self.register_buffer("rebound", torch.zeros(1))
        self.register_buffer("growing", torch.zeros(1))
        self.register_buffer("positions", torch.arange(3).expand(2, 3))
        self.calls, self.plain, self.array, self.doomed = 0, torch.zeros(()), np.zeros(2), 1
        self.log, self.counts, self.kinds, self.recent = [], Counter(a=1), set(), deque(maxlen=2)
        self.running, self.slotted, self.nested = Running(), Slotted(), {"states": [torch.zeros(1)]}
        self.generators = (torch.Generator(), np.random.default_rng(0), np.random.RandomState(0), random.Random(0))

    def forward(self, x):
        self.calls += 1
        self.norm(x)
        self.accuracy(x.sum())
        self.bank.data[-1] += 1
        self.rebound = self.rebound + 1
        self.growing.data = torch.cat([self.growing, torch.ones(1)])
        self.plain += self.norm.weight.sum()
        self.array += 1
        self.log.append(1), self.kinds.add(self.calls), self.recent.append(self.calls), self.counts.update("ab")
        self.running.total += 1
        self.running.seen.append(1)
        self.slotted.calls += 1
        self.nested["states"][0].add_(1)
        self.appeared = getattr(self, "appeared", 0) + 1
        draws = [torch.rand((), generator=self.generators[0]).item(), *(g.random() for g in self.generators[1:])]
        sums = [t.sum().item() for t in (self.norm.running_mean, self.bank, self.rebound, self.growing, self.plain)]
        held = [self.array, self.log, self.counts, self.kinds, self.recent, self.running, self.slotted, self.nested]
        return repr(
            [self.calls, self.appeared, self.accuracy.compute(), draws, sums, held, vars(self).pop("doomed", 0)]
        )


X = torch.arange(6.0).view(3, 2)


def test_restore_repeats_a_forward_pass_exactly_and_keeps_the_objects():
    model = nn.Sequential(Busy())
    log, bank, snapshot = model[0].log, model[0].bank, Snapshot(model)
    first = model(X)
    assert model(X) != first
    for _ in range(2):
        snapshot.restore()
        assert snapshot.changes() == {} and not model[0].plain.requires_grad
        assert model(X) == first
    assert model[0].log is log and model[0].bank is bank


def test_changes_names_what_differs_and_copies_it():
    model = nn.Sequential(Busy())
    snapshot = Snapshot(model)
    model(X)
    changes = snapshot.changes()
    model(X)
    expected = "calls bank rebound growing plain array log counts kinds recent running.total running.seen slotted.calls"
    expected += " nested.states.0 appeared doomed generators.0 generators.1 generators.2 generators.3"
    expected += " norm.running_mean norm.running_var norm.num_batches_tracked"
    assert {name for name in changes if "accuracy" not in name} == {f"0.{name}" for name in expected.split()}
    assert (changes["0.calls"], changes["0.log"], changes["0.bank"][-1]) == (1, [1], 1)
    assert changes["0.accuracy.mean_value"] == 15 and changes["0.doomed"] is entries.MISSING


def test_only_keeps_to_the_names_given():
    model = Busy()
    snapshot = Snapshot(model, only=["calls", "running.seen", "appeared", "norm"])
    model(X)
    assert {name.partition(".")[0] for name in snapshot.changes()} == {"calls", "running", "appeared", "norm"}
    snapshot.restore()
    assert (model.calls, model.running, model.log) == (0, Running(1.0, []), [1])
    assert not hasattr(model, "appeared") and model.norm.num_batches_tracked == 0


@pytest.mark.parametrize("frozen_weights", [False, True])
def test_frozen_weights_are_recorded_on_request_and_trainable_ones_never(frozen_weights):
    model = Busy()
    snapshot = Snapshot(model, frozen_weights=frozen_weights)
    model.teacher.data.add_(1), model.norm.bias.data.add_(1)
    snapshot.restore()
    assert model.teacher[0] == (0 if frozen_weights else 1) and model.norm.bias[0] == 1


def test_a_large_constant_is_copied_once():
    model = Busy()
    first, second = (Snapshot(model, only=["mask"]).entries for _ in range(2))
    copies = [entry.saved for entry in first + second if isinstance(entry, entries.TensorValues)]
    assert len(copies) == 2 and copies[0] is copies[1]


def test_a_lazy_layer_keeps_the_sizes_that_it_was_given():
    model = nn.Sequential(nn.LazyLinear(2))
    snapshot = Snapshot(model)
    model(X)
    assert snapshot.changes() == {}
    snapshot.restore()
    assert model[0].in_features == 2 and type(model[0]) is nn.Linear


SURGERY = {
    "replaced submodule": lambda model: model.__setitem__(1, nn.Tanh()),
    "deleted submodule": lambda model: model.__delitem__(0),
    "added submodule": lambda model: model.append(nn.Tanh()),
    "submodule in place of None": lambda model: setattr(model, "head", nn.Tanh()),
    "replaced parameter": lambda model: setattr(model[0], "bias", nn.Parameter(torch.ones(2))),
    "deleted buffer": lambda model: delattr(model, "scratch"),
    "frozen parameter": lambda model: model[0].requires_grad_(False),
    "forward hook": lambda model: model[0].register_forward_hook(lambda *call: 2 * call[-1], with_kwargs=True),
    "backward hook": lambda model: model[2].register_full_backward_pre_hook(lambda _, grads: (2 * grads[0],)),
    "gradient hook": lambda model: model[0].weight.register_hook(lambda grad: 2 * grad),
    "mode": lambda model: model.eval(),
    "pruning": lambda model: prune.l1_unstructured(model[0], "weight", 0.5),
    "parametrization": lambda model: parametrizations.spectral_norm(model[2]),
}


@pytest.mark.parametrize("seed", range(40))
def test_surgery_on_the_model_is_seen_and_taken_back(seed):
    def behaviour():
        torch.manual_seed(0)
        output = model(X)
        gradients = torch.autograd.grad(output.sum(), list(model.parameters()))
        return repr([model, model.head, model.state_dict(), model.scratch, output, gradients])

    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout(), nn.Linear(2, 2))
    model.head = None
    model.register_buffer("scratch", torch.ones(1), persistent=False)
    names = [list(SURGERY)[seed]] if seed < len(SURGERY) else random.Random(seed).sample(list(SURGERY), 4)
    before, snapshot = behaviour(), Snapshot(model)
    for name in sorted(names, key=lambda name: name == "deleted submodule" or name in ("frozen parameter", "pruning")):
        with contextlib.suppress(AttributeError, IndexError) if len(names) > 1 else contextlib.nullcontext():
            SURGERY[name](model)
    assert snapshot.changes()
    snapshot.restore()
    assert snapshot.changes() == {} and behaviour() == before


class Lookahead(torch.optim.Optimizer):
    def __init__(self, inner):
        self.inner, self.param_groups, self.steps = inner, inner.param_groups, 0

    def step(self):
        self.steps += 1
        self.inner.param_groups[0]["lr"] = 0.1 / self.steps
        self.inner.step()


@pytest.mark.parametrize("earlier_steps", [0, 2])
def test_an_optimizers_steps_are_taken_back(earlier_steps):
    def train(steps):
        for _ in range(steps):
            for weight in weights:
                weight.grad = weight.detach().cos()
            optimizer.step()
        return torch.cat(weights).tolist()

    weights = [nn.Parameter(torch.full((2,), float(number))) for number in range(300)]
    optimizer = Lookahead(torch.optim.Adam(weights))
    start, snapshot = train(earlier_steps), OptimizerSnapshot([optimizer])
    first = train(2)
    snapshot.restore()
    assert train(0) == start != first and train(2) == first


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_global_random_state(device):
    def draw():
        return torch.rand(1).item(), torch.rand(1, device=device).item(), np.random.randn(), random.random()

    restore = RNGState(torch.device(device)).restore
    first = draw()
    restore()
    assert draw() == first


@pytest.mark.parametrize("by_fsdp", [False, True])
def test_a_recurrent_layers_swapped_weights_are_taken_back_unless_fsdp_swapped_them(by_fsdp):
    layer, zeros = nn.RNN(2, 2, bias=False), nn.Parameter(torch.zeros(2, 2))
    layer._is_fsdp_managed_module = by_fsdp
    before, snapshot = layer(X)[0], Snapshot(layer)
    layer.weight_ih_l0 = zeros
    layer(X)
    assert set(snapshot.changes()) == (set() if by_fsdp else {"weight_ih_l0"})
    snapshot.restore()
    assert torch.equal(layer(X)[0], torch.zeros(3, 2) if by_fsdp else before)
