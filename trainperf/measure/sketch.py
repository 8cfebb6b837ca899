"""Small stand-ins for large tensors, by which gradients and weights can be compared without keeping them."""

import functools
import math
import random
from collections.abc import Iterable

import torch
from torch import nn

# A prime, so that it does not line up with the columns of a weight matrix.
_WIDTH, _CHUNK_ROWS = 1021, 256
Sketches = dict[str, torch.Tensor]


def sketches(tensors: Iterable[tuple[str, torch.Tensor]]) -> Sketches:
    return {name: sketch(tensor.detach()) for name, tensor in tensors}


def sketch(tensor: torch.Tensor) -> torch.Tensor:
    """A small tensor itself, and of a large one sums of its elements with random signs, which preserves distances."""
    tensor = tensor.to_dense()
    values = torch.flatten(torch.view_as_real(tensor) if tensor.is_complex() else tensor)
    if len(values) <= _WIDTH:
        return values.detach().to("cpu", torch.float32, copy=True).as_subclass(torch.Tensor)
    # In chunks, so that the copies stay small. Signs by row alone would let the rows of a low-rank matrix cancel in
    # every column at once.
    chunks = values.split(_CHUNK_ROWS * _WIDTH)
    row_signs = _signs(len(chunks) * _CHUNK_ROWS, values.device).split(_CHUNK_ROWS)
    element_signs, total = _signs(_CHUNK_ROWS * _WIDTH, values.device), values.new_zeros(_WIDTH, dtype=torch.float32)
    for chunk, signs in zip(chunks, row_signs, strict=True):
        rows = _rows(chunk * element_signs[: len(chunk)], _WIDTH)
        total += rows.mul_(signs[: len(rows), None]).sum(0)
    return total.cpu().as_subclass(torch.Tensor)


def minus(first: Sketches, second: Sketches) -> Sketches:
    """A tensor that one of them lacks, or has in another size, counts as zero there."""
    shared = {name for name in first if name in second and first[name].shape == second[name].shape}
    rest = {name: -second[name] for name in second if name not in first}
    return rest | {name: value - second[name] if name in shared else value for name, value in first.items()}


def norms(tensors: Sketches) -> dict[str, float]:
    return {name: float(torch.linalg.vector_norm(value.double())) for name, value in tensors.items()}


def total_norm(tensors: Sketches) -> float:
    return math.hypot(*norms(tensors).values())


def dot(first: Sketches, second: Sketches) -> float:
    shared = (name for name in first if name in second and first[name].shape == second[name].shape)
    return sum(float((first[name].double() * second[name]).sum()) for name in shared)


def relative_error(tried: Sketches, reference: Sketches) -> float:
    distance = total_norm(minus(tried, reference))
    return distance / (total_norm(reference) or 1) if math.isfinite(distance) else math.inf


def _rows(values: torch.Tensor, width: int) -> torch.Tensor:
    missing = -len(values) % width
    return (nn.functional.pad(values, (0, missing)) if missing else values).view(-1, width)


@functools.lru_cache(maxsize=64)
@torch.inference_mode(False)
def _signs(count: int, device: torch.device) -> torch.Tensor:
    bits = torch.frombuffer(bytearray(random.Random(count).randbytes(count)), dtype=torch.uint8) % 2
    return (1 - 2 * bits.float()).to(device)
