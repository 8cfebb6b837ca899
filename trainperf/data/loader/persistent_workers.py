"""Keep a loader's workers from one epoch to the next, for as long as their copies of the dataset are up to date."""

from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from trainperf._utils.torch_internals import batches_given
from trainperf.data.dataset_state import DatasetState


class PersistentWorkers:
    """Holds the DataLoader iterator that owns the workers. Call `reuse` first, and `keep` if that gave None."""

    def __init__(self, epoch: Callable[[], int]) -> None:
        self._epoch = epoch
        self._iterator: Any = None
        self._last_epoch: int | None = None
        self._state: Any = None  # of the loader when the workers copied it

    def reuse(self, loader: DataLoader[Any]) -> Any:
        """The kept iterator, or None if it cannot serve this pass."""
        dataset = DatasetState([loader.dataset, loader.collate_fn, loader.worker_init_fn])
        state = dataset.fingerprints, loader.sampler, loader.batch_sampler, loader.num_workers
        # A second pass in the middle of an epoch is a hook's, and must not disturb the first.
        if self._iterator is not None and (state != self._state or self._is_in_use(loader)):
            self._iterator = None
        self._state, self._last_epoch = state, self._epoch()
        return self._iterator

    def keep(self, iterator: Any) -> None:
        self._iterator = iterator

    def close(self) -> None:
        self._iterator = None

    def _is_in_use(self, loader: DataLoader[Any]) -> bool:
        try:
            return self._last_epoch == self._epoch() and batches_given(self._iterator) < len(loader)
        except TypeError:  # the loader has no length
            return True
