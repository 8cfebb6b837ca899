"""Carry out a plan with DALI.

DALI's own reader would choose other files, shuffle within a small buffer and pad the last batch, so the pipeline is
fed from the plan instead.
"""

import contextlib
import functools
import gc
import io
import os
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image

from trainperf.data.images.decode import Kind, decode
from trainperf.data.images.plan import Plan, PlannedBatch
from trainperf.data.images.sources import Files
from trainperf.data.images.with_torch import Batch
from trainperf.errors import TrainperfError, Unsupported


def require_dali() -> None:
    try:
        import nvidia.dali  # noqa: F401
    except ImportError:
        raise Unsupported("loader=dali needs DALI (Linux only). Install trainperf's `dali` extra.") from None


class _Feed:
    """DALI's source. It runs ahead of the outputs, so it remembers the jobs that are under way."""

    def __init__(self, plan: Plan) -> None:
        self.source = plan.source
        self.size = plan.transform.size if plan.training else None
        self.jobs: Iterator[PlannedBatch] = iter(())
        self.under_way: deque[PlannedBatch] = deque()

    def __iter__(self) -> "_Feed":
        return self

    def __next__(self) -> tuple[Any, ...]:
        job = next(self.jobs)
        self.under_way.append(job)
        flips = job.flips.astype(np.int32)
        if type(self.source) is Files:
            images = [self._encoded(self.source, i) for i in job.indices.tolist()]
            return images, flips, job.boxes[:, :2].copy(), job.boxes[:, 2:].copy()
        pairs = zip(job.indices.tolist(), job.boxes.tolist(), strict=True)
        return [np.ascontiguousarray(self.source.crop(i, box, self.size)) for i, box in pairs], flips

    @staticmethod
    def _encoded(files: Files, i: int) -> np.ndarray:
        path, kind = files.index.path(i), files.index.kinds[i]
        if kind != Kind.OTHER:
            return np.fromfile(path, np.uint8)
        # DALI would fail on it or give other colours; BMP carries Pillow's pixels at no cost.
        buffer = io.BytesIO()
        Image.fromarray(decode(path, kind)).save(buffer, "BMP")
        return np.frombuffer(buffer.getbuffer(), np.uint8)


def define_pipeline(plan: Plan, feed: _Feed, gpu: bool, channels_last: bool, **options: Any) -> Any:
    from nvidia.dali import fn, pipeline_def, types

    transform, encoded = plan.transform, type(plan.source) is Files

    @pipeline_def
    def graph() -> Any:
        layouts = ["", "", "", ""] if encoded else ["HWC", ""]
        images, flips, *box = fn.external_source(feed, num_outputs=len(layouts), cycle="raise", layout=layouts)
        if encoded:
            images = fn.decoders.image_slice(
                images, *box, axis_names="HW", device="mixed" if gpu else "cpu", jpeg_fancy_upsampling=True
            )
        elif gpu:
            images = images.gpu()
        images = fn.resize(images, size=[transform.size] * 2, interp_type=types.INTERP_LINEAR, antialias=True)
        return fn.crop_mirror_normalize(
            images,
            mirror=flips,
            mean=[255 * mean for mean in transform.mean],
            std=[255 * std for std in transform.std],
            output_layout="HWC" if channels_last else "CHW",
            dtype=types.FLOAT,
        )

    # Validation on several ranks may put one more sample in a batch.
    return graph(batch_size=plan.split.micro + 1, exec_dynamic=True, **options)


@functools.cache
def _guard_forks() -> None:
    """A forked loader worker has none of a pipeline's threads, and crashes if it collects one as garbage."""
    os.register_at_fork(after_in_child=gc.freeze)


class DaliBatches:
    def __init__(self, plan: Plan, device: torch.device, channels_last: bool, workers: int, prefetch: int) -> None:
        self.plan, self.device, self.channels_last = plan, device, channels_last
        self.feed = _Feed(plan)
        _guard_forks()
        gpu = device.type == "cuda"
        self.pipeline = define_pipeline(
            plan,
            self.feed,
            gpu,
            channels_last,
            num_threads=workers,
            prefetch_queue_depth=prefetch,
            device_id=(device.index or 0) if gpu else None,
        )
        self.pipeline.build()
        self.started = False

    def __iter__(self) -> Iterator[Batch]:
        if self.started:
            self._finish_epoch()
        self.started = True
        self.feed.jobs = iter(self.plan)
        for _ in range(len(self.plan)):
            images = torch.from_dlpack(self._run().as_tensor())
            labels = torch.from_numpy(self.plan.source.labels[self.feed.under_way.popleft().indices])
            if self.device.type == "cuda":
                labels = labels.pin_memory()
            images = images.permute(0, 3, 1, 2) if self.channels_last else images
            yield images.to(self.device), labels.to(self.device, non_blocking=True)

    def _run(self) -> Any:
        try:
            if self.device.type == "cuda":
                return self.pipeline.run(torch.cuda.current_stream(self.device).cuda_stream)[0]
            return self.pipeline.run()[0]
        except RuntimeError as error:
            if type(source := self.plan.source) is Files:  # DALI does not know the file's name
                for i in (i for job in self.feed.under_way for i in job.indices.tolist()):
                    decode(source.index.path(i), source.index.kinds[i])
            raise TrainperfError(f"DALI failed: {' '.join(str(error).split())[:400]} Try loader=torch.") from error

    def _finish_epoch(self) -> None:
        """DALI cannot reset within an epoch, so the epoch is ended early and its queue is emptied."""
        self.feed.jobs = iter(())
        with contextlib.suppress(StopIteration):
            while True:
                self._run()
        self.feed.under_way.clear()
        self.pipeline.reset()
