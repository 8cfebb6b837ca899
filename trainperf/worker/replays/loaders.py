"""Time a run's loaders under other settings, apart from its model."""

import contextlib
import math
import time
from dataclasses import astuple, dataclass
from typing import Any

import torch

from trainperf._utils import pauses
from trainperf._utils.optional import psutil
from trainperf._utils.rng import preserve_rng
from trainperf._utils.tree import tensors_in
from trainperf.core.run import Run
from trainperf.data.loader.manager import LoaderManager
from trainperf.errors import Unsupported
from trainperf.measure.flops import synchronize
from trainperf.measure.memory import MB, host_bytes
from trainperf.measure.waiting import queued_seconds
from trainperf.records.applied import Ledger
from trainperf.records.replays import NO_LOADER, LoaderTiming, Loading, ReplayRequest


def time_loaders(run: Run, ledger: Ledger, request: ReplayRequest) -> LoaderTiming:
    """Under the settings that `ledger` asks for. It records what came of them."""
    originals = run.loaders.originals
    if not originals.get("train"):
        raise Unsupported(NO_LOADER)
    host = host_bytes() if request.inspects else 0
    with contextlib.ExitStack() as undo, preserve_rng(run.device):
        manager, timing = LoaderManager(ledger, undo, run.adapter.loader_context()), LoaderTiming()

        def timed(stage: str, seconds: float) -> list[Loading]:
            loadings = []
            for loader in [manager.prepare(original, stage) for original in originals[stage]]:
                undo.enter_context(passes := contextlib.ExitStack())
                loadings.append(_time_loader(loader, run.device, seconds, passes))
                if request.inspects:
                    timing.host_mb = max(timing.host_mb, (host_bytes() - host) / MB)
                passes.close()
            return loadings

        timing.train = _together(timed("train", request.seconds))
        if request.validation and originals.get("validate"):
            timing.validation = _together(loadings := timed("validate", request.seconds / 2), divisor=len(loadings))
        timing.setup_seconds = manager.cache_fill_seconds
    return timing


@dataclass
class _Moment:
    wall: float
    cpu: float
    receive: float

    @classmethod
    def now(cls) -> "_Moment":
        # On a busy machine a process also queues for a core, which is no wait that more workers could hide.
        cpu = time.process_time() + queued_seconds("thread-self")
        for worker in psutil.Process().children():
            with contextlib.suppress(psutil.Error):
                cpu += sum(worker.cpu_times()[:2]) + queued_seconds(worker.pid)
        return cls(pauses.clock(), cpu, time.thread_time())


def _time_loader(loader: Any, device: torch.device, seconds: float, undo: contextlib.ExitStack) -> Loading:
    """Its workers live until `undo` closes."""
    workers = getattr(loader, "num_workers", 0)
    burst = max(1, workers)  # workers deliver together, so only a multiple of their number has a true mean
    copying = 0.0

    def take(batches: Any) -> bool:
        nonlocal copying
        if (batch := next(batches, _Moment)) is _Moment:
            return False
        began = pauses.clock()
        for tensor in tensors_in(batch) if device.type != "cpu" else ():
            tensor.to(device, non_blocking=True)
        copying += pauses.clock() - began
        return True

    if not take(iter(loader)):  # the first pass also probes the dataset, and starts workers that persist
        raise Unsupported("the training loader gives no batch, or cannot be read a second time")
    began, busy = pauses.clock(), time.thread_time()
    undo.callback((current := [iter(loader)]).clear)
    if getattr(loader, "persistent_workers", False):
        # That has waited for what they were still prefetching, of which a real epoch leaves nothing.
        began = pauses.clock() - (time.thread_time() - busy)
    take(current[0])
    first = pauses.clock() - began
    count = sum(take(current[0]) for _ in range(burst - 1))
    first_burst, start, copying, timed = pauses.clock() - began, _Moment.now(), 0.0, 0
    while (not timed or timed % burst or pauses.clock() - start.wall < seconds) and take(current[0]):
        timed += 1
    synchronize(device)
    last, end = pauses.clock(), _Moment.now()
    if timed < burst:  # the epoch is too short to have a steady pace
        wall = first_burst / (count + 1)
        return Loading(wall=wall, cpu=wall * burst, receive=0 if workers else wall, workers=workers)
    wall, cpu, receive = (
        (last - start.wall) / timed,
        (end.cpu - start.cpu) / timed,
        (end.receive - start.receive) / timed,
    )
    receive = min(receive, wall) if workers else wall
    start_seconds = first if workers else max(0, first - wall)
    return Loading(wall=wall, cpu=cpu, receive=receive, copy=copying / timed, start=start_seconds, workers=workers)


def _together(loadings: list[Loading], divisor: int = 1) -> Loading:
    """A training step takes a batch from each loader. A validation batch comes from one of them."""
    wall, cpu, receive, copy, start, workers = map(math.fsum, zip(*map(astuple, loadings), strict=True))
    if all(each.workers for each in loadings) and divisor == 1:
        wall = max(each.wall for each in loadings)
    batch = {"wall": wall, "cpu": cpu, "receive": receive, "copy": copy}
    return Loading(**{name: seconds / divisor for name, seconds in batch.items()}, start=start, workers=int(workers))
