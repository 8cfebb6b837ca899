"""Whether two runs trained the same model on the same kind of batch, going by the shapes that they recorded."""

import math

from trainperf.analysis.seeds import seed_of
from trainperf.records.shapes import SEED_TOLERANCE, Shapes
from trainperf.records.trial import Result

# Two samples of this many variable lengths almost never fail to overlap by chance.
_BATCHES_FOR_RANGE = 8


def shape_difference(baseline: Result, result: Result) -> str | None:
    """How the model or the batches differ in a way that no setting explains. None also if either recorded no shapes."""
    ours, theirs = result.shapes, baseline.shapes
    if not ours or not theirs:
        return None
    tolerance = 0 if seed_of(result) == seed_of(baseline) else SEED_TOLERANCE
    if not math.isclose(ours.parameters, theirs.parameters, rel_tol=tolerance):
        return f"{ours.parameters:,} parameters against {theirs.parameters:,}"
    if ours.model != theirs.model and (not tolerance or ours.parameters == theirs.parameters):
        return "layers of other shapes"
    if not math.isclose(ours.trainable, theirs.trainable, rel_tol=tolerance):
        return f"{ours.trainable:,} trainable parameters against {theirs.trainable:,}"
    ran, ran_before = result.ran, baseline.ran
    was_asked = result.asked.get("batch_size") != baseline.asked.get("batch_size") or ran.ranks != ran_before.ranks
    if ran.batch_size and ran_before.batch_size and ran.batch_size != ran_before.batch_size and not was_asked:
        return f"batches of {ran.batch_size} against {ran_before.batch_size}"
    ratios = {a / b for a, b in zip(_batch_sizes(result), _batch_sizes(baseline), strict=True) if a and b} - {1}
    if _batches_differ(ours, theirs, ratios, ran.ranks == ran_before.ranks and not ratios, tolerance):
        return f"batches of shape {_describe(ours)} against {_describe(theirs)}"
    return None


def _batch_sizes(result: Result) -> list[float]:
    """The samples in a step, in one rank's share of it, and in a micro-batch. 0 where it is unknown."""
    ran = result.ran
    batch = ran.batch_size or 0
    return [batch, batch * ran.tensor_parallel / ran.ranks, ran.micro_batch_size or 0]


def _batches_differ(ours: Shapes, theirs: Shapes, ratios: set[float], batched_alike: bool, tolerance: float) -> bool:
    """`ratios` are the factors by which settings have changed the number of samples in a batch."""
    if not ours.largest or not theirs.largest:
        return False
    batches = min(ours.batches, theirs.batches)
    # Under one seed, two runs see the same batches. Under two, a few variable lengths may all be equal by chance.
    if batches < (_BATCHES_FOR_RANGE if tolerance else 2):
        return False
    if list(map(len, ours.largest)) != list(map(len, theirs.largest)):
        # A batch may hold a tensor for each sample, as in object detection.
        return batched_alike
    for (axis, low, high), (_, other_low, other_high) in zip(_ranges(ours), _ranges(theirs), strict=True):
        if high >= other_low * (1 - tolerance) and other_high >= low * (1 - tolerance):
            continue
        is_fixed = low == high and other_low == other_high
        if batched_alike and (is_fixed or batches >= _BATCHES_FOR_RANGE):
            return True
        # More samples make a batch longer in its batch dimension, and wherever it is padded to its longest sample.
        if is_fixed and axis > 0 and not any(math.isclose(high, ratio * other_high) for ratio in ratios):
            return True
    return False


def _ranges(shapes: Shapes) -> list[tuple[int, int, int]]:
    """The axis, the smallest size and the largest of every dimension of every tensor."""
    tensors = zip(shapes.smallest, shapes.largest, strict=True)
    return [(axis, low, high[axis]) for smallest, high in tensors for axis, low in enumerate(smallest)]


def _describe(shapes: Shapes) -> str:
    return " ".join(str(shape).replace(" ", "") for shape in shapes.largest[:4])
