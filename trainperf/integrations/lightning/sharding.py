"""A Lightning strategy for FSDP2 and tensor parallelism on an unedited module."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.optim import Optimizer

from trainperf._utils.patch import override
from trainperf._utils.torch_internals import is_sharded, local, remove_sharding_state
from trainperf.errors import Unsupported
from trainperf.integrations.lightning import lightning_internals as internals
from trainperf.integrations.lightning.checkpoints import gathered, placed_like

_AVERAGERS = ("WeightAveraging", "StochasticWeightAveraging")

if TYPE_CHECKING:
    from lightning.pytorch.strategies import DDPStrategy as _Base
else:
    _Base = object


def sharded_strategy(trainer: Any, tensor_parallel: int) -> Any:
    return internals.subclass_with(ShardedStrategy, internals.part_of(trainer, "strategies").DDPStrategy)(
        tensor_parallel
    )


class ShardedStrategy(_Base):
    """The techniques do the sharding; this keeps clipping, optimizers and checkpoints working on the result.

    Lightning's ModelParallelStrategy would need `configure_model`, and refuses fp16.
    """

    def __init__(self, tensor_parallel: int) -> None:
        super().__init__()
        self.tensor_parallel = tensor_parallel
        self._syncs, self._failed = True, False

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        size = self.tensor_parallel
        return {"num_replicas": self.num_nodes * self.num_processes // size, "rank": self.global_rank // size}

    def make_mesh(self) -> DeviceMesh:
        """Called before the model is sharded. Each rank keeps a slice of its own copy, so they are made equal."""
        module = self.lightning_module
        assert module is not None
        if not module.automatic_optimization:
            raise Unsupported("Sharding needs automatic optimization, and this module steps by hand. Use strategy=ddp.")
        for callback in module.trainer.callbacks:  # type: ignore[attr-defined]
            if any(kind.__name__ in _AVERAGERS for kind in type(callback).__mro__):
                raise Unsupported(
                    f"{type(callback).__name__} averages a whole copy of the weights, and they are sharded. "
                    "Use strategy=ddp."
                )
        self._broadcast(t for t in (*module.parameters(), *module.buffers()) if not torch.nn.parameter.is_lazy(t))
        shape = self.world_size // self.tensor_parallel, self.tensor_parallel
        return init_device_mesh(self.root_device.type, shape, mesh_dim_names=("data", "tensor"))

    def _broadcast(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            moved = tensor.data.to(self.root_device).contiguous()
            dist.broadcast(moved, 0)
            tensor.data.copy_(moved)

    def setup(self, trainer: Any) -> None:
        assert self.accelerator is not None and self.model is not None
        self.accelerator.setup(trainer)
        if trainer.state.fn == "fit" and internals.syncs_batch_norm(self):
            raise Unsupported("sync_batchnorm replaces layers, which cannot be done once they are sharded. Use ddp.")
        self.model_to_device()
        if trainer.state.fn == "fit":
            self.setup_optimizers(trainer)
            for optimizer in self.optimizers:
                _split_groups_by_mesh(optimizer)
        self.setup_precision_plugin()
        override(self.precision_plugin, "clip_grad_by_norm", clip_by_norm)
        override(self.precision_plugin, "clip_grad_by_value", clip_by_value)

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        require = getattr(self.model, "set_requires_gradient_sync", lambda _: None)
        before, self._syncs = self._syncs, False  # micro-batches may lie within the project's own accumulation
        require(False)
        try:
            yield
        finally:
            self._syncs = before
            require(before)

    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        self._failed = True

    def teardown(self) -> None:
        # Stopped within a forward pass, FSDP2 cannot move its weights to the host, and would hide the first error.
        with contextlib.suppress(Exception) if self._failed else contextlib.nullcontext():
            super().teardown()
        self._failed = False

    def on_validation_start(self) -> None:
        # As DDP does, so that all ranks validate with the BatchNorm statistics that will be saved.
        assert self.model is not None
        self._broadcast(self.model.buffers())

    def on_validation_end(self) -> None:
        # With no backward pass, nothing else would put the root's weights back.
        getattr(self.model, "reshard", lambda: None)()

    on_test_end = on_predict_end = on_validation_end

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        super().save_checkpoint(gathered(checkpoint, keep=self.is_global_zero), filepath, storage_options)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        own = self.lightning_module.state_dict()
        weights = {key: placed_like(value, own.get(key)) for key, value in checkpoint["state_dict"].items()}
        self.lightning_module.load_state_dict(weights, strict=strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            params = [p for group in optimizer.param_groups for p in group["params"]]
            state = {
                i: {key: placed_like(value, params[i]) for key, value in values.items()}
                for i, values in saved["state"].items()
            }
            optimizer.load_state_dict(saved | {"state": state})


def unshard(strategy: Any) -> None:
    """Make the module plain again, for ranks that are about to end. All call it, and the first gets whole tensors."""
    module, keep = strategy.lightning_module, strategy.is_global_zero
    getattr(module, "reshard", lambda: None)()
    whole: dict[torch.Tensor, torch.nn.Parameter] = {}
    for param in filter(is_sharded, module.parameters()):
        data = gathered(param.detach(), keep)
        if keep:
            whole[param] = torch.nn.Parameter(data, param.requires_grad)
    states = [[gathered(dict(state), keep) for state in optimizer.state.values()] for optimizer in strategy.optimizers]
    if not keep:
        return
    for optimizer, gathered_states in zip(strategy.optimizers, states, strict=True):
        params = [whole.get(param, param) for param in optimizer.state]
        optimizer.state = defaultdict(dict, zip(params, gathered_states, strict=True))
        for group in optimizer.param_groups:
            group["params"] = [whole.get(param, param) for param in group["params"]]
    for name in ("training_step", "validation_step", "test_step", "predict_step") if hasattr(module, "reshard") else ():
        vars(module).pop(name, None)  # FSDP2's wrappers
    for layer in module.modules():
        remove_sharding_state(layer)
        for name, param in list(layer.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(layer, name, whole.get(param, param))


def _by_mesh(tensors: Iterable[torch.Tensor]) -> list[list[torch.Tensor]]:
    groups = defaultdict(list)
    for tensor in tensors:
        groups[getattr(tensor, "device_mesh", None)].append(tensor)
    return list(groups.values())


def _split_groups_by_mesh(optimizer: Optimizer) -> None:
    """`foreach` and fused kernels cannot mix meshes. The groups are split only during a step: schedulers count them."""
    whole: list[list[dict[str, Any]]] = []

    def split(*_: Any) -> None:
        whole.append(optimizer.param_groups)
        optimizer.param_groups = [g | {"params": part} for g in whole[-1] for part in _by_mesh(g["params"])]

    def join(*_: Any) -> None:
        optimizer.param_groups = whole.pop()

    if any(len(_by_mesh(group["params"])) > 1 for group in optimizer.param_groups):
        optimizer.register_step_pre_hook(split)
        optimizer.register_step_post_hook(join)


def _gradients(optimizer: Optimizer) -> list[torch.Tensor]:
    return [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]


def clip_by_norm(optimizer: Optimizer, limit: float) -> None:
    """torch's own clipping cannot mix meshes, so each mesh's norm is computed separately."""
    groups = _by_mesh(p for group in optimizer.param_groups for p in group["params"] if p.grad is not None)
    norms: list[Any] = [torch.nn.utils.get_total_norm([p.grad for p in params]) for params in groups]  # type: ignore[misc]
    if norms:
        total = torch.stack([norm.full_tensor() if is_sharded(norm) else norm for norm in norms]).norm()
        for params in groups:
            torch.nn.utils.clip_grads_with_norm_(params, limit, total)


@torch.no_grad()
def clip_by_value(optimizer: Optimizer, limit: float) -> None:
    for grad in _gradients(optimizer):
        local(grad).clamp_(-limit, limit)
