import functools
import io
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from trainperf._utils.rng import RNGState, find_generators, global_generators, preserve_rng, reseed

MAKERS = [
    random.Random,
    np.random.RandomState,
    np.random.default_rng,
    lambda seed: np.random.RandomState(np.random.PCG64(seed)),
    lambda seed: np.random.Generator(np.random.Philox(seed)),
    lambda seed: torch.Generator().manual_seed(seed),
]
HIDING_PLACES = [
    lambda value: [0, value],
    lambda value: {"key": value},
    lambda value: SimpleNamespace(attribute=value),
    lambda value: lambda: value,
    lambda value: lambda default=value: default,
    lambda value: functools.partial(print, end=value),
    lambda value: iter([value]),
    lambda value: type("Holder", (), {"member": [value], "__module__": __name__})(),
]


def draw(generator):
    if isinstance(generator, torch.Generator):
        return float(torch.randn((), generator=generator))
    # A normal draw leaves a second value cached in the state.
    return generator.gauss(0, 1) if isinstance(generator, random.Random) else generator.normal()


@pytest.mark.parametrize("seed", range(30))
def test_hidden_and_global_generators_repeat_after_a_restore_and_after_a_checkpoint(seed):
    rng = random.Random(seed)
    held = [rng.choice(MAKERS)(number) for number in range(3)]
    holder = held
    for _ in range(rng.randrange(4)):
        holder = rng.choice(HIDING_PLACES)(holder)
    generators = [*held, *global_generators(torch.device("cpu")).values()]
    list(map(draw, generators))
    with preserve_rng(holders=[holder]) as state:
        assert state.changed() == [] and state.current() == state
        first = list(map(draw, generators))
        assert len(state.changed()) == 6 and state.current() != state
    assert list(map(draw, generators)) == first
    file = io.BytesIO()
    torch.save(state.state_dict(), file)
    RNGState(holders=[holder]).load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert list(map(draw, generators)) == first


def test_the_state_is_restored_after_an_error_and_changes_are_named():
    before = RNGState()
    with pytest.raises(ZeroDivisionError), preserve_rng() as state:
        np.random.rand()
        assert state.changed() == ["numpy"]
        raise ZeroDivisionError
    assert before.changed() == []


@pytest.mark.parametrize("make", MAKERS)
def test_reseeding_keeps_twins_in_step_and_separates_seeds(make):
    generators = [make(0) for _ in range(4)]
    for generator, seed in zip(generators, (1, 1, 2), strict=False):
        reseed(generator, seed)
    draws = list(map(draw, generators))
    assert draws[0] == draws[1] and len(set(draws)) == 3


def test_global_and_stateless_generators_are_not_found_and_a_shared_one_is_found_once():
    bits = np.random.PCG64(0)
    holders = [random.random, np.random.rand, random.SystemRandom(), *(np.random.Generator(bits) for _ in range(2))]
    assert find_generators(holders) == [bits]


@pytest.mark.gpu
@pytest.mark.parametrize("device", [None, "cuda"])
def test_cuda_generators(device):
    held = torch.Generator("cuda")
    torch.rand(1, device="cuda")
    with preserve_rng(device and torch.device(device), [held]):
        first = [torch.rand(4, device="cuda", generator=generator) for generator in (None, held)]
    assert all(
        torch.equal(a, torch.rand(4, device="cuda", generator=g)) for a, g in zip(first, (None, held), strict=True)
    )
