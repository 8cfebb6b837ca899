"""Answer a `Run`'s questions about a loop that trainperf only watches, and say which settings cannot apply to it."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn

from trainperf._utils import torch_internals
from trainperf._utils.world import World
from trainperf.core.adapter import Adapter
from trainperf.data.loader.context import LoaderContext
from trainperf.integrations import huggingface
from trainperf.records import metrics
from trainperf.settings import INPUT_KEYS, Settings
from trainperf.techniques.precision import AUTOCAST_DTYPES, best_precision

if TYPE_CHECKING:
    from trainperf.integrations.torch.training import Training

_NEED_A_TRAINER = {
    ("batch_size", "micro_batch_size"): "the script's own loop cuts the batches and weighs their losses",
    ("accelerator", "devices", "num_nodes", "strategy", "tensor_parallel"): "the script chooses its devices itself",
}
# These need no call of the model to be seen or repeated.
OUTSIDE_THE_MODEL = (*INPUT_KEYS, "allocator", "threads", "fused_optimizer", "cudnn_benchmark", "guard")
_NEED_EAGER_CODE = ("compile", "trim_padding", "cache_frozen", "lazy_logits")
_FIRST_DERIVATIVE_ONLY = ("compile", "attention", "convolution", "trim_padding", "lazy_logits")
_SHAPE_OF_THE_CALL = ("precision", "channels_last", "trim_padding", "cache_frozen", "lazy_logits")


class LoopAdapter(Adapter):
    log_interval: int | None = 1000  # nothing is logged, but the monitor then lets go of the losses

    def __init__(self, training: Training, device: torch.device) -> None:
        super().__init__(device, World(dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1))
        self.training, self.trainer = training, training.watcher.trainer
        self.step_methods = dict.fromkeys(("train", "validate"), "compute_loss" if self.trainer else "the model")
        self.skipped_steps = 0
        # What the first batch shows.
        self.ddp: nn.Module | None = None
        self.is_ddp_in_call = self.is_compiled = self.has_hooks = self.is_recomputed = self.differentiates_twice = False
        self.own_precision: str | None = None
        self.why_hidden: str | None = None  # why the calls of the model cannot be repeated

    def left_out(self, settings: Settings) -> dict[str, str]:
        given, changed = settings.given(), settings.changed()
        reasons = {key: reason for keys, reason in _NEED_A_TRAINER.items() for key in keys}
        if self.is_recomputed:
            reasons |= dict.fromkeys(_SHAPE_OF_THE_CALL, "the script recomputes the whole model in its backward pass")
        if self.differentiates_twice:  # a failure would come in the backward pass, which cannot be run again
            reasons |= {key: "the script takes second derivatives" for key in _FIRST_DERIVATIVE_ONLY if key in changed}
        if self.is_compiled:
            reasons |= {key: "the script compiles the model itself" for key in _NEED_EAGER_CODE if key in changed}
        if settings.checkpointing == "auto":
            reasons["checkpointing"] = "auto needs a Lightning Trainer; use ops, selective or full"
        if reason := self._why_no_precision(settings.precision):
            reasons.setdefault("precision", reason)
        if self.why_hidden:
            reasons |= {key: self.why_hidden for key in changed if key not in (*OUTSIDE_THE_MODEL, *reasons)}
        return {key: reasons[key] for key in given if key in reasons}

    def uses_output(self, stage: str) -> bool:
        """The step is only a call of the model, and the script's own step goes on after it."""
        return False

    def _why_no_precision(self, asked: str) -> str | None:
        if asked == "int8":
            return "int8 is for inference only"
        if self.own_precision:
            return f"the script trains in {self.own_precision} by its own choice" if asked != "tf32" else None
        precision = best_precision(self.device) if asked == "auto" else asked
        if precision == "fp16":
            return "fp16 needs loss scaling, which the script's own loop would have to do"
        if precision == "bf16" and self.has_hooks:
            return "the model's forward hooks would hand bf16 tensors to the script"
        return None

    @property
    def epoch(self) -> int:
        return self.training.passes.epoch

    @property
    def global_step(self) -> int:
        return self.training.monitor.steps

    @property
    def is_last_batch(self) -> bool:
        this = self.training.batch.source
        return this is not None and this.trained == this.length

    @property
    def may_accumulate(self) -> bool:
        return self.trainer is None or self.trainer.args.gradient_accumulation_steps > 1

    @property
    def is_accumulating(self) -> bool:
        return not self.training.batch.stepped

    @property
    def skipped_step(self) -> bool:
        return self.training.batch.was_skipped

    def loader_context(self) -> LoaderContext:
        return LoaderContext(
            device=self.device,
            world=self.world,
            local_ranks=self.local_ranks,
            accumulation=self.trainer.args.gradient_accumulation_steps if self.trainer else 1,
            has_transfer_hooks=True,  # the script moves its batches itself
            epoch=lambda: self.training.passes.generation,
        )

    @property
    def local_ranks(self) -> int:
        return min(self.world.size, int(os.environ.get("LOCAL_WORLD_SIZE", self.world.size)))

    def placement(self) -> dict[str, Any]:
        """The script's own, under the names of the settings."""
        ranks = {"devices": self.local_ranks, "num_nodes": self.world.size // self.local_ranks}
        return ranks | {"accelerator": self.device.type, "strategy": "fsdp" if self.is_sharded_by_script else "ddp"}

    def why_no_replay(self, stage: str) -> str | None:
        return self.why_hidden

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        dtype = AUTOCAST_DTYPES.get(self.own_precision or "")
        return torch.autocast(self.device.type, dtype, cache_enabled=False) if dtype else contextlib.nullcontext()

    @property
    def loss_scale(self) -> float:
        scaler = self.training.watcher.scaler
        return scaler.get_scale() if scaler else 1

    def loss_scaling_metrics(self) -> dict[str, float]:
        figures = {metrics.LOSS_SCALE: self.loss_scale, metrics.SKIPPED_STEPS: self.skipped_steps}
        return figures if self.training.watcher.scaler else {}

    def stateful_objects(self) -> list[Any]:
        return huggingface.stateful_objects(self.trainer) if self.trainer else []

    def mute_loggers(self) -> contextlib.AbstractContextManager[Any]:
        return huggingface.mute(self.trainer) if self.trainer else contextlib.nullcontext()

    def can_retry(self) -> bool:
        """With several ranks, only if the call holds no collective."""
        if self.world.size == 1:
            return True
        syncs = any(isinstance(layer, nn.SyncBatchNorm) for layer in self.training.run.model.modules())
        return not (syncs or self.is_ddp_in_call)

    @property
    def wrapped_model(self) -> nn.Module | None:
        return self.ddp

    def barrier(self) -> None:
        dist.barrier()

    def inspect(self, called: list[nn.Module]) -> None:
        """Learn from the modules that the first batch has called."""
        layers = [layer for module in called for layer in module.modules()]
        weights = [weight for module in called for weight in module.parameters()]
        inside = next((layer for layer in layers if isinstance(layer, nn.parallel.DistributedDataParallel)), None)
        self.ddp, self.is_ddp_in_call = self.ddp or inside, inside is not None
        self.is_compiled = any(torch_internals.uncompiled(module) is not module for module in called)
        self.has_hooks = any(any(torch_internals.forward_hooks_of(layer)[1:]) for layer in layers)
        self.is_sharded_by_script = any(
            torch_internals.is_sharded(each) or hasattr(each, "_fsdp_flattened") or hasattr(each, "ds_shape")
            for each in weights
        ) or any(type(layer).__name__ in ("FullyShardedDataParallel", "DeepSpeedEngine") for layer in layers)
        halves = (each.dtype for each in weights if each.is_floating_point() and each.dtype != torch.float32)
        if not self.own_precision and (dtype := next(halves, None)):
            self.own_precision = str(dtype).removeprefix("torch.")
        if self.is_sharded_by_script:
            self.why_hidden = "the script shards the model"
        elif any(isinstance(layer, nn.DataParallel) and len(layer.device_ids) > 1 for layer in layers):
            self.why_hidden = "DataParallel copies the model in each step"
        elif inside is not None and inside.static_graph:
            self.why_hidden = "DDP's static_graph allows no replay of the step"
        elif not called:
            self.why_hidden = "the loop calls no module outside compiled code"
        in_step = self.is_sharded_by_script or (self.ddp is not None and torch_internals.keeps_ranks_in_step(self.ddp))
        if self.world.size > 1 and not in_step:
            self.world = World()  # trainperf must not make one rank wait for another
            self.why_hidden = self.why_hidden or "the script's ranks do not take each step together under DDP"
