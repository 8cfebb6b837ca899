import pickle
import random
from contextlib import ExitStack

import pytest

from trainperf._utils.patch import override, undo_all, wrap


class Base:
    size = 1

    def method(self, x):
        return self.size + x

    @classmethod
    def of_class(cls, x):
        return cls.size + x

    @staticmethod
    def static(x):
        return 2 + x


class Locked(Base):
    size = 2

    def __setattr__(self, name, value):
        raise AttributeError(name)


def doubled(original, *args):
    return 2 * original(*args)


@pytest.mark.parametrize("name", ["method", "of_class", "static"])
@pytest.mark.parametrize("on", ["instance", "class", "base"])
def test_wrappers_nest_and_leave_nothing_behind(on, name):
    instance = Locked()
    owner = {"instance": instance, "class": Locked, "base": Base}[on]
    before = dict(vars(owner))
    with ExitStack() as undo:
        wrap(undo, owner, name)(doubled)
        wrap(undo, owner, name)(lambda original, *args: original(*args) + 1)
        assert getattr(instance, name)(3) == 11
    assert getattr(instance, name)(3) == 5 and dict(vars(owner)) == before


def test_a_wrapped_function_of_a_module_can_be_pickled_and_keeps_its_object():
    original = random.randint
    with ExitStack() as undo:
        wrap(undo, random, "randint")(doubled)
        assert random.randint(4, 4) == 8 and random.randint.__self__ is original.__self__
        assert pickle.loads(pickle.dumps(random.randint)) is random.randint
    assert random.randint is original


def test_overrides_are_undone_in_reverse():
    instance = Locked()
    undo = undo_all([override(instance, "size", 3), override(instance, "size", 4), override(Locked, "size", 5)])
    assert (instance.size, Locked.size) == (4, 5)
    undo()
    assert (instance.size, vars(instance)) == (2, {})
