"""Make the ranks that the settings add train as the project's one device would."""

import random
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch.utilities.seed import isolate_rng
from torch.nn.parallel import DistributedDataParallel

from trainperf._utils.patch import wrap
from trainperf.integrations.lightning import lightning_internals as internals


def act_as_one_device(undo: ExitStack, trainer: Any) -> None:
    strategy = trainer.strategy

    @wrap(undo, strategy, "setup_environment")
    def join(original: Any) -> None:
        # Lightning seeds again when it joins the ranks, which would shuffle the data unlike one device does.
        with isolate_rng(include_cuda=False):
            original()

    if trainer.world_size == 1:
        return

    @internals.around_plateau_metric(undo, trainer)
    def agree(original: Any, name: str) -> Any:
        # Logged without sync_dist, it would differ by rank, and then so would the learning rates.
        value = original(name)
        return value if value is None else strategy.reduce(value.to(strategy.root_device, copy=True))

    if isinstance(strategy, internals.part_of(trainer, "strategies").DDPStrategy):
        options = internals.ddp_options(strategy)
        if not options.get("static_graph"):
            options["find_unused_parameters"] = True  # spare heads, GANs, and layers that some batches skip
        options.setdefault("gradient_as_bucket_view", True)
        _sync_late_weights(undo, trainer)


def draw_apart(rank: int) -> None:
    """With one seed, every rank would draw the same dropout masks, noise and augmentation."""
    if rank:
        seed = (torch.initial_seed() + 1_000_003 * rank) % 2**63
        torch.manual_seed(seed)
        np.random.seed(seed % 2**32)
        random.seed(seed)


def _sync_late_weights(undo: ExitStack, trainer: Any) -> None:
    """DDP averages the gradients of the weights that were trainable when it was made. This averages the others'."""
    strategy = trainer.strategy
    in_ddp: set[torch.Tensor] = set()
    known: set[torch.Tensor] = set()

    @wrap(undo, strategy, "configure_ddp")
    def configure(original: Any) -> None:
        original()
        known.update(strategy.model.parameters())
        in_ddp.update(param for param in known if param.requires_grad)

    @wrap(undo, strategy, "on_train_batch_start")
    def share_new_layers(original: Any, *args: Any) -> None:
        original(*args)
        for param in strategy.model.parameters() if known else ():
            if param not in known:
                known.add(param)
                dist.broadcast(param.data, 0)

    @wrap(undo, trainer.precision_plugin, "post_backward")
    def average(original: Any, *args: Any) -> Any:
        model = strategy.model
        if isinstance(model, DistributedDataParallel) and not internals.accumulates(trainer):
            _average_gradients([param for param in model.parameters() if param.requires_grad and param not in in_ddp])
        return original(*args)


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
