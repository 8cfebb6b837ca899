"""Choose the fastest way to fetch that gives, on real samples and under the same seed, what the data set gives."""

import copy
import functools
import gc
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.utils.data import default_collate

from trainperf.data.loader import in_memory
from trainperf.data.loader.comparing import difference
from trainperf.data.loader.dataset_cache import read_as_written
from trainperf.data.loader.fetching import Collated, Fetcher, Way
from trainperf.data.loader.fusing import Fusing, Manner
from trainperf.data.loader.randomness import RandomStates
from trainperf.data.loader.slots import standing_in
from trainperf.data.structures import leaves, mapped
from trainperf.data.transforms.pictures import Jpeg
from trainperf.data.transforms.render import Unfinished, Work, render
from trainperf.data.transforms.with_dali import Dali, feed
from trainperf.errors import TrainperfError

SAMPLES = 16
# The mean error that is allowed, in 255ths. A few samples must stay under the 2 that is promised where a JPEG shrinks.
_LEVELS, _LEVELS_IF_SHRUNK, _LEVELS_IN_DALI = 1.0, 1.5, 2.0


def choose_way(fetcher: Fetcher, keys: Sequence[Any]) -> Way:
    """It leaves every random generator as it was."""
    by_rows = fetcher.collates and not fetcher.leaves_work and in_memory.is_in_memory(fetcher.dataset)
    if not by_rows and not fetcher.pipelines():
        return Way(reason=f"{type(fetcher.dataset).__name__} has no torchvision transform, and is no plain table")
    states = RandomStates([fetcher.dataset])
    try:
        trial = _Trial(fetcher, list(keys)[: 2 * SAMPLES], states)
        reason = trial.rows_differ() if by_rows else None
        if by_rows and not reason:
            return Way(by_rows=True)
        return trial.best_manner() if fetcher.pipelines() else Way(reason=f"fetching by the batch gives {reason}")
    except Exception as error:
        return Way(reason=f"reading a few samples to check it raised {error!r:.100}")
    finally:
        states.restore()


def with_dali_checked(way: Way, dali: Dali) -> Way:
    """In the training process, since only that may use the GPU. What torch makes of the work has passed already."""
    for work in way.work:
        try:
            differs = difference(render(work).finish(), dali.render(feed(work)).finish(dali.device), _LEVELS_IN_DALI)
        except TrainperfError as error:
            differs = f"an error ({error})"
        if differs:
            return Way(reason=f"on real samples DALI gave {differs}")
    return replace(way, work=())


@dataclass
class _Trial:
    fetcher: Fetcher
    keys: list[Any]
    states: RandomStates
    work: list[Work] = field(default_factory=list)

    def rows_differ(self) -> str | None:
        # Two sizes, since one may happen to equal another dimension.
        for keys in (self.keys, self.keys[:-3] or self.keys):
            expected = default_collate(read_as_written(self.fetcher.dataset, keys))
            try:
                if differs := difference(expected, in_memory.batch_of(self.fetcher.dataset, keys)):
                    return differs
            except Exception as error:
                return f"{error!r:.100}"
        return None

    def best_manner(self) -> Way:
        samples, keeps_results = self._original()
        end = self.states.now()
        if differs := difference(samples, self._original()[0]):
            return Way(
                reason=f"the data set does not repeat itself under one seed ({differs}), so it cannot be checked"
            )
        manner = Manner(defers=not keeps_results, shrinks=not self.fetcher.leaves_work)
        while True:
            self.states.restore()
            fusing = Fusing(manner)
            differs = self._differs(samples, fusing)
            is_in_step = fusing.draws.settle() and self.states.now() == end
            if fusing.touches and manner.defers:
                manner = replace(manner, defers=False)
            elif not is_in_step and manner.draws_in_bulk:
                manner = replace(manner, draws_in_bulk=False)
            elif not fusing.fused:
                return Way(reason=differs or "none of its transforms is of a kind, or in a place, that can be fused")
            elif not differs:
                return self._way(fusing)
            elif manner.shrinks:
                manner = replace(manner, shrinks=False)
            elif manner.draws_in_bulk:
                manner = replace(manner, draws_in_bulk=False)
            elif manner.defers:
                manner = replace(manner, defers=False)
            else:
                return Way(reason=f"on real samples it gave {differs}")

    def _way(self, fusing: Fusing) -> Way:
        fused = tuple(position for position, step in enumerate(self.fetcher.steps()) if id(step) in fusing.fused)
        has_files = any(type(pending.source) is Jpeg for pending in fusing.pending)
        return Way(
            manner=fusing.manner, fused=fused, suits_dali=has_files and self.fetcher.collates, work=tuple(self.work)
        )

    def _original(self) -> tuple[Any, bool]:
        """The samples as written, and whether the data set holds on to what a transform returns."""
        results: list[weakref.ref[torch.Tensor]] = []

        def watched(transform: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            result = transform(*args, **kwargs)
            if isinstance(result, torch.Tensor):
                results.append(weakref.ref(result))
            return result

        self.states.restore()
        with standing_in([(slot, functools.partial(watched, slot.get())) for slot in self.fetcher.pipelines()]):
            samples = copy.deepcopy(mapped(read_as_written(self.fetcher.dataset, self.keys), torch.Tensor, torch.clone))
        if any(result() is not None for result in results):
            gc.collect()
        return samples, any(result() is not None for result in results)

    def _differs(self, samples: Any, fusing: Fusing) -> str | None:
        fetcher, levels = self.fetcher, _LEVELS_IF_SHRUNK if fusing.manner.shrinks else _LEVELS
        collates = fetcher.collates
        try:
            expected = default_collate(samples) if collates and type(samples) is list else samples
        except Exception:  # a sampler keeps samples of different sizes apart
            expected, fetcher.collates = samples, False
        try:
            got = fetcher.fused(self.keys, fusing)
            got = got.batch if type(got) is Collated else got
            if fetcher.leaves_work:
                if not any(type(leaf) is Work for leaf in leaves(got)):
                    return "no work for DALI: the data set uses what its transform returns, or the last step is unknown"
                self.work = [leaf for leaf in leaves(got) if type(leaf) is Work]
                got = mapped(got, Work, render)
            return difference(expected, mapped(got, Unfinished, Unfinished.finish), levels)
        except Exception as error:
            return f"{error!r:.100}"
        finally:
            fetcher.collates = collates
