"""Split a step's time into phases, and run the experiments that confirm which one limits it."""

import contextlib
import functools
import itertools
import resource
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import psutil
import torch
from lightning.pytorch.callbacks import LambdaCallback

from trainperf._utils import pauses
from trainperf._utils.patch import wrap
from trainperf._utils.step import copy_batch
from trainperf.data.loader.interceptor import BatchInfo
from trainperf.errors import Unsupported
from trainperf.integrations.lightning.lightning_internals import training_loaders
from trainperf.integrations.lightning.rehearsal import Done
from trainperf.measure.clock import compilations
from trainperf.measure.flops import synchronize
from trainperf.measure.memory import container_sizes, heap_bytes
from trainperf.measure.trace import StepTrace
from trainperf.measure.waiting import queued_seconds
from trainperf.records.evidence import Evidence
from trainperf.techniques.trim_padding.masks import padding_share

PHASES = ("input", "copy", "forward", "backward", "communication", "optimizer", "overhead")
SECONDS, _MIN_STEPS, _MAX_STEPS = 1.5, 3, 400
_BLOCKS = 3
_GROWTH_STEPS = 4
_PADDING_STEPS = 16


class PhaseTimer:
    """A stopwatch for nested phases. Each moment belongs to the innermost one, so they add up to the wall time."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stack = device, ["overhead"]
        self.totals: dict[str, float] = defaultdict(float)
        self.last = pauses.clock()

    def flush(self) -> None:
        synchronize(self.device)  # a GPU's work must be charged to the phase that queued it
        now = pauses.clock()
        self.totals[self.stack[-1]] += now - self.last
        self.last = now

    def take(self) -> dict[str, float]:
        self.flush()
        totals, self.totals = self.totals, defaultdict(float)
        return totals

    def untimed(self, work: Callable[..., Any], *args: Any) -> Any:
        """For our own work, which belongs to no phase."""
        self.flush()
        result = work(*args)
        self.last = pauses.clock()
        return result

    def within(self, name: str, work: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.flush()
        self.stack.append(name)
        try:
            with torch.cuda.nvtx.range(name) if self.device.type == "cuda" else contextlib.nullcontext():
                return work(*args, **kwargs)
        finally:
            self.flush()
            self.stack.pop()


@dataclass
class StepBreakdown:
    """Takes one endless fit through the stages of measuring, a step at a time. The results go to `evidence`."""

    trainer: Any
    seconds: float = SECONDS  # for timing the step as it is. The other stages take as long again
    looks_for_leaks: bool = True
    # Called whenever a stage has added to the evidence.
    publish: Callable[[], None] = lambda: None
    evidence: Evidence = field(default_factory=Evidence)
    finished: bool = False
    repeats_batch: bool = False
    syncing: bool = True
    sources: list["_RepeatingLoader"] = field(default_factory=list)
    _paddings: list[float] = field(default_factory=list)

    def install(self, undo: contextlib.ExitStack) -> None:
        trainer, strategy = self.trainer, self.trainer.strategy
        self.phases, self.monitor = PhaseTimer(strategy.root_device), trainer.trainperf.monitor
        within, stages = self.phases.within, self._stages()
        for method, phase in (("batch_to_device", "copy"), ("training_step", "forward"), ("backward", "backward")):
            wrap(undo, strategy, method)(lambda original, *a, phase=phase, **k: within(phase, original, *a, **k))

        @wrap(undo, strategy, "optimizer_step")
        def step(original: Any, optimizer: Any, closure: Any, *args: Any, **kwargs: Any) -> Any:
            # With sync off the ranks drift apart, which does no harm: these weights are thrown away.
            with contextlib.nullcontext() if self.syncing else strategy.block_backward_sync():
                return within("optimizer", original, optimizer, lambda: within("overhead", closure), *args, **kwargs)

        @wrap(undo, self.monitor, "watch")
        def watch(original: Any, run: Any) -> None:
            original(run)
            self._take_over_loading(run.undo, run.loaders)

        def time_backward(*_: Any) -> None:  # those of all micro-batches but the last go straight to the plugin
            wrap(undo, trainer.precision_plugin, "backward")(functools.partial(within, "backward"))

        def look_at_batch(trainer: Any, module: Any, batch: Any, *_: Any) -> None:
            if self.monitor.steps < _PADDING_STEPS:
                with contextlib.suppress(Exception):  # a batch that cannot be read has no mask
                    self.phases.untimed(self._note_padding, batch)

        trainer.callbacks.append(LambdaCallback(on_fit_start=time_backward, on_train_batch_start=look_at_batch))

        def advance() -> None:
            if next(stages, Done) is Done:
                raise Done

        self.monitor.on_step.append(advance)

    def _note_padding(self, batch: Any) -> None:
        if (share := padding_share(batch)) is not None:
            self._paddings.append(share)
            self.evidence.padding_share = sum(self._paddings) / len(self._paddings)

    def _take_over_loading(self, undo: contextlib.ExitStack, loaders: Any) -> None:
        @wrap(undo, loaders, "prepare")
        def prepare(original: Any, loader: Any, stage: Any, *args: Any) -> Iterable[Any]:
            prepared = original(loader, stage, *args)
            if stage != "train":
                return prepared
            self.sources.append(_RepeatingLoader(self, prepared))
            return self.sources[-1]

        latest = loaders.batch_info

        @wrap(undo, loaders, "receive")
        def receive(original: Any, batch: Any) -> None:
            # A repeated batch does not pass the loader again, and is still to be split as it was the first time.
            nonlocal latest
            original(batch)
            if loaders.batch_info.share:
                latest = loaders.batch_info
            if self.repeats_batch and latest.share:
                loaders.batch_info = BatchInfo(batch, latest.share, self.phases.untimed(copy_batch, latest.parts))

    def _steps(self, count: int) -> Generator[None, None, dict[str, float]]:
        """Milliseconds a step in each phase, over the next `count` steps."""
        self.phases.take()
        yield from itertools.repeat(None, count)
        return {name: 1000 * seconds / count for name, seconds in self.phases.take().items()}

    def _stages(self) -> Iterator[None]:
        monitor, evidence, device = self.monitor, self.evidence, self.trainer.strategy.root_device
        yield from self._steps(2)  # to the end of the monitor's probe
        step_ms = sum((yield from self._steps(1)).values())
        step_ms = max(monitor.run.world.gather(step_ms))
        drain = monitor.run.loaders.train.prefetched_batches if step_ms < 200 else 0
        step_ms = max(monitor.run.world.gather(sum((yield from self._steps(drain + 1)).values())))
        count = min(_MAX_STEPS, max(_MIN_STEPS, round(1000 * self.seconds / step_ms)))
        per_block = -(-count // _BLOCKS)

        compiled, faults, samples = compilations(), _faults(), monitor.samples
        blocks, resident = [], [heap_bytes()]
        for _ in range(_BLOCKS):
            blocks.append((yield from self._steps(per_block)))
            resident.append(heap_bytes())
        steps = _BLOCKS * per_block
        evidence.phases = {name: sum(block.get(name, 0) for block in blocks) / _BLOCKS for name in PHASES}
        evidence.samples_per_step = (monitor.samples - samples) / steps
        evidence.page_faults = (_faults() - faults) / steps
        evidence.recompiles = compilations() - compiled
        evidence.host_growth = min(b - a for a, b in itertools.pairwise(resident)) / per_block
        evidence.steps = steps
        # Estimates, until the experiments below replace them.
        evidence.loader_ms, evidence.loader_cpu = evidence.phases["input"], 1.0
        evidence.replayed_ms = sum(evidence.phases.values()) - evidence.loader_ms
        self.publish()

        self.repeats_batch = True
        yield from self._steps(2)  # Lightning has fetched one batch ahead, and the workers are filling their queues
        evidence.replayed_ms = sum((yield from self._steps(max(2, count // 2))).values())
        if self.trainer.world_size > 1:
            self.syncing = False
            yield from self._steps(1)
            evidence.unsynced_ms = sum((yield from self._steps(max(2, count // 2))).values())
            self.syncing = True
            yield from self._steps(1)
        evidence.loader_ms, evidence.loader_cpu = self._loader_alone(max(2, count // 2))
        self.publish()
        if self.looks_for_leaks:
            yield from self._growth(device)
        if self.trainer.world_size > 1:
            monitor.total_steps = monitor.steps + 1  # on GPUs, it traces the exchanges of the last step
            yield
        self.finished = True

    def _growth(self, device: torch.device) -> Iterator[None]:
        trace, held, before = (
            StepTrace(device),
            [],
            container_sizes(self.trainer.lightning_module, self.trainer.callbacks),
        )
        for _ in range(_GROWTH_STEPS):
            yield
            trace.mark("step")
            held.append(torch.cuda.memory_allocated(device) if device.type == "cuda" else 0)
        trace.stop()
        held = [size for _, size in trace.allocations()[1]] if device.type == "cpu" else held
        self.evidence.tensor_growth = min(b - a for a, b in itertools.pairwise(held))
        after = container_sizes(self.trainer.lightning_module, self.trainer.callbacks)
        self.evidence.growing = [name for name, size in after.items() if size >= before.get(name, 0) + _GROWTH_STEPS]

    def _loader_alone(self, count: int) -> tuple[float, float]:
        """Milliseconds for one step's batches, and the share of that in which a loading process was computing."""
        rank, accumulated = psutil.Process(), self.trainer.accumulate_grad_batches

        def cpu_seconds() -> float:
            # On a busy machine a process also queues for a core, which is no wait that more workers could hide.
            return sum(sum(each.cpu_times()[:2]) + queued_seconds(each.pid) for each in (rank, *rank.children()))

        # A project that reloads its loaders has left earlier ones in the list.
        in_use = self.sources[-len(training_loaders(self.trainer)) :]
        batches = zip(*(source.batches for source in in_use), strict=True)
        for _ in range(self.monitor.run.loaders.train.prefetched_batches * accumulated):
            next(batches)
        start, used = pauses.clock(), cpu_seconds()
        for _ in range(count * accumulated):
            next(batches)
        seconds = pauses.clock() - start
        loading_processes = self.trainer.trainperf.ledger.applied.workers or 1
        return 1000 * seconds / count, (cpu_seconds() - used) / seconds / loading_processes


class _RepeatingLoader:
    """Stands in for a training loader, and gives its next batch, or the same one again and again.

    It never runs out, so Lightning ends each epoch by its length, and experiments can read from it in between.
    """

    def __init__(self, breakdown: StepBreakdown, loader: Any) -> None:
        self._breakdown, self._loader = breakdown, loader
        self.batches = self._epochs()
        self._replayed: Any = None

    def _epochs(self) -> Iterator[Any]:
        while True:
            empty = True
            for batch in self._loader:
                empty = False
                yield batch
            if empty:
                raise Unsupported("The training loader gives no batch, or cannot be read a second time.")

    def __iter__(self) -> Iterator[Any]:
        phases = self._breakdown.phases
        while True:
            if not self._breakdown.repeats_batch:
                yield phases.within("input", next, self.batches)
                continue
            if self._replayed is None:
                self._replayed = next(self.batches)
            yield phases.untimed(copy_batch, self._replayed)  # a step may change its batch, as graph networks do

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        """Hooks read `trainer.train_dataloader.dataset` and the like."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)


def _faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
