"""Read batches in another process than the script would, and notice when that could make a difference.

A read that depends only on its keys, the dataset and fresh random numbers gives the same anywhere. The first read that
does more is dropped, and raises or returns `Objection`. So all batches before it have left the dataset as it was.
"""

import contextlib
import copy
import fcntl
import os
import pickle
import stat
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, default_collate, get_worker_info

from trainperf._utils import torch_internals
from trainperf._utils.optional import np
from trainperf._utils.rng import RNGState, find_generators, get_state, same_state, set_state
from trainperf._utils.tree import tree_map
from trainperf.data.loader.worker_seeds import reseed_generators, seed_as_worker, seed_for_batch
from trainperf.data.read_effects import StateSnapshot, watch_worker_identity
from trainperf.errors import describe_error

NO_BATCH = ...  # the result of no task. It is the same object in every process


class Objection(Exception):
    """Why the rest must be read in the script's own way."""


class Task(NamedTuple):
    keys: Any
    position: int  # of the batch in its epoch
    base_seed: int  # of the workers. A new one begins an epoch
    is_thorough: bool  # whether to look inside large arrays too


class LoaderState:
    """All that a worker copies from a loader when it starts."""

    def __init__(self, roots: dict[str, Any]) -> None:
        self.roots, self.snapshot = roots, StateSnapshot(roots)
        self.is_outdated, self._environment = False, dict(os.environ)
        self.contents = self.snapshot.contents()
        self.generators = find_generators([*roots.values(), *self.contents.generators])
        self.save_generators()

    def __reduce__(self) -> tuple[Any, ...]:
        return LoaderState, (self.roots,)  # a spawned worker looks at its own copy

    def changed(self, is_thorough: bool, allow_handles: bool = False, objects: bool = False) -> str | None:
        return self.snapshot.changed(allow_handles) or (self.contents.changed(objects) if is_thorough else None)

    def is_current(self) -> bool:
        """Whether a worker that started now would get the same."""
        is_same = not self.is_outdated and self._environment == dict(os.environ) and not self.has_drawn()
        return is_same and not self.changed(is_thorough=True, objects=True)

    def has_drawn(self) -> bool:
        """From a generator other than the global ones."""
        return not all(map(same_state, map(get_state, self.generators), self._generator_states))

    def save_generators(self) -> None:
        self._generator_states = list(map(get_state, self.generators))

    def restore_generators(self) -> None:
        for generator, state in zip(self.generators, self._generator_states, strict=True):
            set_state(generator, state)


@dataclass(eq=False)
class WatchedReads:
    """`read` makes a batch of keys. `own_count` is the script's number of workers, and `count` ours."""

    read: Callable[[Any], Any]
    state: LoaderState
    init: Callable[[int], None] | None
    own_count: int
    count: int

    def checked(self, task: Task) -> Any:
        """Raises Objection."""
        try:
            with watch_worker_identity() as questions:
                batch = self.read(task.keys)
        except Exception as error:
            raise Objection(f"reading a batch raised {describe_error(error)}") from None
        if questions:
            raise Objection(f"the dataset calls {questions[0]}, whose answer depends on the workers")
        # A file that was opened in the training process would be shared by any worker that is forked later.
        if changed := self.state.changed(task.is_thorough, allow_handles=get_worker_info() is not None):
            raise Objection(f"loading changes {changed}, of which each worker has its own copy")
        if self.own_count and self.state.has_drawn():
            raise Objection("the dataset draws from its own random generator, of which each worker has a copy")
        return batch


