"""Small stand-ins for large tensors, by which gradients and weights can be compared without keeping them."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import nn

# Primes, so that they do not line up with the columns of a weight matrix.
_WIDTH, _PERIOD = 1021, 4099
Sketches = dict[str, np.ndarray]


def sketches(tensors: Iterable[tuple[str, torch.Tensor]]) -> Sketches:
    return {name: sketch(tensor.detach()) for name, tensor in tensors}


def sketch(tensor: torch.Tensor) -> np.ndarray:
    """A small tensor itself, and of a large one sums of its elements with random signs, which preserves distances."""
    tensor = tensor.to_dense()
    values = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1).float()
    if len(values) > _WIDTH:
        # Signs by row alone would let the rows of a low-rank matrix cancel in every column at once.
        scrambled = _rows(values, _PERIOD) * _signs(_PERIOD, values.device)
        rows = _rows(scrambled.view(-1), _WIDTH)
        values = (rows * _signs(len(rows), values.device)[:, None]).sum(0)
    return values.cpu().numpy().copy()


def minus(first: Sketches, second: Sketches) -> Sketches:
    """A tensor that one of them lacks, or has in another size, counts as zero there."""
    shared = {name for name in first if name in second and first[name].shape == second[name].shape}
    rest = {name: -second[name] for name in second if name not in first}
    return rest | {name: value - second[name] if name in shared else value for name, value in first.items()}


def norms(tensors: Sketches) -> dict[str, float]:
    return {name: float(np.linalg.norm(np.asarray(value, np.float64))) for name, value in tensors.items()}


def total_norm(tensors: Sketches) -> float:
    return math.hypot(*norms(tensors).values())


def relative_error(tried: Sketches, reference: Sketches) -> float:
    distance = total_norm(minus(tried, reference))
    return distance / (total_norm(reference) or 1) if math.isfinite(distance) else math.inf


def _rows(values: torch.Tensor, width: int) -> torch.Tensor:
    return nn.functional.pad(values, (0, -len(values) % width)).view(-1, width)


def _signs(count: int, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(np.random.default_rng(count).choice(np.array([-1, 1], np.float32), count)).to(device)
