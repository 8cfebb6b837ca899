"""Work on the next batches while the current one is in use."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from trainperf.data.structures import leaves

Item = TypeVar("Item")
Done = TypeVar("Done")


def on_threads(items: Iterable[Item], work: Callable[[Item], Done], depth: int, threads: int = 1) -> Iterator[Done]:
    """`work` on each item, in order and `depth` items ahead. The items themselves are taken on the caller's thread."""
    pool, under_way = ThreadPoolExecutor(threads), deque[Future[Done]]()
    try:
        for item in items:
            under_way.append(pool.submit(work, item))
            if len(under_way) > depth:
                yield under_way.popleft().result()
        while under_way:
            yield under_way.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def delivered(items: Iterable[Item], work: Callable[[Item], Done], device: torch.device, depth: int) -> Iterator[Done]:
    """`work` brings an item to the device. It runs ahead on a thread, and for CUDA on a stream of its own."""
    if device.type != "cuda":
        yield from on_threads(items, work, depth)
        return
    stream = torch.cuda.Stream(device)

    def on_the_stream(item: Item) -> tuple[Done, Any]:
        with torch.cuda.device(device), torch.cuda.stream(stream):
            return work(item), stream.record_event()

    for done, arrived in on_threads(items, on_the_stream, depth):
        current = torch.cuda.current_stream(device)
        current.wait_event(arrived)
        for leaf in leaves(getattr(done, "__dict__", done)):
            # Or the allocator would hand its memory to the next copy while the step still reads it.
            if isinstance(leaf, torch.Tensor) and leaf.is_cuda:
                leaf.record_stream(current)
        yield done
