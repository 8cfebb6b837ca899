"""Any batch can be read, and is counted rightly where it tells its size."""

import dataclasses
from collections import UserDict
from collections.abc import Mapping
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader

from trainperf._utils.tree import tensors_in
from trainperf.measure.batches import count_samples, count_tokens
from trainperf.measure.memory import tensor_bytes
from trainperf.techniques.channels_last import channels_last_batch

x = torch.zeros(5, 3)


@dataclasses.dataclass(slots=True)
class Slotted:
    inputs: torch.Tensor
    unset: int = dataclasses.field(init=False)


class Graphs:
    """As in PyTorch Geometric: the nodes of all graphs in one tensor, and a dataclass itself among the attributes."""

    def __init__(self):
        self.kind, self.nodes, self.edges = Slotted, torch.zeros(40, 3), torch.zeros(2, 90)

    @property
    def num_graphs(self):
        return 5


class Touchy:
    def __init__(self):
        self.inputs = x

    def __getattribute__(self, name):
        if name == "__class__":
            return Touchy
        raise RuntimeError(name)

    @property
    def batch_size(self):
        raise RuntimeError


class Lazy(Mapping):
    def __init__(self):
        self.loaded = {"inputs": x}

    def __getitem__(self, key):
        raise AssertionError("reading a batch must not load more of it")

    def __iter__(self):
        return iter(["inputs", "costly"])

    def __len__(self):
        return 2


def cycle():
    batch = SimpleNamespace(inputs=x)
    batch.links = [batch] * 100
    return batch


BATCHES = {
    "graphs": Graphs,
    "slots": lambda: Slotted(x),
    "attributes that raise": Touchy,
    "lazy mapping": Lazy,
    "cycle": cycle,
    "sparse": lambda: (x.to_sparse(), x.to_sparse_csr(), torch.ones(5, 2, 2, 2).to_sparse()),
    "nested": lambda: torch.nested.nested_tensor([torch.zeros(n, 2, 2) for n in range(1, 6)]),
    "jagged": lambda: torch.nested.nested_tensor([torch.zeros(n, 2) for n in range(1, 6)], layout=torch.jagged),
    "detection": lambda: ([torch.zeros(3, 8, 8)] * 5, [{"boxes": torch.zeros(n, 4)} for n in range(5)]),
    "unpadded sequences": lambda: {"tokens": [torch.zeros(n) for n in (9, 9, 9, 2, 1)]},
    "two views": lambda: ([torch.zeros(5, 3, 8, 8), torch.zeros(5, 3, 4, 4)], torch.zeros(5)),
}


@pytest.mark.filterwarnings("ignore:.*(prototype|beta)")
@pytest.mark.parametrize("name", BATCHES)
def test_an_unusual_batch(name):
    batch = BATCHES[name]()
    assert count_samples(batch) == 5 and count_tokens(batch) == 0
    assert tensor_bytes(tensors_in(batch), torch.device("cpu")) > 0
    if name in ("graphs", "sparse", "nested"):
        assert channels_last_batch(batch) is batch


def test_a_batch_that_tells_nothing():
    assert [count_samples(batch) for batch in (None, 3, object(), [], torch.tensor(1.0), Slotted)] == [0] * 6


def test_tokens_in_a_wrapped_dict():
    assert count_tokens(UserDict(input_ids=x, attention_mask=x + torch.tensor([1, 1, 0]))) == 10
    assert count_tokens({"input_ids": x, "attention_mask": [1]}) == 15


@pytest.mark.parametrize(
    ("mode", "expected"), [("max_size", [7, 4, 3]), ("max_size_cycle", [7, 4, 7]), ("min_size", [7, 4])]
)
@pytest.mark.parametrize("combine", [list, lambda loaders: dict(enumerate(loaders))])
def test_the_batches_of_several_loaders_are_added_up(mode, expected, combine):
    loaders = combine([DataLoader(x, 4), DataLoader(torch.zeros(9, 2), 3)])
    combined = CombinedLoader(loaders, mode)
    assert [count_samples(item, combined, i) for i, item in enumerate(combined)] == expected
    assert [count_samples(item[0], loaders, i) for i, item in enumerate(combined)] == expected
