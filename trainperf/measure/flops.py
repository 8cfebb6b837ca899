"""Count a step's FLOPs, and measure what this device can do at best."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

aten = torch.ops.aten


def _attention(query: torch.Size, key: torch.Size, value: torch.Size, *_: Any, **__: Any) -> int:
    """Two matrix products. A causal mask is not taken off, as in the usual definition of MFU."""
    return 2 * query[:-1].numel() * key[-2] * (query[-1] + value[-1])


def _attention_backward(
    _grad: torch.Size, query: torch.Size, key: torch.Size, value: torch.Size, *_: Any, **__: Any
) -> int:
    return 2 * _attention(query, key, value)


def flop_counter() -> FlopCounterMode:
    """torch's counter, which on its own omits CPU attention and counts what fused attention recomputes."""
    formulas: dict[Any, Any] = {}
    for kernel in ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention"):
        formulas[getattr(aten, f"_scaled_dot_product_{kernel}")] = _attention
        formulas[getattr(aten, f"_scaled_dot_product_{kernel}_backward")] = _attention_backward
    return FlopCounterMode(display=False, custom_mapping=formulas)


def best_seconds(work: Callable[[], object], device: torch.device, tries: int = 5) -> float:
    times = []
    for _ in range(tries + 1):
        synchronize(device)
        start = time.perf_counter()
        work()
        synchronize(device)
        times.append(time.perf_counter() - start)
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