class InWorker(WatchedReads):
    """It is the dataset of the DataLoader that runs our workers. Each epoch begins as if in a new worker."""

    base_seed: int | None = None
    offsets: dict[int, int] | None = None  # of the files that were open at the fork

    def __getitem__(self, task: Task | None) -> Any:
        if task is None:
            return NO_BATCH
        try:
            if task.base_seed != self.base_seed:
                self._start_epoch(task)
            return _Sent(self._read(task))
        except Objection as objection:
            return Objection(str(objection))
        except Exception as error:
            return Objection(f"a worker raised {describe_error(error)}")

    def _start_epoch(self, task: Task) -> None:
        worker: Any = get_worker_info()
        is_first, self.base_seed = self.base_seed is None, task.base_seed
        if self.count != self.own_count and is_first:
            self.offsets = _unshare_open_files()
        if not is_first and (changed := self.state.changed(task.is_thorough, allow_handles=True)):
            raise Objection(f"loading changes {changed}, which a new worker would start without")
        if is_first:
            self._at_start = copy.copy(self.state.snapshot)
        else:  # what it has opened lazily is opened again, since the file may be a new one
            self._at_start.restore(keep_handles=False)
            self.state.snapshot.save()
        seed, dataset = task.base_seed + worker.id, self.state.roots["dataset"]
        torch_internals.set_worker_info(id=worker.id, num_workers=self.count, seed=seed, dataset=dataset)
        self.state.restore_generators()
        seed_as_worker(task.base_seed, worker.id)
        if self.init:
            self.init(worker.id)
        if not self.own_count:
            reseed_generators(self.state.generators, seed)

    def _read(self, task: Task) -> Any:
        if self.count == self.own_count:  # it is exactly the script's worker, whatever the read does
            return self.read(task.keys)
        if not self.own_count:
            seed_for_batch(task.base_seed, task.position)
        batch = self.checked(task)
        for descriptor, offset in (self.offsets or {}).items():
            with contextlib.suppress(OSError):  # the garbage collector has closed it
                if os.lseek(descriptor, 0, os.SEEK_CUR) != offset:
                    raise Objection("the dataset reads from a file that was opened before the workers started")
        return batch


class InProcess(WatchedReads):
    """Reads as the script's workers would, each with its own random numbers. Those of the training stay untouched."""

    def start_epoch(self, base_seed: int) -> None:
        self._workers, training = [], RNGState()
        self._restore_arrays = self.state.contents.back_up()
        for worker_id in range(self.own_count):
            seed_as_worker(base_seed, worker_id)
            if self.init:
                self.init(worker_id)
            self._workers.append(training.current())
        training.restore()

    def __getitem__(self, task: Task) -> Any:
        worker_id = task.position % self.own_count
        training = self._workers[worker_id].current()
        self._workers[worker_id].restore()
        self.state.save_generators()  # the sampler or the step may have drawn from one
        try:
            return self.checked(task)
        except Objection:
            self._restore_arrays()
            self.state.snapshot.restore(keep_handles=False)
            self.state.restore_generators()
            raise
        finally:
            self._workers[worker_id] = training.current()
            training.restore()


@dataclass
class BatchMaker:
    """Makes a batch of keys as the loader does. `copies` keeps a step that writes to its batch from the dataset."""

    dataset: Any
    collate: Callable[[Any], Any]
    is_batched: bool
    copies: bool = False

    @classmethod
    def of(cls, loader: DataLoader[Any], copies: bool = False) -> "BatchMaker":
        return cls(loader.dataset, loader.collate_fn, loader.batch_sampler is not None, copies)

    def __call__(self, keys: Any) -> Any:
        batch = torch_internals.fetch_and_collate(self.dataset, self.collate, self.is_batched, keys)
        return tree_map(batch, (torch.Tensor, np.ndarray), _copy) if self.copies else batch


def may_share_memory(loader: DataLoader[Any]) -> bool:
    """Whether a batch may be a view of the dataset."""
    return loader.collate_fn is not default_collate


def _copy(array: Any) -> Any:
    return array.clone() if isinstance(array, torch.Tensor) else array.copy()


class _Sent:
    """Pickles a batch at once. On the queue's thread, an error such as a full /dev/shm would lose it silently."""

    def __init__(self, batch: Any) -> None:
        self.data = bytes(ForkingPickler.dumps(batch))

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.data,)


def _unshare_open_files() -> dict[int, int]:
    """Give this process its own position in each inherited file, wherever that is held. Returns them by descriptor."""
    offsets = {}
    for descriptor in map(int, os.listdir("/proc/self/fd") if os.path.isdir("/proc/self/fd") else ()):
        with contextlib.suppress(OSError):
            is_input = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            if is_input and stat.S_ISREG(os.fstat(descriptor).st_mode):
                own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
                offsets[descriptor] = os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, descriptor, inheritable=False)
                os.close(own)
    return offsets
