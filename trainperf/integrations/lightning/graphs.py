"""CUDA graphs in a Trainer. Each replay overwrites all that the one before returned, gradients included."""

from contextlib import ExitStack
from typing import Any

import torch

from trainperf._utils.patch import wrap
from trainperf.integrations.lightning.loaders import Loaders
from trainperf.integrations.lightning.sharding import Sharded

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")


def why_no_graphs(trainer: Any, loaders: Loaders) -> str | None:
    """Gradients must not outlive a forward pass: https://github.com/pytorch/pytorch/issues/169545"""
    if isinstance(trainer.strategy, Sharded):
        return "the weights are sharded"
    if trainer.state.fn != "fit":
        return None
    if not trainer.lightning_module.automatic_optimization:
        return "the module steps by hand, and may keep gradients from one pass to the next"
    if loaders.may_split:
        return "the batch is split into micro-batches or over added ranks"
    schedules = any(hasattr(callback, "get_accumulate_grad_batches") for callback in trainer.callbacks)
    return "gradients are accumulated" if schedules or trainer.accumulate_grad_batches > 1 else None


def mark_each_batch(undo: ExitStack, trainer: Any) -> None:
    def begin_batch(original: Any, *args: Any, **kwargs: Any) -> Any:
        # Without a backward pass torch takes each compiled call for a new batch, and so one block would overwrite
        # the output of the block before it: https://github.com/pytorch/pytorch/issues/160281
        torch.compiler.cudagraph_mark_step_begin()
        return original(*args, **kwargs)

    for step in _STEPS:
        wrap(undo, trainer.strategy, step)(begin_batch)
