"""Recompute each block's activations in the backward pass instead of keeping them."""

from __future__ import annotations

import functools
import itertools
import types
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from trainperf._utils import snapshot_entries as entries
from trainperf._utils import torch_internals
from trainperf._utils.patch import Undo, override, undo_all
from trainperf._utils.rng import global_generators
from trainperf._utils.tree import tensors_in
from trainperf.errors import NoEffect, Unsupported
from trainperf.records.notes import NoteKind
from trainperf.settings import CHECKPOINTING_COUNTS
from trainperf.techniques.blocks import NO_BLOCKS
from trainperf.techniques.checkpointing_ops import OperatorRecomputation, keep_costly_results
from trainperf.techniques.checkpointing_state import BlockSnapshot

if TYPE_CHECKING:
    from trainperf.core.run import Run

# The switches of Hugging Face's models, and of timm's.
_SWITCHES = ("gradient_checkpointing", "grad_checkpointing")
# A checked call compares the weights before and after it, and its output with that of its recomputation.
# Each call of a block is checked until its first recomputation, and then one in this many.
_CHECK_EVERY = 100
_SAMPLE_ELEMENTS = 1024


def apply_checkpointing(run: Run, blocks: list[nn.Module]) -> None:
    model, asked = run.model, run.settings.checkpointing
    if "checkpointing" in run.settings.given():
        run.undo.callback(_unwrap_blocks(model))
    mode = run.ledger.applied.checkpointing if asked == "auto" else asked

    def wrap_blocks() -> Undo | None:
        if mode == "none" or (mode == "auto" and blocks):  # it stays unsettled where there is no backward pass
            return None
        return checkpointing(model, blocks, mode, functools.partial(run.ledger.note, NoteKind.DIFFERENT_TRAINING))

    own = "full" if is_checkpointed(model) else "none"
    run.apply("checkpointing", wrap_blocks, own=own, switch_off=lambda: no_checkpointing(model))


def block_modes(value: str, blocks: int) -> list[str]:
    """`none`, `ops` or `full` for each block. The first blocks go first, since their activations are held longest."""
    if counts := CHECKPOINTING_COUNTS.fullmatch(value):
        return (["full"] * int(counts[1]) + ["ops"] * int(counts[2]) + ["none"] * blocks)[:blocks]
    if value == "selective":
        return ["none" if position % 2 else "full" for position in range(blocks)]
    return [value] * blocks


def modes_by_memory(blocks: int) -> list[str]:
    """Values of the setting, from the least memory to the least recomputation. `ops` saves the most for its time."""
    in_full = [f"{count}full+{blocks - count}ops" for count in range(blocks - 1, 0, -1)]
    cheap = [f"0full+{count}ops" for count in range(blocks - 1, 0, -1)]
    return ["full", *in_full, "ops", *cheap, "none"]


def checkpointing(
    model: nn.Module, blocks: list[nn.Module], mode: str, warn: Callable[[str], object] = warnings.warn
) -> Undo:
    """`warn` is told if a block turns out, after its first step, not to repeat itself."""
    if not blocks:
        raise NoEffect(NO_BLOCKS)
    covered = {inner for module, _ in _switched_on(model) for inner in module.modules()}
    modes = dict(zip(blocks, block_modes(mode, len(blocks)), strict=True))
    if set(modes.values()) == {"none"}:
        raise NoEffect("it names no block")
    chosen = [block for block in blocks if modes[block] != "none" and block not in covered]
    if not chosen:
        raise NoEffect("the project checkpoints its blocks already")
    names = {module: name for name, module in model.named_modules()}

    def forward_of(block: nn.Module) -> Callable[..., Any]:
        """No wrapper module, so parameter names stay. A partial, unlike a closure, follows a deep copy of the block."""
        original = vars(block).get("forward")
        if modes[block] == "ops":
            return functools.partial(_forward_by_operator, block, original, OperatorRecomputation(block))
        return functools.partial(_forward, block, original, _BlockHistory(names[block], warn))

    return undo_all([override(block, "forward", forward_of(block)) for block in chosen])


def is_checkpointed(model: nn.Module) -> bool:
    """Whether the project has switched on its model's own checkpointing."""
    return bool(_switched_on(model))


def found_no_cheap_operator(model: nn.Module) -> bool:
    """Whether blocks have run under `ops`, outside compiled code, and have kept all that they would have without it."""
    arguments = (argument for layer in model.modules() for argument in getattr(vars(layer).get("forward"), "args", ()))
    ran = [each for each in arguments if isinstance(each, OperatorRecomputation) and each.calls]
    return bool(ran) and not any(each.has_saved for each in ran)


def no_checkpointing(model: nn.Module) -> Undo:
    return undo_all([override(module, switch, False) for module, switch in _switched_on(model)])


