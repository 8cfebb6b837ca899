"""Give each DataLoader worker its own random numbers in each epoch.

torch seeds a worker's global generators. A generator that the dataset holds is just copied, so every worker would
draw the same augmentations in every epoch.
"""

import functools
import importlib
import os
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, get_worker_info

from trainperf._utils.patch import Undo, override
from trainperf._utils.rng import find_generators, global_generators, reseed


def reseed_in_workers(loader: DataLoader[Any]) -> Undo:
    """Make the loader's workers reseed every generator that they can reach."""
    user_init = loader.worker_init_fn
    if isinstance(user_init, _SeedWorker):
        return lambda: None
    # torch would send a generator's state to a spawned worker through shared memory that it has already freed.
    ForkingPickler.register(torch.Generator, lambda generator: (pickle.loads, (pickle.dumps(generator),)))
    init = _SeedWorker(user_init or _lightning_worker_init(), bool(user_init), loader.collate_fn)
    return override(loader, "worker_init_fn", init)


def reseed_generators(holders: list[Any], seed: int) -> None:
    """Mix `seed` into each generator that the objects hold."""
    for generator in find_generators(holders):
        reseed(generator, seed)


def _lightning_worker_init() -> Callable[[int], None] | None:
    """What `seed_everything(workers=True)` would add. Lightning skips a loader that has a `worker_init_fn`."""
    if not int(os.environ.get("PL_SEED_WORKERS", 0)):
        return None
    package = "lightning_fabric" if "lightning_fabric" in sys.modules else "lightning.fabric"
    init = importlib.import_module(f"{package}.utilities.seed").pl_worker_init_function
    return functools.partial(init, rank=dist.get_rank() if dist.is_initialized() else 0)


@dataclass
class _SeedWorker:
    init: Callable[[int], None] | None
    reseeds_globals: bool  # the user's `init` may give them the same seed in every epoch
    # A spawned worker gets this object and its collate function in one pickle, so this is the copy that it calls.
    collate: Any

    def __call__(self, worker_id: int) -> None:
        if self.init:
            self.init(worker_id)
        worker = get_worker_info()
        assert worker is not None
        reseed_generators([worker.dataset, self.collate], worker.seed)
        for generator in global_generators(torch.device("cpu")).values() if self.reseeds_globals else ():
            reseed(generator, worker.seed)
