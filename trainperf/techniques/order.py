"""The order in which techniques are applied."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from trainperf._utils.patch import Undo
from trainperf.errors import ConfigError, NoEffect, did_you_mean
from trainperf.records.applied import Ledger
from trainperf.records.notes import NoteKind
from trainperf.settings import DEFAULTS, Settings
from trainperf.techniques.allocator import pooled_allocator
from trainperf.techniques.attention import attention
from trainperf.techniques.blocks import find_blocks, parts
from trainperf.techniques.channels_last import channels_first, channels_last, is_channels_last
from trainperf.techniques.checkpointing import checkpointing, is_checkpointed, no_checkpointing
from trainperf.techniques.compile import (
    WITHOUT_GRAPHS,
    compile_mode,
    compile_model,
    no_compiling,
    records_graphs,
)
from trainperf.techniques.compile_blocks import compile_blocks
from trainperf.techniques.cudnn_benchmark import cudnn_benchmark, set_cudnn_benchmark
from trainperf.techniques.fsdp import fsdp
from trainperf.techniques.fused_optimizer import (
    follow_layout,
    fused_optimizer,
    is_fused,
    match_layout,
    unfused_optimizer,
)
from trainperf.techniques.precision import allows_tf32, has_hardware, int8, no_tf32, tf32
from trainperf.techniques.tensor_parallel import tensor_parallel
from trainperf.techniques.threads import threads

Model = TypeVar("Model", bound=nn.Module)
_FOR_PLAIN_LOOPS = ("channels_last", "checkpointing", "compile", "fused_optimizer")


@dataclass
class Techniques:
    """The techniques in force: what each did, and the way back."""

    ledger: Ledger
    undo: ExitStack = field(default_factory=ExitStack)
    # The optimizers, if the layout of their weights was changed. Their state follows it there and back.
    relaid: list[torch.optim.Optimizer] | None = None

    def attempt(self, key: str, technique: Callable[..., Undo | None], *args: Any) -> None:
        """Apply a technique if its setting asks for it."""
        if getattr(self.ledger.asked, key) == DEFAULTS[key]:
            return
        try:
            if undo := technique(*args):
                self.undo.callback(undo)
        except NoEffect as reason:
            self.ledger.skip(key, str(reason))

    @contextmanager
    def over(self, key: str, projects_value: Any, switch_off: Callable[[], Undo] | None = None) -> Iterator[None]:
        """Wraps the attempt at a technique that the project may use itself. A given value overrides the project's."""
        given = self.ledger.asked.given().get(key, projects_value)
        uses_it = projects_value != DEFAULTS[key]
        if uses_it and given != projects_value:
            self.ledger.note_overriding(key, projects_value)
            if switch_off:
                self.undo.callback(switch_off())
        yield
        if uses_it and given == projects_value:
            self.ledger.record(**{key: projects_value})


def apply_to_process(techniques: Techniques, device: torch.device) -> None:
    settings = techniques.ledger.asked
    techniques.attempt("threads", threads, settings.threads)
    techniques.attempt("allocator", pooled_allocator, device)
    techniques.attempt("attention", attention, settings.attention, device)
    _apply_tf32(techniques, device)


def _apply_tf32(techniques: Techniques, device: torch.device) -> None:
    ledger = techniques.ledger
    given = ledger.asked.given().get("precision")
    if given == "tf32":
        techniques.attempt("precision", tf32, device)
    elif given == "fp32" and allows_tf32():
        ledger.note_overriding("precision", "tf32")
        techniques.undo.callback(no_tf32())
    elif ledger.applied.precision == "fp32" and allows_tf32() and has_hardware("tf32", device):
        ledger.record(precision="tf32")


