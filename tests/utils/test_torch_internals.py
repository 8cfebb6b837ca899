"""Each private name of torch still exists, and still means what we take it to mean."""

import pkgutil

import numpy as np
import pytest
import simulated
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

from trainperf._utils import torch_internals
from trainperf.data.cache.dependencies import track_dependencies

# Names that the tests below cannot exercise on a CPU, or in one process.
NAMES = [
    "torch.distributed.tensor:DTensor._local_tensor",
    "torch.distributed._composable.contract:STATE_KEY",
    "torch.distributed._composable_state:_module_state_mapping",
    "torch.distributed.distributed_c10d:_abort_process_group",
    "torch.cuda.memory:_set_allocator_settings"
    if torch.__version__ < "2.10"
    else "torch._C:_accelerator_setAllocatorSettings",
]


@pytest.mark.parametrize("name", NAMES)
def test_name_exists(name):
    assert pkgutil.resolve_name(name) is not None


def test_fsdp_attribute_prefixes():
    for key in ("STATE_KEY", "REGISTRY_KEY"):
        attribute = pkgutil.resolve_name(f"torch.distributed._composable.contract:{key}")
        assert attribute.startswith(torch_internals.FSDP_ATTRIBUTE_PREFIXES)


def test_base_classes():
    assert issubclass(nn.SyncBatchNorm, torch_internals.BatchNorm)
    assert issubclass(nn.ConvTranspose1d, torch_internals.Convolution)


def test_tables_of_a_module():
    norm = nn.BatchNorm1d(2)
    parameters, buffers, children = torch_internals.tables_of(norm)
    assert parameters["weight"] is norm.weight and buffers["running_mean"] is norm.running_mean and not children
    assert torch_internals.tables_of(nn.Sequential(norm))[2] == {"0": norm}


def test_fsdp_marks_the_modules_that_it_manages():
    model = nn.Sequential(nn.Linear(2, 2))
    assert not torch_internals.is_managed_by_fsdp(model[0])
    with simulated.fake_process_group(2):
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    assert torch_internals.is_managed_by_fsdp(model[0])


def test_compiled_call_and_uncompiled_call():
    layer = nn.Identity()
    vars(layer)[torch_internals.COMPILED_CALL] = lambda x: "compiled"
    assert layer(1) == "compiled" and torch_internals.uncompiled_call(layer)(1) == 1


def test_version_of_and_set_version():
    tensor = torch.zeros(1).add_(1)
    assert torch_internals.version_of(tensor) == 1
    torch_internals.set_version(tensor, 0)
    assert torch_internals.version_of(tensor) == 0


def test_is_view():
    assert torch_internals.is_view(torch.zeros(2)[:1]) and not torch_internals.is_view(torch.zeros(2))


def test_sparse_parts():
    assert [part.shape for part in torch_internals.sparse_parts(torch.eye(3).to_sparse())] == [(2, 3), (3,)]


def test_shared_storage():
    assert torch_internals.shared_storage(8).is_shared()


def test_dynamo_counters_and_hide_from_compiler():
    with track_dependencies():  # it leaves an audit hook, which must not be compiled along
        pass
    compiled = torch.compile(lambda x: x + 1, backend="eager")
    before = torch_internals.dynamo_counters()["frames"]["total"]
    compiled(torch.zeros(1))
    assert torch_internals.dynamo_counters()["frames"]["total"] == before + 1


def test_code_that_has_run_under_a_dispatch_mode_is_still_compiled():
    class Passing(torch_internals.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {})

    compiled = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")
    with Passing():
        compiled(torch.zeros(()))
    assert compiled(torch.zeros(())) == 1


def test_profiler_is_running():
    with torch.autograd.profiler.profile():
        assert torch_internals.profiler_is_running()
    assert not torch_internals.profiler_is_running()


def test_tables_of_and_forward_hooks_of():
    norm = nn.BatchNorm1d(2)
    norm.register_forward_pre_hook(print), norm.register_forward_hook(repr)
    assert [len(table) for table in torch_internals.tables_of(norm)] == [2, 3, 0]
    assert [list(table.values()) for table in torch_internals.forward_hooks_of(norm)] == [[print], [repr]]


def test_is_being_checkpointed_and_in_function_transform():
    seen = []

    def function(x):
        seen.append((torch_internals.is_being_checkpointed(), torch_internals.in_function_transform()))
        return x.sin()

    x = torch.ones((), requires_grad=True)
    function(x), checkpoint(function, x, use_reentrant=False).backward(), torch.func.grad(function)(x)
    assert seen == [(False, False), (True, False), (True, False), (False, True)]


def test_fuses_unscaling():
    optimizer = torch.optim.Adam(nn.Linear(1, 1).parameters(), fused=True)
    assert torch_internals.fuses_unscaling(optimizer, False) and not torch_internals.fuses_unscaling(optimizer, True)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead", "max-autotune"])
def test_compile_mode_of(mode):
    assert torch_internals.compile_mode_of(torch.compile(lambda x: x, mode=mode)) == mode
    assert torch_internals.compile_mode_of(torch.compiler.disable(lambda x: x)) is None


def test_never_compiled():
    function = torch_internals.never_compiled(lambda: torch.compiler.is_compiling())
    assert not torch.compile(lambda: function(), backend="eager")()


def test_allocation_events():
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        address = torch.empty(100).data_ptr()
    events = torch_internals.allocation_events(profile.kineto_results, torch.device("cpu"))
    assert [event[1:] for event in events] == [(address, 400), (address, -400)]


def test_collate_with():
    assert torch_internals.collate_with([(1, "a"), (2, "b")], {str: "".join})[1] == "ab"


def test_standing_in_for_a_worker():
    def first_draw(_):
        return torch.utils.data.get_worker_info().seed, np.random.rand()

    loader = torch.utils.data.DataLoader(range(1), num_workers=1, collate_fn=first_draw)
    iterator = iter(loader)
    torch_internals.ignore_dead_workers(iterator)
    torch_internals.set_timeout(iterator, 600)
    seed, draw = next(iterator)
    torch_internals.stop_workers(iterator)
    assert not any(process.is_alive() for process in torch_internals.worker_processes(iterator))
    assert np.random.RandomState(torch_internals.numpy_worker_seed(seed, 0)).rand() == draw
    assert torch_internals.fetch_and_collate("abc", "".join, True, [2, 0]) == "ca"
    assert not torch_internals.makes_own_iterator(loader) and torch_internals.WORKER_CONTEXT in vars(loader)


def test_restarting_persistent_workers():
    class Counting(torch_internals.RestartableIterator):
        def restart(self, loader):
            return iter("new")

        def __next__(self):
            return "old"

    loader = torch.utils.data.DataLoader(range(3), num_workers=1, persistent_workers=True)
    iterator = iter(loader)
    assert len(list(iterator)) == 3
    torch_internals.restart_workers(iterator, loader)
    assert next(iterator).item() == 0
    torch_internals.replace_loader_iterator(loader, Counting)
    assert [next(iter(loader)) for _ in range(2)] == ["old", "n"]
