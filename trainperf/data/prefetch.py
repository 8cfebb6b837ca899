"""Prepare the next batches in the background while the current one is in use."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from trainperf._utils.tree import tensors_in

Item = TypeVar("Item")
Out = TypeVar("Out")


def prefetch(function: Callable[[Item], Out], items: Iterable[Item], depth: int, threads: int = 1) -> Iterator[Out]:
    """As `map`, but on threads and `depth` items ahead. `items` is iterated on the caller's thread."""
    pool, pending = ThreadPoolExecutor(threads), deque[Future[Out]]()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def prefetch_to_device(
    transfer: Callable[[Item], Out], items: Iterable[Item], device: torch.device, depth: int
) -> Iterator[Out]:
    """As `prefetch`, for a function that moves an item to `device`. On CUDA it runs on a side stream."""
    if device.type != "cuda":
        yield from prefetch(transfer, items, depth)
        return
    side_stream = torch.cuda.Stream(device)

    def on_side_stream(item: Item) -> tuple[Out, Any]:
        with torch.cuda.device(device), torch.cuda.stream(side_stream):
            return transfer(item), side_stream.record_event()

    for batch, copied in prefetch(on_side_stream, items, depth):
        stream = torch.cuda.current_stream(device)
        stream.wait_event(copied)
        for tensor in tensors_in(batch):
            if tensor.is_cuda:  # or the allocator would give its memory to the next copy while the step reads it
                tensor.record_stream(stream)
        yield batch
