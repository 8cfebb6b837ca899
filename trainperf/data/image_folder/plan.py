"""An epoch as a list of jobs: which images, crops and flips make each batch. It is the same for both loaders."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from trainperf.data import shares
from trainperf.data.image_folder.sources import Arrays, Source, aligned
from trainperf.data.transforms.crops import Transform
from trainperf.data.transforms.render import Work
from trainperf.records.rules import Split


class PlannedBatch(NamedTuple):
    indices: np.ndarray
    boxes: np.ndarray
    flips: np.ndarray


@dataclass
class Plan:
    source: Source
    transform: Transform
    training: bool
    split: Split
    rank: int
    seed: int
    drop_last: bool
    epoch: int = 0

    def __len__(self) -> int:
        if not self.training:
            return len(self._validation())
        return sum(math.ceil(size / (self.split.micro * self.split.ranks)) for size in self._batch_sizes())

    def __iter__(self) -> Iterator[PlannedBatch]:
        sizes = self.source.sizes
        if not self.training:
            for indices in self._validation():
                yield PlannedBatch(indices, self.transform.centre_boxes(sizes[indices]), np.zeros(len(indices), bool))
            return
        rng = np.random.default_rng([self.seed, self.epoch])
        shuffled = rng.permutation(len(sizes))
        for step, count in enumerate(self._batch_sizes()):
            # Drawn for the global batch, so that ranks and micro-batches do not change what a step sees.
            indices = shuffled[step * self.split.batch :][:count]
            boxes = self.transform.random_boxes(sizes[indices], rng)
            if not isinstance(self.source, Arrays):
                boxes = aligned(boxes, self.transform.size)
            flips = (rng.random(count) < 0.5) & self.transform.flip
            for piece in shares.micro_batches(count, self.split, self.rank):
                yield PlannedBatch(indices[piece], boxes[piece], flips[piece])

    def work(self, job: PlannedBatch) -> Work:
        size = (self.transform.size, self.transform.size)
        pairs = zip(job.boxes.tolist(), job.flips.tolist(), strict=True)
        parameters = [((tuple(box), size), flip, None) for box, flip in pairs]
        return Work(self.transform.pipeline, self.source.images_at(job.indices, self.training), parameters, size)

    def labels(self, job: PlannedBatch) -> torch.Tensor:
        return torch.from_numpy(self.source.labels[job.indices])

    def _batch_sizes(self) -> list[int]:
        return shares.training_batches(len(self.source.labels), self.split, self.drop_last)

    def _validation(self) -> list[np.ndarray]:
        return shares.validation_batches(len(self.source.labels), self.split.micro, self.rank, self.split.ranks)
