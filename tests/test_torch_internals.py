"""Each private name of torch still exists, and still means what we take it to mean."""

import pkgutil

import pytest
import torch
from torch import nn

from trainperf import torch_internals

# Names that the tests below cannot exercise on a CPU, or in one process.
NAMES = [
    "torch.distributed.tensor:DTensor._local_tensor",
    "torch.distributed._composable.contract:STATE_KEY",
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


def test_buffers_of_and_is_registered():
    norm = nn.BatchNorm1d(2)
    assert torch_internals.buffers_of(norm)["running_mean"] is norm.running_mean
    assert torch_internals.is_registered(norm, "weight") and not torch_internals.is_registered(norm, "eps")
    assert torch_internals.is_registered(nn.Sequential(norm), "0")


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


def test_dynamo_counters():
    compiled = torch.compile(lambda x: x + 1, backend="eager")
    before = torch_internals.dynamo_counters()["frames"]["total"]
    compiled(torch.zeros(1))
    assert torch_internals.dynamo_counters()["frames"]["total"] == before + 1


def test_profiler_is_running():
    with torch.autograd.profiler.profile():
        assert torch_internals.profiler_is_running()
    assert not torch_internals.profiler_is_running()
