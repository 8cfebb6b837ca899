"""Which images, crops and flips make up each batch of an epoch. Both backends follow the same plan."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from trainperf._utils.optional import np
from trainperf.data.image_folder.augmentation import CropAugmentation
from trainperf.data.image_folder.masks import Masks
from trainperf.data.image_folder.sources import ImageFiles, ImageSet, align_boxes
from trainperf.data.transforms.torch_backend import TransformJob
from trainperf.records.rules import Split


class PlannedBatch(NamedTuple):
    indices: np.ndarray
    boxes: np.ndarray
    flips: np.ndarray


@dataclass
class EpochPlan:
    source: ImageSet
    transform: CropAugmentation
    training: bool
    split: Split
    rank: int
    seed: int
    drop_last: bool
    epoch: int = 0
    masks: Masks | None = None  # for segmentation. An image's label is then the position of its mask.

    def __len__(self) -> int:
        if not self.training:
            return len(self._validation_batches())
        return sum(math.ceil(size / (self.split.micro * self.split.ranks)) for size in self._global_batch_sizes())

    def __iter__(self) -> Iterator[PlannedBatch]:
        sizes, split = self.source.sizes, self.split
        if not self.training:
            for indices in self._validation_batches():
                yield PlannedBatch(indices, self.transform.centre_boxes(sizes[indices]), np.zeros(len(indices), bool))
            return
        rng = np.random.default_rng([self.seed, self.epoch])
        shuffled = rng.permutation(len(sizes))
        for step, count in enumerate(self._global_batch_sizes()):
            # Drawn for the global batch, so that ranks and micro-batches do not change what a step sees.
            indices = shuffled[step * split.batch :][:count]
            boxes = self.transform.random_boxes(sizes[indices], rng)
            if isinstance(self.source, ImageFiles):
                boxes = align_boxes(boxes, self.transform.size)
            flips = (rng.random(count) < 0.5) & self.transform.flip
            for part in micro_batches(count, split, self.rank):
                yield PlannedBatch(indices[part], boxes[part], flips[part])

    def job(self, batch: PlannedBatch) -> TransformJob:
        size = (self.transform.size, self.transform.size)
        pairs = zip(batch.boxes.tolist(), batch.flips.tolist(), strict=True)
        parameters = [((tuple(box), size), flip, None) for box, flip in pairs]
        images = self.source.images_at(batch.indices, may_downscale=self.training)
        return TransformJob(self.transform.pipeline, images, parameters, size)

    def labels(self, batch: PlannedBatch) -> torch.Tensor:
        labels = self.source.labels[batch.indices]
        if self.masks:
            return self.masks.labels(labels, batch.boxes, batch.flips, self.transform.size)
        return torch.from_numpy(labels)

    def _global_batch_sizes(self) -> list[int]:
        """Every rank gets an equal share of each, and no sample is repeated."""
        full, rest = divmod(len(self.source.labels), self.split.batch)
        rest -= rest % self.split.ranks
        return [self.split.batch] * full + ([rest] if rest and not (self.drop_last and full) else [])

    def _validation_batches(self) -> list[np.ndarray]:
        return validation_batches(len(self.source.labels), self.split.micro, self.rank, self.split.ranks)


def micro_batches(samples: int, split: Split, rank: int) -> list[np.ndarray]:
    """A rank's positions in a global batch. All ranks get the same number of micro-batches, so some may be empty."""
    return np.array_split(np.arange(rank, samples, split.ranks), math.ceil(samples / (split.micro * split.ranks)))


def validation_batches(samples: int, batch_size: int, rank: int, ranks: int) -> list[np.ndarray]:
    """Every sample once, with the same number of batches on each rank so that collectives line up."""
    share = np.arange(rank, samples, ranks)
    if ranks == 1:
        return [share[start : start + batch_size] for start in range(0, samples, batch_size)]
    return np.array_split(share, min(math.ceil(samples / (ranks * batch_size)), samples // ranks))
