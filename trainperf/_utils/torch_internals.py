"""Every private name of torch that trainperf uses. A test fails by name when one is gone."""

import functools
import itertools
import math
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

from trainperf._utils.versions import require

require("torch")

# Modules

BatchNorm = nn.modules.batchnorm._BatchNorm
Convolution = nn.modules.conv._ConvNd
# The attribute in which `Module.compile` keeps the compiled call.
COMPILED_CALL = "_compiled_call_impl"
# What torch itself keeps in a module's `__dict__`: its parameters, children, hooks and mode.
MODULE_ATTRIBUTES = frozenset({*vars(nn.Module()), COMPILED_CALL})
FSDP_ATTRIBUTE_PREFIXES = ("__composable_api_", "_is_fsdp_", "_fsdp_")
_HOOK_TABLES = [name for name, value in vars(nn.Module()).items() if "hooks" in name and isinstance(value, dict)]
_HOOK_TABLES += ["_non_persistent_buffers_set"]


def is_bookkeeping(attribute: str) -> bool:
    """Whether this attribute of a module is torch's own business: FSDP's, a recurrent layer's or the compiler's."""
    return attribute.startswith((*FSDP_ATTRIBUTE_PREFIXES, "_flat_weight", COMPILED_CALL))


def is_managed_by_fsdp(module: nn.Module) -> bool:
    return vars(module).get("_is_fsdp_managed_module", False)


def is_persistent(module: nn.Module, name: str) -> bool:
    """Whether a buffer goes into the state dict."""
    return name not in module._non_persistent_buffers_set


def hook_tables_of(owner: nn.Module | torch.Tensor) -> list[Any]:
    """Every table of hooks. A module's also include the set of its buffers that stay out of the state dict."""
    if isinstance(owner, torch.Tensor):
        return [owner._backward_hooks or {}, owner._post_accumulate_grad_hooks or {}]
    return list(map(vars(owner).get, _HOOK_TABLES, itertools.repeat({})))


def tables_of(module: nn.Module) -> list[Any]:
    """The module's own tables of parameters, buffers and children."""
    return [module._parameters, module._buffers, module._modules]


def forward_hooks_of(module: nn.Module) -> list[dict[int, Any]]:
    """The module's own tables of the hooks that run before and after its `forward`."""
    return [module._forward_pre_hooks, module._forward_hooks]


def has_global_hooks() -> bool:
    """Whether a hook is registered for all modules at once."""
    return bool(nn.modules.module._has_any_global_hook())


def uncompiled(module: Any) -> Any:
    """The module inside what `torch.compile` returned, or the module itself."""
    return getattr(module, "_orig_mod", module)


def uncompiled_call(module: nn.Module) -> Any:
    """What calling the module runs: its hooks and its `forward`."""
    return module._call_impl


# Tensors


def is_sharded(tensor: torch.Tensor) -> bool:
    # Importing DTensor takes a second, and there can be none before it is imported.
    dtensor = sys.modules.get("torch.distributed.tensor")
    return dtensor is not None and isinstance(tensor, dtensor.DTensor)


def remove_sharding_state(module: nn.Module) -> None:
    """Take FSDP2's and tensor parallelism's class, hooks and records from one module. Its weights are left alone."""
    from torch.distributed import _composable_state
    from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY
    from torch.distributed.fsdp import FSDPModule

    if isinstance(module, FSDPModule):
        module.__class__ = type(module).__bases__[-1]
    marks = "_is_fsdp_managed_module", "_fsdp_use_orig_params", "_distribute_module_applied"
    for name in (STATE_KEY, REGISTRY_KEY, *marks):
        vars(module).pop(name, None)
    _composable_state._module_state_mapping.pop(module, None)
    for hooks in (table for name, table in vars(module).items() if name.endswith("_hooks") and isinstance(table, dict)):
        for key, hook in list(hooks.items()):
            if str(getattr(getattr(hook, "hook", hook), "__module__", "")).startswith("torch.distributed."):
                del hooks[key]


