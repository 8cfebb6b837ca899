"""Shard weights, gradients and optimizer state over ranks with FSDP2."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from trainperf._utils.patch import wrap
from trainperf._utils.torch_internals import is_sharded
from trainperf._utils.tree import tensors_in
from trainperf.errors import Unsupported

if TYPE_CHECKING:
    from trainperf.core.run import Run

# Comparing the ranks' paths costs a message for each block, so it ends after these steps.
_WATCHED_STEPS = 50
_END_OF_PASS = -1


class RanksDiverged(Unsupported):
    """Raised within a forward pass, which leaves the sharded model unable to go on."""


def fsdp(model: nn.Module, blocks: list[nn.Module], mesh: DeviceMesh, step_methods: Iterable[str]) -> None:
    from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

    for name, param in model.named_parameters():
        if nn.parameter.is_lazy(param) or param.dim() == 0:
            fix = "Give it its size" if nn.parameter.is_lazy(param) else "Give it the shape (1,)"
            raise Unsupported(f"strategy=fsdp cannot shard {name}, which has no dimensions. {fix}, or use ddp.")
    uses = Counter(param for _, param in model.named_parameters(remove_duplicate=False))
    for block in blocks:
        inside = Counter(param for _, param in block.named_parameters(remove_duplicate=False))
        if all(uses[param] == count for param, count in inside.items()):  # tied weights stay with the root
            fully_shard(block, mesh=mesh)
    # Without the root, the weights outside the blocks would drift apart between ranks.
    fully_shard(model, mesh=mesh)
    for method in step_methods:
        register_fsdp_forward_method(model, method)


def allow_unused_weights(run: Run) -> None:
    """FSDP2 assumes that all ranks use the same weights in a step, and does not check.

    With this, a weight that a rank leaves out adds nothing, as on one device. Leaving out a whole block is refused.
    """
    from torch.distributed.fsdp import FSDPModule

    blocks: dict[str, Any] = {name: m for name, m in run.model.named_modules() if name and isinstance(m, FSDPModule)}
    group = dist.new_group(backend="gloo")  # on the host, so that a GPU is never waited for
    _refuse_skipped_blocks(run, blocks, group)
    _drop_unused_gradients(run, blocks, group)


def _refuse_skipped_blocks(run: Run, blocks: dict[str, nn.Module], group: Any) -> None:
    names, is_watching = list(blocks), False

    def compare(position: int, has_gradient: bool = False) -> None:
        """Whether a block's input needs a gradient decides when its own gradients are sent."""
        if not is_watching:
            return
        extremes = torch.tensor([[position, has_gradient], [-position, -has_gradient]])
        dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
        if extremes.sum(0).any():
            raise RanksDiverged(
                f"strategy=fsdp needs every rank to take the same path, and they part at {names[extremes[0, 0]]}. "
                "Name larger blocks with `blocks`, or use strategy=ddp."
            )

    @torch.compiler.disable
    def enter(position: int, block: nn.Module, args: Any, kwargs: Any) -> None:
        compare(position, any(tensor.requires_grad for tensor in tensors_in([args, kwargs])))

    for position, block in enumerate(blocks.values()):
        hook = functools.partial(enter, position)
        run.undo.enter_context(block.register_forward_pre_hook(hook, prepend=True, with_kwargs=True))

    @wrap(run.undo, run.model, run.adapter.step_methods["train"])
    def step(original: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_watching
        is_watching = run.monitor.steps < _WATCHED_STEPS
        try:
            output = original(*args, **kwargs)
            compare(_END_OF_PASS)
            return output
        finally:
            is_watching = False


def _drop_unused_gradients(run: Run, blocks: dict[str, nn.Module], group: Any) -> None:
    model: Any = run.model
    shards = {name: param for name, param in model.named_parameters() if is_sharded(param)}
    positions = {name: position for position, name in enumerate(shards)}
    used = torch.zeros(len(shards), dtype=torch.int32)
    hooked: set[str] = set()
    can_fill_in = hasattr(model, "set_reduce_scatter_unused_params")  # older torch lacks it
    if can_fill_in:
        model.set_reduce_scatter_unused_params(True)

    @torch.compiler.disable
    def watch(prefix: str, unit: nn.Module, *_: Any) -> None:
        """While a unit computes, it holds whole weights in place of its shards. Those get the gradients."""
        for name, param in unit.named_parameters(prefix):
            if name in positions and name not in hooked and param is not shards[name] and param.requires_grad:
                hooked.add(name)
                run.undo.enter_context(param.register_hook(lambda _, at=positions[name]: used.__setitem__(at, 1)))

    for name, block in blocks.items():
        run.undo.enter_context(block.register_forward_pre_hook(functools.partial(watch, name)))

    @wrap(run.undo, model, run.adapter.step_methods["train"])
    def step(original: Any, *args: Any, **kwargs: Any) -> Any:
        output = original(*args, **kwargs)
        watch("", model)
        return output

    @run.after_backward.append
    def drop() -> None:
        if run.adapter.is_accumulating:
            return
        dist.all_reduce(used, group=group)
        for (name, shard), users in zip(shards.items(), used.tolist(), strict=True):
            if not users and name in hooked:  # a gradient of zeros would still bring momentum and weight decay
                shard.grad = None
            elif 0 < users < run.world.size and not can_fill_in:
                raise Unsupported(
                    f"Only some ranks used {name}, which strategy=fsdp cannot do in torch {torch.__version__}. "
                    "Upgrade torch, or use strategy=ddp."
                )
        used.zero_()
