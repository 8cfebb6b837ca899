"""Which settings the check compares, and for how long. All of it follows from a run under those settings."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from trainperf._utils import machine
from trainperf.data.loader.rebuild import shards_itself
from trainperf.integrations.lightning.placement import Placement
from trainperf.measure.memory import MB
from trainperf.records import metrics
from trainperf.settings import INPUT_KEYS, Settings

# These choose memory, threads or hardware for the same operations. Every short fit has the run's accelerator.
_INERT = ("allocator", "threads", "cudnn_benchmark", "accelerator")
RANK_KEYS = ("devices", "num_nodes", "tensor_parallel")
# Any other setting may draw other dropout masks, and be right.
KEEP_RANDOMNESS = ("checkpointing", "fused_optimizer", "batch_size")
_SLOW_STEP_MS = 500
_SLOW_FILL_SECONDS = 5
# How much more memory a step may need without a setting.
_SAVINGS = {"checkpointing": 4, "precision": 2}


@dataclass(frozen=True)
class CheckPlan:
    settings: Settings  # with `auto` settled
    suspects: tuple[str, ...]  # the keys that could change the training
    kept: dict[str, str]  # the keys that the reference has too, each with the reason
    placement: Placement
    own_placement: Placement
    data_ranks: int
    accumulate: int
    adds_ranks: bool  # the settings chose the ranks
    equal_shares: bool  # the loader gives every rank as many samples
    batch: int | None  # the global batch for every short fit, in place of the project's
    real_batch: int | None
    real_batches: float  # in an epoch
    real_epochs: float
    planned_steps: float
    precision: str  # the coarsest in either fit
    epochs: int
    steps: int  # full ones in an epoch

    @property
    def training_suspects(self) -> tuple[str, ...]:
        """Recorded samples bypass the input settings, so only the check of the data sees those."""
        return tuple(key for key in self.suspects if key not in INPUT_KEYS)

    @property
    def shares(self) -> int:
        """The loader batches that make up one step, over all ranks."""
        return self.data_ranks * self.accumulate

    def settings_with(self, keys: Collection[str]) -> Settings:
        given = self.settings.given()
        chosen = {key: given[key] for key in (*keys, *self.kept) if key in given}
        return Settings(**chosen).with_changes(batch_size=self.batch)

    def shrunk(self) -> "CheckPlan | None":
        """With less to hold in memory: half the batch, or else a reference that saves memory as the settings do."""
        given, batch = self.settings.given(), self.batch or self.real_batch
        if batch and batch >= 4 * self.shares:
            half = batch // self.shares // 4  # of a rank's new batch
            settings = self.settings.with_changes(micro_batch_size=half if "micro_batch_size" in given else None)
            return replace(self, batch=2 * half * self.shares, settings=settings)
        for keys in ((*RANK_KEYS, "strategy"), ("checkpointing",), ("precision",)):
            if needed := [key for key in keys if key in self.suspects]:
                kept = self.kept | dict.fromkeys(needed, "plain Lightning does not fit in memory without it")
                return replace(self, kept=kept, suspects=tuple(key for key in self.suspects if key not in needed))
        return None


def plan_check(trainer: Any) -> CheckPlan:
    """The trainer is attached, and has prepared its loaders. Each rank must call this."""
    attachment = trainer.trainperf
    monitor, ran, world = attachment.monitor, attachment.ledger.applied, attachment.run.world
    settings = attachment.settings
    if settings.micro_batch_size:
        settings = settings.with_changes(micro_batch_size=ran.micro_batch_size)
    if settings.checkpointing == "auto":
        settings = settings.with_changes(checkpointing=ran.checkpointing)
    suspects = _suspects(trainer)
    kept = {}
    if world.overrides_ranks and world.script_ranks > 1:
        reason = f"plain Lightning would need the project's own {world.script_ranks} ranks"
        kept = {key: reason for key in suspects if key in (*RANK_KEYS, "strategy")}
    batch = settings.batch_size
    if "micro_batch_size" in suspects and ran.batch_size:
        # Two micro-batches show what splitting does, and the plain step has a chance to fit.
        two_micro_batches = 2 * ran.micro_batch_size * world.ranks * trainer.accumulate_grad_batches
        batch = two_micro_batches if two_micro_batches < ran.batch_size else batch
    step_ms = world.gather(monitor.metrics.get(metrics.STEP_MS, 0))[0]
    epochs, steps = (2, 1) if step_ms > _SLOW_STEP_MS else (4, 2)
    if 0 < trainer.max_epochs < epochs:
        epochs, steps = trainer.max_epochs, steps * (epochs // trainer.max_epochs)
    plan = CheckPlan(
        settings=settings,
        suspects=tuple(key for key in suspects if key not in kept),
        kept=kept,
        placement=Placement.of(trainer),
        own_placement=attachment.own_placement,
        data_ranks=world.ranks,
        accumulate=trainer.accumulate_grad_batches,
        adds_ranks=world.overrides_ranks,
        equal_shares=shards_itself(attachment.run.loaders.train.loader),
        batch=batch,
        real_batch=ran.batch_size,
        real_batches=trainer.num_training_batches,
        real_epochs=trainer.max_epochs if trainer.max_epochs > 0 else math.inf,
        planned_steps=trainer.estimated_stepping_batches,
        precision=_coarsest(trainer),
        epochs=epochs,
        steps=steps,
    )
    return _within_host_memory(plan, trainer)


def cache_is_slow(trainer: Any) -> bool:
    run = trainer.trainperf.run
    return run.settings.cache == "ram" and max(run.world.gather(run.loaders.cache_fill_seconds)) > _SLOW_FILL_SECONDS


def _suspects(trainer: Any) -> list[str]:
    """The given keys that had an effect, with the likeliest to do harm first."""
    attachment = trainer.trainperf
    settings, ran, own = attachment.settings, attachment.ledger.applied, attachment.own_placement
    overrides_ranks = attachment.run.world.overrides_ranks
    # A default value changes something only where it overrides the project's own choice.
    changes = dict.fromkeys(settings.changed(), True) | {
        "precision": ran.precision != (attachment.own_precision or "fp32"),
        "devices": overrides_ranks,
        "num_nodes": trainer.num_nodes != own.num_nodes,
        "strategy": ran.strategy != own.strategy and trainer.world_size > 1,
    }
    keys = [key for key in settings.given() if changes.get(key) and key not in (*_INERT, *attachment.no_effect)]
    return sorted(keys, key=lambda key: key not in ("micro_batch_size", "checkpointing", "workers"))


def _coarsest(trainer: Any) -> str:
    used = f"{trainer.trainperf.ledger.applied.precision} {trainer.trainperf.own_precision}"
    if "bf16" in used or "transformer-engine" in used:
        return "bf16"
    if "16" in used:
        return "fp16"
    # On CUDA, torch's default already runs convolutions in TF32.
    return "tf32" if "tf32" in used or trainer.strategy.root_device.type == "cuda" else "fp32"


def _within_host_memory(plan: CheckPlan, trainer: Any) -> CheckPlan:
    """A host that runs out of memory kills the process, so the plain fit's need is estimated beforehand."""
    monitor = trainer.trainperf.monitor
    samples = trainer.trainperf.ledger.applied.micro_batch_size
    if plan.placement.accelerator != "cpu" or not samples:
        return plan
    saving = math.prod(factor for key, factor in _SAVINGS.items() if key in plan.suspects)
    per_sample = saving * monitor.metrics.get(metrics.ACTIVATIONS_MB, 0) * MB / samples
    free = min(machine.free_memory(), monitor.memory_budget or math.inf)
    most = (
        min(monitor.run.world.gather(free / per_sample if per_sample else math.inf)) * trainer.accumulate_grad_batches
    )
    while (plan.batch or plan.real_batch or 0) > max(most, 4 * plan.shares - 1):
        plan = plan.shrunk() or plan
    return plan
