"""The shapes of a run's model and batches. They identify a workload even where its command does not."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from trainperf.records.serialization import Record

# A seed can change sizes a little, as when a vocabulary is built from a random split.
SEED_TOLERANCE = 0.05
# A size that is the same in this many batches is taken to be fixed.
_BATCHES_FOR_FIXED_SIZE = 4


@dataclass(kw_only=True)
class Shapes(Record):
    # A digest of the parameters' shapes. Sharding, layout, precision and quantization leave it unchanged.
    model: str
    parameters: int
    trainable: int
    # The smallest and the largest shape of each tensor over the first `batches` batches.
    # Both are empty if the batches did not all hold the same number of tensors.
    smallest: list[list[int]] = field(default_factory=list)
    largest: list[list[int]] = field(default_factory=list)
    batches: int = 0


def describe_workload(shapes: Shapes, batch_size: int | None) -> dict[str, Any]:
    """For a settings file. In `batch`, None stands for the batch dimension and for a size that may vary."""
    is_known = shapes.batches >= _BATCHES_FOR_FIXED_SIZE
    batch = [
        [size if axis and is_known and size == smallest[axis] else None for axis, size in enumerate(largest)]
        for smallest, largest in zip(shapes.smallest, shapes.largest, strict=True)
    ]
    return {"model": shapes.model, "parameters": shapes.parameters, "batch_size": batch_size, "batch": batch}


def workload_difference(tuned: Mapping[str, Any], here: Mapping[str, Any], shapes: Shapes) -> str | None:
    """Between two results of `describe_workload`. `shapes` are those behind `here`, whose batch may be left out."""
    before, now = tuned.get("parameters"), here["parameters"]
    if isinstance(before, int) and not math.isclose(before, now, rel_tol=SEED_TOLERANCE):
        return f"a model of {before:,} parameters, and this one has {now:,}"
    if before == now and tuned.get("model", here["model"]) != here["model"]:
        return "a model whose layers have other shapes"
    if tuned.get("batch_size") and here.get("batch_size") not in (None, tuned["batch_size"]):
        return f"batches of {tuned['batch_size']}, and these have {here['batch_size']} samples"
    expected = tuned.get("batch")
    if isinstance(expected, list) and expected and here.get("batch") and not _fits(shapes.largest, expected):
        return f"batches of shape {_format(expected)}, and these are {_format(shapes.largest)}"
    return None


def _fits(shapes: list[list[int]], patterns: list[Any]) -> bool:
    if list(map(len, shapes)) != [len(pattern) if isinstance(pattern, list) else None for pattern in patterns]:
        return False
    sizes = (pair for shape, pattern in zip(shapes, patterns, strict=True) for pair in zip(shape, pattern, strict=True))
    return all(wanted in (None, size) for size, wanted in sizes)


def _format(shapes: list[Any]) -> str:
    return " ".join(str(shape).replace(" ", "").replace("None", "*") for shape in shapes[:4])
