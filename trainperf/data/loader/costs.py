"""For `diagnose`: what each step of a user's input pipeline costs, and which of them `transforms=fused` covers."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.data import DataLoader, default_collate

from trainperf._utils import pauses
from trainperf.data.loader import in_memory
from trainperf.data.loader.caching import why_not_cached
from trainperf.data.loader.reader import BatchReader
from trainperf.data.loader.strategy import choose_strategy
from trainperf.data.probing import probe_indices, read_samples, run_in_workers, sampled_indices, why_not_indexed
from trainperf.data.transforms.intercept import intercept_calls
from trainperf.data.transforms.parse import call_steps, steps_of
from trainperf.records.evidence import InputPipeline, InputStep

_SAMPLES = 32


def input_pipeline(loader: DataLoader[Any]) -> InputPipeline:
    if reason := why_not_indexed(loader):
        return InputPipeline(why_not_fused=reason, why_not_cached=reason)
    keys = probe_indices(loader, min(_SAMPLES, loader.batch_size or _SAMPLES))
    (pipeline,) = run_in_workers(loader, functools.partial(_measure, loader.dataset, loader.collate_fn), [keys])
    seconds_per_sample = sum(step.ms for step in pipeline.steps) / 1000
    pipeline.fill_seconds = seconds_per_sample * len(sampled_indices(loader)) / max(1, loader.num_workers)
    return pipeline


def _measure(dataset: Any, collate: Callable[[Any], Any], keys: Sequence[int]) -> InputPipeline:
    reader = BatchReader(dataset, collates=collate is default_collate)
    strategy = choose_strategy(reader, keys)  # this also warms up the page cache
    fused = {id(step) for position, step in enumerate(reader.steps()) if position in strategy.fused_steps}
    seconds: dict[tuple[str, bool], float] = defaultdict(float)
    nested = [0.0]  # for each call that is under way, the time of the calls inside it

    def timed(name: str, is_fused: bool, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nested.append(0.0)
        start = pauses.clock()
        try:
            return step(*args, **kwargs)
        finally:
            spent = pauses.clock() - start
            seconds[name, is_fused] += spent - nested.pop()
            nested[-1] += spent

    def with_timers(transform: Any) -> Callable[..., Any]:
        named = [(getattr(step, "__name__", type(step).__name__), step) for step in steps_of(transform)]
        return functools.partial(call_steps, [functools.partial(timed, n, id(s) in fused, s) for n, s in named])

    with intercept_calls([(slot, with_timers(slot.get())) for slot in reader.transforms.slots]):
        samples = timed("the rest of __getitem__", strategy.indexes_batch, read_samples, dataset, keys)
    fuses_collate = reader.collates and strategy.is_fast
    with contextlib.suppress(Exception):  # the sampler may never put these samples in one batch
        timed("collate", fuses_collate, collate, samples)
    steps = [InputStep(name=name, ms=1000 * s / len(keys), fused=is_fused) for (name, is_fused), s in seconds.items()]
    is_in_memory = in_memory.is_in_memory(dataset)
    why_not = None if is_in_memory else why_not_cached(dataset, False, keys)
    return InputPipeline(
        steps=steps,
        why_not_fused=strategy.reason or None,
        suits_dali=strategy.suits_dali,
        in_memory=is_in_memory,
        why_not_cached=why_not,
        caches_if_fused=not is_in_memory and not why_not and not why_not_cached(dataset, True, keys),
    )
