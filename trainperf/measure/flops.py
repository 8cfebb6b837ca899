"""Count a step's FLOPs, and measure what this device can do at best."""

import math
from collections.abc import Callable
from typing import Any

import torch

from trainperf._utils import pauses
from trainperf._utils.torch_internals import TorchDispatchMode

# Matrix products, and the position of the left factor among their arguments.
_PRODUCTS = {"mm": 0, "bmm": 0, "_int_mm": 0, "addmm": 1, "baddbmm": 1, "_addmm_activation": 1}


def flops_of(name: str, args: Any, output: Any) -> int:
    """Two for each multiply-add of an operator's matrix products; 0 for operators that have none.

    Not torch's FlopCounterMode: it omits CPU attention and recurrent layers, counts what fused attention recomputes,
    and overcounts the backward pass of grouped convolutions.
    """
    if name in _PRODUCTS:
        left, right = args[_PRODUCTS[name]], args[_PRODUCTS[name] + 1]
        return 2 * left.numel() * right.shape[-1]
    if name == "convolution":
        return _convolution(args[0], args[1], output, transposed=args[6])
    if name == "convolution_backward":
        gradients = args[-1][:2].count(True)  # the input's and the weight's, where they are wanted
        return gradients * _convolution(args[1], args[2], args[0], transposed=args[7])
    backward = name.endswith("_backward")
    passes = 2 if backward else 1  # a backward pass has one product for each factor's gradient
    if name.startswith("_scaled_dot_product"):
        query, key, value = args[1:4] if backward else args[:3]
        # A causal mask is not taken off, as in the usual definition of MFU.
        return passes * 2 * query.shape[:-1].numel() * key.shape[-2] * (query.shape[-1] + value.shape[-1])
    if name.startswith(("mkldnn_rnn_layer", "_cudnn_rnn")) and "flatten" not in name:
        weights = args[1:3] if name.startswith("mkldnn") else [w for w in args[1] if w.dim() == 2]
        return passes * 2 * args[0].shape[:-1].numel() * sum(w.numel() for w in weights)
    return 0


def _convolution(inputs: torch.Tensor, weight: torch.Tensor, output: torch.Tensor, transposed: bool) -> int:
    positions = inputs if transposed else output
    return 2 * positions.shape[0] * math.prod(positions.shape[2:]) * weight.numel()


class FlopCounter(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **kwargs or {})
        self.total += flops_of(func.overloadpacket.__name__, args, output)
        return output


def best_seconds(work: Callable[[], object], device: torch.device, tries: int = 5) -> float:
    times = []
    for _ in range(tries + 1):
        synchronize(device)
        start = pauses.clock()
        work()
        synchronize(device)
        times.append(pauses.clock() - start)
    return min(times[1:])


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def matmul_rate(device: torch.device, dtype: torch.dtype = torch.float32) -> float:
    """FLOP/s of a large matrix product, with the threads that are in force."""
    side = 8192 if device.type == "cuda" else 512 * max(2, round(torch.get_num_threads() ** 0.5))
    generator = torch.Generator(device).manual_seed(0)
    a = torch.randn(side, side, device=device, generator=generator).to(dtype)
    out = torch.empty_like(a)
    return 2 * side**3 / best_seconds(lambda: torch.mm(a, a, out=out), device, tries=3)


def bandwidth(device: torch.device) -> float:
    """Bytes read and written each second by a copy too large for the caches."""
    source = torch.ones(2**26, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / best_seconds(lambda: target.copy_(source), device, tries=3)
