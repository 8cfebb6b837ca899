"""A loader's workers deliver their batches together. Where they set the pace, only whole bursts have a true mean."""

import math

# Workers that together deliver a batch within this share of a step cannot be what limits it.
_LOADER_SHARE = 0.5


def workers_set_the_pace(workers: int, first_wait: float, step: float) -> bool:
    """The wait for the first batch is the time that one worker takes for a batch."""
    return first_wait / max(1, workers) > _LOADER_SHARE * step


def whole_bursts(batches: float, workers: int) -> int:
    """Rounded up to a multiple of the workers."""
    burst = max(1, workers)
    return burst * math.ceil(batches / burst)
