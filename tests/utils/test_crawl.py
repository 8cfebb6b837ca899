import dataclasses
import functools
import random
from types import SimpleNamespace

import pytest

from trainperf._utils.crawl import attributes, crawl, references

SETTING = ["global"]


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    value: object


class Base:
    def read(self):
        return SETTING


class Guarded(Base):
    def __init__(self, value):
        self.value = value

    def read(self):
        return super().read()

    def __getattr__(self, name):
        raise AssertionError(name)

    @property
    def costly(self):
        raise AssertionError


ASSIGNABLE = [
    Slotted,
    Guarded,
    lambda v: [v],
    lambda v: {"key": v},
    lambda v: SimpleNamespace(a=v),
    lambda v: lambda: v,
]
FIXED = [lambda v: (v,), lambda v: functools.partial(print, v), lambda v: Guarded(v).read, lambda v: iter([v])]


def references_to(target, root, **options):
    return [reference for _, reference in crawl([root], references, **options) if reference.value is target]


@pytest.mark.parametrize("seed", range(30))
def test_a_nested_value_is_found_once_and_can_be_replaced(seed):
    rng, old, new = random.Random(seed), object(), object()
    root = rng.choice(ASSIGNABLE)(old)
    for _ in range(rng.randrange(5)):
        root = rng.choice(ASSIGNABLE + FIXED)(root)
    (found,) = references_to(old, root)
    found.slot.set(new)
    assert found.slot.get() is new and references_to(new, root) and not references_to(old, root)


def test_the_globals_of_an_overridden_method_are_reached():
    assert [reference.name for reference in references_to(SETTING, Guarded(0))] == ["SETTING"]


def test_cycles_end_and_the_depth_is_limited():
    target = object()
    root = [[[target]]]
    root.append(root)
    assert references_to(target, root, max_depth=2) and not references_to(target, root, max_depth=1)


def test_attributes_cover_slots_and_run_no_code():
    assert [attributes(value) for value in (Slotted(1), Guarded(2), 3)] == [{"value": 1}, {"value": 2}, {}]
