"""How a tensor or array lies in memory."""

from dataclasses import dataclass
from typing import Any

_NAMES = {(0, 1, 2, 3): "NCHW", (0, 2, 3, 1): "NHWC", (0, 1, 2, 3, 4): "NCDHW", (0, 2, 3, 4, 1): "NDHWC"}


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements, for NumPy too
    contiguous: bool
    order: tuple[int, ...]  # the dimensions from the outermost in memory to the innermost
    layout: str  # NCHW, NHWC, both (when the sizes cannot tell them apart) or neither
    is_view: bool

    def __str__(self) -> str:
        named = f" ({self.layout})" if len(self.shape) in (4, 5) else ""
        return (
            f"shape {self.shape}, strides {self.strides}, {'' if self.contiguous else 'not '}contiguous, "
            f"order in memory {self.order}{named}, {'a view' if self.is_view else 'owns its memory'}"
        )


def describe_layout(x: Any) -> Layout:
    """The shape, strides, contiguity and order in memory of a torch tensor or NumPy array, and whether it is a view."""
    if hasattr(x, "stride"):
        from trainperf._utils import torch_internals

        strides, is_view = tuple(x.stride()), torch_internals.is_view(x)
    elif hasattr(x, "strides"):
        strides, is_view = tuple(stride // x.itemsize for stride in x.strides), x.base is not None
    else:
        raise TypeError(f"describe_layout takes a torch tensor or a NumPy array, and not {type(x).__name__}.")
    shape = tuple(x.shape)

    def is_packed(order: tuple[int, ...]) -> bool:
        expected = 1
        for dim in reversed(order):
            if shape[dim] != 1 and strides[dim] != expected:
                return 0 in shape
            expected *= shape[dim]
        return True

    names = [name for order, name in _NAMES.items() if len(order) == len(shape) and is_packed(order)]
    order = tuple(sorted(range(len(shape)), key=lambda dim: (-abs(strides[dim]), shape[dim] == 1)))
    layout = "both" if len(names) > 1 else next(iter(names), "neither")
    return Layout(shape, strides, is_packed(tuple(range(len(shape)))), order, layout, is_view)
