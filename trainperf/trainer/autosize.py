"""`micro_batch_size=auto`: the largest micro-batch that fits, found by rehearsing."""

import copy
import gc
import math
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch.utilities.seed import isolate_rng

from trainperf import machine, metrics
from trainperf.errors import OverBudget, Unsupported
from trainperf.measure.batches import tensors_in
from trainperf.measure.memory import MB, tensor_bytes
from trainperf.rules import divisors, split_batch
from trainperf.trainer import lightning_internals as internals
from trainperf.trainer.loaders import Loaders
from trainperf.trainer.rehearsal import rehearse, side_trainer, without_input_settings

# The rest is for fragmentation, and for batches that are larger than the one rehearsed.
_USABLE = 0.9
_GROWTH = 4


def largest_micro_batch(attach: Callable[..., Any], trainer: Any, loaders: Loaders) -> int:
    """`attach` is `attach_in`, which a rehearsal needs and which itself needs this."""
    world, device, module = loaders.world, trainer.strategy.root_device, trainer.lightning_module
    with isolate_rng():
        loader = internals.new_training_loader(trainer)
    batch = loaders.whole_batch(loader) if loaders.size_of(loader) else None
    if not batch or not module.automatic_optimization:
        raise Unsupported("micro_batch_size=auto needs automatic optimization and one loader with a batch_size.")
    whole = split_batch(batch, None, world.ranks).micro
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else machine.free_memory() // trainer.num_devices
    limit = _USABLE * min(world.gather(min(free, trainer.trainperf.monitor.memory_budget or free))) / MB

    def peak(micro: int) -> float:
        # Two pieces show what accumulating costs.
        share = min(2 * micro, whole)
        # Untrimmed, since a later batch may have no padding to cut.
        settings = without_input_settings(loaders.asked).without("compile", "trim_padding")
        settings = settings.with_changes(batch_size=share * world.ranks, micro_batch_size=micro)
        side = _like(trainer)
        monitor = attach(None, side, settings, trainer.trainperf.blocks).monitor
        data: dict[str, Any] = {"train_dataloaders": loader}
        if trainer.datamodule is not None:
            data = {"datamodule": copy.copy(trainer.datamodule)}
        try:
            rehearse(side, copy.deepcopy(module), data, lambda: metrics.PEAK_MB in monitor.metrics)
            # The rest of the real batch is on the device too.
            inputs = tensor_bytes(tensors_in(monitor.loaders.arrival.batch), torch.device("cpu")) / MB
            needed = monitor.metrics.get(metrics.PEAK_MB, math.nan) + inputs * (whole / share - 1)
        except torch.OutOfMemoryError:
            needed = math.inf
        internals.release_module(side)
        gc.collect()
        torch.cuda.empty_cache()
        if any(map(math.isnan, peaks := world.gather(needed))):
            raise Unsupported("micro_batch_size=auto cannot measure this module's memory. Give a number.")
        return max(peaks)

    return search(divisors(whole), peak, limit)


def _like(trainer: Any) -> Any:
    """A side trainer on the same ranks, with the project's own precision."""
    kind = trainer.strategy.root_device.type
    placement = {"accelerator": kind, "devices": trainer.device_ids if kind == "cuda" else trainer.num_devices}
    if trainer.world_size > 1:
        placement |= {"num_nodes": trainer.num_nodes, "plugins": [trainer.strategy.cluster_environment]}
        placement["strategy"] = "ddp_find_unused_parameters_true"
    is_given = "precision" in trainer.trainperf.settings.given()
    return side_trainer(trainer, **placement, precision=None if is_given else trainer.precision)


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
