"""Let cuDNN time its algorithms once for each input shape."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import nn

from trainperf._utils.patch import Undo
from trainperf._utils.torch_internals import Convolution
from trainperf.errors import NoEffect

if TYPE_CHECKING:
    from trainperf.core.run import Run


def apply_cudnn_benchmark(run: Run) -> None:
    own = torch.backends.cudnn.benchmark
    run.apply("cudnn_benchmark", cudnn_benchmark, run.model, run.device, own=own, switch_off=lambda: _switch(False))


def cudnn_benchmark(model: nn.Module, device: torch.device) -> Undo:
    if device.type != "cuda":
        raise NoEffect("cuDNN runs on CUDA devices only")
    if not any(isinstance(module, Convolution) for module in model.modules()):
        raise NoEffect("the model has no convolutions")
    if torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic:
        raise NoEffect("the project asks for deterministic algorithms, and timing may choose others in each run")
    return _switch(True)


def _switch(on: bool) -> Undo:
    before = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = on
    return lambda: setattr(torch.backends.cudnn, "benchmark", before)
