"""A thread pool for the images of one batch. Without workers, the model's cores are idle while a batch loads."""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

import torch

Item = TypeVar("Item")


def parallel_for(function: Callable[[Item], object], items: Sequence[Item], threads: int) -> None:
    """`function` should release the GIL for most of its time, as decoding and resizing do."""
    waiting = iter(list(items))

    def drain() -> None:
        for item in waiting:
            function(item)

    if threads == 1 or len(items) == 1:
        drain()
        return
    pool = _pool(threads, os.getpid())
    in_this_mode = torch.inference_mode(torch.is_inference_mode_enabled())
    started = [pool.submit(in_this_mode(drain)) for _ in range(threads)]
    wait(started)
    for future in started:
        future.result()


@functools.lru_cache(2)
def _pool(count: int, pid: int) -> ThreadPoolExecutor:
    """Threads that each compute on one core. `pid` is in the key since threads do not survive a fork."""
    barrier, before = threading.Barrier(count), torch.get_num_threads()

    def start(_: int) -> None:
        torch.get_num_threads()  # a thread's first call resets its count
        torch.set_num_threads(1)
        barrier.wait()

    pool = ThreadPoolExecutor(count)
    list(pool.map(start, range(count)))
    torch.set_num_threads(before)  # the count for threads yet to start is shared
    return pool
