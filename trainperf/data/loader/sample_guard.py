"""Now and then, read a few samples of a batch both by a fast path and as the script wrote it, and compare them."""

import contextlib
import copy
import multiprocessing
from collections.abc import Callable, Sequence
from typing import Any

import torch

from trainperf._utils.rng import RNGState
from trainperf._utils.schedule import CheckSchedule
from trainperf._utils.tree import tree_map
from trainperf.data.compare import difference
from trainperf.data.fallback import watch_fallback
from trainperf.data.loader.reader import BatchReader
from trainperf.data.loader.strategy import compare_fused
from trainperf.data.probing import read_samples
from trainperf.data.read_effects import StateSnapshot
from trainperf.errors import describe_error

SAMPLES = 8
CHECK_FAILED = "a check against the dataset's own code"


class SharedSchedule:
    """One CheckSchedule over the batches of all workers and epochs. A race only moves a check to another batch."""

    def __init__(self) -> None:
        self._batches = multiprocessing.RawValue("q")
        self._schedule, self._position = CheckSchedule(), 0

    def catch_up(self) -> bool:
        """Returns whether a check was due for the latest batch."""
        is_due = False
        while self._position < self._batches.value:
            is_due, self._position = self._schedule.is_due(), self._position + 1
        return is_due

    def is_due(self) -> bool:
        self.catch_up()
        self._batches.value = self._position = self._position + 1
        return self._schedule.is_due()


def find_difference(
    reader: BatchReader, read_fast: Callable[[Any], Any], keys: Sequence[Any], state: StateSnapshot, rng: RNGState
) -> str | None:
    """How the fast path differs on the first of these samples. `state` and `rng` are the present, and are restored."""
    if reason := state.why_not_restorable():
        return reason
    keys = keys[:SAMPLES]
    try:
        expected = _copied(read_samples(reader.dataset, keys))
        rng_afterwards = rng.current()
        state.restore()
        rng.restore()
        batch = None
        with watch_fallback() as fallback, contextlib.suppress(Exception):
            batch = read_fast(keys)
        if batch is None or fallback.is_needed:  # the real read then goes the original way too
            return None
        if mismatch := compare_fused(reader, expected, batch):
            state.restore()
            rng.restore()
            if difference(expected, read_samples(reader.dataset, keys)):
                return "it cannot be checked, since the dataset gives other samples from the same random state"
            return f"{CHECK_FAILED} found {mismatch}"
        return None if rng.current() == rng_afterwards else f"{CHECK_FAILED} found other random numbers"
    except Exception as error:
        return f"{CHECK_FAILED} raised {describe_error(error)}"
    finally:
        state.restore()
        rng.restore()


def _copied(samples: Any) -> Any:
    """A sample may be a buffer that the next read overwrites. A deep copy of a row would copy its whole tensor."""
    return copy.deepcopy(tree_map(samples, torch.Tensor, lambda tensor: tensor.detach().clone()))
