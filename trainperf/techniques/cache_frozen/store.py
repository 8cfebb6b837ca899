"""The kept outputs, in host memory, and whether keeping them pays."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from trainperf._utils import machine
from trainperf.measure.memory import MB
from trainperf.records import metrics
from trainperf.techniques.cache_frozen.calls import TensorForm
from trainperf.techniques.cache_frozen.samples import cut

if TYPE_CHECKING:
    from trainperf.core.run import Run

ROW_OVERHEAD = 700  # bytes of a tensor object, its key and its place in a dict
_SHARE_OF_FREE_MEMORY = 0.5
# Once the data has been through, so many samples must bring this share of hits.
_WINDOW, _LEAST_HITS = 128, 0.1
_FREE_VALIDATIONS = 2


@dataclass(eq=False)
class Shelf:
    """The rows of one chain of layers, for training or for evaluation."""

    is_training: bool
    token_dims: dict[int, tuple[int, ...]] = field(default_factory=dict)  # for each output that has been verified
    rows: dict[tuple[bytes, int], torch.Tensor] = field(default_factory=dict)
    size: int = 0

    def assemble(self, keys: list[bytes], output: int, form: TensorForm, lengths: Sequence[Any]) -> torch.Tensor:
        """Padding, and the rows that it lacks, are zeros."""
        rows, dims = [self.rows.get((key, output)) for key in keys], self.token_dims[output]
        batch = form.empty("cpu", pin_memory=form.device.type == "cuda")
        if dims or any(row is None for row in rows):
            batch.zero_()
        for place, row, length in zip(batch.split(1), rows, lengths, strict=True):
            if row is not None:
                cut(place, dims, length).copy_(row)
        return batch.to(form.device, non_blocking=form.device.type == "cuda")


class Store:
    def __init__(self, run: Run) -> None:
        self.run, self.shelves = run, list[Shelf]()
        self._free = machine.free_memory() * _SHARE_OF_FREE_MEMORY / run.world.size
        self._arriving: list[tuple[Shelf, int, torch.Tensor, list[tuple[bytes, Any]]]] = []
        self._row_bytes: dict[Any, list[float]] = defaultdict(lambda: [0, 0])  # and the samples, for each output
        self._tallies: dict[Any, list[int]] = defaultdict(lambda: [0, 0])  # hits and samples
        self._start: tuple[int, int] | None = None
        self._validations, self._was_training = 0, True

    @property
    def limit(self) -> float:
        monitor = self.run.monitor
        in_use = monitor.metrics.get(metrics.PEAK_MB, 0) * MB if self.run.device.type == "cpu" else 0
        return max(0, min(self._free, (monitor.memory_budget or math.inf) - in_use))

    def put(self, shelf: Shelf, output: int, rows: torch.Tensor, labels: list[tuple[bytes, Any]]) -> None:
        """`labels` are the keys and lengths. Rows from a GPU are on their way until it is next waited for."""
        room = self.limit - sum(each.size for each in self.shelves if not each.is_training) - self._projected()
        if not (shelf.is_training or rows.nbytes < room):
            return
        if rows.is_cuda:
            self._arriving.append((shelf, output, rows.to("cpu", non_blocking=True), labels))
        else:
            self._file(shelf, output, rows.cpu(), labels)

    def receive(self) -> None:
        while self._arriving:
            self._file(*self._arriving.pop())

    def _file(self, shelf: Shelf, output: int, rows: torch.Tensor, labels: list[tuple[bytes, Any]]) -> None:
        for row, (key, length) in zip(rows.split(1), labels if shelf in self.shelves else (), strict=False):
            if (key, output) not in shelf.rows:
                kept = shelf.rows[key, output] = cut(row, shelf.token_dims[output], length).clone()
                shelf.size += kept.nbytes + ROW_OVERHEAD

    def drop(self, shelf: Shelf) -> None:
        shelf.rows, shelf.size = {}, 0
        self.shelves.remove(shelf)
        self._row_bytes.clear()

    def expect(self, output: Any, size: int, rows: int) -> None:
        """The size of a training batch's rows. A sample may have several, as a video has frames."""
        total = self._row_bytes[output]
        total[0] += size + rows * ROW_OVERHEAD
        total[1] += min(rows, self.run.share.samples or rows)

    def why_too_large(self) -> str | None:
        needed = max(self._projected(), sum(shelf.size for shelf in self.shelves if shelf.is_training))
        if needed <= self.limit:
            return None
        sizes = f"{needed / MB:,.0f} MiB or more, and {self.limit / MB:,.0f} are allowed"
        return f"the outputs for the training set need {sizes}"

    def are_samples_new(self, layer: Any, is_training: bool, hits: int, samples: int) -> bool:
        """True if samples that should have come round again have not, as under augmentation."""
        self._validations += self._was_training and not is_training
        self._was_training, tally = is_training, self._tallies[layer, is_training]
        if not (self._has_passed_over_data() if is_training else self._validations > _FREE_VALIDATIONS):
            return False
        tally[:] = tally[0] + hits, tally[1] + samples
        if tally[1] < max(_WINDOW, 4 * samples):
            return False
        del self._tallies[layer, is_training]
        return tally[0] < _LEAST_HITS * tally[1]

    def _has_passed_over_data(self) -> bool:
        """Each rank of a shuffled training meets all samples in time, so it counts only its own."""
        run, size = self.run, self._dataset_size()
        self._start = self._start or (run.monitor.samples, run.adapter.epoch)
        if size is None:
            return run.adapter.epoch > self._start[1]
        return (run.monitor.samples - self._start[0]) / run.world.ranks >= size

    def _projected(self) -> float:
        return (self._dataset_size() or 0) * sum(size / samples for size, samples in self._row_bytes.values())

    def _dataset_size(self) -> int | None:
        loader = self.run.loaders.train.loader
        subset = getattr(getattr(loader, "sampler", None), "indices", None)  # of a SubsetRandomSampler
        try:
            if getattr(loader, "batch_sampler", True) is None:  # the dataset's items are batches
                return len(loader) * max(1, self.run.share.samples)
            return len(loader.dataset if subset is None else subset)
        except (AttributeError, TypeError, NotImplementedError):
            return None
