"""What each operation of a user's data set costs as it is written, and what `transforms=fused` makes of it."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, default_collate

from trainperf._utils import pauses
from trainperf.data.loader import in_memory
from trainperf.data.loader.choosing import choose_way
from trainperf.data.loader.cutting import in_turn
from trainperf.data.loader.dataset_cache import read_as_written
from trainperf.data.loader.fetching import Fetcher
from trainperf.data.loader.run_in_workers import apart, keys_in_use, spread
from trainperf.data.loader.slots import standing_in, transform_slots
from trainperf.data.transforms.recognise import name_of, steps_of
from trainperf.records.evidence import InputPipeline, InputStep

_SAMPLES = 32
_READING, _COLLATING = "the rest of __getitem__", "collate"


def input_pipeline(loader: DataLoader[Any]) -> InputPipeline:
    if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
        return InputPipeline(why_not_fused="the data set is a stream, or makes its batches itself")
    in_use = keys_in_use(loader)
    keys = spread(loader.dataset, in_use, min(_SAMPLES, loader.batch_size or _SAMPLES))
    (pipeline,) = apart(loader, functools.partial(_measured, loader.dataset, loader.collate_fn), [keys])
    pipeline.fill_seconds = sum(step.ms for step in pipeline.steps) / 1000 * len(in_use) / max(1, loader.num_workers)
    return pipeline


def _measured(dataset: Any, collate: Callable[[Any], Any], keys: Sequence[int]) -> InputPipeline:
    fetcher = Fetcher(dataset, collates=collate is default_collate)
    way = choose_way(fetcher, keys)  # which also warms the files up
    fused = {id(step) for position, step in enumerate(fetcher.steps()) if position in way.fused}
    seconds: Counter[tuple[str, bool]] = Counter()
    inner = [0.0]  # for each call that is under way, the time of the calls within it

    def timed(name: str, is_fused: bool, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        inner.append(0.0)
        start = pauses.clock()
        try:
            return step(*args, **kwargs)
        finally:
            spent = pauses.clock() - start
            seconds[name, is_fused] += spent - inner.pop()  # type: ignore[assignment]
            inner[-1] += spent

    def timing(transform: Any) -> Callable[..., Any]:
        steps = [functools.partial(timed, name_of(step), id(step) in fused, step) for step in steps_of(transform)]
        return functools.partial(in_turn, steps)

    with standing_in([(slot, timing(slot.get())) for slot in transform_slots(dataset)]):
        samples = timed(_READING, way.by_rows, read_as_written, dataset, keys)
    with contextlib.suppress(Exception):  # a sampler may keep these samples apart
        timed(
            _COLLATING, fetcher.collates and (way.by_rows or bool(way.manner and way.manner.defers)), collate, samples
        )
    steps = [InputStep(name=name, ms=1000 * s / len(keys), fused=fuses) for (name, fuses), s in seconds.items()]
    return InputPipeline(
        steps=steps,
        why_not_fused=way.reason or None,
        suits_dali=way.suits_dali,
        in_memory=in_memory.is_in_memory(dataset),
    )
