"""Compute fp32 convolutions with small filters by Winograd's method, on a CPU. cuDNN has it built in."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from trainperf._utils.patch import Undo
from trainperf._utils.torch_internals.kernels import call_composite_kernel, convolution_layout
from trainperf.errors import NoEffect
from trainperf.techniques import winograd
from trainperf.techniques.cpu_kernels import Savings, apply_kernels, require_eager_cpu

if TYPE_CHECKING:
    from trainperf.core.run import Run

_MIN_CHANNELS = 32
_MIN_ELEMENTS = 2**15  # of the input
# Costs, in multiplications of the direct way.
_COST_OF_CALL = 2_000_000
_COST_OF_START = 10_000_000  # for each thread
_COST_OF_PRODUCT = 1.2
_COST_OF_FILTER = 45  # for each point and pair of channels
_COST_OF_TILE = 45  # for each point and channel
_COST_OF_TRANSPOSING = 70  # for each number in a tensor that is not NHWC
# The direct way is least efficient at the weight's gradient.
_DIRECT_WEIGHT_GRADIENT = 1.4
# AVX-512 doubles its speed. Winograd's way is bound by memory, and by MKL, which may not use it.
DIRECT_WITH_AVX512 = 0.45


def convolution(run: Run) -> Undo:
    require_eager_cpu(run)
    layers = [module for module in run.model.modules() if isinstance(module, nn.Conv1d | nn.Conv2d)]
    if not any(_suits((m.out_channels, m.in_channels, *m.kernel_size), m.stride, m.dilation, m.groups) for m in layers):
        raise NoEffect(f"the model has no plain convolutions with small filters and {_MIN_CHANNELS} channels or more")
    kernels = _Convolutions()
    table: dict[str, Any] = {"convolution": kernels.forward, "convolution_backward": kernels.backward}
    waste = "could do with far fewer multiplications"
    return apply_kernels(run, "convolution", table, kernels.savings, "convolutions", waste)


def _suits(weight: tuple[int, ...], stride: Any, dilation: Any, groups: int) -> bool:
    is_small = len(weight) in (3, 4) and 3 <= max(weight[2:]) <= winograd.MAX_KERNEL
    return is_small and min(weight[:2]) >= _MIN_CHANNELS and {*stride, *dilation, groups} == {1}


class _ConvolutionOptions(NamedTuple):
    """The last arguments of `aten::convolution`."""

    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int


class _Convolutions:
    """The output and each of the two gradients take the way that is cheaper for them."""

    def __init__(self) -> None:
        self.savings = Savings(_COST_OF_CALL)
        self._direct = DIRECT_WITH_AVX512 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 1

    def forward(self, images: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
        options = _ConvolutionOptions(*rest)
        has_plain_bias = bias is None or (bias.dtype is torch.float32 and bias.shape == weight.shape[:1])
        if not (has_plain_bias and (axes := _axes(images, weight, options)) and self._pays(images, weight, axes)):
            return call_composite_kernel(torch.ops.aten.convolution.default, images, weight, bias, *rest)
        shape = len(images), len(weight), *(axis.outputs for axis in axes[: images.dim() - 2])
        out = _empty(shape, images, weight, options)
        winograd.convolve(_as_2d(images), _as_2d(weight), bias, *axes, out=_as_2d(out))
        return out

    def backward(self, gradient: Tensor, images: Tensor, weight: Tensor, bias_shape: Any, *rest: Any) -> Any:
        """Gives the gradients of the images, the weight and the bias, as far as the last argument wants them."""
        options, wanted = _ConvolutionOptions(*rest[:-1]), rest[-1]
        found: list[Tensor | None] = [None, None, None]
        if gradient.dtype is torch.float32 and (axes := _axes(images, weight, options)):
            back = axes[0].backward(), axes[1].backward()
            if wanted[0] and self._pays(gradient, weight, back):
                found[0] = out = _empty(images.shape, images, weight, options)
                flipped = _as_2d(weight).transpose(0, 1)
                winograd.convolve(_as_2d(gradient), flipped, None, *back, out=_as_2d(out), flip=True)
            if wanted[1] and self._pays(images, weight, axes, _DIRECT_WEIGHT_GRADIENT):
                found[1] = out = _empty(weight.shape, images, weight, options)
                winograd.weight_gradient(_as_2d(images), _as_2d(gradient), *axes, out=_as_2d(out))
                found[2] = gradient.sum([0, *range(2, gradient.dim())]) if wanted[2] else None
        if any(left := [want and result is None for want, result in zip(wanted, found, strict=True)]):
            operator = torch.ops.aten.convolution_backward.default
            direct = call_composite_kernel(operator, gradient, images, weight, bias_shape, *options, left)
            found = [own if is_left else ours for own, ours, is_left in zip(direct, found, left, strict=True)]
        return tuple(found)

    def _pays(self, images: Tensor, weight: Tensor, axes: tuple[winograd.Axis, ...], slowness: float = 1) -> bool:
        saved = self._direct * slowness * _direct_cost(images, weight, axes) - _winograd_cost(images, weight, axes)
        if pays := saved > 0 and not _is_constructed(weight):
            self.savings.add(saved)
        return pays


def _direct_cost(images: Tensor, weight: Tensor, axes: tuple[winograd.Axis, ...]) -> float:
    return len(images) * math.prod(axis.outputs for axis in axes) * weight.numel()


def _winograd_cost(images: Tensor, weight: Tensor, axes: tuple[winograd.Axis, ...]) -> float:
    pairs, channels = weight.shape[0] * weight.shape[1], weight.shape[0] + weight.shape[1]
    tiles, points = len(images) * math.prod(axis.tiles for axis in axes), math.prod(axis.points for axis in axes)
    cost = points * (tiles * (_COST_OF_PRODUCT * pairs + _COST_OF_TILE * channels) + _COST_OF_FILTER * pairs)
    if images.stride(1) != 1:
        cost += _COST_OF_TRANSPOSING * images.numel() / images.shape[1] * channels
    return cost + _COST_OF_START * torch.get_num_threads()


def _axes(images: Tensor, weight: Tensor, options: _ConvolutionOptions) -> tuple[winograd.Axis, winograd.Axis] | None:
    """None if this convolution is torch's to compute, or to refuse."""
    if options.transposed or images.numel() < _MIN_ELEMENTS:
        return None
    if not _suits(weight.shape, options.stride, options.dilation, options.groups):
        return None
    if not (images.dtype is weight.dtype is torch.float32 and images.dim() == weight.dim()):
        return None
    sizes, kernel = images.shape[2:], weight.shape[2:]
    padding = options.padding * len(sizes) if len(options.padding) == 1 else options.padding
    if images.shape[1] != weight.shape[1] or len(padding) != len(sizes):
        return None
    spans = [*zip(sizes, kernel, padding, strict=True), (1, 1, 0)][:2]
    if not all(0 <= pad < taps <= size for size, taps, pad in spans):
        return None
    return winograd.tiled(*spans[0]), winograd.tiled(*spans[1])


def _is_constructed(weight: Tensor) -> bool:
    """Learnt taps all differ. A filter that counts, or is masked or quantised, may owe exact zeros and integers."""
    filters = (weight[place, place].flatten().tolist() for place in (0, -1))
    return all(len(set(taps)) < len(taps) for taps in filters)


def _as_2d(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 4 else tensor.unsqueeze(3)


def _empty(shape: tuple[int, ...], images: Tensor, weight: Tensor, options: _ConvolutionOptions) -> Tensor:
    """In the layout that torch's own kernel would give."""
    layout = convolution_layout(images, weight, *options) if images.dim() == 4 else torch.contiguous_format
    return torch.empty(shape, dtype=images.dtype, device=images.device, memory_format=layout)
