"""The nodes of the autograd graph, and autograd's state."""

import contextlib
import math
import sys
import traceback
from typing import Any

import torch
from torch.autograd.graph import disable_saved_tensors_hooks

from trainperf._utils.torch_internals.version import TORCH

MEAN_REDUCTION, _SUM_REDUCTION = 1, 2  # at::Reduction
SHOWS_PACKED_TENSORS = TORCH >= (2, 8)


def input_size(node: Any, slot: int) -> int:
    """The number of elements in one of the tensors that a node's operator was given."""
    source, output = node.next_functions[slot]
    return math.prod(source._input_metadata[output].shape)


def can_save(node: Any, name: str) -> bool:
    return hasattr(type(node), f"_raw_saved_{name}")


def saved_operand(node: Any, name: str) -> Any:
    """What a pack hook made of an operand that a node saved, or without one the tensor. None if it saved none."""
    if not can_save(node, name):
        return None
    if SHOWS_PACKED_TENSORS:
        return getattr(node, f"_raw_saved_{name}").data
    # It can only be unpacked. Under a checkpoint that would recompute, which needs hooks, and so fails here at once.
    with contextlib.suppress(RuntimeError), disable_saved_tensors_hooks("only looking"):
        return getattr(node, f"_saved_{name}")
    return None


def saved_option(node: Any, name: str, default: Any) -> Any:
    """An argument of the node's operator that is no tensor."""
    return getattr(node, f"_saved_{name}", default)


def nodes_made() -> int:
    """How many autograd nodes this thread has made so far."""
    return torch._C._autograd._get_sequence_nr()


def is_older(node: Any, count: int) -> bool:
    """Whether the node existed when `nodes_made` gave this count."""
    return node._sequence_nr() < count


def is_mean(node: Any) -> bool:
    return node.name().startswith("MeanBackward") or getattr(node, "_saved_reduction", None) == MEAN_REDUCTION


def reduction_divisor(node: Any) -> float | torch.Tensor | None:
    """What a sum, a mean or a loss function divides its total by. None for any other node."""
    if node.name().startswith("SumBackward") or getattr(node, "_saved_reduction", None) == _SUM_REDUCTION:
        return 1.0
    if not is_mean(node):
        return None
    if node.name().startswith("NllLoss"):  # it allows for ignored labels and class weights
        return node._saved_total_weight.float()
    return float(input_size(node, next(i for i, (source, _) in enumerate(node.next_functions) if source)))


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_being_checkpointed() -> bool:
    """Whether `torch.utils.checkpoint` is running the calling code, or a backward pass is recomputing it."""
    if in_backward() or not has_saved_tensor_hooks():
        return in_backward()
    if SHOWS_PACKED_TENSORS:
        pack, _ = torch._C._autograd._top_saved_tensors_default_hooks(False)
        return getattr(pack, "__module__", "") == "torch.utils.checkpoint"
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__") == "torch.utils.checkpoint" for frame, _ in frames)


def has_saved_tensor_hooks() -> bool:
    if SHOWS_PACKED_TENSORS:
        return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
    with contextlib.suppress(RuntimeError), disable_saved_tensors_hooks("only asking"):  # it refuses if there are any
        return False
    return True


def in_function_transform() -> bool:
    """Whether the calling code runs under `vmap`, `grad` or another transform of torch.func."""
    return torch._C._are_functorch_transforms_active()


def in_custom_function() -> bool:
    """Whether the calling code is the `forward` of an `autograd.Function`, which turns off forward-mode gradients."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
