"""`micro_batch_size=auto`: the largest micro-batch that fits, found by rehearsing."""

import copy
import gc
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch.utils.data import DataLoader

from trainperf import machine, metrics
from trainperf.data.images.image_loader import ImageLoader
from trainperf.data.loaders.rebuild import batch_size_of
from trainperf.errors import OverBudget, Unsupported
from trainperf.measure.memory import MB
from trainperf.rules import divisors, split_batch
from trainperf.trainer.rehearsal import Rehearsal
from trainperf.trainer.trainer import Trainer

# The rest is for fragmentation, and for batches that are larger than the one rehearsed.
_USABLE = 0.9
_GROWTH = 4


def largest_micro_batch(trainer: Trainer) -> int:
    monitor, device = trainer._monitor, trainer.strategy.root_device
    loaders, source = monitor.loaders, trainer.fit_loop._data_source
    with isolate_rng():
        loader = source.dataloader()
    own = (
        loader.batch_size
        if isinstance(loader, ImageLoader)
        else isinstance(loader, DataLoader) and batch_size_of(loader)
    )
    if not own or not trainer.lightning_module.automatic_optimization:
        raise Unsupported("micro_batch_size=auto needs automatic optimization and one loader with a batch_size.")
    batch = trainer.settings.batch_size or own * (1 if loaders.owns_ranks else loaders.ranks)
    whole = split_batch(batch, None, loaders.ranks).micro
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else machine.free_memory() // trainer.num_devices
    limit = _USABLE * min(monitor.from_all_ranks(min(free, monitor.memory_budget or free))) / MB

    def peak(micro: int) -> float:
        step = min(2 * micro, whole) * loaders.ranks
        settings = replace(trainer.settings, batch_size=step, micro_batch_size=micro, compile="none")
        given = {
            key: trainer._given[key]
            for key in ("accelerator", "devices", "num_nodes", "precision")
            if key in trainer._given
        }
        environment = [trainer.strategy.cluster_environment] if trainer.world_size > 1 else []  # type: ignore[attr-defined]
        side = Rehearsal(settings, blocks=trainer._blocks, plugins=environment, **given)
        data: dict[str, Any] = {"train_dataloaders": loader}
        if trainer.datamodule is not None:  # type: ignore[attr-defined]
            data = {"datamodule": copy.copy(trainer.datamodule)}  # type: ignore[attr-defined]
        try:
            side.rehearse(copy.deepcopy(trainer.lightning_module), data, lambda: metrics.PEAK_MB in side.metrics)
            found = side.metrics[metrics.PEAK_MB]
        except torch.OutOfMemoryError:
            found = math.inf
        side.strategy._lightning_module = side.strategy.model = None
        side.strategy.optimizers = []
        gc.collect()
        torch.cuda.empty_cache()
        return max(monitor.from_all_ranks(found))

    return search(divisors(whole), peak, limit)


def search(sizes: list[int], peak: Callable[[int], float], limit: float) -> int:
    """The largest of `sizes` whose peak is within `limit`. It climbs, since a host that runs out cannot recover."""
    fits: list[tuple[int, float]] = []
    first = sizes[1] if len(sizes) > 1 else sizes[0]  # BatchNorm may refuse a single sample
    left, size = list(sizes), first
    while True:
        used = peak(size)
        if used <= limit:
            fits.append((size, used))
        left = [other for other in left if (other > size if used <= limit else other < size)]
        if len(fits) > 1:
            (a, low), (b, high) = fits[-2:]
            left = [other for other in left if high + (other - b) * (high - low) / (b - a) <= 1.05 * limit]
        if not left:
            break
        size = max((other for other in left if other <= _GROWTH * size), default=left[0])
    if not fits:
        raise OverBudget(
            f"A micro-batch of {size} needs {used:,.0f} MiB, and {limit:,.0f} MiB can be used. "
            "Try checkpointing=full, or strategy=fsdp on more devices."
        )
    return fits[-1][0]
