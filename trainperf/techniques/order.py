"""The order in which techniques are applied."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from trainperf.applied import Ledger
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

Model = TypeVar("Model", bound=nn.Module)
_FOR_PLAIN_LOOPS = ("channels_last", "checkpointing", "compile", "fused_optimizer")


@dataclass
class Techniques:
    """The techniques in force: what each did, and the way back."""

    ledger: Ledger
    undo: ExitStack = field(default_factory=ExitStack)

    def attempt(self, key: str, technique: Callable[..., Undo | None], *args: Any) -> None:
        """Apply a technique if its setting asks for it."""
        if getattr(self.ledger.asked, key) == DEFAULTS[key]:
            return
        try:
            if undo := technique(*args):
                self.undo.callback(undo)
        except NoEffect as reason:
            self.ledger.skip(key, str(reason))


def apply_to_process(techniques: Techniques, device: torch.device) -> None:
    settings = techniques.ledger.asked
    techniques.attempt("threads", threads, settings.threads)
    techniques.attempt("allocator", pooled_allocator, device)
    techniques.attempt("attention", attention, settings.attention, device)
    if settings.precision == "tf32":
        techniques.attempt("precision", tf32, device)


def apply_to_model(
    techniques: Techniques,
    model: nn.Module,
    device: torch.device,
    block_names: Sequence[str] | None = None,
    mesh: DeviceMesh | None = None,
    keep_loss_visible: bool = False,
) -> None:
    settings, blocks = techniques.ledger.asked, find_blocks(model, block_names)
    sharding = mesh is not None and mesh["data"].size() > 1
    # FSDP2 holds weights contiguously. Only the inputs change then, and the convolutions follow them.
    techniques.attempt("channels_last", channels_last, model, not sharding)
    if settings.precision == "int8":
        techniques.attempt("precision", int8, model)
    techniques.attempt("cudnn_benchmark", cudnn_benchmark, model, device)
    if mesh is not None:
        techniques.attempt("tensor_parallel", tensor_parallel, model, mesh["tensor"])
    techniques.attempt("checkpointing", checkpointing, model, blocks, settings.checkpointing)
    by_block = mesh is not None or keep_loss_visible
    techniques.attempt(
        "compile", compile_model, model, settings.compile, (blocks or parts(model)) if by_block else None
    )
    if mesh is not None and sharding:
        fsdp(model, blocks, mesh["data"])


def apply_to_optimizers(techniques: Techniques, model: nn.Module, optimizers: list[torch.optim.Optimizer]) -> None:
    if techniques.ledger.applied.fused_optimizer and any(getattr(m, "sparse", False) is True for m in model.modules()):
        techniques.ledger.skip("fused_optimizer", "fused kernels cannot take the model's sparse gradients")
    else:
        techniques.attempt("fused_optimizer", fused_optimizer, optimizers)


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
    techniques = Techniques(Ledger(chosen))
    apply_to_model(techniques, model, next(model.parameters(), torch.empty(0)).device, blocks)
    apply_to_optimizers(techniques, model, [optimizer] if optimizer else [])
    for key, reason in techniques.ledger.no_effect.items():
        warnings.warn(f"{key} has no effect: {reason}.", stacklevel=2)
    return model
