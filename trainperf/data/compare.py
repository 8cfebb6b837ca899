"""Compare two samples or batches, and describe the first difference."""

import pickle
from collections.abc import Mapping
from typing import Any

import torch

from trainperf._utils.optional import Image, np
from trainperf._utils.tree import children

_FLOAT_ROUNDING = 1e-5


def difference(expected: Any, actual: Any, tolerance: float = 0) -> str | None:
    """None if they are equal. Images may have a mean error of `tolerance`, in 255ths of their range."""
    if isinstance(expected, Image.Image) and isinstance(actual, Image.Image):
        expected, actual = ((image.mode, image.getpalette(), np.array(image)) for image in (expected, actual))
    if type(expected) is not type(actual):
        return f"a {type(actual).__name__} instead of a {type(expected).__name__}"
    if isinstance(expected, torch.Tensor | np.ndarray):
        return _array_difference(expected, actual, tolerance)
    if isinstance(expected, list | tuple):
        if len(expected) != len(actual):
            return f"{len(actual)} values instead of {len(expected)}"
        return next(filter(None, (difference(*pair, tolerance) for pair in zip(expected, actual, strict=True))), None)
    # What a lazy mapping has yet to load counts too.
    parts = [dict(value) if isinstance(value, Mapping) else children(value) for value in (expected, actual)]
    if any(parts):
        return difference(list(parts[0].items()), list(parts[1].items()), tolerance)
    is_equal = expected is actual or expected == actual or pickle.dumps(expected) == pickle.dumps(actual)  # for NaN
    return None if is_equal else f"{actual!r:.40} instead of {expected!r:.40}"


def _array_difference(expected: Any, actual: Any, tolerance: float) -> str | None:
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return f"{actual.dtype} {tuple(actual.shape)} instead of {expected.dtype} {tuple(expected.shape)}"
    if isinstance(expected, np.ndarray):
        if expected.dtype.kind not in "biuf":
            return difference(expected.tolist(), actual.tolist())
        expected, actual = torch.from_numpy(expected.copy()), torch.from_numpy(actual.copy())
    expected, actual = (tensor.detach().to_dense().cpu().as_subclass(torch.Tensor) for tensor in (expected, actual))
    if bool(((expected == actual) | (expected.isnan() & actual.isnan())).all()):
        return None
    is_image = expected.dim() >= 3 and (expected.is_floating_point() or expected.dtype == torch.uint8)
    if not tolerance or not is_image:
        return "different values"
    expected, actual = expected.float(), actual.float()
    error = float((expected - actual).abs().mean()) - _FLOAT_ROUNDING * float(expected.abs().max())
    value_range = float(expected.max() - expected.min())
    if error <= tolerance * value_range / 255:
        return None
    return (
        f"pixels that are off by {255 * error / value_range:.1f}/255 on average" if value_range else "different pixels"
    )
