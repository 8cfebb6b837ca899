"""Choose the kernel behind `scaled_dot_product_attention`."""

from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from trainperf._utils.patch import Undo
from trainperf.errors import Unsupported

_BACKENDS = {
    "math": SDPBackend.MATH,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}


def attention(kernel: str, device: torch.device) -> Undo:
    if device.type != "cuda" and kernel in ("efficient", "cudnn"):
        raise Unsupported(f"attention={kernel} needs a CUDA device. Try attention=flash or attention=math.")
    stack = ExitStack()
    stack.enter_context(sdpa_kernel(_BACKENDS[kernel]))
    return stack.close


def any_kernel() -> AbstractContextManager[Any]:
    return sdpa_kernel(list(_BACKENDS.values()))


def explain_missing_kernel(error: BaseException, kernel: str) -> Unsupported | None:
    if "No available kernel" not in str(error) and "No viable backend" not in str(error):
        return None
    return Unsupported(
        f"attention={kernel} cannot run this model's attention (its precision, mask, dropout or head size). "
        "Try attention=auto, or precision=bf16."
    )
