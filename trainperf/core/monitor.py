"""Measure the speed, memory and loss of a run from the inside."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from trainperf._utils.step import Step
from trainperf.data.batching import Share
from trainperf.data.image_folder.image_loader import ImageLoader
from trainperf.data.loader.rebuild import shards_itself
from trainperf.errors import OverBudget
from trainperf.measure import clock
from trainperf.measure.batches import count_samples, count_tokens
from trainperf.measure.clock import StepClock, compilations
from trainperf.measure.memory import MB, device_peak, host_bytes
from trainperf.measure.memory_probe import MemoryProbe
from trainperf.measure.trace import StepTrace
from trainperf.records import metrics
from trainperf.records.notes import NoteKind
from trainperf.techniques.order import record_what_ran

if TYPE_CHECKING:
    from trainperf.core.run import Run

# By the third step the optimizer's state and DDP's buckets are in place.
_PROBE_STEP = 2


@dataclass(eq=False)
class Monitor:
    """It may follow several runs in turn. A step here is an optimizer step, of one or more batches."""

    memory_budget: int | None = None
    probes: bool = True  # whether to measure memory, which slows the step that is probed
    # Called after each step, before any validation.
    on_step: list[Callable[[], None]] = field(default_factory=list)
    # Called with each training batch, and the step that can replay it.
    on_batch: list[Callable[[Step, Any], None]] = field(default_factory=list)
    # Processes whose memory belongs to this run although they are not its children.
    other_pids: list[int] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    samples: int = 0
    earlier_seconds: float = 0.0  # of the training before the checkpoint that this one resumed
    steps: int = 0
    total_steps: float = math.inf
    validated: float = 0.0  # this rank's part of the samples in the latest validation
    loss: float | None = None

    def __post_init__(self) -> None:
        self.clock = StepClock(torch.device("cpu"))
        self._probe: MemoryProbe | None = None
        self._communication: StepTrace | None = None
        self.in_batch = self._scans_host = self.is_step_excluded = False

    def __getstate__(self) -> dict[str, Any]:
        """A spawned rank, or a copy of the trainer, starts a run of its own."""
        return {key: value for key, value in vars(self).items() if key != "run"}

    @property
    def seconds(self) -> float:
        """Time spent training, warm-up included and validation not."""
        self.clock.settle()
        return self.earlier_seconds + self.clock.steady.seconds + self.clock.warmup.seconds

    @property
    def is_tracing(self) -> bool:
        """Whether the current step is one that is profiled. It is the same on all ranks."""
        return self.probes and self.in_batch and self.steps in (self._probe_step, self.total_steps - 1)

    def exclude_step(self) -> None:
        """The current step does more than train, so it is counted with the warm-up."""
        self.is_step_excluded = True

    def watch(self, run: Run) -> None:
        self.run = run
        run.undo.callback(self._stop_tracing)  # a run may be stopped within the probed step

    def train_start(self, steps: float = math.inf) -> None:
        self.clock = StepClock(self.run.device)
        self.metrics, self.steps, self._in_step = {}, 0, False
        self._losses: list[torch.Tensor] = []
        self._step_losses: list[torch.Tensor] = []
        self._tokens: Any = 0
        self._token_samples = 0
        self.expect(steps)

    def expect(self, steps: float) -> None:
        """Fit the memory probe and the warm-up to a run of this many steps."""
        self.total_steps = steps
        self._probe_step = min(_PROBE_STEP, max(0, steps - 2))
        # Workers fill their queues during the slow first steps, and the steps that drain them look too fast.
        drained = min(_PROBE_STEP + 1 + self.run.loaders.train.prefetched_batches, steps / 4)
        self.warmup_steps = max(self._probe_step + 1, int(drained))
        self._compilations = compilations()

    def batch_start(self, batch: Any, share: Share) -> None:
        self.in_batch, self.samples = True, self.samples + share.total
        with self.measuring("The number of tokens"):
            self._tokens = self._tokens + count_tokens(batch)
            self._token_samples += share.samples
        if self.probes and not self._in_step:
            self._start_tracing(batch)
        self._in_step = True
        self.before_forward()

    def drop_batch(self) -> None:
        """The batch that has started turns out to be no training batch."""
        self.in_batch, self.samples = False, self.samples - self.run.share.total

    def before_forward(self) -> None:
        self._mark("forward")

    def before_backward(self) -> None:
        self._mark("loss")
        if self._scans_host:
            self._scans_host = False
            self._measure_host_memory()

    def record_loss(self, loss: torch.Tensor) -> None:
        self._step_losses.append(loss)

    def batch_end(self) -> None:
        if not self.in_batch:
            return
        adapter, samples, self.in_batch = self.run.adapter, self.run.share.total, False
        if adapter.is_accumulating:
            self.clock.batch_done(samples, ends_step=False, steady=False)
            return
        compiled, self._compilations = compilations() != self._compilations, compilations()
        is_steady = self.steps >= self.warmup_steps and not (compiled or self._communication or self.is_step_excluded)
        self.is_step_excluded = False
        self.clock.batch_done(samples, ends_step=True, steady=is_steady)
        self.steps += 1
        if not adapter.skipped_step:
            self._losses += self._step_losses
        self._step_losses, self._in_step = [], False
        if self.probes and self.steps == self._probe_step + 1:
            self._finish_probe()
            self.clock.resume()
        if trace := self._communication:
            with self.measuring("Communication"):
                self._communication = None
                trace.stop()
                self.metrics[metrics.COMM_WAIT] = trace.communication_share()
        if (interval := adapter.log_interval) and self.steps % interval == 0:
            self.log(self.running_metrics())
        # In epochs 1, 2, 4, 8 and so on, since it is slow.
        if self.probes and adapter.is_last_batch and (adapter.epoch + 1).bit_count() == 1:
            self._measure_host_memory()
        for listener in self.on_step:
            listener()

    def count_validation_batch(self, batch: Any, loader: Any, index: int) -> None:
        # An ImageLoader may put one more sample in a batch than its batch_size says.
        count = count_samples(batch) if isinstance(loader, ImageLoader) else count_samples(batch, loader, index)
        self.validated += count / (self.run.world.tensor_parallel if shards_itself(loader) else self.run.world.size)

    def validation_end(self) -> None:
        self.log({metrics.VAL_SAMPLES: round(sum(self.run.world.gather(self.validated)))})

    def train_end(self) -> None:
        self._measure_host_memory()
        figures = self.running_metrics() | self.worst_rank() | {metrics.WARMUP_S: self.clock.warmup.seconds}
        if self.run.ledger.applied.cache != "none":
            figures[metrics.CACHE_FILL_S] = self.run.loaders.cache_fill_seconds
        self.log(figures)
        self._check_budget(figures.get(metrics.PEAK_MB, 0))

    def running_metrics(self) -> dict[str, float]:
        """The steady speed so far, and the mean loss since the last call. Every rank must call this."""
        self.clock.settle()
        figures = self.clock.steady.speed()
        if metrics.SAMPLES_PER_S in figures and self._token_samples and float(self._tokens):
            figures[metrics.TOKENS_PER_S] = figures[metrics.SAMPLES_PER_S] * float(self._tokens) / self._token_samples
        mean_loss = float(torch.stack(self._losses).mean()) if self._losses else None
        self._losses = []
        if losses := [loss for loss in self.run.world.gather(mean_loss) if loss is not None]:
            self.loss = figures[metrics.TRAIN_LOSS] = sum(losses) / len(losses)
        return figures | self.run.adapter.loss_scaling_metrics()

    def worst_rank(self) -> dict[str, float]:
        """Memory and communication over all ranks. Every rank must call this."""
        prefixes, device = (metrics.MEMORY, metrics.COMM_WAIT), self.run.device
        here = {key: value for key, value in self.metrics.items() if key.startswith(prefixes)}
        if device.type == "cuda":
            free, total = torch.cuda.mem_get_info(device)
            here[metrics.PEAK_MB] = device_peak(device) / MB
            here[metrics.RESERVED_MB] = torch.cuda.max_memory_reserved(device) / MB
            here[metrics.DEVICE_MB] = (total - free) / MB  # DALI's pool and the CUDA context are outside torch's count
        ranks = self.run.world.gather(here)
        worst = {key: max(rank.get(key, 0) for rank in ranks) for key in here}
        if metrics.HOST_MB in here:
            worst[metrics.HOST_MB] = sum(rank.get(metrics.HOST_MB, 0) for rank in ranks)
        if all(metrics.COMM_WAIT in rank for rank in ranks):
            waits = [rank[metrics.COMM_WAIT] for rank in ranks]
            # The others wait for the slowest rank, so it waits least.
            worst |= {metrics.COMM_WAIT: sum(waits) / len(waits), metrics.SLOWEST_RANK: waits.index(min(waits))}
        return worst

    @contextlib.contextmanager
    def measuring(self, what: str) -> Iterator[None]:
        """An error within this costs a figure, and never the training. So no collective may run within it."""
        try:
            yield
        except Exception as error:
            if what == "Memory":
                self._stop_tracing()
            self.run.ledger.note(NoteKind.NOT_MEASURED, f"{what} could not be measured: {type(error).__name__}.")

    def _start_tracing(self, batch: Any) -> None:
        run = self.run
        # Reading the host's memory is slow, and differs by rank, so it stays out of the traced step where it can.
        self._scans_host = self.steps == max(0, self._probe_step - 1)
        is_probed = self.steps == self._probe_step
        # A GPU's collectives show only in a trace of its kernels, which may slow all steps after it.
        is_last = run.world.size > 1 and self.steps == self.total_steps - 1 and clock.has_queue(run.device)
        if is_probed and StepTrace.available():
            with self.measuring("Memory"):
                self._probe = MemoryProbe(run.model, run.optimizers, batch, run.device, run.adapter.wrapped_model)
        elif is_last and StepTrace.available():
            with self.measuring("Communication"):
                self._communication = StepTrace(run.device, kernels=True)
        if (is_probed or is_last) and run.world.size > 1:
            run.adapter.barrier()  # a rank whose profiler was slow to start would keep the others waiting
        if self._communication:
            self._communication.mark("forward")

    def _mark(self, moment: str) -> None:
        if self._probe:
            with self.measuring("Memory"):
                self._probe.mark(moment)

    def _stop_tracing(self) -> None:
        trace = self._probe.trace if self._probe else self._communication
        self._probe = self._communication = None
        if trace:
            with contextlib.suppress(Exception):
                trace.stop()

    def _finish_probe(self) -> None:
        run = self.run
        if probe := self._probe:
            with self.measuring("Memory"):
                self.metrics |= probe.finish()
                self._probe = None
                if run.world.size > 1 and not clock.has_queue(run.device):
                    self.metrics[metrics.COMM_WAIT] = probe.trace.communication_share()
                record_what_ran(run.ledger, probe.trace, run.model)
        if self.memory_budget:
            self._check_budget(max(run.world.gather(self.metrics.get(metrics.PEAK_MB, 0))))

    def _check_budget(self, peak_mb: float) -> None:
        if self.memory_budget and peak_mb * MB > self.memory_budget:
            raise OverBudget(
                f"Training needs {peak_mb:,.0f} MiB, over the memory_budget of {self.memory_budget / MB:,.0f} MiB. "
                "Try micro_batch_size=auto or checkpointing=full."
            )

    def _measure_host_memory(self) -> None:
        with self.measuring("Host memory"):
            used = host_bytes(also=self.other_pids, skip=self.run.adapter.child_ranks()) / MB  # ranks count themselves
            self.metrics[metrics.HOST_MB] = max(used, self.metrics.get(metrics.HOST_MB, 0))

    def log(self, figures: dict[str, float]) -> None:
        self.metrics |= figures
        self.run.adapter.log_metrics(figures)
