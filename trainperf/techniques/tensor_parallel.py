"""Split single layers over ranks, by the plan that the module gives."""

from fnmatch import fnmatchcase

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from trainperf.errors import Unsupported


def tensor_parallel(model: nn.Module, mesh: DeviceMesh) -> None:
    """`model.tensor_parallel_plan` maps paths such as `blocks.*.up` to "colwise", "rowwise" or a ParallelStyle."""
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    plan = getattr(model, "tensor_parallel_plan", None)
    plan = plan(mesh.size()) if callable(plan) else plan
    if not plan:
        raise Unsupported(
            f"tensor_parallel={mesh.size()} needs a plan, and {type(model).__name__} has no tensor_parallel_plan. "
            "Add one (docs/scaling.md), or use strategy=fsdp, which needs none."
        )
    styles = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}
    for pattern, style in plan.items():
        depth = pattern.count(".")
        layers = {p: m for p, m in model.named_modules() if p.count(".") == depth and fnmatchcase(p, pattern)}
        if not layers:
            raise Unsupported(f"tensor_parallel_plan names {pattern}, which matches no module.")
        if isinstance(style, str) and style not in styles:
            raise Unsupported(f"tensor_parallel_plan: {pattern} must be colwise, rowwise or a ParallelStyle.")
        for path, layer in layers.items():
            width = getattr(layer, "out_features" if style == "colwise" else "in_features", 0)
            if isinstance(style, str) and width % mesh.size():
                raise Unsupported(f"tensor_parallel={mesh.size()} does not divide the {width} features of {path}.")
            parallelize_module(layer, mesh, styles[style]() if isinstance(style, str) else style)
