"""Choose the kernels behind `scaled_dot_product_attention`."""

from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from trainperf._utils import machine
from trainperf._utils.patch import Undo, undo_all
from trainperf._utils.torch_internals.kernels import own_cpu_kernel, without_torch_function
from trainperf.errors import NoEffect, Unsupported
from trainperf.techniques.cpu_kernels import replace_kernels

_BACKENDS = {
    "math": SDPBackend.MATH,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}
_CPU_BACKWARD = "_scaled_dot_product_flash_attention_for_cpu_backward"
_LONG_SEQUENCE = 256


def attention(kernel: str, device: torch.device) -> Undo:
    if device.type != "cuda" and kernel in ("efficient", "cudnn"):
        raise Unsupported(f"attention={kernel} needs a CUDA device. Try attention=flash or attention=math.")
    stack = ExitStack()
    stack.enter_context(sdpa_kernel(_BACKENDS[kernel]))
    return stack.close


def fp32_backward_on_cpu() -> Undo:
    """Without AMX, the bf16 backward pass of short sequences takes up to eight times as long as that in fp32."""
    flags = machine.cpu_flags()
    if "avx2" not in flags or "amx_bf16" in flags or not (original := own_cpu_kernel(_CPU_BACKWARD)):
        return undo_all([])

    def widened(value: Any) -> Any:
        return value.float() if isinstance(value, torch.Tensor) else value

    @torch.compiler.disable
    def backward(gradient: torch.Tensor, *args: Any, **options: Any) -> Any:
        with without_torch_function():
            if gradient.dtype != torch.bfloat16 or gradient.shape[-2] >= _LONG_SEQUENCE:
                return original(gradient, *args, **options)
            gradients = original(*map(widened, (gradient, *args)), **{k: widened(v) for k, v in options.items()})
            return tuple(each.bfloat16() for each in gradients)

    try:
        return replace_kernels({_CPU_BACKWARD: backward})
    except NoEffect:  # another library's kernel stays
        return undo_all([])


def any_kernel() -> AbstractContextManager[Any]:
    return sdpa_kernel(list(_BACKENDS.values()))


def explain_missing_kernel(error: BaseException, kernel: str) -> Unsupported | None:
    if "No available kernel" not in str(error) and "No viable backend" not in str(error):
        return None
    return Unsupported(
        f"attention={kernel} cannot run this model's attention (its precision, mask, dropout or head size). "
        "Try attention=auto, or precision=bf16."
    )
