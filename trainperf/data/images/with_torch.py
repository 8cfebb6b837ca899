"""Carry out a plan with torch: uint8 until the batch is on its device."""

import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from trainperf.data.images.plan import Plan, PlannedBatch
from trainperf.data.images.sources import Arrays, Files, Source
from trainperf.data.transforms.crops import resize
from trainperf.torch_internals import shared_storage

Batch = tuple[torch.Tensor, torch.Tensor]
_SMALL = 96  # pixels on a side


@dataclass
class _Renderer(Dataset[Batch]):
    source: Source
    size: int
    training: bool
    channels_last: bool

    def __getitem__(self, job: PlannedBatch) -> Batch:
        source, size = self.source, self.size
        images = self._empty(len(job.indices))
        if isinstance(source, Arrays) and (job.boxes == job.boxes[0]).all():
            images.copy_(resize(source.crop(job.indices, job.boxes[0].tolist(), size), size))
            flipped = torch.from_numpy(job.flips)
            images[flipped] = images[flipped].flip(3)
        else:
            todo = enumerate(list(zip(*(part.tolist() for part in job), strict=True)))

            def render() -> None:
                for slot, (i, box, flip) in todo:
                    image = resize(source.crop(i, box, size if self.training else None)[None], size)
                    images[slot : slot + 1] = image.flip(3) if flip else image

            _on_threads(render, _threads_for(source, size))
        return images, torch.from_numpy(source.labels[job.indices])

    def _empty(self, count: int) -> torch.Tensor:
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        shape = torch.empty(count, 3, self.size, self.size, dtype=torch.uint8, device="meta", memory_format=layout)
        # A worker writes straight into shared memory, as torch's own collate does, to save a copy.
        storage = shared_storage if get_worker_info() else torch.UntypedStorage
        return torch.empty(0, dtype=torch.uint8).set_(storage(shape.numel()), 0, shape.shape, shape.stride())


def _threads_for(source: Source, size: int) -> int:
    """For small images that need no decoding the cost is mostly Python's, and threads would only queue for the GIL."""
    return torch.get_num_threads() if type(source) is Files or size > _SMALL else 1


def _on_threads(work: Callable[[], None], count: int) -> None:
    """Without workers, the model's cores are idle while a batch loads, and decoding and resizing release the GIL."""
    if count == 1:
        work()
        return
    pool = _pool(count, os.getpid())
    in_this_mode = torch.inference_mode(torch.is_inference_mode_enabled())(work)
    for done in [pool.submit(in_this_mode) for _ in range(count)]:
        done.result()


@functools.lru_cache(1)
def _pool(count: int, pid: int) -> ThreadPoolExecutor:
    """Threads that each compute on one core. `pid` is in the key since they do not survive a fork."""
    together = threading.Barrier(count)

    def start(_: int) -> None:
        torch.get_num_threads()  # a thread's first call resets its count
        torch.set_num_threads(1)
        together.wait()

    pool = ThreadPoolExecutor(count)
    list(pool.map(start, range(count)))
    torch.set_num_threads(count)  # the count for threads yet to start is shared
    return pool


class TorchBatches:
    def __init__(self, plan: Plan, device: torch.device, channels_last: bool, workers: int, prefetch: int) -> None:
        self.source, self.transform, self.device = plan.source, plan.transform, device
        self.loader = DataLoader(
            _Renderer(plan.source, plan.transform.size, plan.training, channels_last),
            sampler=plan,
            batch_size=None,
            num_workers=workers,
            prefetch_factor=prefetch if workers else None,
            persistent_workers=workers > 0,
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),  # or it would draw from the model's random numbers
        )

    def __iter__(self) -> Iterator[Batch]:
        batches = _copied_ahead(self.loader, self.device) if self.device.type == "cuda" else self.loader
        for images, labels in batches:
            yield self._normalise(images.to(self.device)), labels.to(self.device)

    def _normalise(self, images: torch.Tensor) -> torch.Tensor:
        batch = torch.empty_like(images, dtype=torch.float32)
        threads = _threads_for(self.source, self.transform.size) if images.is_cpu else 1
        todo = iter(list(zip(images.chunk(threads), batch.chunk(threads), strict=True)))

        def normalise() -> None:
            for part, out in todo:
                self.transform.normalise(part, out)

        # Not on torch's own threads: they would go on spinning afterwards, on the cores that decode the next batch.
        _on_threads(normalise, threads)
        return batch


def _copied_ahead(batches: Iterable[Batch], device: torch.device) -> Iterator[Batch]:
    """Copy each batch on a stream of its own while the one before it is in use."""
    stream = torch.cuda.Stream(device)

    def ready(batch: Batch, copied: torch.cuda.Event) -> Batch:
        current = torch.cuda.current_stream(device)
        current.wait_event(copied)
        for tensor in batch:
            tensor.record_stream(current)
        return batch

    waiting = None
    for images, labels in batches:
        with torch.cuda.stream(stream):
            moved = images.to(device, non_blocking=True), labels.to(device, non_blocking=True)
        arriving = moved, stream.record_event()
        if waiting:
            yield ready(*waiting)
        waiting = arriving
    if waiting:
        yield ready(*waiting)
