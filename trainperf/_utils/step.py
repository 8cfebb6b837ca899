"""The step function of a model, which takes a batch and gives a loss."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch

from trainperf._utils import torch_internals
from trainperf._utils.tree import tree_map, walk


class Step(NamedTuple):
    """How to run the step on the current batch. A technique may run it on other samples, or several times."""

    stage: str  # train, validate, test or predict
    function: Callable[[Any], Any]  # the user's own code and nothing else. Replays call this
    forward: Callable[[Any], Any]  # as the framework calls it: under autocast, and through DDP
    loader_index: int = 0
    # For a technique that runs backward passes itself.
    zero_grad: Callable[[], object] | None = None  # None if this batch adds to the gradients of the one before
    backward: Callable[[torch.Tensor], object] = torch.Tensor.backward  # with loss scaling, and without hooks
    no_sync: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext


# Takes the place of `step.forward(batch)`.
StepWrapper = Callable[[Step, Any], Any]


def loss_of(output: Any) -> torch.Tensor | None:
    """The scalar loss in a step's output, which is the loss itself or a mapping with the key "loss"."""
    loss = output.get("loss") if isinstance(output, Mapping) else output
    return loss if torch.is_tensor(loss) and loss.numel() == 1 else None


@runtime_checkable
class _GraphBatch(Protocol):
    """As in PyTorch Geometric."""

    def __call__(self) -> Any: ...

    def clone(self) -> Any: ...


def copy_batch(batch: Any) -> Any:
    """With its tensors cloned, since a step may change its batch in place."""

    def copied(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.detach().clone().requires_grad_(value.requires_grad)
        return value if isinstance(value, Iterator) else value.clone()

    return tree_map(batch, (torch.Tensor, Iterator, _GraphBatch), copied)


def contents_of(batch: Any) -> list[tuple[int, int]]:
    """It differs once a step has changed its batch in place, or taken something out of it."""
    return [(id(each), torch_internals.version_of(each) if torch.is_tensor(each) else 0) for each in walk(batch)]
