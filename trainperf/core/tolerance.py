"""Decide whether two replays of the same samples differ by enough to change a training.

An error is judged against the noise between batches, and not against zero: an untrained ResNet's bf16 gradient is off
by a third of its size, and trains as well, because the next batch's gradient is off by more.
"""

import math
from enum import Enum
from typing import NamedTuple

from trainperf.core.replay import StepResult
from trainperf.measure.sketch import dot, minus, norms, total_norm

# A weight whose gradient is below this share of the whole may have none in theory, as a bias before BatchNorm has.
_SIGNIFICANT = 1e-3
_UNKNOWN_LOSS_NOISE = 0.1


class Tolerance(Enum):
    """The changes that never matter: as shares of the loss, of the gradient, and of the noise between batches."""

    EXACT = 1e-3, 0.01, 0.1
    ROUNDED = 0.02, 0.1, 1.0

    def __init__(self, loss: float, gradient: float, noise: float) -> None:
        self.loss, self.gradient, self.noise = loss, gradient, noise


class Noise(NamedTuple):
    """How much a whole batch's loss, and its gradient as a share of its size, vary from batch to batch."""

    loss: float | None  # None until a few batches have been trained on
    gradient: float
    replayed_share: float  # of a batch


def gradient_noise(first: StepResult, second: StepResult, replayed_share: float) -> float:
    """From two parts of a batch, each of that share."""
    distance = total_norm(minus(first.gradients, second.gradients)) / (total_norm(first.gradients) or 1)
    return distance * math.sqrt(replayed_share / 2)


def overflow(tried: StepResult, original: StepResult) -> str | None:
    """A loss or a gradient that is not finite, or huge. One sample can ruin a training with it."""
    assert original.loss is not None
    if math.isfinite(original.loss) and (tried.loss is None or not math.isfinite(tried.loss)):
        return f"the loss is {tried.loss}, and {original.loss:.4g} without it"
    size, right_size = total_norm(tried.gradients), total_norm(original.gradients)
    if not math.isfinite(size) or size > 1000 * right_size > 0:
        return f"the gradient's norm is {size:.3g}, and {right_size:.3g} without it"
    return None


def gross_difference(tried: StepResult, original: StepResult) -> str | None:
    """As from a faulty kernel. Rounding does it only by chance, when it tips a sample over a margin or to an expert."""
    assert original.loss is not None
    size, right_size = total_norm(tried.gradients), total_norm(original.gradients)
    if not right_size:
        return None
    # Weights that have adapted to their rounding give another loss in full precision, and so another gradient too.
    has_same_loss = math.isclose(tried.loss or 0, original.loss, rel_tol=0.01)
    if not _within(size, right_size, 4 if has_same_loss else 1000):
        return f"the gradient's norm is {size:.3g}, and {right_size:.3g} without it"
    for name in _significant(original, _SIGNIFICANT) if has_same_loss else ():
        ours, right = ({name: each.gradients[name]} if name in each.gradients else {} for each in (tried, original))
        if dot(ours, right) < -0.9 * total_norm(ours) * total_norm(right):
            return f"the gradient of {name} points the other way"
    return _other_norm(tried, original, 20 if has_same_loss else 1000, _SIGNIFICANT)


def needs_noise(tried: StepResult, original: StepResult, known: Noise, tolerance: Tolerance) -> bool:
    """Whether the error is large enough to be worth replaying other samples."""
    error = total_norm(minus(tried.gradients, original.gradients)) / (total_norm(original.gradients) or 1)
    is_small = error <= max(tolerance.gradient, tolerance.noise * known.gradient)
    if not is_small or _other_norm(tried, original):
        return True
    return _loss_difference([(tried, original)], known, tolerance) is not None


def difference(pairs: list[tuple[StepResult, StepResult]], noise: Noise, tolerance: Tolerance) -> str | None:
    """Each pair is of the same samples: under the settings, and the original's."""
    if reason := _loss_difference(pairs, noise, tolerance):
        return reason
    if all(reasons := [_other_norm(*pair) for pair in pairs]):  # Adam makes each weight count, whatever its gradient
        return reasons[0]
    errors = [minus(tried.gradients, original.gradients) for tried, original in pairs]
    size = total_norm(pairs[0][1].gradients) or 1
    # An error that is new in each batch only adds to the noise. One that batches share does not average out.
    error = min(map(total_norm, errors)) / size
    shared = math.sqrt(max(0, dot(*errors))) / size if len(errors) > 1 else 0
    allowed = tolerance.noise * noise.gradient
    for found, limit in ((shared, allowed), (error, 2 * allowed / math.sqrt(noise.replayed_share))):
        if found > max(tolerance.gradient, limit):
            return f"it changes the gradient by {found:.0%}, where batches differ by {noise.gradient:.0%}"
    return None


def _loss_difference(pairs: list[tuple[StepResult, StepResult]], noise: Noise, tolerance: Tolerance) -> str | None:
    """In a deep network rounding moves the loss at random, so each part must show a change in the same direction."""
    losses = [(tried.loss or 0, original.loss or 0) for tried, original in pairs]
    between_parts = abs(losses[0][1] - losses[-1][1]) / 2  # a critic's loss may be near zero, and vary much
    for tried, original in losses:
        known_noise = max(_UNKNOWN_LOSS_NOISE * abs(original), between_parts) if noise.loss is None else noise.loss
        allowed = max(tolerance.loss * abs(original), tolerance.noise * known_noise / math.sqrt(noise.replayed_share))
        if not abs(tried - original) > allowed or (tried > original) != (losses[0][0] > losses[0][1]):
            return None
    return f"the loss is {losses[0][0]:.4g}, and {losses[0][1]:.4g} without it"


def _other_norm(tried: StepResult, original: StepResult, factor: float = 2, share: float = 0.01) -> str | None:
    sizes = norms(tried.gradients)
    for name, right in _significant(original, share).items():
        if not _within(sizes.get(name, 0), right, factor):
            return f"the gradient of {name} has the norm {sizes.get(name, 0):.3g}, and {right:.3g} without it"
    return None


def _significant(result: StepResult, share: float) -> dict[str, float]:
    """The norms of the gradients with more than this share of the whole. One of a few numbers could be anything."""
    sizes = norms(result.gradients)
    least = share * math.hypot(*sizes.values())
    return {name: size for name, size in sizes.items() if size > least and len(result.gradients[name]) >= 16}


def _within(found: float, right: float, factor: float) -> bool:
    return right / factor <= found <= right * factor
