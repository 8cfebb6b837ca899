"""Measure a fit from the inside, and log the figures under the usual names."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch.utilities import rank_zero_warn

from trainperf._utils.patch import wrap
from trainperf.data.image_folder.image_loader import ImageLoader
from trainperf.data.loader.rebuild import shards_itself
from trainperf.data.shares import Share
from trainperf.errors import OverBudget
from trainperf.integrations.lightning import lightning_internals as internals
from trainperf.integrations.lightning.amp import Mixed, skipped_last_step
from trainperf.integrations.lightning.checkpoints import ENTRY, VERSION
from trainperf.integrations.lightning.loaders import Loaders
from trainperf.integrations.lightning.probe import Probe, note_what_ran
from trainperf.measure import clock
from trainperf.measure.batches import count_samples, count_tokens
from trainperf.measure.clock import StepClock, compilations
from trainperf.measure.memory import MB, device_peak, host_bytes
from trainperf.measure.trace import StepTrace
from trainperf.records import metrics
from trainperf.records.notes import NoteKind

# By the third step the optimizer's state and DDP's buckets are in place.
_PROBE_STEP = 2


def batch_loss(trainer: Any, outputs: Any) -> torch.Tensor | None:
    """From what `on_train_batch_end` is given. Lightning has divided it by the number of batches in a step."""
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else None
    if not torch.is_tensor(loss) or loss.numel() != 1:
        return None
    return loss.detach().reshape(()).float() * trainer.accumulate_grad_batches


@dataclass(eq=False)
class Monitor(Callback):
    """Lightning calls a callback's hooks by name, so this one serves a Trainer of either import."""

    memory_budget: int | None = None
    # Called after each training step, before any validation.
    on_step: list[Callable[[], None]] = field(default_factory=list)
    # Processes whose memory belongs to this run although they are not its children.
    helpers: list[int] = field(default_factory=list)
    probes: bool = True
    metrics: dict[str, float] = field(default_factory=dict)
    samples: int = 0
    earlier_seconds: float = 0.0
    steps: int = 0
    total_steps: float = math.inf
    share: Share = Share(0, 0)  # noqa: RUF009  # of the training batch that is in use
    validated: float = 0.0  # this rank's part of the samples in the latest validation
    loss: float | None = None

    def __post_init__(self) -> None:
        self.clock = StepClock(torch.device("cpu"))
        self._probe: Probe | None = None
        self._exchanges: StepTrace | None = None
        self._in_batch = False
        self._scans_host = False

    def __getstate__(self) -> dict[str, Any]:
        """A spawned rank, or a copy of the trainer, starts a run of its own."""
        return {key: value for key, value in vars(self).items() if key not in ("loaders", "trainer", "ledger")}

    @property
    def seconds(self) -> float:
        """Time spent training, warm-up included and validation not."""
        self.clock.settle()
        return self.earlier_seconds + self.clock.steady.seconds + self.clock.warmup.seconds

    @property
    def warmed_up(self) -> bool:
        return self.steps >= self._warmup_steps

    def watch(self, undo: ExitStack, loaders: Loaders) -> None:
        """Follow one run. These are the moments for which Lightning has no hook."""
        self.loaders, self.trainer, self.ledger = loaders, loaders.trainer, loaders.ledger
        loop = self.trainer.fit_loop.epoch_loop
        undo.callback(self._drop_probe)  # a fit may be stopped within the probed step

        @wrap(undo, loop, "on_run_start")
        def start_epoch(original: Any, fetcher: Any) -> None:
            self.clock.resume()  # restarting the loader is part of training
            original(fetcher)

        @wrap(undo, loop, "on_advance_end")
        def end_batch(original: Any, fetcher: Any) -> None:
            self._batch_finished()
            original(fetcher)

        @wrap(undo, loop.val_loop, "run")
        def validate(original: Any) -> Any:
            results = original()
            self.clock.resume()
            return results

    def mark(self, moment: str) -> None:
        """`forward` comes before a forward pass, and `loss` before its backward pass."""
        if self._probe:
            with self._measuring("Memory"):
                self._probe.mark(moment)
        if moment == "loss" and self._scans_host:
            self._scans_host = False
            self._note_host_memory()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self.clock = StepClock(trainer.strategy.root_device)
        self.metrics, self.steps, self._in_step = {}, 0, False
        self._losses: list[torch.Tensor] = []
        self._step_losses: list[torch.Tensor] = []
        self._tokens: Any = 0
        self._token_samples = 0
        planned = trainer.estimated_stepping_batches
        self.expect(planned - trainer.global_step if planned > 0 else math.inf)

    def expect(self, steps: float) -> None:
        """Fit the memory probe and the warm-up to a run of this many steps."""
        self.total_steps = steps
        self._probe_step = min(_PROBE_STEP, max(0, self.total_steps - 2))
        # Workers fill their queues during the slow first steps, and the steps that drain them look too fast.
        drained = min(_PROBE_STEP + 1 + self.loaders.in_flight, self.total_steps / 4)
        self._warmup_steps = max(self._probe_step + 1, int(drained))
        self._compilations = compilations()

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self.clock.batch_arrived()
        self.share, self._in_batch = Share(0, 0), True
        with self._measuring("The number of samples"):
            self.share = self.loaders.share_of(batch, batch_idx)
            self.samples += self.share.total
        with self._measuring("The number of tokens"):
            self._tokens = self._tokens + count_tokens(batch)
            self._token_samples += self.share.samples
        if self.probes and not self._in_step:
            self._begin_probing(batch)
        self._in_step = True
        self.mark("forward")

    def _begin_probing(self, batch: Any) -> None:
        trainer, device = self.trainer, self.clock.device
        # Reading the host's memory is slow, and differs by rank, so it stays out of the traced step where it can.
        self._scans_host = self.steps == max(0, self._probe_step - 1)
        is_probed = self.steps == self._probe_step
        # A GPU's collectives show only in a trace of its kernels, which may slow all steps after it.
        is_last = clock.has_queue(device) and trainer.world_size > 1 and self.steps == self.total_steps - 1
        if is_probed and StepTrace.available():
            with self._measuring("Memory"):
                self._probe = Probe(trainer, batch)
        elif is_last and StepTrace.available():
            with self._measuring("Communication"):
                self._exchanges = StepTrace(device, kernels=True)
        if (is_probed or is_last) and trainer.world_size > 1:
            trainer.strategy.barrier()  # a rank whose profiler was slow to start would keep the others waiting
        if self._exchanges:
            self._exchanges.mark("forward")

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: torch.Tensor) -> None:
        self.mark("loss")

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        if not pl_module.automatic_optimization:  # another pass may follow, as in a GAN
            self.mark("forward")

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, *_: Any) -> None:
        if (loss := batch_loss(trainer, outputs)) is not None:
            self._step_losses.append(loss)

    def _batch_finished(self) -> None:
        """Called once every hook has run, so that only loading lies between this and the next batch."""
        if not self._in_batch:
            return
        trainer, self._in_batch = self.trainer, False
        if internals.accumulates(trainer):
            self.clock.batch_done(self.share.total, False, False)
            return
        compiled, self._compilations = compilations() != self._compilations, compilations()
        self.clock.batch_done(self.share.total, True, self.warmed_up and not compiled and not self._exchanges)
        self.steps += 1
        if not skipped_last_step(trainer):
            self._losses += self._step_losses
        self._step_losses, self._in_step = [], False
        if self.probes and self.steps == self._probe_step + 1:
            self._finish_probe()
            self.clock.resume()
        if exchanges := self._exchanges:
            with self._measuring("Communication"):
                self._exchanges = None
                exchanges.stop()
                self.metrics[metrics.COMM_WAIT] = exchanges.communication_share()
        if self.steps % (trainer.log_every_n_steps or 1000) == 0:
            self._log(self._running())
        # In epochs 1, 2, 4, 8 and so on, since it is slow.
        if self.probes and trainer.is_last_batch and (trainer.current_epoch + 1).bit_count() == 1:
            self._note_host_memory()
        for listener in self.on_step:
            listener()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self.validated = 0.0

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        with self._measuring("The number of validation samples"):
            loader = internals.validation_loaders(trainer)[dataloader_idx]
            is_ours = isinstance(loader, ImageLoader)
            is_sharded = is_ours or (hasattr(loader, "batch_sampler") and shards_itself(loader))
            # Our loader may put one more sample in a batch than its batch_size says.
            count = count_samples(batch) if is_ours else count_samples(batch, loader, batch_idx)
            self.validated += count / (self.loaders.world.tensor_parallel if is_sharded else trainer.world_size)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            self._log({metrics.VAL_SAMPLES: round(sum(self.from_all_ranks(self.validated)))})

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._note_host_memory()
        figures = self._running() | self.worst_rank() | {metrics.WARMUP_S: self.clock.warmup.seconds}
        if self.ledger.applied.cache != "none":
            figures[metrics.CACHE_FILL_S] = self.loaders.fill_seconds
        self._log(figures)
        self._check_budget(figures.get(metrics.PEAK_MB, 0))
        if trainer.is_global_zero:
            for key, reason in self.ledger.no_effect.items():
                rank_zero_warn(f"{key} had no effect: {reason}.")

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # Not in state_dict: Lightning's own Trainer would then ask for this callback.
        checkpoint[ENTRY] = {"version": VERSION, "samples": self.samples, "seconds": self.seconds}

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint.get(ENTRY, {})
        self.samples, self.earlier_seconds = saved.get("samples", 0), saved.get("seconds", 0.0)

    def from_all_ranks(self, value: Any) -> list[Any]:
        return self.loaders.world.gather(value)

    @contextlib.contextmanager
    def _measuring(self, what: str) -> Iterator[None]:
        """A batch or a module that cannot be read costs a figure, and never the training. No collective goes here."""
        try:
            yield
        except Exception as error:
            if what == "Memory":
                self._drop_probe()
            self.ledger.note(NoteKind.NOT_MEASURED, f"{what} could not be measured: {type(error).__name__}.")

    def _drop_probe(self) -> None:
        trace = self._probe.trace if self._probe else self._exchanges
        self._probe = self._exchanges = None
        if trace:
            with contextlib.suppress(Exception):
                trace.stop()

    def _running(self) -> dict[str, float]:
        self.clock.settle()
        figures = self.clock.steady.speed()
        if metrics.SAMPLES_PER_S in figures and self._token_samples and float(self._tokens):
            figures[metrics.TOKENS_PER_S] = figures[metrics.SAMPLES_PER_S] * float(self._tokens) / self._token_samples
        mean_loss = float(torch.stack(self._losses).mean()) if self._losses else None
        losses = [loss for loss in self.from_all_ranks(mean_loss) if loss is not None]
        self._losses = []
        if losses:
            self.loss = figures[metrics.TRAIN_LOSS] = sum(losses) / len(losses)
        plugin = self.trainer.precision_plugin
        if getattr(plugin, "scaler", None) is not None:
            figures[metrics.LOSS_SCALE] = plugin.scaler.get_scale()
            if isinstance(plugin, Mixed):
                figures[metrics.SKIPPED_STEPS] = plugin.skipped_steps
        return figures

    def worst_rank(self) -> dict[str, float]:
        here = {
            key: value for key, value in self.metrics.items() if key.startswith((metrics.MEMORY, metrics.COMM_WAIT))
        }
        device = self.trainer.strategy.root_device
        if device.type == "cuda":
            free, total = torch.cuda.mem_get_info(device)
            here[metrics.PEAK_MB] = device_peak(device) / MB
            here[metrics.RESERVED_MB] = torch.cuda.max_memory_reserved(device) / MB
            here[metrics.DEVICE_MB] = (total - free) / MB  # DALI's pool and the CUDA context are outside torch's count
        ranks = self.from_all_ranks(here)
        worst = {key: max(rank.get(key, 0) for rank in ranks) for key in here}
        if metrics.HOST_MB in here:
            worst[metrics.HOST_MB] = sum(rank.get(metrics.HOST_MB, 0) for rank in ranks)
        if all(metrics.COMM_WAIT in rank for rank in ranks):
            waits = [rank[metrics.COMM_WAIT] for rank in ranks]
            # The others wait for the slowest rank, so it waits least.
            worst |= {metrics.COMM_WAIT: sum(waits) / len(waits), metrics.SLOWEST_RANK: waits.index(min(waits))}
        return worst

    def _finish_probe(self) -> None:
        if probe := self._probe:
            with self._measuring("Memory"):
                self.metrics |= probe.finish()
                self._probe = None
                note_what_ran(self.ledger, probe.trace, self.trainer.lightning_module)
        if self.memory_budget:
            self._check_budget(max(self.from_all_ranks(self.metrics.get(metrics.PEAK_MB, 0))))

    def _check_budget(self, peak_mb: float) -> None:
        if self.memory_budget and peak_mb * MB > self.memory_budget:
            raise OverBudget(
                f"Training needs {peak_mb:,.0f} MiB, over the memory_budget of {self.memory_budget / MB:,.0f} MiB. "
                "Try micro_batch_size=auto or checkpointing=full."
            )

    def _note_host_memory(self) -> None:
        with self._measuring("Host memory"):
            # Lightning starts the other ranks as children of the first, and they count themselves.
            ranks = [process.pid for process in getattr(self.trainer.strategy.launcher, "procs", [])]
            used = host_bytes(also=self.helpers, skip=ranks) / MB
            self.metrics[metrics.HOST_MB] = max(used, self.metrics.get(metrics.HOST_MB, 0))

    def _log(self, figures: dict[str, float]) -> None:
        self.metrics |= figures
        # The module's own metric of the same name has the first claim on a logger's chart.
        figures = {key: value for key, value in figures.items() if key not in self.trainer.logged_metrics}
        for logger in self.trainer.loggers:
            with self._measuring(f"What goes to {type(logger).__name__}"):
                logger.log_metrics(figures, step=internals.logged_step(self.trainer))
