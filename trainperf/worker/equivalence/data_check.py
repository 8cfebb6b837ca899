"""The check of the data: the same samples in an epoch, and augmentation as varied as before."""

import functools
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from trainperf._utils.optional import np
from trainperf.data.image_folder.image_loader import ImageLoader
from trainperf.data.loader.sample_guard import CHECK_FAILED
from trainperf.settings import INPUT_KEYS
from trainperf.worker.equivalence.differences import Aspect, Difference
from trainperf.worker.equivalence.loader_readers import (
    MOST_KEYS,
    ImageReader,
    KeyReader,
    LoaderReader,
    ProbeReader,
    TensorDigest,
    probe_size,
)
from trainperf.worker.equivalence.plan import RANK_KEYS
from trainperf.worker.equivalence.short_fits import ShortFits
from trainperf.worker.equivalence.training_check import CheckOutcome

_LEAST_BATCHES = 8
# Plain batches count as varied above the first share of distinct ones, and ours as repetitive below the second.
_VARIED, _REPETITIVE = 0.9, 0.6
# Between normalised thumbnails, as a share of their spread. Another crop or image gives about 1.
_DECODING_ERROR = 0.2
# For each epoch, what each rank read.
Epochs = list[list[Any]]
Comparison = Callable[[Epochs, Epochs], Difference | None]


@dataclass
class DataCheck:
    fits: ShortFits
    _probe_keys: dict[int, list[Any]] = field(default_factory=dict)
    _plain: dict[tuple[Any, ...], Epochs] = field(default_factory=dict)
    _switched_off: dict[str, str] = field(default_factory=dict)  # in the latest fit with settings

    def compare(self, keys: Collection[str]) -> CheckOutcome:
        plan, difference, self._switched_off = self.fits.plan, None, {}
        is_images = isinstance(self.fits.worker.trainer.train_dataloader, ImageLoader)
        # With another batch_size the epoch's last samples differ, as the user asked.
        if any(key in RANK_KEYS for key in keys) and not plan.settings.batch_size:
            difference = self._judge(KeyReader, [key for key in keys if key in RANK_KEYS], self._samples)
        if is_images and (inputs := [key for key in keys if key in INPUT_KEYS]):
            difference = difference or self._judge(ImageReader, inputs, _images)
        elif not is_images:
            rounds = "transforms" in keys or "loader" in keys
            difference = difference or self._judge(
                ProbeReader, keys, functools.partial(_probes, rounds), _epochs_repeat
            )
        return CheckOutcome(difference or self._found_by_guard(), left_out=self._switched_off)

    def _found_by_guard(self) -> Difference | None:
        """The short fits always have the sample guard. A run without it would go on with the wrong samples."""
        found = (reason for reason in self._switched_off.values() if reason.startswith(CHECK_FAILED))
        reason = next(found, None) if self.fits.plan.settings.guard == "none" else None
        return Difference(Aspect.CONTENT, reason[0].upper() + reason[1:]) if reason else None

    def _judge(self, kind: type[LoaderReader], keys: Collection[str], *comparisons: Comparison) -> Difference | None:
        """A difference counts only if two plain runs with other seeds do not differ too."""

        def plain(seed: int) -> Epochs:
            if (kind, seed) not in self._plain:
                self._plain[kind, seed] = self._read(kind, (), seed)
            return self._plain[kind, seed]

        plain(0)  # it chooses the samples
        tried = self._read(kind, keys, 0)
        found = ((differ, differ(plain(0), tried)) for differ in comparisons)
        return next((difference for differ, difference in found if difference and not differ(plain(0), plain(1))), None)

    def _read(self, kind: type[LoaderReader], keys: Collection[str], seed: int) -> Epochs:
        fits, plan = self.fits, self.fits.plan
        reader, on_all_ranks = kind(plan, seed), fits.uses_all_ranks(keys)
        settings = plan.settings_with(keys).without("batch_size")
        if isinstance(reader, ProbeReader):
            if not fits.uses_all_ranks(()):
                self._probe_keys = fits.group.broadcast(self._probe_keys)
            workers = max(1, fits.worker.trainer.trainperf.ledger.applied.workers or 0)
            rounds = max(2, math.ceil(_LEAST_BATCHES / workers / plan.data_ranks))
            reader.batches, reader.keys = rounds * workers * plan.data_ranks, self._probe_keys
            if plan.adds_ranks and on_all_ranks and plan.real_batch:
                settings = settings.with_changes(batch_size=probe_size(plan) * plan.shares)
        fits.run(keys, reader, settings)
        for switched_off in fits.group.gather(reader.switched_off):
            self._switched_off |= switched_off
        ranks = fits.group.gather(reader.epochs)[:: plan.settings.tensor_parallel]
        return [list(epoch) for epoch in zip(*(ranks if on_all_ranks else ranks[:1]), strict=True)]

    def _samples(self, plain: Epochs, tried: Epochs) -> Difference | None:
        if not plain or not tried or plain[0][0] is None:
            return None
        steps, expected_steps = len(tried[0][0]), len(plain[0][0])
        # A rank with no sample left takes a dummy one, and the image loader leaves out what does not share evenly.
        slack = self.fits.plan.data_ranks - 1
        ours, reference = ([_flat(epoch) for epoch in readings] for readings in (tried, plain))
        if abs(len(ours[0]) - len(reference[0])) > slack or abs(steps - expected_steps) > min(1, slack):
            text = f"An epoch has {len(ours[0])} samples in {steps} batches, and {len(reference[0])} in "
            return Difference(Aspect.SAMPLES, f"{text}{expected_steps} in plain Lightning")
        distinct, expected = len(set(ours[0])), len(set(reference[0]))
        is_without_replacement = expected == len(reference[0])
        if distinct < (expected - slack if is_without_replacement else 0.75 * expected - 3 * math.sqrt(expected)):
            text = f"An epoch has {distinct} different samples, and {expected} in plain Lightning"
            return Difference(Aspect.SAMPLES, text)
        is_fixed_set = len({frozenset(epoch) for epoch in reference}) == 1 and len(reference[0]) < MOST_KEYS
        if is_fixed_set and len(reference) > 1 and not set(ours[0]) <= set(reference[0]):
            return Difference(Aspect.SAMPLES, "An epoch has other samples than in plain Lightning")
        if len(ours) > 1 and expected > 10 and reference[0] != reference[1] and ours[0] == ours[1]:
            return Difference(Aspect.ORDER, "Every epoch has the same order, which plain Lightning shuffles anew")
        return None


