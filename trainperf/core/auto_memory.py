"""Settle `micro_batch_size=auto` and `checkpointing=auto` by replaying a step. Memory is in MiB."""

import functools
import gc
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from trainperf._utils import machine
from trainperf._utils.step import Step
from trainperf._utils.tree import tensors_in
from trainperf.core.run import Run
from trainperf.data.batching import micro_spans
from trainperf.errors import OverBudget, Unsupported
from trainperf.measure.memory import MB, tensor_bytes
from trainperf.records.notes import NoteKind
from trainperf.records.rules import divisors
from trainperf.settings import Settings
from trainperf.techniques.blocks import find_blocks
from trainperf.techniques.checkpointing import is_checkpointed, modes_by_memory
from trainperf.techniques.micro_batches.slicing import BatchSlicer

# The rest is for fragmentation, and for batches that are larger than the one replayed.
_USABLE = 0.9
# A budget limits the very figure that a replay measures, and every percent that is left costs recomputation.
_USABLE_OF_BUDGET = 0.98
_MAX_GROWTH = 4  # from one micro-batch size that is tried to the next


def free_memory(run: Run) -> float:
    """What a step may use on the rank that has least. Call it before the model is on its device."""
    if run.device.type == "cuda":
        free = torch.cuda.mem_get_info(run.device)[0]
    else:  # a replay also keeps a copy of the weights there
        free = machine.free_memory() // run.loaders.context.local_ranks - tensor_bytes(
            run.model.parameters(), run.device
        )
    return min(run.world.gather(free)) / MB


@dataclass
class MemoryPlanner:
    """The replays are made on `rehearsal`, which is at its first step, and the choices are recorded on `run`."""

    run: Run
    rehearsal: Run
    step: Step
    batch: Any
    free: float

    def __post_init__(self) -> None:
        self.budget = (self.run.monitor.memory_budget or math.inf) / MB

    def settle(self) -> None:
        settings, loaders = self.run.settings, self.run.loaders
        if settings.micro_batch_size == "auto" and settings.checkpointing == "auto":
            try:  # smaller micro-batches cost less time than recomputing does
                loaders.set_micro_batch_size(self._largest_micro_batch("none"))
            except OverBudget:
                loaders.set_micro_batch_size(self._largest_micro_batch("full"))
        elif settings.micro_batch_size == "auto":
            loaders.set_micro_batch_size(self._largest_micro_batch(None))
        if settings.checkpointing == "auto":
            self._settle_checkpointing()

    def _largest_micro_batch(self, checkpointing: str | None) -> int:
        split = self.rehearsal.loaders.train.split
        if not split or self.rehearsal.adapter.manual_optimization:
            raise Unsupported("micro_batch_size=auto needs automatic optimization and one loader with a batch_size.")
        limit = _USABLE * min(self.free, self.budget)
        return largest_that_fits(divisors(split.micro), lambda size: self._peak(size, checkpointing), limit)

    def _settle_checkpointing(self) -> None:
        model, ledger = self.run.model, self.run.ledger
        blocks = len(find_blocks(model, self.run.blocks))
        if not blocks:  # the technique reports that when it is applied
            return
        peak = functools.cache(functools.partial(self._peak, self.run.loaders.micro_batch_size))
        if peak("full") > (most := min(self.free, self.budget)):
            raise OverBudget(
                f"With every block recomputed, a step needs {peak('full'):,.0f} MiB, and {most:,.0f} MiB can be used. "
                "Try micro_batch_size=auto, or strategy=fsdp on more devices."
            )
        limit = min(_USABLE * self.free, _USABLE_OF_BUDGET * self.budget)
        # A GPU recovers from running out, but a host or a sharded model does not.
        recovers = self.run.device.type == "cuda" and not self.run.adapter.is_sharded
        may_leap = recovers or blocks * peak("full") < self.free  # no block keeps more than the peak of recomputing it
        chosen = last_that_fits(modes_by_memory(blocks), lambda value: peak(value) <= limit, may_leap)
        ledger.record(checkpointing=chosen)
        if chosen != "none":
            ledger.note(NoteKind.OTHER, f"checkpointing=auto chose {chosen}, whose steps need {peak(chosen):,.0f} MiB.")
        elif not is_checkpointed(model):
            ledger.skip("checkpointing", f"a step fits without it, in {peak(chosen):,.0f} MiB")

    def _peak(self, micro_batch_size: int | None, checkpointing: str | None) -> float:
        """Of a step on the rank that needs most."""
        rehearsal, batch, samples, rest = self.rehearsal, self.batch, self.rehearsal.share.samples, 0.0
        if is_split := bool(micro_batch_size and micro_batch_size < samples):
            span = micro_spans(samples, micro_batch_size)[0]
            batch = BatchSlicer(rehearsal.adapter.transfer).cut(batch, rehearsal.loaders.batch_info, samples, span)
            if rehearsal.device.type == "cpu":  # a GPU's allocator counts the rest of the batch by itself
                rest = tensor_bytes(tensors_in(self.batch), rehearsal.device) * (1 - span[1] / samples)
        settings = Settings(checkpointing=checkpointing)  # type: ignore[arg-type]
        accumulate = 2 if is_split or self.run.adapter.may_accumulate else 1  # a third pass needs no more
        try:
            peak: float | None = rehearsal.replay(
                self.step, batch, settings, update=True, accumulate=accumulate
            ).peak_bytes
        except torch.OutOfMemoryError:
            peak = math.inf
        if rehearsal.device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()
        if None in (peaks := rehearsal.world.gather(peak and peak + rest)):
            raise cannot_measure(self.run.settings)
        return max(peaks) / MB


def cannot_measure(settings: Settings) -> Unsupported:
    key = "micro_batch_size" if settings.micro_batch_size == "auto" else "checkpointing"
    return Unsupported(f"{key}=auto cannot measure this module's memory. Give it another value.")


def last_that_fits(values: list[str], fits: Callable[[str], bool], may_leap: bool) -> str:
    """Each value needs more than the one before, and the first is taken to fit. Without leaps, strides double."""
    low, high = 0, len(values)
    stride = high if may_leap else 1
    while high - low > 1:
        position = min(low + stride, high - 1) if high == len(values) else (low + high) // 2
        low, high = (position, high) if fits(values[position]) else (low, position)
        stride *= 2
    return values[low]


def largest_that_fits(sizes: list[int], peak: Callable[[int], float], limit: float) -> int:
    """The largest of `sizes` whose peak is within `limit`. It climbs, since a host that runs out cannot recover."""
    fits: list[tuple[int, float]] = []
    left, size = list(sizes), sizes[1] if len(sizes) > 1 else sizes[0]  # BatchNorm may refuse a single sample
    while True:
        used = peak(size)
        if used <= limit:
            fits.append((size, used))
        left = [other for other in left if (other > size if used <= limit else other < size)]
        if len(fits) > 1:  # extrapolate from the last two, and drop the sizes that would not fit
            (a, low), (b, high) = fits[-2:]
            left = [other for other in left if high + (other - b) * (high - low) / (b - a) <= 1.05 * limit]
        if not left:
            break
        size = max((other for other in left if other <= _MAX_GROWTH * size), default=left[0])
    if not fits:
        raise OverBudget(
            f"A micro-batch of {size} needs {used:,.0f} MiB, and {limit:,.0f} MiB can be used. "
            "Try checkpointing=full, or strategy=fsdp on more devices."
        )
    return fits[-1][0]
