"""Copy a script's module and Trainer, which unlike a function's cannot be built again. The datasets are shared."""

import contextlib
import copy
import copyreg
import io
import threading
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.utils.data import DataLoader, Dataset

from trainperf.worker.targets.workload import Workload

# These cannot be copied, and a few untimed steps can share them.
_HANDLES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO, types.ModuleType)
_LOCKS = (type(threading.Lock()), type(threading.RLock()))


def copy_of(workload: Workload) -> Workload:
    shared: dict[int, Any] = {id(source): source for source in workload.data.values()}
    if (datamodule := workload.data.get("datamodule")) is not None:
        shared[id(datamodule)] = twin = copy.copy(datamodule)
        vars(twin).update(attributes_of(datamodule))
    # A spare on the GPU would count towards the trial's peak memory. Lightning moves it back.
    for weight in (*workload.module.parameters(), *workload.module.buffers()):
        if weight.is_cuda:
            on_host, is_parameter = weight.detach().cpu(), isinstance(weight, torch.nn.Parameter)
            shared[id(weight)] = torch.nn.Parameter(on_host, weight.requires_grad) if is_parameter else on_host
    # `weight_norm` and the like keep computed tensors, which torch refuses to copy.
    for layer in workload.module.modules():
        for value in vars(layer).values():
            if isinstance(value, torch.Tensor) and not value.is_leaf:
                shared[id(value)] = value.detach().clone()
    # `deepcopy` takes a reducer that returns text to mean the object itself.
    as_they_are = mock.patch.dict(copyreg.dispatch_table, dict.fromkeys((*_HANDLES, *_LOCKS), lambda _: "shared"))
    with _sharing(Dataset), _sharing(DataLoader), as_they_are:
        return copy.deepcopy(workload, shared)


def attributes_of(owner: Any) -> dict[str, Any]:
    """As they are now: a list, dict or set among them does not follow later changes."""
    return {
        key: copy.copy(value) if isinstance(value, dict | list | set) else value for key, value in vars(owner).items()
    }


@contextlib.contextmanager
def _sharing(cls: Any) -> Iterator[None]:
    cls.__deepcopy__ = lambda self, memo: self
    try:
        yield
    finally:
        del cls.__deepcopy__