def _flat(epoch: list[Any]) -> list[str]:
    return [key for rank in epoch for batch in rank for key in batch]


def _probes(rounds: bool, plain: Epochs, tried: Epochs) -> Difference | None:
    """`rounds` says whether the settings may round pixels differently."""
    reference, ours = (
        [[batch for rank in epoch for batch in rank] for epoch in readings] for readings in (plain, tried)
    )
    fields = min((len(batch) for epoch in (*reference, *ours) for batch in epoch), default=0)
    for position in range(fields):
        expected, digested = (
            [[batch[position] for batch in epoch] for epoch in readings] for readings in (reference, ours)
        )
        (expected_count, expected_distinct), (count, distinct) = _variety(expected), _variety(digested)
        is_enough = min(count, expected_count) >= _LEAST_BATCHES
        if is_enough and expected_distinct >= _VARIED * expected_count and distinct <= _REPETITIVE * count:
            text = f"Augmentation repeats: {distinct} of {count} batches differ, and {expected_distinct} of "
            return Difference(Aspect.VARIETY, f"{text}{expected_count} in plain Lightning")
        for epoch, (values, ours_then) in enumerate(zip(expected, digested, strict=False)):
            is_fixed = len(values) > 1 and len({value.digest for value in values}) == 1
            if is_fixed and not any(_is_same(values[0], value, rounds) for value in ours_then):
                return Difference(Aspect.CONTENT, f"In epoch {epoch} the same samples load as other values")
    return None


def _is_same(expected: TensorDigest, got: TensorDigest, rounds: bool) -> bool:
    if not rounds or expected.thumbnails is None or got.thumbnails is None or expected.digest == got.digest:
        return expected.digest == got.digest
    return expected.thumbnails.shape == got.thumbnails.shape and not _other_pixels(expected.thumbnails, got.thumbnails)


def _other_pixels(expected: np.ndarray, got: np.ndarray) -> bool:
    return bool(np.abs(got - expected).mean() > _DECODING_ERROR * expected.std())


def _epochs_repeat(plain: Epochs, tried: Epochs) -> Difference | None:
    """A sample that is seeded by its index is the same throughout an epoch, and must still be new in the next."""

    def renews(epochs: Epochs) -> bool:
        digests = [frozenset(part.digest for rank in epoch for batch in rank for part in batch) for epoch in epochs]
        return len(set(digests)) > 1

    if renews(plain) and not renews(tried):
        return Difference(Aspect.VARIETY, "Each epoch repeats the augmentation, which plain Lightning draws anew")
    return None


def _variety(epochs: list[list[TensorDigest]]) -> tuple[int, int]:
    digests = [digested.digest for epoch in epochs for digested in epoch]
    return len(digests), len(set(digests))


def _images(plain: Epochs, tried: Epochs) -> Difference | None:
    for epoch, (expected_ranks, ranks) in enumerate(zip(plain, tried, strict=False)):
        for (expected_labels, expected), (labels, images) in zip(expected_ranks, ranks, strict=True):
            if not np.array_equal(labels, expected_labels):
                return Difference(
                    Aspect.SAMPLES, f"Epoch {epoch} begins with other images than the project's loader gives"
                )
            if _other_pixels(expected, images):
                return Difference(Aspect.CONTENT, f"In epoch {epoch} the same images load as other pixels")
    return None
