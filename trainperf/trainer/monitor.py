"""Measure a fit from the inside, and log the figures under the usual names."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn

from trainperf import metrics
from trainperf.data.images.image_loader import ImageLoader
from trainperf.data.loaders.rebuild import shards_itself
from trainperf.errors import OverBudget
from trainperf.measure.batches import count_samples, count_tokens
from trainperf.measure.clock import StepClock, compilations
from trainperf.measure.memory import MB, host_bytes
from trainperf.measure.trace import StepTrace
from trainperf.trainer.amp import Mixed
from trainperf.trainer.loaders import Loaders
from trainperf.trainer.probe import Probe, device_peak

# By the third step the optimizer's state and DDP's buckets are in place.
_PROBE_STEP = 2


@dataclass(eq=False)
class Monitor(Callback):
    loaders: Loaders
    memory_budget: int | None = None
    # Called after each optimizer step, before any validation.
    on_step: list[Callable[[], None]] = field(default_factory=list)
    # Processes whose memory belongs to this run although they are not its children.
    helpers: list[int] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    samples: int = 0
    earlier_seconds: float = 0.0
    steps: int = 0
    total_steps: float = math.inf
    accumulated: int = 1  # batches in a step
    batch_samples: int = 0
    loss: Any = None
    probes: bool = True

    def __post_init__(self) -> None:
        self.trainer, self.applied = self.loaders.trainer, self.loaders.applied
        self.clock = StepClock(torch.device("cpu"))
        self._probe: Probe | None = None
        self._pending: int | None = None

    @property
    def seconds(self) -> float:
        """Time spent training, warm-up included and validation not."""
        self.clock.settle()
        return self.earlier_seconds + self.clock.steady.seconds + self.clock.warmup.seconds

    @property
    def warmed_up(self) -> bool:
        return self.steps >= self._warmup_steps

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.clock = StepClock(trainer.strategy.root_device)
        self.metrics, self.steps, self._window_open = {}, 0, False
        self._losses: list[Any] = []
        self._window: list[Any] = []
        self._tokens: Any = 0
        self._token_samples = 0
        self.accumulated = trainer.accumulate_grad_batches
        planned = trainer.estimated_stepping_batches
        self.total_steps = planned - trainer.global_step if planned > 0 else math.inf
        self._probe_step = min(_PROBE_STEP, max(0, self.total_steps - 2))
        # Workers fill their queues during the slow first steps, and the steps that drain them look too fast.
        drained = min(_PROBE_STEP + 1 + self.loaders.in_flight, self.total_steps / 4)
        self._warmup_steps = max(self._probe_step + 1, int(drained))
        self._compilations = compilations()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self.clock.batch_arrived()
        self.batch_samples, self._pending = self.loaders.count(batch, batch_idx)
        self.samples += self._pending
        self._tokens = self._tokens + count_tokens(batch)
        self._token_samples += self.batch_samples
        if self.steps == self._probe_step and not self._window_open and self.probes and StepTrace.available():
            self._probe = Probe(trainer, batch)
        self._window_open = True
        if self._probe:
            self._probe.mark("forward")

    def on_before_zero_grad(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        # Lightning frees the last step's gradients between the two passes, which would hide as many activations.
        if self._probe:
            self._probe.mark("loss")

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor) -> None:
        if self._probe:
            self._probe.mark("loss")
            if metrics.HOST_MB not in self.metrics:
                self._note_host_memory()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else None
        if torch.is_tensor(loss) and loss.numel() == 1 and self.batch_samples:
            self._window.append(loss.detach().reshape(()))

    def batch_finished(self) -> None:
        """Called once every hook has run, so that only loading lies between this and the next batch."""
        if self._pending is None:
            return
        trainer, samples, self._pending = self.trainer, self._pending, None
        if trainer.fit_loop._should_accumulate():
            self.clock.batch_done(samples, False, False)
            return
        compiled, self._compilations = compilations() != self._compilations, compilations()
        self.clock.batch_done(samples, True, self.warmed_up and not compiled)
        self.steps += 1
        if not getattr(trainer.precision_plugin, "skipped_last", False):
            self._losses += self._window
        self._window, self._window_open = [], False
        if self._probe:
            self._finish_probe(self._probe)
            self.clock.resume()
        if self.steps % (trainer.log_every_n_steps or 1000) == 0:  # type: ignore[attr-defined]
            self._log(self._running())
        # In epochs 1, 2, 4, 8 and so on, since it is slow.
        if self.probes and trainer.is_last_batch and (trainer.current_epoch + 1).bit_count() == 1:
            self._note_host_memory()
        for listener in self.on_step:
            listener()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validated = 0.0

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        loop = trainer.fit_loop.epoch_loop.val_loop if trainer.state.fn == "fit" else trainer.validate_loop
        assert loop._combined_loader is not None
        loader = loop._combined_loader.flattened[dataloader_idx]
        sharded = isinstance(loader, ImageLoader) or (hasattr(loader, "batch_sampler") and shards_itself(loader))
        count = len(batch[1]) if isinstance(loader, ImageLoader) and isinstance(batch, list | tuple) else None
        copies = trainer.world_size // self.loaders.ranks if sharded else trainer.world_size
        self._validated += (count or count_samples(batch, loader, batch_idx)) / copies

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._log({metrics.VAL_SAMPLES: round(sum(self.from_all_ranks(self._validated)))})

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._note_host_memory()
        found = self._running() | self.worst_rank() | {metrics.WARMUP_S: self.clock.warmup.seconds}
        if self.applied.applied.cache != "none":
            found[metrics.CACHE_FILL_S] = self.loaders.fill_seconds
        self._log(found)
        self._check_budget(found.get(metrics.PEAK_MB, 0))
        if trainer.is_global_zero:
            for key, reason in self.applied.no_effect.items():
                rank_zero_warn(f"{key} had no effect: {reason}.")

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._probe:
            self._probe.trace.stop()
            self._probe = None

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.on_exception(trainer, pl_module, Exception())  # a fit may be stopped within the probed step

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # Not in state_dict: Lightning's own Trainer would then ask for this callback.
        checkpoint["trainperf"] = {"version": 1, "samples": self.samples, "seconds": self.seconds}

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint.get("trainperf", {})
        self.samples, self.earlier_seconds = saved.get("samples", 0), saved.get("seconds", 0.0)

    def from_all_ranks(self, value: Any) -> list[Any]:
        if self.trainer.world_size == 1:
            return [value]
        values = [None] * self.trainer.world_size
        with torch.inference_mode(False):
            dist.all_gather_object(values, value)
        return values

    def _running(self) -> dict[str, float]:
        self.clock.settle()
        found = self.clock.steady.speed()
        if metrics.SAMPLES_PER_S in found and self._token_samples and float(self._tokens):
            found[metrics.TOKENS_PER_S] = found[metrics.SAMPLES_PER_S] * float(self._tokens) / self._token_samples
        # Lightning has divided each loss by the length of a window.
        own = float(torch.stack(self._losses).float().mean()) if self._losses else None
        losses = [loss for loss in self.from_all_ranks(own) if loss is not None]
        self._losses = []
        if losses:
            self.loss = found[metrics.TRAIN_LOSS] = self.trainer.accumulate_grad_batches * sum(losses) / len(losses)
        plugin = self.trainer.precision_plugin
        if isinstance(plugin, Mixed) and plugin.scaler is not None:
            found |= {metrics.LOSS_SCALE: plugin.scaler.get_scale(), metrics.SKIPPED_STEPS: plugin.skipped_steps}
        return found

    def worst_rank(self) -> dict[str, float]:
        own = {
            key: value for key, value in self.metrics.items() if key.startswith(metrics.MEMORY) or "comm_wait" in key
        }
        device = self.trainer.strategy.root_device
        if device.type == "cuda":
            free, total = torch.cuda.mem_get_info(device)
            own[metrics.PEAK_MB] = device_peak(device) / MB
            own[metrics.RESERVED_MB] = torch.cuda.max_memory_reserved(device) / MB
            own[metrics.DEVICE_MB] = (total - free) / MB  # DALI's pool and the CUDA context are outside torch's count
        ranks = self.from_all_ranks(own)
        found = {key: max(rank.get(key, 0) for rank in ranks) for key in own}
        found[metrics.HOST_MB] = sum(rank[metrics.HOST_MB] for rank in ranks)
        if metrics.COMM_WAIT in own:
            waits = [rank[metrics.COMM_WAIT] for rank in ranks]
            # The others wait for the slowest rank, so it waits least.
            found |= {metrics.COMM_WAIT: sum(waits) / len(waits), metrics.SLOWEST_RANK: waits.index(min(waits))}
        return found

    def _finish_probe(self, probe: Probe) -> None:
        self._probe = None
        self.metrics |= probe.finish()
        applied, kernels = self.applied, probe.trace.attention_kernels()
        if applied.applied.compile != "none" and not probe.trace.ran_compiled_code():
            applied.skip("compile", "the step calls neither the module's forward nor that of a child")
        hidden = applied.applied.compile != "none" and applied.applied.attention == "math"
        if len(kernels) == 1:
            applied.record(attention=kernels.pop())
        elif not kernels and applied.applied.attention != "auto" and not hidden:
            applied.skip("attention", "the model does not call scaled_dot_product_attention")
        if self.memory_budget:
            self._check_budget(max(self.from_all_ranks(self.metrics[metrics.PEAK_MB])))

    def _check_budget(self, peak_mb: float) -> None:
        if self.memory_budget and peak_mb * MB > self.memory_budget:
            raise OverBudget(
                f"Training needs {peak_mb:,.0f} MiB, over the memory_budget of {self.memory_budget / MB:,.0f} MiB. "
                "Try micro_batch_size=auto or checkpointing=full."
            )

    def _note_host_memory(self) -> None:
        # Lightning starts the other ranks as children of the first, and they count themselves.
        ranks = [process.pid for process in getattr(self.trainer.strategy.launcher, "procs", [])]
        used = host_bytes(also=self.helpers, skip=ranks) / MB
        self.metrics[metrics.HOST_MB] = max(used, self.metrics.get(metrics.HOST_MB, 0))

    def _log(self, found: dict[str, float]) -> None:
        self.metrics |= found
        # The module's own metric of the same name has the first claim on a logger's chart.
        found = {key: value for key, value in found.items() if key not in self.trainer.logged_metrics}
        for logger in self.trainer.loggers:
            logger.log_metrics(found, step=self.trainer.fit_loop.epoch_loop._batches_that_stepped)
