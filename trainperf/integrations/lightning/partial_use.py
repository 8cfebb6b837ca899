"""Sharded weights that only some ranks use in a step. FSDP2 assumes that all ranks do the same, and does not check."""

import functools
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from trainperf._utils.patch import wrap
from trainperf._utils.torch_internals import is_sharded
from trainperf._utils.tree import tensors_in
from trainperf.errors import Unsupported
from trainperf.integrations.lightning import lightning_internals as internals

# Comparing the ranks' paths costs a message for each block, so it ends after these steps.
_WATCHED_STEPS = 50
_END_OF_PASS = -1


class RanksDiverged(Unsupported):
    """Raised within a forward pass, which leaves the sharded model unable to go on."""


def allow_partial_use(undo: ExitStack, trainer: Any) -> None:
    """A weight that a rank leaves out adds nothing, as on one device. A whole block that it leaves out is refused."""
    from torch.distributed.fsdp import FSDPModule

    module = trainer.lightning_module
    blocks: dict[str, Any] = {name: m for name, m in module.named_modules() if name and isinstance(m, FSDPModule)}
    # On the host, so that a GPU is never waited for.
    group = dist.new_group(backend="gloo")
    _refuse_skipped_blocks(undo, trainer, blocks, group)
    _even_out_gradients(undo, trainer, [module, *blocks.values()], group)


def _refuse_skipped_blocks(undo: ExitStack, trainer: Any, blocks: dict[str, nn.Module], group: Any) -> None:
    names, module = list(blocks), trainer.lightning_module

    def compare(position: int, has_gradient: bool = False) -> None:
        """Whether a block's input needs a gradient decides when its own gradients are sent."""
        if not trainer.training or trainer.trainperf.monitor.steps >= _WATCHED_STEPS:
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
        undo.enter_context(block.register_forward_pre_hook(hook, prepend=True, with_kwargs=True))

    @wrap(undo, module, "training_step")
    def step(original: Any, *args: Any, **kwargs: Any) -> Any:
        output = original(*args, **kwargs)
        compare(_END_OF_PASS)
        return output


def _even_out_gradients(undo: ExitStack, trainer: Any, units: list[Any], group: Any) -> None:
    module = trainer.lightning_module
    shards = {name: param for name, param in module.named_parameters() if is_sharded(param)}
    positions = {name: position for position, name in enumerate(shards)}
    used = torch.zeros(len(shards), dtype=torch.int32)
    prefixes = {unit: f"{name}." if name else "" for name, unit in module.named_modules()}
    hooked: set[str] = set()
    can_fill_in = hasattr(module, "set_reduce_scatter_unused_params")  # older torch lacks it
    if can_fill_in:
        module.set_reduce_scatter_unused_params(True)

    @torch.compiler.disable
    def watch(unit: nn.Module, *_: Any) -> None:
        """While a unit computes, it holds whole weights in place of its shards. Those get the gradients."""
        for name, param in unit.named_parameters(prefixes[unit].rstrip(".")):
            if name in positions and name not in hooked and param is not shards[name] and param.requires_grad:
                hooked.add(name)
                undo.enter_context(param.register_hook(lambda _, at=positions[name]: used.__setitem__(at, 1)))

    for block in units[1:]:
        undo.enter_context(block.register_forward_pre_hook(watch))

    @wrap(undo, module, "training_step")
    def step(original: Any, *args: Any, **kwargs: Any) -> Any:
        output = original(*args, **kwargs)
        watch(module)
        return output

    @wrap(undo, trainer.precision_plugin, "post_backward")
    def settle(original: Any, *args: Any) -> Any:
        if not internals.accumulates(trainer):
            dist.all_reduce(used, group=group)
            for (name, shard), users in zip(shards.items(), used.tolist(), strict=True):
                if not users and name in hooked:  # a gradient of zeros would still bring momentum and weight decay
                    shard.grad = None
                elif 0 < users < trainer.world_size and not can_fill_in:
                    raise Unsupported(
                        f"Only some ranks used {name}, which strategy=fsdp cannot do in torch {torch.__version__}. "
                        "Upgrade torch, or use strategy=ddp."
                    )
            used.zero_()
        return original(*args)
