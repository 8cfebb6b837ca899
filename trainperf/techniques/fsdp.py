"""Shard weights, gradients and optimizer state over ranks with FSDP2."""

from collections import Counter

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from trainperf.errors import Unsupported

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")


def fsdp(model: nn.Module, blocks: list[nn.Module], mesh: DeviceMesh) -> None:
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
    for step in _STEPS:
        register_fsdp_forward_method(model, step)
