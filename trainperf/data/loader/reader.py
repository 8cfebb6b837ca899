"""Read a batch from the user's dataset or its cache, with the original transforms or with fused ones."""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from trainperf._utils.crawl import Slot
from trainperf._utils.tree import tree_map
from trainperf.data.cache.images import ImageCache, UnopenedImage
from trainperf.data.cache.samples import SampleCache
from trainperf.data.probing import read_samples
from trainperf.data.transforms.call_sites import CallSites
from trainperf.data.transforms.fusion import FusedBatch
from trainperf.data.transforms.intercept import TransformSlots, intercept_calls, is_torchvision_pipeline
from trainperf.data.transforms.lazy_image import UnloadedImage, lazy_decoding, real_image
from trainperf.data.transforms.parse import call_steps, steps_of, watch_options
from trainperf.data.transforms.torch_backend import run_job

DatasetCache = ImageCache | SampleCache


class Collated(NamedTuple):
    """A batch that needs no collate function. Its images may still be a `TransformJob` or a `RawBatch`."""

    batch: Any


@dataclass(eq=False)
class BatchReader:
    dataset: Any
    collates: bool  # the loader uses `default_collate`, so the batch may be assembled here
    channels_last: bool = False
    uses_dali: bool = False  # the images are left to DALI, which runs in the training process
    cache: DatasetCache | None = None

    def __post_init__(self) -> None:
        self.transforms = TransformSlots(self.dataset)
        self.was_approximate = False  # whether the pixels of the latest batch may differ from the original's

    def pipelines(self) -> list[Slot]:
        """Where the dataset keeps its torchvision transforms."""
        return [slot for slot in self.transforms.slots if is_torchvision_pipeline(slot.get())]

    def steps(self) -> list[Any]:
        return [step for slot in self.pipelines() for step in steps_of(slot.get())]

    def read(self, keys: Sequence[Any]) -> Any:
        """The samples, from the cache as far as it has them."""
        self.was_approximate = False
        if self.cache is None:
            return read_samples(self.dataset, keys)
        return _with_real_images(self._read(keys, None))

    def read_fused(self, keys: Sequence[Any], fused: FusedBatch) -> Any:
        """A `Collated` batch, or the samples if the loader's own collate function needs them."""
        samples = self._read(keys, fused)
        fused.allow_approximation(samples, self.uses_dali)
        self.was_approximate = fused.is_approximate
        if not self.collates or type(samples) is not list:
            return _with_real_images(fused.materialize(samples))
        run = functools.partial(run_job, channels_last=self.channels_last, shared=True)
        return Collated(fused.collate(samples, run, self.uses_dali))

    def _read(self, keys: Sequence[Any], fused: FusedBatch | None) -> Any:
        cache = self.cache
        if isinstance(cache, SampleCache):
            return cache.read(keys)
        pipelines, slots = self.pipelines(), self.transforms.slots
        names = {slot.key for slot in pipelines} - {slot.key for slot in slots if slot not in pipelines}
        sites = CallSites(None if self.transforms.has_memo else sys._getframe(), names, self.transforms.memoized)
        calls = [(slot, _replacement(slot.get(), sites, fused, cache)) for slot in pipelines]
        with contextlib.ExitStack() as undo:
            undo.callback(setattr, sites, "root", None)  # or this frame would keep itself, and the batch, alive
            undo.enter_context(intercept_calls(calls))
            if fused:
                undo.enter_context(lazy_decoding(sites, jpegs=cache is None))
            if cache:
                undo.enter_context(cache.serving(sites))
            if getattr(self.dataset, "__getitems__", None):
                return self.dataset.__getitems__(keys)
            # As `read_samples`, but in this frame, which saves `sites` two for each call that it is asked about.
            dataset, samples = self.dataset, []
            for key in keys:
                samples.append(dataset[key])
            return samples


def _replacement(
    original: Callable[..., Any], sites: CallSites, fused: FusedBatch | None, cache: ImageCache | None
) -> Callable[..., Any]:
    """What is called in place of one of the dataset's pipelines."""
    steps = steps_of(original)
    apply_fused, load = fused and fused.fuse(steps), cache and cache.loader_for(steps)
    is_unchanged = watch_options(original)  # `__getitem__` may set a size for each sample, or shuffle the steps

    def transform(*args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs:  # such as an image with its boxes
            return original(*args, **kwargs)
        if not is_unchanged():
            return original(real_image(args[0]))
        image, done = load(args[0]) if load and type(args[0]) is UnopenedImage else (args[0], 0)
        if apply_fused and sites.only_returns(sys._getframe(2)):  # the frame between is the proxy's
            return apply_fused(image, done)
        return call_steps(steps[done:], real_image(image)) if done else original(real_image(image))

    return transform


def _with_real_images(samples: Any) -> Any:
    return tree_map(samples, UnloadedImage, real_image, enter_objects=False)
