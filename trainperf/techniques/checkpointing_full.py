"""Run a block twice: in the forward pass without keeping its activations, and again in the backward pass."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from trainperf._utils import snapshot_entries as entries
from trainperf._utils import torch_internals
from trainperf._utils.rng import global_generators
from trainperf._utils.tree import tensors_in
from trainperf.techniques.checkpointing_state import BlockSnapshot

# A checked call compares the weights before and after it, and its output with that of its recomputation.
# Each call of a block is checked until its first recomputation, and then one in this many.
_CHECK_EVERY = 100
_SAMPLE_ELEMENTS = 1024
# Is told why a block cannot be recomputed, and whether this was the first time that it was.
Report = Callable[[str, bool], object]


@dataclass
class BlockHistory:
    """What a block's earlier calls did. Each precaution costs time or memory, and is taken only if needed."""

    name: str
    report: Report | None = None
    calls: int = 0
    was_recomputed: bool = False
    inputs_change: bool = False
    weights_change: bool = False
    draws: bool = False
    modes: set[bool] = field(default_factory=set)  # the values of `training` that it has run in
    disabled: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockHistory, (self.name,)  # a copy of the model is not part of this run

    def report_inexact(self, cause: str) -> None:
        problem = f"cannot recompute {self.name} exactly: {cause}"
        if self.report:
            self.report(problem, not self.was_recomputed)
        elif not self.disabled:
            warnings.warn(f"checkpointing {problem}. One step's gradient may be wrong.", stacklevel=1)
        self.disabled = True


def recomputing_forward(
    block: nn.Module, original: Callable[..., Any] | None, history: BlockHistory, /, *args: Any, **kwargs: Any
) -> Any:
    def forward(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if original else type(block).forward(block, *args, **kwargs)

    def compiled(*args: Any) -> Any:
        if torch.compiler.is_compiling():  # the compiler applies each side effect once, or falls back to eager
            return forward(*args, **kwargs)
        # These hooks hide everything from the checkpoint around this function, so that it has nothing to recompute.
        with saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor):
            return _checkpoint(block, forward, history, args, kwargs)

    if history.disabled or not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    if torch.compiler.is_compiling():
        return checkpoint(compiled, *args, use_reentrant=False)
    return _checkpoint(block, forward, history, args, kwargs)


@torch_internals.never_compiled
def _checkpoint(block: nn.Module, forward: Callable[..., Any], history: BlockHistory, args: Any, kwargs: Any) -> Any:
    weights = list(block.parameters())
    is_lazy = any(map(nn.parameter.is_lazy, [*weights, *block.buffers()]))
    if is_lazy or torch_internals.is_being_checkpointed():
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
        history: BlockHistory,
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
