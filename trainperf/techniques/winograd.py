"""Convolutions by Winograd's minimal filtering (Lavin and Gray, 2015), made of torch's own operators.

An image is cut into tiles, and each tile is evaluated at up to 6 x 6 points. There the convolution is one matrix
product for each point: 36 products for 4 x 4 outputs of a 3 x 3 filter, where the direct way takes 144.

Cutting, padding and evaluating are together one sparse matrix times the pixels' rows of channels, and so is the way
back. `embedding_bag` is torch's fast kernel for such a product.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainperf._utils.torch_internals.kernels import full_precision_products

# With the point at infinity. These round less than the usual 0, 1, -1, 2, -2: about 1e-6 of the result.
_POINTS = (0, 0.625, -0.625, 1.5, -1.5)
MAX_KERNEL = len(_POINTS)
_TILES_FOR_EACH_THREAD = 256  # at a time: enough for a fast product, and few enough to stay in the cache
_MAX_TILES = 2048
_MAX_TABLE_BYTES = 2**27


class Axis(NamedTuple):
    """The height or the width of a convolution with a stride of one."""

    size: int  # of the input
    kernel: int
    padding: int  # before the input
    outputs: int
    tile: int  # outputs in each

    @property
    def points(self) -> int:
        return self.tile + self.kernel - 1

    @property
    def tiles(self) -> int:
        return -(-self.outputs // self.tile)

    def backward(self) -> "Axis":
        """The input's gradient is a convolution of the output's."""
        return tiled(self.outputs, self.kernel, self.kernel - 1 - self.padding)


@functools.lru_cache(1024)
def tiled(size: int, kernel: int, padding: int) -> Axis:
    """With the tile that takes the fewest products."""
    tiles = range(1, len(_POINTS) + 3 - kernel) if kernel > 1 else [1]
    axes = [Axis(size, kernel, padding, size + 2 * padding - kernel + 1, tile) for tile in tiles]
    return min(axes, key=lambda axis: axis.tiles * axis.points)


@full_precision_products()
def convolve(
    images: Tensor, weight: Tensor, bias: Tensor | None, rows: Axis, columns: Axis, out: Tensor, flip: bool = False
) -> None:
    """All tensors are indexed as NCHW, whatever their layout. `flip` turns the filters by 180 degrees."""
    matrix, taps = _matrices(rows, columns).filter, weight.permute(2, 3, 0, 1)
    # Copied in the order of the weight's memory, as a product takes a transposed operand for free.
    is_transposed = taps.stride(2) > taps.stride(3)
    taps = taps if is_transposed else taps.mT
    filters = (matrix.flip(1) if flip else matrix) @ taps.reshape(matrix.shape[1], -1)
    filters = filters.view(-1, *taps.shape[2:]).mT if is_transposed else filters.view(-1, *taps.shape[2:])
    for source, target, band in _bands(images, out, rows, columns):
        products = torch.bmm(_at_points(source, _input_table(len(source), band, columns), len(filters)), filters)
        pixels = _multiply(_output_table(len(source), band, columns), products.flatten(0, 1)).view(target.shape)
        target.copy_(pixels if bias is None else pixels.add_(bias))


@full_precision_products()
def weight_gradient(images: Tensor, gradient: Tensor, rows: Axis, columns: Axis, out: Tensor) -> None:
    points = rows.points * columns.points
    total = images.new_empty(points, gradient.shape[1], images.shape[1])
    for number, (source, target, band) in enumerate(_bands(images, gradient, rows, columns)):
        inputs = _at_points(source, _input_table(len(source), band, columns), points)
        outputs = _at_points(target, _gradient_table(len(source), band, columns), points)
        total.baddbmm_(outputs.mT, inputs, beta=min(number, 1))
    taps = _matrices(rows, columns).filter.T @ total.view(points, -1)
    out.copy_(taps.view(*out.shape[2:], *out.shape[:2]).permute(2, 3, 0, 1))


def _bands(inputs: Tensor, outputs: Tensor, rows: Axis, columns: Axis) -> Iterator[tuple[Tensor, Tensor, Axis]]:
    """A few small images at a time, or some rows of a large one: the inputs and outputs as NHWC, and their height."""
    inputs, outputs = inputs.permute(0, 2, 3, 1), outputs.permute(0, 2, 3, 1)
    wanted = min(_TILES_FOR_EACH_THREAD * torch.get_num_threads(), _MAX_TILES)
    count = _even_part(len(inputs), wanted / (rows.tiles * columns.tiles))
    height = _even_part(rows.tiles, wanted / columns.tiles) * rows.tile
    for first, top in itertools.product(range(0, len(inputs), count), range(0, rows.outputs, height)):
        start, target = top - rows.padding, outputs[first : first + count, top : top + height]
        source = inputs[first : first + count, max(start, 0) : start + height + rows.kernel - 1]
        yield source, target, Axis(source.shape[1], rows.kernel, max(-start, 0), target.shape[1], rows.tile)


def _even_part(total: int, about: float) -> int:
    return math.ceil(total / max(1, round(total / about)))


class _Matrices(NamedTuple):
    """Each has a row for each point, and a column for each pixel of a tile, or each tap of the filter."""

    input: Tensor
    filter: Tensor
    output: Tensor


def _matrices(rows: Axis, columns: Axis) -> _Matrices:
    return _toom_cook((rows.tile, rows.kernel), (columns.tile, columns.kernel))


@functools.cache
def _toom_cook(*axes: tuple[int, int]) -> _Matrices:
    def along(tile: int, kernel: int) -> list[Tensor]:
        points = _POINTS[: tile + kernel - 2]

        def powers(count: int) -> Tensor:
            table = [[point**power for power in range(count)] for point in points] + [[0] * (count - 1) + [1]]
            return torch.tensor(table, dtype=torch.float64, device="cpu")

        return [powers(len(points) + 1).inverse().T.round(decimals=12).contiguous(), powers(kernel), powers(tile)]

    return _Matrices(*(torch.kron(*pair).float() for pair in zip(*itertools.starmap(along, axes), strict=True)))


class _Table(NamedTuple):
    """A sparse matrix, row by row."""

    columns: Tensor
    offsets: Tensor
    values: Tensor


def _multiply(table: _Table, dense: Tensor) -> Tensor:
    return torch.embedding_bag(dense, table.columns, table.offsets, per_sample_weights=table.values)[0]


def _at_points(pixels: Tensor, table: _Table, points: int) -> Tensor:
    """As points x tiles x channels."""
    channels = pixels.shape[-1]
    return _multiply(table, pixels.contiguous().view(-1, channels)).view(-1, points, channels).transpose(0, 1)


_tables: dict[tuple[Any, ...], _Table] = {}


def _cached(make: Callable[..., _Table]) -> Callable[..., _Table]:
    """Images of ever new sizes must not fill the memory."""

    def table(*args: Any) -> _Table:
        if (found := _tables.get((make, *args))) is None:
            if sum(2 * each.values.nbytes for each in list(_tables.values())) > _MAX_TABLE_BYTES:
                _tables.clear()
            found = _tables[make, *args] = make(*args)
        return found

    return table


@_cached
def _input_table(images: int, *axes: Axis) -> _Table:
    spans = [(axis.size, axis.padding, axis.points) for axis in axes]
    return _evaluation(_matrices(*axes).input, images, axes, spans)


@_cached
def _gradient_table(images: int, *axes: Axis) -> _Table:
    return _evaluation(_matrices(*axes).output, images, axes, [(axis.outputs, 0, axis.tile) for axis in axes])


def _evaluation(matrix: Tensor, images: int, axes: Sequence[Axis], spans: list[tuple[int, int, int]]) -> _Table:
    """From pixels to tiles x points. A span has the image's size, the padding before it, and a tile's size."""
    places, insides = [], []
    for axis, (size, padding, window) in zip(axes, spans, strict=True):
        place = (_range(axis.tiles) * axis.tile - padding)[:, None] + _range(window)
        places.append(place.clamp(0, size - 1))  # padding is the nearest pixel, times zero
        insides.append(place == places[-1])
    height, width = spans[0][0], spans[1][0]
    pixels = (places[0][:, None, :, None] * width + places[1][:, None]).view(-1, matrix.shape[1])
    inside = (insides[0][:, None, :, None] & insides[1][:, None]).view(pixels.shape)
    point, pixel = matrix.nonzero().T
    columns = pixels[:, pixel] + _range(images)[:, None, None] * height * width
    values = (inside[:, pixel] * matrix[point, pixel]).repeat(images, 1)
    return _table(columns, matrix.count_nonzero(1).repeat(images * len(pixels)), values)


@_cached
def _output_table(images: int, rows: Axis, columns: Axis) -> _Table:
    """From points x tiles to pixels."""
    y, x, tiles = _range(rows.outputs)[:, None], _range(columns.outputs), rows.tiles * columns.tiles
    tile = (y // rows.tile * columns.tiles + x // columns.tile).flatten()
    weights = _matrices(rows, columns).output.T[(y % rows.tile * columns.tile + x % columns.tile).flatten()]
    pixel, point = weights.nonzero().T
    sources = point * (images * tiles) + tile[pixel] + _range(images)[:, None] * tiles
    return _table(sources, weights.count_nonzero(1).repeat(images), weights[pixel, point].repeat(images))


def _table(columns: Tensor, lengths: Tensor, values: Tensor) -> _Table:
    return _Table(columns.flatten().int(), (lengths.cumsum(0) - lengths).int(), values.flatten())


def _range(count: int) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device="cpu")
