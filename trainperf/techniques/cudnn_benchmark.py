"""Let cuDNN time its algorithms once for each input shape."""

import torch
from torch import nn

from trainperf._utils.patch import Undo
from trainperf._utils.torch_internals import Convolution
from trainperf.errors import NoEffect


def cudnn_benchmark(model: nn.Module, device: torch.device) -> Undo:
    if device.type != "cuda":
        raise NoEffect("cuDNN runs on CUDA devices only")
    if not any(isinstance(module, Convolution) for module in model.modules()):
        raise NoEffect("the model has no convolutions")
    return set_cudnn_benchmark(True)


def set_cudnn_benchmark(on: bool) -> Undo:
    before = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = on
    return lambda: setattr(torch.backends.cudnn, "benchmark", before)
