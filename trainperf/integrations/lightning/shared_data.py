"""A script for one device has one dataset. Ranks that are added to it each run its `setup`, and must all get that."""

import functools
import numbers
import secrets
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils.data import DataLoader

from trainperf._utils.fingerprint import fingerprint
from trainperf._utils.optional import np
from trainperf._utils.patch import wrap
from trainperf._utils.rng import RNGState, preserve_rng
from trainperf._utils.tree import find
from trainperf._utils.world import World
from trainperf.bootstrap.shared_seed import share_entropy
from trainperf.data.loader.rebuild import shards_itself
from trainperf.data.probing import probe_indices, read_samples, run_in_workers, why_not_indexed
from trainperf.errors import Unsupported
from trainperf.integrations.lightning import lightning_internals as internals

_CPU = torch.device("cpu")
_SAMPLES = 16
_VALUES = (torch.Tensor, np.ndarray, numbers.Number, str, bytes)


def share_one_dataset(undo: ExitStack, trainer: Any) -> None:
    """Until the training starts, all ranks draw the first rank's random numbers. Then their samples are compared."""
    world, until_training = World(trainer.world_size), undo.enter_context(ExitStack())

    @wrap(undo, trainer.strategy, "barrier")
    def barrier(original: Any, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        # After `prepare_data` and the loggers, which draw on the first rank only.
        if args == ("pre_setup",):
            state = RNGState(_CPU)
            first_state, seed = world.gather((state.state_dict(), secrets.randbits(128)))[0]
            state.load_state_dict(first_state)
            share_entropy(until_training, np.random, seed)

    @wrap(undo, trainer.fit_loop, "on_run_start")
    def start(original: Any) -> None:
        for loader in internals.training_loaders(trainer) if trainer.trainperf.is_guarded else ():
            _check_same_samples(loader, world)
        with until_training:
            original()


def _check_same_samples(loader: Any, world: World) -> None:
    """It catches what no generator decides, such as a split by the clock, and ranks that torchrun started unseeded."""
    if not isinstance(loader, DataLoader) or why_not_indexed(loader) or shards_itself(loader):
        return
    first_state = world.gather(RNGState(_CPU, [loader.dataset]).state_dict())[0]
    try:
        size, read = len(loader.dataset), functools.partial(_read_twice, loader.dataset, first_state)  # type: ignore[arg-type]
        digests = list(run_in_workers(loader, read, probe_indices(loader, _SAMPLES)))
    except Exception:  # its keys are no indices, or the training will show the error
        size, digests = None, []
    sizes, by_rank = zip(*world.gather((size, digests)), strict=True)
    differs = any(None not in found and len(set(found)) > 1 for found in zip(*by_rank, strict=False))
    if differs or len(set(sizes) - {None}) > 1:
        raise Unsupported(
            "The ranks have built different training data, though the script has one dataset. "
            "Seed its split, as with seed_everything, and sort any set or folder listing that it depends on."
        )


def _read_twice(dataset: Any, generators: dict[str, Any], index: int) -> str | None:
    """A digest of a sample, or None if the same random numbers give another sample each time."""
    digests = set()
    with preserve_rng(_CPU, [dataset]) as saved:
        for _ in range(2):
            saved.current().load_state_dict(generators)
            digests.add(" ".join(map(fingerprint, find(read_samples(dataset, [index]), _VALUES))))
    return digests.pop() if len(digests) == 1 else None
