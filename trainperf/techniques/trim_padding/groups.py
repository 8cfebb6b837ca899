"""Split a batch into groups of like length, as far as a further call of the module costs less than it saves."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import nn

from trainperf.techniques.trim_padding.masks import Padding, Span

# Costs are counted in the multiply-adds that the device does in the same time.
# Calling a layer, forward and backward: on one thread of a CPU, and on a GPU, which waits for each launch.
_LAYER_CALL = {"cpu": 1.6e6, "gpu": 6e9}
# Reading the weights and adding up their gradients costs as much as so many tokens.
_TOKENS_FOR_A_CALL = {"cpu": 40, "gpu": 400}
# Norms, activations and dropout cost as much as the products of a model of this width.
_ELEMENTWISE_WIDTH = 128
# Cutting the arguments and joining the outputs.
_JOINING = {"cpu": 2e7, "gpu": 5e9}


class LengthGroup(NamedTuple):
    rows: list[int]
    windows: list[Span]  # by sequence: the columns that it keeps


class Costs:
    """A rough estimate, which never depends on a timing: the groups decide which random numbers dropout draws."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        layers = [layer for layer in module.modules() if not isinstance(layer, nn.Embedding)]
        weights = [each for layer in layers for each in layer.parameters(recurse=False) if each.dim() > 1]
        self.kind = "cpu" if device.type == "cpu" else "gpu"
        self.width = max((min(weight.shape[-2:]) for weight in weights), default=1)
        products = sum(weight.numel() for weight in weights)
        self.token = products * (1 + _ELEMENTWISE_WIDTH / max(8, self.width))
        threads = torch.get_num_threads() ** 0.75 if device.type == "cpu" else 1
        self.call = len(layers) * _LAYER_CALL[self.kind] * threads + products * _TOKENS_FOR_A_CALL[self.kind]

    def of(self, samples: int, windows: Sequence[Span]) -> float:
        lengths = [end - start for start, end in windows]
        attention = 2 * self.width + _ELEMENTWISE_WIDTH  # at this length it costs as much as all the rest
        return self.call + samples * self.token * sum(n * (1 + n / attention) for n in lengths) / len(lengths)

    def saves(self, padding: Padding, groups: list[LengthGroup]) -> bool:
        whole = self.of(padding.samples, [(0, length) for length in padding.lengths])
        cut = sum(self.of(len(group.rows), group.windows) for group in groups)
        # The estimate leaves out the work on the output, such as a head's, which shrinks with the padding too.
        return whole - cut > min(_JOINING[self.kind], (whole - self.call) / 2)


def choose_groups(padding: Padding, costs: Costs, may_split: bool) -> list[LengthGroup]:
    def rounded(rows: Sequence[int]) -> Iterator[list[Span]]:
        for windows in _growing_windows(padding, rows):
            yield [_rounded(*each, costs.kind) for each in zip(windows, padding.lengths, strict=True)]

    def split(rows: list[int]) -> list[LengthGroup]:
        heads, tails = list(rounded(rows)), list(rounded(rows[::-1]))[::-1]
        options = [(costs.of(len(rows), tails[0]), 0)]
        for at in range(1, len(rows)) if may_split else ():
            if heads[at - 1] != heads[at]:
                options.append((costs.of(at, heads[at - 1]) + costs.of(len(rows) - at, tails[at]), at))
        _, at = min(options)
        return split(rows[:at]) + split(rows[at:]) if at else [LengthGroup(rows, tails[0])]

    return split(by_length(padding) if may_split else list(range(padding.samples)))


def by_length(padding: Padding) -> list[int]:
    return sorted(range(padding.samples), key=lambda row: sum(each[row][1] - each[row][0] for each in padding.spans))


def tight_group(padding: Padding, rows: list[int]) -> LengthGroup:
    """Right up to the last token, since a module may read just one column beyond it. A single one could be squeezed."""
    *_, windows = _growing_windows(padding, rows)
    return LengthGroup(
        rows, [_widened(window, length, 2) for window, length in zip(windows, padding.lengths, strict=True)]
    )


def _growing_windows(padding: Padding, rows: Sequence[int]) -> Iterator[tuple[Span, ...]]:
    """The windows of the first row, of the first two, and so on."""

    def union(first: Span, second: Span) -> Span:
        return min(first[0], second[0]), max(first[1], second[1])

    return zip(*(itertools.accumulate([spans[row] for row in rows], union) for spans in padding.spans), strict=True)


@functools.lru_cache(maxsize=4096)
def _rounded(window: Span, length: int, kind: str) -> Span:
    """Tensor cores work on multiples of 8. And oneDNN and cuDNN keep a kernel for each shape, so there must be few."""
    size = window[1] - window[0]
    unit = max(4 if kind == "cpu" else 8, 2 ** (size.bit_length() - 4))
    return _widened(window, length, -(-size // unit) * unit)


def _widened(window: Span, length: int, size: int) -> Span:
    start, end = window
    end = min(length, max(end, start + size))
    return max(0, min(start, end - size)), end
