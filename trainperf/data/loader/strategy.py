"""Choose the fastest way to fetch batches that gives the dataset's own results, on real samples under one seed."""

import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from trainperf._utils.rng import RNGState, preserve_rng
from trainperf._utils.tree import find, tree_map
from trainperf.data.compare import difference
from trainperf.data.fallback import watch_fallback
from trainperf.data.loader import in_memory
from trainperf.data.loader.reader import BatchReader, Collated
from trainperf.data.probing import probe_indices, read_samples, run_in_workers
from trainperf.data.transforms.dali_backend import DaliBackend, dali_inputs
from trainperf.data.transforms.fusion import FusedBatch, FusionOptions
from trainperf.data.transforms.jpeg import Jpeg
from trainperf.data.transforms.torch_backend import RawBatch, TransformJob, run_job
from trainperf.errors import TrainperfError

_SAMPLES = 16
# The mean error that photographs may have, in 255ths. The first check leaves a margin on what is promised.
_TOLERANCE, _TOLERANCE_DOWNSCALED, _PROMISED = 1.0, 1.5, 2.0
_NOTHING_FUSED = (
    "the dataset uses what its transform returns, calls it inside a `try`, or ends it with a step that cannot be fused"
)


@dataclass(frozen=True)
class FetchStrategy:
    """With neither `indexes_batch` nor `fusion`, the original code runs, and `reason` says why."""

    indexes_batch: bool = False  # see `in_memory`
    fusion: FusionOptions | None = None
    reason: str = ""
    # What the check saw:
    fused_steps: tuple[int, ...] = ()  # positions in `BatchReader.steps`
    suits_dali: bool = False  # there are JPEG files that DALI could decode
    dali_jobs: tuple[TransformJob, ...] = ()  # on which DALI is yet to be checked

    @property
    def is_fast(self) -> bool:
        return self.indexes_batch or self.fusion is not None


def choose_for_loader(loader: DataLoader[Any], reader: BatchReader, dali: DaliBackend | None) -> FetchStrategy:
    """Check in the loader's workers, on samples from all over the dataset."""
    try:
        keys = probe_indices(loader, _SAMPLES)
    except (TypeError, NotImplementedError):
        return FetchStrategy(reason="the dataset has no length, so no samples can be chosen for the check")
    (strategy,) = run_in_workers(loader, functools.partial(choose_strategy, reader), [keys])
    # DALI is checked here, because only this process may use the GPU. torch's results have passed already.
    for job in strategy.dali_jobs if dali else ():
        assert dali
        try:
            mismatch = difference(run_job(job).finish(), dali.run(dali_inputs(job)).finish(dali.device), _PROMISED)
        except TrainperfError as error:
            mismatch = f"an error ({error})"
        if mismatch:
            return FetchStrategy(reason=f"on real samples DALI gave {mismatch}")
    return replace(strategy, dali_jobs=())


def choose_strategy(reader: BatchReader, keys: Sequence[Any]) -> FetchStrategy:
    """Check in this process, on these samples. Every random generator is left as it was."""
    may_index = reader.collates and not reader.uses_dali and in_memory.is_in_memory(reader.dataset)
    if not may_index and not reader.pipelines():
        name = type(reader.dataset).__name__
        return FetchStrategy(reason=f"{name} uses no torchvision transforms and is not an in-memory tensor dataset")
    if reader.transforms.has_memo:
        return FetchStrategy(reason="the dataset remembers what it has read, in an lru_cache")
    keys = list(keys)[: 2 * _SAMPLES]
    with preserve_rng(holders=[reader.dataset]) as rng:
        try:
            mismatch = _check_batch_indexing(reader.dataset, keys) if may_index else None
            if may_index and not mismatch:
                return FetchStrategy(indexes_batch=True)
            if not reader.pipelines():
                return FetchStrategy(reason=f"indexing a whole batch at once gives {mismatch}")
            return _choose_fusion(reader, keys, rng)
        except Exception as error:
            return FetchStrategy(reason=f"reading a few samples for the check raised {error!r:.100}")


def _check_batch_indexing(dataset: Any, keys: list[Any]) -> str | None:
    for batch in (keys, keys[:-3] or keys):  # two sizes, since one may happen to equal another dimension
        expected = default_collate(read_samples(dataset, batch))
        try:
            if mismatch := difference(expected, in_memory.fetch_batch(dataset, batch)):
                return mismatch
        except Exception as error:
            return f"{error!r:.100}"
    return None


def _choose_fusion(reader: BatchReader, keys: list[Any], rng: RNGState) -> FetchStrategy:
    """Start with every approximation on, and turn them off one at a time until the results match."""

    def read_original() -> Any:
        rng.restore()
        return copy.deepcopy(tree_map(read_samples(reader.dataset, keys), torch.Tensor, lambda one: one.clone()))

    samples, rng_afterwards = read_original(), rng.current()
    if mismatch := difference(samples, read_original()):
        return FetchStrategy(
            reason=f"the dataset does not repeat itself under one seed ({mismatch}), so it cannot be checked"
        )
    options = FusionOptions(downscale_jpegs=not reader.uses_dali)
    while True:
        rng.restore()
        fused = FusedBatch(options)
        mismatch, jobs = _check_fused(reader, keys, samples, fused)
        if not fused.pending:
            return FetchStrategy(reason=mismatch or _NOTHING_FUSED)
        if not mismatch and rng.current() == rng_afterwards:
            positions = tuple(i for i, step in enumerate(reader.steps()) if id(step) in fused.fused_steps)
            suits_dali = reader.collates and fused.is_approximate and type(fused.pending[0].source) is Jpeg
            return FetchStrategy(fusion=options, fused_steps=positions, suits_dali=suits_dali, dali_jobs=jobs)
        if not fused.is_approximate or reader.uses_dali:
            return FetchStrategy(reason=f"on real samples it gave {mismatch or 'other random numbers'}")
        options = FusionOptions(approximates=options.downscale_jpegs, downscale_jpegs=False)


def compare_fused(reader: BatchReader, expected_samples: Any, batch: Any, tolerance: float = _PROMISED) -> str | None:
    """How the batch that the reader has just given differs from these samples. Only photographs get the tolerance."""
    if type(batch) is Collated:
        expected_samples, batch = default_collate(expected_samples), batch.batch
    batch = tree_map(tree_map(batch, TransformJob, run_job), RawBatch, RawBatch.finish)
    return difference(expected_samples, batch, tolerance if reader.was_approximate else 0)


def _check_fused(
    reader: BatchReader, keys: list[Any], samples: Any, fused: FusedBatch
) -> tuple[str | None, tuple[TransformJob, ...]]:
    """How the fused batch differs from the samples, and the jobs that DALI would be given."""
    collates = reader.collates
    try:
        default_collate(samples) if collates else None
    except Exception:  # samples of different sizes, which the sampler never puts in one batch
        reader.collates = False
    try:
        with watch_fallback() as fallback:
            batch = reader.read_fused(keys, fused)
        if fallback.is_needed:
            return "an image to code that needs its pixels at once", ()
        jobs = tuple(find(batch, TransformJob))
        if reader.uses_dali and fused.pending and not jobs:
            return "no work for DALI, which resizes and decodes only a JPEG that is the one picture in its sample", ()
        tolerance = _TOLERANCE_DOWNSCALED if fused.options.downscale_jpegs else _TOLERANCE
        return compare_fused(reader, samples, batch, tolerance), jobs
    except Exception as error:
        return f"{error!r:.100}", ()
    finally:
        reader.collates = collates
