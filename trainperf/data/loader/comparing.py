"""Whether two samples or batches are the same, and if not, how they differ."""

import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

_ROUNDING = 1e-5


def difference(expected: Any, got: Any, levels: float = 0) -> str | None:
    """Images may differ by a mean of `levels` 255ths of their range. All else must be equal."""
    if isinstance(expected, Image.Image) and isinstance(got, Image.Image):
        parts = [(image.mode, image.getpalette(), np.array(image)) for image in (expected, got)]
        return difference(parts[0], parts[1], levels)
    if type(expected) is not type(got):
        return f"a {type(got).__name__} in place of a {type(expected).__name__}"
    if isinstance(expected, torch.Tensor | np.ndarray):
        return _between_arrays(expected, got, levels)
    if isinstance(expected, Mapping):
        return difference(list(expected.items()), list(got.items()), levels)
    if isinstance(expected, list | tuple):
        if len(expected) != len(got):
            return f"{len(got)} values in place of {len(expected)}"
        return next(filter(None, (difference(*pair, levels) for pair in zip(expected, got, strict=True))), None)
    if hasattr(expected, "__dict__") and not isinstance(expected, type) and not callable(expected):
        return difference(vars(expected), vars(got), levels)
    is_equal = expected is got or expected == got or pickle.dumps(expected) == pickle.dumps(got)  # the last for NaN
    return None if is_equal else f"{got!r:.40} in place of {expected!r:.40}"


def _between_arrays(expected: Any, got: Any, levels: float) -> str | None:
    if (expected.shape, expected.dtype) != (got.shape, got.dtype):
        return f"{got.dtype} {tuple(got.shape)} in place of {expected.dtype} {tuple(expected.shape)}"
    if isinstance(expected, np.ndarray):
        if expected.dtype.kind not in "biuf":
            return difference(expected.tolist(), got.tolist())
        expected, got = torch.from_numpy(expected.copy()), torch.from_numpy(got.copy())
    expected, got = (tensor.detach().to_dense().cpu().as_subclass(torch.Tensor) for tensor in (expected, got))
    if bool(((expected == got) | ((expected != expected) & (got != got))).all()):
        return None
    is_image = expected.dim() >= 3 and (expected.is_floating_point() or expected.dtype == torch.uint8)
    if not levels or not is_image:
        return "other values"
    expected, got = expected.float(), got.float()
    error = float((expected - got).abs().mean()) - _ROUNDING * float(expected.abs().max())
    span = float(expected.max() - expected.min())
    if error <= levels * span / 255:
        return None
    return f"pixels that are off by {255 * error / span:.1f}/255 on average" if span else "other pixels"
