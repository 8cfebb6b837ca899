"""The order in which techniques are applied."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from trainperf.errors import ConfigError, NoEffect, did_you_mean
from trainperf.settings import DEFAULTS, Settings
from trainperf.techniques.allocator import pooled_allocator
from trainperf.techniques.attention import attention
from trainperf.techniques.blocks import find_blocks, parts
from trainperf.techniques.channels_last import channels_last
from trainperf.techniques.checkpointing import checkpointing
from trainperf.techniques.compile import compile_model
from trainperf.techniques.cudnn_benchmark import cudnn_benchmark
from trainperf.techniques.fsdp import fsdp
from trainperf.techniques.fused_optimizer import fused_optimizer
from trainperf.techniques.precision import int8, tf32
from trainperf.techniques.tensor_parallel import tensor_parallel
from trainperf.techniques.threads import threads
from trainperf.techniques.undo import Undo
from trainperf.trial import Applied

Model = TypeVar("Model", bound=nn.Module)
_FOR_PLAIN_LOOPS = ("channels_last", "checkpointing", "compile", "fused_optimizer")


@dataclass
class Changes:
    """The techniques in force: what each did, and the way back."""

    asked: Settings
    applied: Applied
    undo: ExitStack = field(default_factory=ExitStack)

    def attempt(self, key: str, technique: Callable[..., Undo | None], *args: Any) -> None:
        """Apply a technique if its setting asks for it."""
        if getattr(self.asked, key) == DEFAULTS[key]:
            return
        try:
            if undo := technique(*args):
                self.undo.callback(undo)
        except NoEffect as reason:
            self.applied.skip(key, str(reason))


def apply_to_process(changes: Changes, device: torch.device) -> None:
    settings = changes.asked
    changes.attempt("threads", threads, settings.threads)
    changes.attempt("allocator", pooled_allocator, device)
    changes.attempt("attention", attention, settings.attention, device)
    if settings.precision == "tf32":
        changes.attempt("precision", tf32, device)


def apply_to_model(
    changes: Changes,
    model: nn.Module,
    device: torch.device,
    block_names: Sequence[str] | None = None,
    mesh: DeviceMesh | None = None,
    keep_loss_visible: bool = False,
) -> None:
    settings, blocks = changes.asked, find_blocks(model, block_names)
    sharding = mesh is not None and mesh["data"].size() > 1
    # FSDP2 holds weights contiguously. Only the inputs change then, and the convolutions follow them.
    changes.attempt("channels_last", channels_last, model, not sharding)
    if settings.precision == "int8":
        changes.attempt("precision", int8, model)
    changes.attempt("cudnn_benchmark", cudnn_benchmark, model, device)
    if mesh is not None:
        changes.attempt("tensor_parallel", tensor_parallel, model, mesh["tensor"])
    changes.attempt("checkpointing", checkpointing, model, blocks, settings.checkpointing)
    by_block = mesh is not None or keep_loss_visible
    changes.attempt("compile", compile_model, model, settings.compile, (blocks or parts(model)) if by_block else None)
    if mesh is not None and sharding:
        fsdp(model, blocks, mesh["data"])


def apply_to_optimizers(changes: Changes, model: nn.Module, optimizers: list[torch.optim.Optimizer]) -> None:
    if changes.applied.values["fused_optimizer"] and any(getattr(m, "sparse", False) is True for m in model.modules()):
        changes.applied.skip("fused_optimizer", "fused kernels cannot take the model's sparse gradients")
    else:
        changes.attempt("fused_optimizer", fused_optimizer, optimizers)


def optimize(
    model: Model,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    blocks: Sequence[str] | None = None,
    **settings: Any,
) -> Model:
    """Apply `channels_last`, `checkpointing`, `compile` and `fused_optimizer` in place, for a plain PyTorch loop.

    A setting that has no effect on this model raises a warning that says why.
    """
    for key in settings:
        if key not in _FOR_PLAIN_LOOPS:
            advice = " Use trainperf.Trainer for it." if key in DEFAULTS else did_you_mean(key, _FOR_PLAIN_LOOPS)
            raise ConfigError(f"optimize takes {', '.join(_FOR_PLAIN_LOOPS)}, and not {key}.{advice}")
    chosen = Settings(**settings)
    if chosen.fused_optimizer and optimizer is None:
        raise ConfigError("fused_optimizer needs the optimizer: optimize(model, optimizer, fused_optimizer=True).")
    changes = Changes(chosen, Applied(chosen.as_dict()))
    apply_to_model(changes, model, next(model.parameters(), torch.empty(0)).device, blocks)
    apply_to_optimizers(changes, model, [optimizer] if optimizer else [])
    for key, reason in changes.applied.no_effect.items():
        warnings.warn(f"{key} has no effect: {reason}.", stacklevel=2)
    return model
