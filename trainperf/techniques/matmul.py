"""Send large fp32 matrix products to oneDNN, which uses AVX-512 on the CPUs where MKL does not."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from trainperf._utils.patch import Undo
from trainperf._utils.torch_internals.kernels import has_onednn_linear, onednn_linear
from trainperf.errors import NoEffect
from trainperf.techniques.cpu_kernels import Savings, apply_kernels, require_eager_cpu

if TYPE_CHECKING:
    from trainperf.core.run import Run

# With narrower vectors oneDNN only equals MKL. `selftest` adds this CPU's, to check the kernels anywhere.
INSTRUCTION_SETS = {"AVX512"}
_MIN_SIDE = 64
_MIN_WORK = 2**23  # multiplications for each thread
_MIN_SIDE_TO_TRANSPOSE = 256
_COST_OF_CALL = 400_000


def matmul(run: Run) -> Undo:
    require_eager_cpu(run)
    if not (torch.backends.mkl.is_available() and has_onednn_linear() and torch.backends.mkldnn.enabled):
        raise NoEffect("it needs a torch with both MKL and oneDNN")
    if torch.backends.cpu.get_cpu_capability() not in INSTRUCTION_SETS:
        raise NoEffect("oneDNN is no faster than MKL on a CPU without AVX-512")
    shapes = [weight.shape for weight in run.model.parameters() if not torch.nn.parameter.is_lazy(weight)]
    if not (widths := {side for shape in shapes if len(shape) > 1 and min(shape[-2:]) >= _MIN_SIDE for side in shape}):
        raise NoEffect("the model has no large weight matrices")
    products = _Products({width for width in widths if width >= _MIN_SIDE})
    kernels: dict[str, Any] = {"mm": products.mm, "addmm": products.addmm}
    return apply_kernels(
        run, "matmul", kernels, products.savings, "matrix products", "are large and run without oneDNN"
    )


class _Products:
    """oneDNN keeps a kernel for each shape. So two sides must be sides of weights, and the third is rounded.

    All else goes to MKL through the `out=` variants, which are operators of their own.
    """

    def __init__(self, widths: set[int]) -> None:
        self.widths, self.savings = widths, Savings(_COST_OF_CALL)

    def mm(self, a: Tensor, b: Tensor) -> Tensor:
        product = self._onednn(a, b, None)
        return torch.mm(a, b, out=a.new_empty(0)) if product is None else product

    def addmm(self, bias: Tensor, a: Tensor, b: Tensor, **scales: Any) -> Tensor:
        is_linear = not scales and bias.shape == b.shape[1:] and bias.dtype is torch.float32 and bias.is_contiguous()
        product = self._onednn(a, b, bias) if is_linear else None
        return torch.addmm(bias, a, b, **scales, out=b.new_empty(0)) if product is None else product

    def _onednn(self, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor | None:
        if not (a.dtype is b.dtype is torch.float32 and a.dim() == b.dim() == 2):
            return None
        (rows, depth), (b_rows, columns) = a.shape, b.shape
        work = rows * depth * columns
        if work < _MIN_WORK * torch.get_num_threads() or min(rows, depth) < _MIN_SIDE or depth != b_rows:
            return None
        if columns not in self.widths or not torch.backends.mkldnn.enabled:
            return None
        if depth in self.widths and a.is_contiguous() and (b.is_contiguous() or b.T.is_contiguous()):
            self.savings.add(work / 2)
            return _linear(a, b, bias)
        is_weight_gradient = bias is None and rows in self.widths and a.T.is_contiguous() and b.is_contiguous()
        if is_weight_gradient and max(rows, columns) >= _MIN_SIDE_TO_TRANSPOSE:
            self.savings.add(work / 4)
            return _weight_gradient(a, b)
        return None


def _linear(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    rows, missing = len(a), -len(a) % _rounding(len(a))
    padded = torch.cat([a, a.new_zeros(missing, a.shape[1])]) if missing else a
    product = onednn_linear(padded, b.T, bias)
    return product.resize_(rows, b.shape[1]) if missing else product


def _weight_gradient(a: Tensor, b: Tensor) -> Tensor:
    """A sum over the batch. oneDNN must copy one operand to transpose it, so that is the narrower one."""
    end = len(b) - len(b) % _rounding(len(b))
    left, right = a[:, :end], b[:end].T
    product = onednn_linear(left, right) if len(left) <= len(right) else onednn_linear(right, left).T.contiguous()
    return product.addmm_(a[:, end:], b[end:]) if end < len(b) else product


def _rounding(rows: int) -> int:
    """Eight sizes between one power of two and the next."""
    return max(16, 2 ** rows.bit_length() // 16)
