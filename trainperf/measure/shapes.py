"""Record the shapes of the model and of its first batches."""

import itertools
import math
from typing import Any

from torch import nn

from trainperf._utils.fingerprint import digest
from trainperf._utils.tree import tensors_in
from trainperf.records.shapes import Shapes

# Enough batches to see which dimensions vary, and few enough tensors to fit in an MLflow tag.
_MAX_BATCHES, _MAX_TENSORS = 32, 24


class ShapeRecorder:
    def __init__(self) -> None:
        self._parameters: list[tuple[list[int], bool]] | None = None
        self._batches: list[list[list[int]]] = []

    def record_batch(self, batch: Any) -> None:
        """Call it before the step, which may change the batch in place."""
        if len(self._batches) < _MAX_BATCHES:
            dense = (tensor for tensor in tensors_in(batch) if not tensor.is_nested)
            self._batches.append([list(tensor.shape) for tensor in itertools.islice(dense, _MAX_TENSORS)])

    def record_model(self, model: nn.Module, trains: bool = True) -> None:
        """Call it after the step, when lazy modules have their shapes."""
        if self._parameters is not None or not self._batches:
            return
        built = [parameter for parameter in model.parameters() if not nn.parameter.is_lazy(parameter)]
        # FSDP1 and ZeRO-3 leave each rank a flat slice, whose size depends on the number of ranks.
        is_flat = any(hasattr(p, "_fsdp_flattened") or hasattr(p, "ds_shape") for p in built)
        self._parameters = [] if is_flat else [(list(p.shape), p.requires_grad or not trains) for p in built]

    def shapes(self) -> Shapes | None:
        if not self._parameters:
            return None
        shapes = Shapes(
            model=digest(sorted(shape for shape, _ in self._parameters)),
            parameters=sum(math.prod(shape) for shape, _ in self._parameters),
            trainable=sum(math.prod(shape) for shape, is_trainable in self._parameters if is_trainable),
            batches=len(self._batches),
        )
        if len({tuple(map(len, batch)) for batch in self._batches}) == 1:
            for tensor_shapes in zip(*self._batches, strict=True):
                dimensions = list(zip(*tensor_shapes, strict=True))
                shapes.smallest.append([min(sizes) for sizes in dimensions])
                shapes.largest.append([max(sizes) for sizes in dimensions])
        return shapes