def collectives_made() -> int:
    """How many collectives this rank has begun in the default group."""
    group: Any = torch.distributed.group.WORLD if torch.distributed.is_initialized() else None
    return group._get_sequence_number_for_group() if group else 0


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def abort_process_groups() -> None:
    torch.distributed.distributed_c10d._abort_process_group()


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a sharded tensor, outside autograd. Any other tensor is returned as it is."""
    return tensor._local_tensor if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def version_of(tensor: torch.Tensor) -> int:
    """Autograd's count of changes in place. Writes through `.data`, and BatchNorm's to its statistics, escape it."""
    return 0 if tensor.is_inference() else tensor._version


def set_version(tensor: torch.Tensor, version: int) -> None:
    if version_of(tensor) != version:
        torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The indices and values of a COO tensor. The public accessors refuse one that is not coalesced."""
    return [tensor._indices(), tensor._values()]


def shared_storage(size: int) -> torch.UntypedStorage:
    """Bytes in shared memory, without the copy that `share_memory_` makes."""
    return torch.UntypedStorage._new_shared(size)


def multiply_all(tensors: list[torch.Tensor], factor: Any) -> None:
    torch._foreach_mul_(tensors, factor)


def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def written_tensors(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors that a call of an `aten` operator changes in place."""
    tensors: list[torch.Tensor] = []
    for position, name in _written_arguments(operator):
        value = args[position] if position < len(args) else kwargs.get(name)
        tensors += value if isinstance(value, list | tuple) else [] if value is None else [value]
    return tensors


@functools.cache
def _written_arguments(operator: Any) -> list[tuple[int, str]]:
    arguments = enumerate(operator._schema.arguments if hasattr(operator, "_schema") else ())
    return [(position, each.name) for position, each in arguments if each.alias_info and each.alias_info.is_write]


# Matrix products, convolutions and attention, as `aten` names them.
COSTLY_OPERATORS = (
    *("mm", "addmm", "bmm", "baddbmm", "convolution", "_scaled_mm", "_grouped_mm"),
    *("_scaled_dot_product_flash_attention", "_scaled_dot_product_flash_attention_for_cpu"),
    *("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention"),
)


# Nodes of the autograd graph

MEAN_REDUCTION, _SUM_REDUCTION = 1, 2  # at::Reduction


def input_size(node: Any, slot: int) -> int:
    """The number of elements in one of the tensors that a node's operator was given."""
    source, output = node.next_functions[slot]
    return math.prod(source._input_metadata[output].shape)


def can_save(node: Any, name: str) -> bool:
    return hasattr(type(node), f"_raw_saved_{name}")


def saved_operand(node: Any, name: str) -> Any:
    """What a pack hook made of an operand that a node saved, or without one the tensor. None if it saved none."""
    return getattr(node, f"_raw_saved_{name}").data if can_save(node, name) else None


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


# Loss scaling


class WatchedScaler(torch.amp.GradScaler):
    """Says when it skips a step, and makes ranks that hold different shards skip together."""

    skipped = False

    def _maybe_opt_step(self, optimizer: Any, optimizer_state: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        self.skipped = any(overflow.item() for overflow in optimizer_state["found_inf_per_device"].values())
        return None if self.skipped else optimizer.step(*args, **kwargs)

    def _unscale_grads_(self, optimizer: Any, inv_scale: Any, found_inf: Any, allow_fp16: bool) -> Any:
        grads = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        if not any(map(is_sharded, grads)):
            return super()._unscale_grads_(optimizer, inv_scale, found_inf, allow_fp16)
        with torch.no_grad():
            torch._amp_foreach_non_finite_check_and_unscale_([local(grad) for grad in grads], found_inf, inv_scale)
        torch.distributed.all_reduce(found_inf, torch.distributed.ReduceOp.MAX)
        return {found_inf.device: found_inf}


def unscale_before_step(optimizer: Any) -> None:
    """Tell GradScaler and Lightning not to leave the unscaling to a fused optimizer's kernel."""
    optimizer._step_supports_amp_scaling = False


# Attributes of a DataLoader

NO_LOADER_ITERATOR = {"_iterator": None}  # the one that persistent workers keep
WORKER_CONTEXT = "_DataLoader__multiprocessing_context"
MAP_STYLE_LOADER = {"_dataset_kind": torch.utils.data._DatasetKind.Map}


def new_loader_iterator(loader: Any) -> Any:
    return type(loader)._get_iterator(loader)


def replace_loader_iterator(loader: Any, make: Callable[[], Any]) -> Callable[[], None]:
    """`DataLoader.__iter__` then calls `make`. Returns the way back."""
    attributes = vars(loader)
    attributes.update(_get_iterator=make, **NO_LOADER_ITERATOR)

    def undo() -> None:
        del attributes["_get_iterator"]
        attributes.update(NO_LOADER_ITERATOR)

    return undo


# Autograd's state, the allocator and optimizers


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_being_checkpointed() -> bool:
    """Whether `torch.utils.checkpoint` is running the calling code, or a backward pass is recomputing it."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return in_backward() or (hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint")


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def without_dispatch_modes() -> Any:
    return torch.utils._python_dispatch._disable_current_modes()


def in_function_transform() -> bool:
    """Whether the calling code runs under `vmap`, `grad` or another transform of torch.func."""
    return torch._C._are_functorch_transforms_active()


def configure_cuda_allocator(options: str) -> None:
    if torch.__version__ < "2.10":
        torch.cuda.memory._set_allocator_settings(options)
    else:
        torch._C._accelerator_setAllocatorSettings(options)


def has_cuda_kernel(operator: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{operator}", "CUDA")


def takes_hooks(optimizer: Any) -> bool:
    """False for an optimizer that never called `Optimizer.__init__`."""
    return "_optimizer_step_pre_hooks" in getattr(optimizer, "__dict__", ())


def fuses_unscaling(optimizer: torch.optim.Optimizer, fuses: bool) -> bool:
    """Tell GradScaler whether the optimizer unscales gradients in its own kernel. Returns the former answer."""
    before = vars(optimizer).get("_step_supports_amp_scaling", False)  # absent unless it was made fused
    vars(optimizer)["_step_supports_amp_scaling"] = fuses
    return before


# The compiler and the profiler

# Like `torch.compiler.disable`, but it imports the compiler at the first call and not where it decorates.
never_compiled = torch._disable_dynamo


def hide_from_compiler(function: types.FunctionType) -> None:
    """For a function that the interpreter itself calls, and often: a wrapper would cost too much."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)


def multiply_recompile_limit(factor: int) -> Callable[[], None]:
    """Past this many graphs for one function, torch runs new cases uncompiled. Returns the way back."""
    from torch._dynamo import config

    before = config.recompile_limit
    config.recompile_limit = before * factor
    return lambda: setattr(config, "recompile_limit", before)


# Under `suppress_errors`, it warns of each function that failed to compile, and which runs uncompiled instead.
COMPILE_FAILURE_LOGGER = "torch._dynamo.convert_frame"


def careful_compiler_options() -> list[tuple[Any, str, bool]]:
    """Each is a config module, an option and its value."""
    from torch._dynamo import config as dynamo
    from torch._functorch import config as autograd

    return [
        # Notice a hook that is added later: https://github.com/pytorch/pytorch/issues/117758
        (dynamo, "skip_nnmodule_hook_guards", False),
        # And weights that are tied or frozen later.
        (dynamo, "skip_no_tensor_aliasing_guards_on_parameters", False),
        (dynamo, "suppress_errors", not dynamo.fail_on_recompile_limit_hit),  # torch refuses both at once
        # Compile the backward pass with the forward pass, while there is still time to fall back.
        (autograd, "force_non_lazy_backward_lowering", True),
        (autograd, "donated_buffer", False),  # a later step may pass `retain_graph=True`
    ]


def eager_random_numbers() -> Any:
    """A context in which code is compiled to draw the random numbers that it would draw uncompiled."""
    from torch._inductor import config

    return config.patch(fallback_random=True)


def compile_mode_of(function: Any) -> str | None:
    """The mode of a function that torch.compile returned, or None for any other object."""
    attributes = vars(function) if isinstance(function, types.FunctionType) else {}
    if "get_compiler_config" not in attributes:
        return None
    config = attributes["get_compiler_config"]() or {}  # only the default backend has one
    if config.get("max_autotune"):
        return "max-autotune"
    return "reduce-overhead" if config.get("triton.cudagraphs") else "default"


def allocation_events(results: Any, device: torch.device) -> list[tuple[int, int, int]]:
    """From a profile's `kineto_results`: each allocation's time in ns, address and bytes. A free has negative bytes."""
    events, waiting = [], list(results.experimental_event_tree())
    while waiting:
        event = waiting.pop()
        waiting += event.children
        if event.tag == torch._C._profiler._EventType.Allocation and event.extra_fields.device.type == device.type:
            events.append((event.start_time_ns, event.extra_fields.ptr, event.extra_fields.alloc_size))
    return sorted(events)


def dynamo_counters() -> dict[str, Any]:
    """torch.compile's counts of frames and graph breaks. Empty until it is imported, which takes seconds."""
    return sys.modules["torch._dynamo.utils"].counters if "torch._dynamo.utils" in sys.modules else {}


def profiler_is_running() -> bool:
    return torch.autograd._profiler_enabled()


# Fetching and collating


def collate_with(samples: list[Any], columns: dict[type, Callable[[list[Any]], Any]]) -> Any:
    """`default_collate`, but for the values of these types, which are given to their functions."""
    module = torch.utils.data._utils.collate
    own = {kind: lambda column, collate_fn_map, join=join: join(column) for kind, join in columns.items()}
    return module.collate(samples, collate_fn_map=module.default_collate_fn_map | own)


class RestartableIterator:
    """With persistent workers, a DataLoader keeps its iterator, and asks it to start each later epoch."""

    def restart(self, loader: Any) -> Any:
        """Returns the iterator for the new epoch, which may be another."""
        raise NotImplementedError

    def _reset(self, loader: Any) -> None:
        loader._iterator = self.restart(loader)


def restart_workers(iterator: Any, loader: Any) -> None:
    """Begin a new epoch on the iterator of a loader with persistent workers."""
    iterator._reset(loader)


def makes_own_iterator(loader: Any) -> bool:
    """Whether a subclass replaces torch's iterator, as one that saves its position does."""
    return type(loader)._get_iterator is not torch.utils.data.DataLoader._get_iterator


def worker_processes(iterator: Any) -> list[Any]:
    return iterator._workers


def ignore_dead_workers(iterator: Any) -> None:
    """Then only `next` raises. Otherwise a signal handler does, wherever the training happens to be."""
    if iterator._worker_pids_set:
        torch._C._remove_worker_pids(id(iterator))
        iterator._worker_pids_set = False


def set_timeout(iterator: Any, seconds: float) -> None:
    iterator._timeout = seconds


def stop_workers(iterator: Any) -> None:
    iterator._shutdown_workers()


def numpy_worker_seed(base_seed: int, worker_id: int) -> Any:
    return torch.utils.data._utils.worker._generate_state(base_seed, worker_id)


def set_worker_info(**fields: Any) -> None:
    """What `get_worker_info` returns from now on."""
    module = torch.utils.data._utils.worker
    module._worker_info = module.WorkerInfo(**fields)


def fetch_and_collate(dataset: Any, collate: Callable[[Any], Any], is_batched: bool, keys: Any) -> Any:
    """One batch, as a DataLoader makes it of a map-style dataset."""
    return torch.utils.data._utils.fetch._MapDatasetFetcher(dataset, is_batched, collate, False).fetch(keys)
