"""Seed the random generators as a DataLoader worker does, and those that it leaves alone."""

import random
import sys
from typing import Any

import torch

from trainperf._utils.optional import np
from trainperf._utils.rng import find_generators, reseed
from trainperf._utils.torch_internals import numpy_worker_seed


def seed_as_worker(base_seed: int, worker_id: int) -> None:
    """What torch does to the global generators when it starts this worker."""
    random.seed(base_seed + worker_id)
    torch.default_generator.manual_seed(base_seed + worker_id)
    if np:
        np.random.seed(numpy_worker_seed(base_seed, worker_id))


def seed_for_batch(base_seed: int, position: int) -> None:
    """For workers that the script lacks: each batch gets new numbers, whichever worker reads it."""
    seed_as_worker(base_seed, position)
    if cv2 := sys.modules.get("cv2"):
        cv2.setRNGSeed((base_seed + position) % 2**31)


def reseed_generators(holders: list[Any], seed: int) -> None:
    """Mix `seed` into each generator that the objects hold. A copy of one would repeat the numbers of the others."""
    for generator in find_generators(holders):
        reseed(generator, seed)


def is_lightnings_seeding(init: Any) -> bool:
    """Whether a `worker_init_fn` is the one that `seed_everything(workers=True)` adds."""
    return getattr(getattr(init, "func", init), "__name__", "") == "pl_worker_init_function"
