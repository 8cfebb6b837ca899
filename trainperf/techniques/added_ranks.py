"""Make the ranks that the settings add train as the project's one device would."""

from __future__ import annotations

import random
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from trainperf._utils.optional import np
from trainperf._utils.step import Step

if TYPE_CHECKING:
    from trainperf.core.run import Run


def seed_ranks_differently(rank: int) -> None:
    """With one seed, every rank would draw the same dropout masks, noise and augmentation."""
    if rank:
        seed = (torch.initial_seed() + 1_000_003 * rank) % 2**63
        torch.manual_seed(seed)
        if np:
            np.random.seed(seed % 2**32)
        random.seed(seed)


def sync_late_weights(run: Run) -> None:
    """DDP averages the gradients of the weights that are trainable when it is made. This averages the others'."""
    model, adapter = run.model, run.adapter
    if not run.world.overrides_ranks or run.world.size == 1 or adapter.is_sharded or not adapter.is_training:
        return
    known = set(model.parameters())
    in_ddp = {param for param in known if param.requires_grad}

    def share_new_layers(step: Step, batch: Any) -> Any:
        if step.stage == "train" and isinstance(adapter.wrapped_model, DistributedDataParallel):
            for param in model.parameters():
                if param not in known:
                    known.add(param)
                    dist.broadcast(param.data, 0)
        return step.forward(batch)

    def average() -> None:
        if isinstance(adapter.wrapped_model, DistributedDataParallel) and not adapter.is_accumulating:
            _average_gradients([param for param in model.parameters() if param.requires_grad and param not in in_ddp])

    run.step_wrappers.append(share_new_layers)
    run.after_backward.append(average)


@torch.no_grad()
def _average_gradients(params: list[torch.Tensor]) -> None:
    if not params:
        return
    used = torch.tensor([param.grad is not None for param in params], dtype=torch.int32, device=params[0].device)
    dist.all_reduce(used)
    pending = []
    for param, users in zip(params, used.tolist(), strict=True):
        if users:  # one that no rank used keeps no gradient, as on one device
            param.grad = torch.zeros_like(param) if param.grad is None else param.grad.div_(dist.get_world_size())
            pending.append(dist.all_reduce(param.grad, async_op=True))
    for work in pending:
        work.wait()