def apply_to_model(
    techniques: Techniques,
    model: nn.Module,
    device: torch.device,
    block_names: Sequence[str] | None = None,
    mesh: DeviceMesh | None = None,
    keep_loss_visible: bool = False,
    why_no_graphs: str | None = None,
) -> None:
    settings, blocks = techniques.ledger.asked, find_blocks(model, block_names)
    sharding = mesh is not None and mesh["data"].size() > 1
    # FSDP2 holds weights contiguously. Only the inputs change then, and the convolutions follow them.
    _apply_layout(techniques, model, convert_weights=not sharding)
    if settings.precision == "int8":
        techniques.attempt("precision", int8, model)
    with techniques.over("cudnn_benchmark", torch.backends.cudnn.benchmark, lambda: set_cudnn_benchmark(False)):
        techniques.attempt("cudnn_benchmark", cudnn_benchmark, model, device)
    if mesh is not None:
        techniques.attempt("tensor_parallel", tensor_parallel, model, mesh["tensor"])
    with techniques.over(
        "checkpointing", "full" if is_checkpointed(model) else "none", lambda: no_checkpointing(model)
    ):
        warn = functools.partial(techniques.ledger.note, NoteKind.DIFFERENT_TRAINING)
        # The trainer has settled `auto` by now, unless there is no backward pass to plan for.
        mode = techniques.ledger.applied.checkpointing if settings.checkpointing == "auto" else settings.checkpointing
        if mode not in ("auto", "none"):
            techniques.attempt("checkpointing", checkpointing, model, blocks, mode, warn)
    by_block = mesh is not None or keep_loss_visible
    with techniques.over("compile", compile_mode(model)):
        targets = (blocks or parts(model)) if by_block else None
        mode = _compile_mode(techniques.ledger, device, why_no_graphs)
        if mode == "blocks":
            techniques.attempt("compile", compile_blocks, blocks)
        else:
            techniques.attempt("compile", compile_model, model, mode, targets)
    if settings.given().get("compile") == "none":  # also for functions outside the model, which we cannot see
        techniques.undo.callback(no_compiling())
    if mesh is not None and sharding:
        fsdp(model, blocks, mesh["data"])


def _compile_mode(ledger: Ledger, device: torch.device, why_no_graphs: str | None) -> str:
    asked = ledger.asked.compile
    if not why_no_graphs or not records_graphs(asked, device):
        return asked
    ledger.record(compile=WITHOUT_GRAPHS[asked])
    ledger.note(NoteKind.OTHER, f"compile={asked} runs without CUDA graphs, since {why_no_graphs}.")
    return WITHOUT_GRAPHS[asked]


def _apply_layout(techniques: Techniques, model: nn.Module, convert_weights: bool) -> None:
    @techniques.undo.callback
    def lay_state_back() -> None:
        for optimizer in techniques.relaid or ():
            match_layout(optimizer)

    projects_value = is_channels_last(model)
    with techniques.over("channels_last", projects_value, lambda: channels_first(model)):
        techniques.attempt("channels_last", channels_last, model, convert_weights)
    if is_channels_last(model) != projects_value:
        techniques.relaid = []


def apply_to_optimizers(techniques: Techniques, model: nn.Module, optimizers: list[torch.optim.Optimizer]) -> None:
    if techniques.relaid is not None:
        techniques.relaid += optimizers
        for optimizer in optimizers:
            match_layout(optimizer)
            techniques.undo.callback(follow_layout(optimizer))
    is_sparse = any(getattr(module, "sparse", False) is True for module in model.modules())
    with techniques.over("fused_optimizer", any(map(is_fused, optimizers)), lambda: unfused_optimizer(optimizers)):
        if techniques.ledger.asked.fused_optimizer and is_sparse:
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
    # Nothing here is ever taken back, so a default value must not switch off what the user has set up.
    chosen = Settings(**Settings(**settings).changed())
    if chosen.fused_optimizer and optimizer is None:
        raise ConfigError("fused_optimizer needs the optimizer: optimize(model, optimizer, fused_optimizer=True).")
    if chosen.checkpointing == "auto":
        raise ConfigError("checkpointing=auto rehearses steps, which needs a Trainer. Use ops, selective or full here.")
    techniques = Techniques(Ledger(chosen, announce=warnings.warn))
    device = next(model.parameters(), torch.empty(0)).device
    apply_to_model(techniques, model, device, blocks)
    if records_graphs(chosen.compile, device):
        warnings.warn(
            f"compile={chosen.compile} replays CUDA graphs, which overwrite gradients at each forward pass. "
            "If your loop accumulates gradients, use compile=default.",
            stacklevel=2,
        )
    apply_to_optimizers(techniques, model, [optimizer] if optimizer else [])
    for key, reason in techniques.ledger.no_effect.items():
        warnings.warn(f"{key} has no effect: {reason}.", stacklevel=2)
    return model
