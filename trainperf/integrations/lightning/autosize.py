"""`auto`: the largest micro-batch and the least recomputation that fit, found by rehearsing."""

import copy
import functools
import gc
import math
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch.utilities.seed import isolate_rng

from trainperf._utils import machine
from trainperf._utils.tree import tensors_in
from trainperf.errors import OverBudget, Unsupported
from trainperf.integrations.lightning import lightning_internals as internals
from trainperf.integrations.lightning.loaders import Loaders
from trainperf.integrations.lightning.rehearsal import rehearse, side_trainer, without_input_settings
from trainperf.measure.memory import MB, tensor_bytes
from trainperf.records import metrics
from trainperf.records.notes import NoteKind
from trainperf.records.rules import divisors, split_batch
from trainperf.techniques.blocks import NO_BLOCKS, find_blocks
from trainperf.techniques.checkpointing import is_checkpointed, modes_by_memory

# The rest is for fragmentation, and for batches that are larger than the one rehearsed.
_USABLE = 0.9
# A budget limits the very figure that a rehearsal measures, and every percent that is left costs recomputation.
_USABLE_OF_BUDGET = 0.98
_GROWTH = 4


def fit_to_memory(attach: Callable[..., Any], trainer: Any, loaders: Loaders) -> None:
    """`attach` is `attach_in`, which a rehearsal needs and which itself needs this."""
    sizing, asked = _Sizing(attach, trainer, loaders), loaders.asked
    if asked.micro_batch_size == "auto" and asked.checkpointing == "auto":
        try:  # smaller pieces cost less time than recomputing does
            loaders.limit_micro_batches(_largest_micro_batch(sizing, checkpointing="none"))
        except OverBudget:
            loaders.limit_micro_batches(_largest_micro_batch(sizing, checkpointing="full"))
    elif asked.micro_batch_size == "auto":
        loaders.limit_micro_batches(_largest_micro_batch(sizing))
    if asked.checkpointing == "auto":
        _settle_checkpointing(sizing)


class _Sizing:
    """Measures the peak of a step under other settings, on a copy of the module. Memory is in MiB."""

    def __init__(self, attach: Callable[..., Any], trainer: Any, loaders: Loaders) -> None:
        self.attach, self.trainer, self.loaders = attach, trainer, loaders
        world, device = loaders.world, trainer.strategy.root_device
        with isolate_rng():
            self.loader = internals.new_training_loader(trainer)
        batch = loaders.whole_batch(self.loader) if loaders.size_of(self.loader) else None
        self.whole = split_batch(batch, None, world.ranks).micro if batch else None  # one device's share
        on_gpu = device.type == "cuda"
        free = torch.cuda.mem_get_info(device)[0] if on_gpu else machine.free_memory() // trainer.num_devices
        self.free = min(world.gather(free)) / MB
        self.budget = (trainer.trainperf.monitor.memory_budget or math.inf) / MB

    def peak(self, micro: int | None, **changes: Any) -> float:
        trainer, world, whole = self.trainer, self.loaders.world, self.whole
        # Untrimmed, since a later batch may have no padding to cut.
        settings = without_input_settings(self.loaders.asked).without("compile", "trim_padding", "batch_size")
        settings, unseen = settings.with_changes(**changes, micro_batch_size=micro), 0.0
        if whole:
            share = min(2 * (micro or whole), whole)  # two pieces show what accumulating costs
            settings, unseen = settings.with_changes(batch_size=share * world.ranks), whole / share - 1
        side = _like(trainer)
        monitor = self.attach(None, side, settings, trainer.trainperf.blocks).monitor
        data: dict[str, Any] = {"train_dataloaders": self.loader}
        if trainer.datamodule is not None:
            data = {"datamodule": copy.copy(trainer.datamodule)}
        try:
            rehearse(side, copy.deepcopy(trainer.lightning_module), data, lambda: metrics.PEAK_MB in monitor.metrics)
            # The rest of the real batch is on the device too.
            inputs = tensor_bytes(tensors_in(monitor.loaders.arrival.batch), torch.device("cpu")) / MB
            needed = monitor.metrics.get(metrics.PEAK_MB, math.nan) + inputs * unseen
        except torch.OutOfMemoryError:
            needed = math.inf
        internals.release_module(side)
        gc.collect()
        torch.cuda.empty_cache()
        if any(map(math.isnan, peaks := world.gather(needed))):
            key = "micro_batch_size" if self.loaders.asked.micro_batch_size == "auto" else "checkpointing"
            raise Unsupported(f"{key}=auto cannot measure this module's memory. Give it another value.")
        return max(peaks)


def _largest_micro_batch(sizing: _Sizing, **changes: Any) -> int:
    if not sizing.whole or not sizing.trainer.lightning_module.automatic_optimization:
        raise Unsupported("micro_batch_size=auto needs automatic optimization and one loader with a batch_size.")
    limit = _USABLE * min(sizing.free, sizing.budget)
    return search(divisors(sizing.whole), functools.partial(sizing.peak, **changes), limit)


def _settle_checkpointing(sizing: _Sizing) -> None:
    trainer, ledger = sizing.trainer, sizing.loaders.ledger
    blocks = len(find_blocks(trainer.lightning_module, trainer.trainperf.blocks))
    if not blocks:
        ledger.skip("checkpointing", NO_BLOCKS)
        return
    peak = functools.cache(lambda value: sizing.peak(sizing.loaders.micro, checkpointing=value))
    if peak("full") > (most := min(sizing.free, sizing.budget)):
        raise OverBudget(
            f"With every block recomputed, a step needs {peak('full'):,.0f} MiB, and {most:,.0f} MiB can be used. "
            "Try micro_batch_size=auto, or strategy=fsdp on more devices."
        )
    limit = min(_USABLE * sizing.free, _USABLE_OF_BUDGET * sizing.budget)
    # A GPU recovers from running out, and a host does not. No block keeps more than the peak of recomputing it.
    may_leap = trainer.strategy.root_device.type == "cuda" or blocks * peak("full") < sizing.free
    chosen = last_that_fits(modes_by_memory(blocks), lambda value: peak(value) <= limit, may_leap)
    ledger.record(checkpointing=chosen)
    if chosen != "none":
        ledger.note(NoteKind.OTHER, f"checkpointing=auto chose {chosen}, whose steps need {peak(chosen):,.0f} MiB.")
    elif not is_checkpointed(trainer.lightning_module):
        ledger.skip("checkpointing", f"a step fits without it, in {peak(chosen):,.0f} MiB")


def last_that_fits(values: list[str], fits: Callable[[str], bool], may_leap: bool) -> str:
    """Each value needs more than the one before, and the first is taken to fit. Without leaps, strides double."""
    low, high = 0, len(values)
    stride = high if may_leap else 1
    while high - low > 1:
        position = min(low + stride, high - 1) if high == len(values) else (low + high) // 2
        low, high = (position, high) if fits(values[position]) else (low, position)
        stride *= 2
    return values[low]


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
