"""Keep a loader's workers from one epoch to the next, for as long as their copies of the data set are up to date."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from trainperf._utils import torch_internals
from trainperf.data.loader.state import State


@dataclass(eq=False)
class KeptWorkers:
    """`epoch` tells one epoch from another. Within one, a second pass is a hook's, and must leave the first alone."""

    epoch: Callable[[], object]
    _kept: tuple[Any, Any] | None = None
    _started: object = None
    _copied: Any = None  # what the workers were given
    _now: Any = None

    def for_reuse(self, loader: DataLoader[Any]) -> tuple[Any, Any] | None:
        """What was given to `keep`, if it can serve this epoch."""
        state = State([loader.dataset, loader.collate_fn, loader.worker_init_fn])
        self._now = state.digests, loader.sampler, loader.batch_sampler, loader.num_workers
        if self._kept is None or self._now != self._copied:
            return None
        if self._started == self.epoch() and torch_internals.batches_given(self._kept[0]) < _length(loader):
            return None
        self._started = self.epoch()
        return self._kept

    def keep(self, iterator: Any, attached: Any) -> None:
        self._kept, self._copied, self._started = (iterator, attached), self._now, self.epoch()

    def close(self) -> None:
        self._kept = None


def _length(loader: DataLoader[Any]) -> float:
    try:
        return len(loader)
    except TypeError:
        return float("inf")
