import dataclasses
import random
from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from collections.abc import Mapping
from types import MappingProxyType, SimpleNamespace

import pytest
import torch
from torch import nn

from trainperf._utils.tree import children, find, tensors_in, tree_map, walk, with_children

Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Frozen:
    first: object
    second: object


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    first: object
    second: object


class InheritsSlots(Slotted):
    __slots__ = ("unset",)


class LazyMapping(Mapping):
    def __init__(self, first, second):
        self.first, self.second = first, second

    def __getitem__(self, key):
        raise AssertionError("walking a batch must not load more of it")

    __iter__ = __len__ = __getitem__


CONTAINERS = [
    *(Pair, Frozen, Slotted, InheritsSlots, LazyMapping),
    *(lambda a, b, kind=kind: kind([a, b]) for kind in (list, tuple, deque)),
    *(lambda a, b, kind=kind: kind(a=a, b=b) for kind in (dict, OrderedDict, UserDict, SimpleNamespace)),
    lambda a, b: defaultdict(list, a=a, b=b),
    lambda a, b: MappingProxyType({"a": a, "b": b}),
]


def random_batch(rng, tensors, depth=4):
    if depth and rng.random() < 0.8:
        return rng.choice(CONTAINERS)(random_batch(rng, tensors, depth - 1), random_batch(rng, tensors, depth - 1))
    if rng.random() < 0.4:
        return rng.choice(["text", 3, None, b"bytes", Frozen, len])
    tensors.append(torch.tensor(len(tensors)))
    return tensors[-1]


@pytest.mark.parametrize("seed", range(40))
def test_every_tensor_is_found_and_replaced_in_a_copy_of_the_same_types(seed):
    tensors = []
    batch = random_batch(random.Random(seed), tensors)
    mapped = tree_map(batch, torch.Tensor, lambda tensor: tensor + 100)
    assert list(map(id, tensors_in(batch))) == list(map(id, tensors))
    assert [int(tensor) - 100 for tensor in tensors_in(mapped)] == list(range(len(tensors)))
    assert list(map(type, walk(mapped))) == list(map(type, walk(batch)))
    assert tree_map(batch, torch.Tensor, lambda tensor: tensor) is batch
    assert with_children(batch, children(batch)) is batch


@pytest.mark.parametrize("make", CONTAINERS)
def test_one_child_is_replaced_and_the_original_stays(make):
    node = make(1, 2)
    changed = with_children(node, {next(iter(children(node))): 5})
    assert type(changed) is type(node)
    assert (list(children(changed).values()), list(children(node).values())) == ([5, 2], [1, 2])


def test_a_batch_encoding_is_a_mapping():
    from transformers.tokenization_utils_base import BatchEncoding

    batch = BatchEncoding({"input_ids": torch.ones(2, 4), "attention_mask": torch.ones(2, 4)})
    cut = tree_map(batch, torch.Tensor, lambda tensor: tensor[:, :3], enter_objects=False)
    assert list(children(batch)) == ["input_ids", "attention_mask"]
    assert type(cut) is BatchEncoding and cut.input_ids.shape == (2, 3) and batch.input_ids.shape == (2, 4)


def test_cycles_end_and_a_shared_tensor_stays_shared():
    batch = SimpleNamespace(inputs=torch.zeros(2))
    batch.labels, batch.links = batch.inputs, [batch] * 100
    copied = tree_map(batch, torch.Tensor, torch.clone)
    assert len(list(tensors_in(batch))) == 2
    assert copied.inputs is copied.labels and copied.inputs is not batch.inputs


def test_models_are_not_entered_and_objects_only_if_wanted():
    batch = [nn.Linear(2, 2), Frozen(torch.zeros(1), 0)]
    assert len(list(tensors_in(batch))) == 1
    assert tree_map(batch, torch.Tensor, torch.clone, enter_objects=False) is batch


def test_a_proxy_is_asked_nothing():
    class Proxy:
        def __getattribute__(self, name):
            raise AssertionError(name)

    batch = {"image": Proxy()}
    assert len(list(find(batch, Proxy))) == 1 and tree_map(batch, torch.Tensor, torch.clone) is batch
