"""Choose the fastest way to fetch batches that gives the dataset's own results, on real samples under one seed."""

import copy
import functools
import gc
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from trainperf._utils.rng import RNGState, preserve_rng
from trainperf._utils.tree import find, tree_map
from trainperf.data.compare import difference
from trainperf.data.loader import in_memory
from trainperf.data.loader.reader import BatchReader, Collated
from trainperf.data.probing import probe_indices, read_samples, run_in_workers
from trainperf.data.transforms.dali_backend import DaliBackend, dali_inputs
from trainperf.data.transforms.fusion import FusedBatch, FusionOptions
from trainperf.data.transforms.intercept import intercept_calls
from trainperf.data.transforms.jpeg import Jpeg
from trainperf.data.transforms.torch_backend import RawBatch, TransformJob, run_job
from trainperf.errors import TrainperfError

_SAMPLES = 16
# The mean error that images may have, in 255ths. Downscaled JPEGs are held to 1.5, as a margin on the promised 2.
_TOLERANCE, _TOLERANCE_DOWNSCALED, _TOLERANCE_DALI = 1.0, 1.5, 2.0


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
            mismatch = difference(
                run_job(job).finish(), dali.run(dali_inputs(job)).finish(dali.device), _TOLERANCE_DALI
            )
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
    """Start with every option on, and turn them off one at a time until the results match."""
    samples, keeps_outputs = _read_original(reader, keys, rng)
    rng_afterwards = rng.current()
    if mismatch := difference(samples, _read_original(reader, keys, rng)[0]):
        return FetchStrategy(
            reason=f"the dataset does not repeat itself under one seed ({mismatch}), so it cannot be checked"
        )
    options = FusionOptions(placeholders=not keeps_outputs, downscale_jpegs=not reader.uses_dali)
    while True:
        rng.restore()
        fused = FusedBatch(options)
        mismatch, jobs = _check_fused(reader, keys, samples, fused)
        is_in_sync = fused.draws.sync() and rng.current() == rng_afterwards
        if fused.placeholder_uses and options.placeholders:
            options = replace(options, placeholders=False)
        elif not is_in_sync and options.bulk_draws:
            options = replace(options, bulk_draws=False)
        elif not fused.fused_steps:
            return FetchStrategy(reason=mismatch or "none of its transforms can be fused where it is called")
        elif not mismatch:
            positions = tuple(i for i, step in enumerate(reader.steps()) if id(step) in fused.fused_steps)
            suits_dali = reader.collates and any(type(image.source) is Jpeg for image in fused.pending)
            return FetchStrategy(fusion=options, fused_steps=positions, suits_dali=suits_dali, dali_jobs=jobs)
        elif options.downscale_jpegs:
            options = replace(options, downscale_jpegs=False)
        elif options.bulk_draws:
            options = replace(options, bulk_draws=False)
        elif options.placeholders:
            options = replace(options, placeholders=False)
        else:
            return FetchStrategy(reason=f"on real samples it gave {mismatch}")


def _read_original(reader: BatchReader, keys: list[Any], rng: RNGState) -> tuple[Any, bool]:
    """The samples, and whether the dataset keeps a reference to what a transform returns."""
    outputs: list[weakref.ref[torch.Tensor]] = []

    def tracked(transform: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = transform(*args, **kwargs)
        if isinstance(output, torch.Tensor):
            outputs.append(weakref.ref(output))
        return output

    rng.restore()
    with intercept_calls([(slot, functools.partial(tracked, slot.get())) for slot in reader.pipelines()]):
        samples = copy.deepcopy(tree_map(read_samples(reader.dataset, keys), torch.Tensor, torch.clone))
    if any(output() is not None for output in outputs):
        gc.collect()
    return samples, any(output() is not None for output in outputs)


def _check_fused(
    reader: BatchReader, keys: list[Any], samples: Any, fused: FusedBatch
) -> tuple[str | None, tuple[TransformJob, ...]]:
    """How the fused batch differs from the samples, and the jobs that DALI would be given."""
    collates = reader.collates
    try:
        expected = default_collate(samples) if collates and type(samples) is list else samples
    except Exception:  # samples of different sizes, which the sampler never puts in one batch
        expected, reader.collates = samples, False
    try:
        actual = reader.read_fused(keys, fused)
        actual = actual.batch if type(actual) is Collated else actual
        jobs = tuple(find(actual, TransformJob))
        if reader.uses_dali and not jobs:
            return "no work for DALI: the dataset uses what its transform returns, or the last step is unknown", ()
        actual = tree_map(tree_map(actual, TransformJob, run_job), RawBatch, RawBatch.finish)
        tolerance = _TOLERANCE_DOWNSCALED if fused.options.downscale_jpegs else _TOLERANCE
        return difference(expected, actual, tolerance), jobs
    except Exception as error:
        return f"{error!r:.100}", ()
    finally:
        reader.collates = collates