def _unwrap_blocks(model: nn.Module) -> Undo:
    """Switch off what `checkpointing` has been applied to the model before, as by `optimize` or an outer run."""
    wrappers = (vars(module).get("forward") for module in model.modules())
    ours = [each.args for each in wrappers if getattr(each, "func", None) in (_forward, _forward_by_operator)]  # type: ignore[union-attr]
    return undo_all(
        override(block, "forward", original or types.MethodType(type(block).forward, block))
        for block, original, _ in ours
    )


def _switched_on(model: nn.Module) -> list[tuple[nn.Module, str]]:
    return [(module, switch) for module in model.modules() for switch in _SWITCHES if vars(module).get(switch) is True]


def _forward_by_operator(
    block: nn.Module,
    original: Callable[..., Any] | None,
    state: OperatorRecomputation,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    def forward(*args: Any) -> Any:
        return original(*args, **kwargs) if original else type(block).forward(block, *args, **kwargs)

    def compiled(*args: Any) -> Any:
        # If the compiler falls back to eager, our hooks hide everything from the checkpoint around this function.
        return forward(*args) if torch.compiler.is_compiling() else _with_saved_tensor_hooks(forward, state, args)

    if not torch.is_grad_enabled():
        return forward(*args)
    if torch.compiler.is_compiling():
        return checkpoint(compiled, *args, use_reentrant=False, context_fn=keep_costly_results)
    # The project's own hooks, such as those of `save_on_cpu` or `checkpoint`, must go on seeing each tensor.
    if torch_internals.has_saved_tensor_hooks() or torch_internals.in_function_transform():
        return forward(*args)
    return _with_saved_tensor_hooks(forward, state, args)


@torch_internals.never_compiled
def _with_saved_tensor_hooks(forward: Callable[..., Any], state: OperatorRecomputation, args: Any) -> Any:
    with state.hooks():
        return forward(*args)


@dataclass
class _BlockHistory:
    """What a block's earlier calls did. Each precaution costs time or memory, and is taken only if needed."""

    name: str
    warn: Callable[[str], object] = warnings.warn
    calls: int = 0
    was_recomputed: bool = False
    inputs_change: bool = False
    weights_change: bool = False
    draws: bool = False
    modes: set[bool] = field(default_factory=set)  # the values of `training` that it has run in
    disabled: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _BlockHistory, (self.name,)  # a copy of the model is not part of this run

    def report_inexact(self, cause: str) -> None:
        """Refuse in the first step. Later, stop checkpointing this block, so that the training is not lost."""
        problem = f"checkpointing cannot recompute {self.name} exactly: {cause}."
        if not self.was_recomputed:
            raise Unsupported(f"{problem} Leave it out of blocks=, or use checkpointing=none.")
        if not self.disabled:
            self.warn(f"{problem} One step's gradient may be wrong, and the block is no longer checkpointed.")
        self.disabled = True


def _forward(
    block: nn.Module, original: Callable[..., Any] | None, history: _BlockHistory, /, *args: Any, **kwargs: Any
) -> Any:
    def forward(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if original else type(block).forward(block, *args, **kwargs)

    def compiled(*args: Any) -> Any:
        if torch.compiler.is_compiling():  # the compiler applies each side effect once, or falls back to eager
            return forward(*args, **kwargs)
        # These hooks hide everything from the checkpoint around this function, so that it has nothing to recompute.
        with saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor):
            return _checkpoint(block, forward, history, args, kwargs)

    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    if torch.compiler.is_compiling():
        return checkpoint(compiled, *args, use_reentrant=False)
    return _checkpoint(block, forward, history, args, kwargs)


@torch_internals.never_compiled
def _checkpoint(block: nn.Module, forward: Callable[..., Any], history: _BlockHistory, args: Any, kwargs: Any) -> Any:
    weights = list(block.parameters())
    is_lazy = any(map(nn.parameter.is_lazy, [*weights, *block.buffers()]))
    if history.disabled or is_lazy or torch_internals.is_being_checkpointed():
        return forward(*args, **kwargs)
    if torch_internals.in_function_transform():  # torch.func cannot recompute
        return forward(*args, **kwargs)
    if not any(tensor.requires_grad for tensor in itertools.chain(weights, tensors_in([args, kwargs]))):
        return forward(*args, **kwargs)  # it is frozen, and keeps no activations
    call = _Call(block, forward, history, weights, args, kwargs)
    # RReLU saves its noise before it draws it, so stopping at the last saved tensor would leave it empty.
    # https://github.com/pytorch/pytorch/issues/193671
    stop_early = block.training in history.modes and not history.draws and not call.is_checked
    with set_checkpoint_early_stop(stop_early):
        # torch learns from the argument which device's generator and autocast state to replay.
        return checkpoint(call, torch.empty(0, device=call.device), use_reentrant=False)


class _Call:
    """One call of a block. The first run is the forward pass, and each later one a recomputation."""

    def __init__(
        self,
        block: nn.Module,
        forward: Callable[..., Any],
        history: _BlockHistory,
        weights: list[nn.Parameter],
        args: Any,
        kwargs: Any,
    ) -> None:
        self.block, self.forward, self.history, self.weights = block, forward, history, weights
        self.device = next(itertools.chain(weights, tensors_in([args, kwargs]))).device
        self.is_checked = not history.was_recomputed or history.calls % _CHECK_EVERY == 0
        history.calls += 1
        # Until a recomputation has shown whether the inputs are changed in place, copies wait on the host.
        copy_to = None if history.was_recomputed else "host"
        self.snapshot = BlockSnapshot(block, args, kwargs, "device" if history.inputs_change else copy_to)
        self.trainable = [weight.requires_grad for weight in weights]
        self.has_run = False

    def __call__(self, _: torch.Tensor) -> Any:
        return self._recompute() if self.has_run else self._run()

    def _run(self) -> Any:
        history, snapshot, random_state = self.history, self.snapshot, _random_state(self.device)
        values = [entries.TensorValues("", weight) for weight in self.weights if self._may_change(weight)]
        self.versions = {weight: torch_internals.version_of(weight) for weight in self.weights}
        output = self.forward(*snapshot.args, **snapshot.kwargs)
        self.has_run = True
        snapshot.finish()
        if self.is_checked:
            self.samples = _samples(output)
            history.weights_change |= any(any(entry.changes()) for entry in values) or self._weights_changed()
        # A check copies every weight, and holds the copies no longer than it must.
        values = [entry for entry in values if history.weights_change or _is_statistic(entry.tensor)]
        snapshot.entries += values
        for entry in values:
            self.versions.pop(entry.tensor, None)  # type: ignore[call-overload]
        history.draws = history.draws or not torch.equal(random_state, _random_state(self.device))
        history.modes.add(self.block.training)
        return output

    def _may_change(self, weight: nn.Parameter) -> bool:
        wanted = self.is_checked or self.history.weights_change or _is_statistic(weight)
        return wanted and entries.has_plain_memory(torch_internals.local(weight))

    def _weights_changed(self) -> bool:
        return any(torch_internals.version_of(weight) != version for weight, version in self.versions.items())

    def _recompute(self) -> None:
        history, snapshot = self.history, self.snapshot
        changed = [watched for watched in snapshot.inputs.values() if watched.changed]
        history.inputs_change |= bool(changed)
        if any(watched.copy is None for watched in changed):
            history.report_inexact("its input was changed in place")
        if self._weights_changed():
            history.report_inexact("its weights were changed between its forward and backward passes")
        trainable_now = _set_trainable(self.weights, self.trainable)
        try:
            with snapshot.restored():
                output = self.forward(*snapshot.args, **snapshot.kwargs)
                # Now, since the output may be an object that the end of the recomputation puts back.
                samples = _samples(output) if self.is_checked else []
        finally:
            _set_trainable(self.weights, trainable_now)
        if self.is_checked and not _are_close(self.samples, samples):
            history.report_inexact("it gave another output, so it reads state or randomness from outside the model")
        history.was_recomputed = True


def _is_statistic(weight: torch.Tensor) -> bool:
    """Some layers keep running averages, such as a codebook, in small frozen parameters."""
    return not weight.requires_grad and weight.numel() <= entries.LARGE_ELEMENTS


def _set_trainable(weights: list[nn.Parameter], flags: list[bool]) -> list[bool]:
    """Which tensors an operator saves depends on these flags, and a GAN toggles them. Returns the former ones."""
    before = [weight.requires_grad for weight in weights]
    if before != flags:
        for weight, flag in zip(weights, flags, strict=True):
            weight.requires_grad_(flag)
    return before


def _random_state(device: torch.device) -> torch.Tensor:
    return global_generators(device)["torch" if device.type == "cpu" else device.type].get_state()


def _samples(output: Any) -> list[torch.Tensor]:
    """Some elements of each output that has a gradient."""
    tensors = [torch_internals.local(tensor).detach() for tensor in tensors_in(output) if tensor.requires_grad]
    flat = [tensor.flatten() for tensor in tensors if entries.has_plain_memory(tensor)]
    # An odd stride, so that it does not meet the same channel each time.
    return [tensor[:: len(tensor) // _SAMPLE_ELEMENTS | 1].real.float().nan_to_num(0, 0, 0) for tensor in flat]


def _are_close(first: list[torch.Tensor], second: list[torch.Tensor]) -> bool:
    """An accelerator adds in another order each time, which in half precision can move a sum by a few percent."""
    if [tensor.shape for tensor in first] != [tensor.shape for tensor in second]:
        return False
    pairs = zip(first, second, strict=True)
    return all((a - b).norm() <= (1e-3 if a.is_cpu else 0.05) * a.norm() for a, b in pairs)
