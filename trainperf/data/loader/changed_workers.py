"""Run a loader with other workers than the script gave it, for as long as that makes no difference.

Every batch is watched where it is read (`watched_reads.py`), and the dataset is watched between batches. At the first
objection, the script's own loader takes over at that very batch, and keeps the rest of the run.
"""

import contextlib
import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from trainperf._utils import torch_internals
from trainperf.data.contents import find_handle
from trainperf.data.loader import rebuild
from trainperf.data.loader.samplers import ShardedBatchSampler
from trainperf.data.loader.tasks import EpochKeys, ThoroughChecks, make_tasks
from trainperf.data.loader.watched_reads import (
    NO_BATCH,
    BatchMaker,
    InProcess,
    InWorker,
    LoaderState,
    Objection,
    Task,
    WatchedReads,
    may_share_memory,
)
from trainperf.data.loader.worker_pool import Resumable, WorkerPool
from trainperf.data.loader.worker_seeds import is_lightnings_seeding
from trainperf.data.probing import probe_indices, run_in_workers
from trainperf.data.reachable import Reachable
from trainperf.data.read_effects import StateSnapshot, names_worker_identity
from trainperf.errors import describe_error

_PROBE_SAMPLES = 4
_MOST_REPLAYED = 20_000  # batches, since a sampler may be endless


def why_keep_workers(loader: DataLoader[Any], count: int) -> str | None:
    """What can be known beforehand against this number of workers, or against keeping them if it is the loader's."""
    if isinstance(loader.dataset, IterableDataset):
        return "an IterableDataset may keep its position, and each worker runs a copy of it"
    if torch_internals.makes_own_iterator(loader):
        return f"{type(loader).__name__} runs its workers itself"
    found, is_moved = Reachable(_roots(loader)), count != loader.num_workers
    if source := names_worker_identity(found, also_seed=is_moved):
        return f"the dataset uses {source}, which depends on the workers"
    if not is_moved:
        return None
    if reason := _why_not_movable(found):
        return reason
    if count:
        return None
    if loader.worker_init_fn and not is_lightnings_seeding(loader.worker_init_fn):
        return "the loader has a worker_init_fn, which needs a worker"
    try:  # in a real worker, since not every change that a read makes here could be taken back
        keys: list[Any] = probe_indices(loader, _PROBE_SAMPLES)
        (reason,) = run_in_workers(loader, functools.partial(_probe, _roots(loader), loader.num_workers), [keys])
    except Exception as error:
        return f"reading a few samples for the check raised {describe_error(error)}"
    return reason


def _probe(roots: dict[str, Any], workers: int, keys: list[Any]) -> str | None:
    state = LoaderState(roots)
    try:
        reads = WatchedReads(lambda keys: [roots["dataset"][key] for key in keys], state, None, workers, 0)
        reads.checked(Task(keys, 0, 0, is_thorough=True))
    except Objection as objection:
        return str(objection)
    return _why_not_movable(Reachable(roots))


def _why_not_movable(found: Reachable) -> str | None:
    iterators = (f"{path} is an iterator, of which each worker has its own copy" for path, _ in found.iterators)
    return next(iterators, None) or find_handle(found)


def _roots(loader: DataLoader[Any]) -> dict[str, Any]:
    return {"dataset": loader.dataset, "collate_fn": loader.collate_fn, "worker_init_fn": loader.worker_init_fn}


class ChangedWorkers:
    """`loader` has the options that the settings ask for, and `own` are the script's. It gets those back after an
    objection, whose reason goes to `report`."""

    def __init__(
        self,
        loader: DataLoader[Any],
        own: rebuild.LoaderChanges,
        epoch: Callable[[], int],
        report: Callable[[str], None],
    ) -> None:
        self.loader, self.own, self.own_count, self.epoch, self.report = loader, own, own["num_workers"], epoch, report
        self.is_off = False
        self.read_checks, self.step_checks = ThoroughChecks(), ThoroughChecks()  # after a read, and after a step
        self.live_pools: weakref.WeakSet[WorkerPool] = weakref.WeakSet()
        # What lasts from one epoch to the next:
        self.pool: WorkerPool | None = None
        self.pool_user: tuple[int, list[bool]] = (0, [])  # the epoch of its latest pass, and whether that has ended
        self.in_process: InProcess | None = None  # in the place of the script's persistent workers
        self.own_workers: tuple[Any, Resumable] | None = None  # those, once they have taken over
        self.base_seed = -1  # until the first pass

    def iterate(self, view: DataLoader[Any]) -> Iterator[Any]:
        """One pass over `view`, which is the loader with the dataset, sampler and collate function to use."""
        return _Pass(self, view)

    def switch_off(self) -> None:
        """From the next batch on."""
        self.is_off, self.pool = True, None
        vars(self.loader).update(self.own)

    def close(self) -> None:
        """At once: workers that are left to the garbage collector each take seconds to end."""
        for pool in self.live_pools:
            pool.stop()
        if self.own_workers:
            torch_internals.stop_workers(self.own_workers[0])
        self.pool = self.own_workers = self.in_process = None


class _Pass:
    """It uses the sampler and the random generator when and as the script's own iterator would."""

    def __init__(self, workers: ChangedWorkers, view: DataLoader[Any]) -> None:
        self._workers, self._view, self._own_count = workers, view, workers.own_count
        self._sampler: Any = view.sampler if view.batch_sampler is None else view.batch_sampler
        self._position, self._length = 0, operator.length_hint(self._sampler)
        self._has_ended: list[bool] = []
        self._pool: WorkerPool | None = None
        self._reads: WatchedReads | None = None
        self._original: Iterator[Any] | None = None

        is_first = workers.base_seed < 0
        self._continues = workers.own["persistent_workers"] and not is_first
        source = iter(self._sampler)
        self._generator = torch.Generator()
        self._generator.set_state((view.generator or torch.default_generator).get_state())
        if not self._continues:  # the script's persistent workers get one seed, in the first epoch
            workers.base_seed = int(torch.empty((), dtype=torch.int64).random_(generator=view.generator))
        self._seed = workers.base_seed
        self._keys = EpochKeys(iter(self._sampler) if self._own_count and not self._continues else source)
        # Keys cannot be drawn again, so none is drawn early until one step has been seen to leave the sampler alone.
        self._keys.waits = is_first and not self._own_count
        self._objection: str | None = None
        if self._own_count:
            self._start()

    def __iter__(self) -> "_Pass":
        return self

    def __next__(self) -> Any:
        if self._reads is None and self._original is None:
            self._start()
        if self._original is None and not self._workers.is_off:
            try:
                batch = self._next_watched()
                self._position += 1
                if not self._own_count or self._position % _MOST_REPLAYED == 0:
                    self._keys.forget_before(self._position)
                if self._position == self._length:  # Lightning never asks for the batch after the last
                    self._has_ended.append(True)
                return batch
            except StopIteration:
                self._has_ended.append(True)
                if not self._keys.has(self._position) and isinstance(self._keys.error, StopIteration):
                    raise
                if self._keys.has(self._position):
                    self._objection = "the sampler changes the dataset, which workers would not see"
            except Exception as error:
                self._objection = _reason(error)
        if self._original is None:
            self._original = self._hand_back()
        batch = next(self._original, NO_BATCH)  # if this raises too, the fault is not the setting's
        if self._objection:
            reason, self._objection = self._objection, None
            self._workers.report(reason)
        if batch is NO_BATCH:
            raise StopIteration
        return batch

    def _start(self) -> None:
        workers = self._workers
        if not workers.is_off and (self._view.num_workers or self._own_count):
            try:
                self._start_pool() if self._view.num_workers else self._start_in_process()
                return
            except Exception as error:
                self._objection = _reason(error)
        self._original = self._hand_back()

    def _start_in_process(self) -> None:
        workers, view = self._workers, self._view
        if workers.in_process is None:
            read = BatchMaker.of(view, copies=may_share_memory(workers.loader))
            self._reads = InProcess(read, LoaderState(_roots(workers.loader)), view.worker_init_fn, self._own_count, 0)
            self._reads.start_epoch(self._seed)
            workers.in_process = self._reads if workers.own["persistent_workers"] else None
        else:
            self._reads = workers.in_process
        self._keys.has(0)  # workers would take their first keys now

    def _start_pool(self) -> None:
        workers, view, roots = self._workers, self._view, _roots(self._workers.loader)
        if not self._own_count:
            self._keys.has(0)  # the sampler may prepare the dataset for its epoch
            self._sampler_state = StateSnapshot({"sampler": _users_sampler(workers.loader)}, exclude=roots.values())
        pool = kept = self._kept_pool(roots)
        if pool is None:
            state = LoaderState(roots)
            reads = InWorker(BatchMaker.of(view), state, view.worker_init_fn, self._own_count, view.num_workers)
            if reads.count != reads.own_count and (reason := _why_not_movable(state.snapshot.reachable)):
                raise Objection(reason)
            workers.live_pools.add(pool := WorkerPool(reads, view))
        self._pool, self._reads = pool, pool.reads
        if view.persistent_workers:
            workers.pool, workers.pool_user = pool, (workers.epoch(), self._has_ended)
        pool.start(make_tasks(self._keys, pool.reads, self._seed, workers.read_checks, kept is not None))
        if not self._own_count:
            self._sampler_state.save()

    def _kept_pool(self, roots: dict[str, Any]) -> WorkerPool | None:
        """The workers of the previous pass, if new ones would be just the same."""
        workers = self._workers
        if workers.pool is None or self._continues:
            return workers.pool
        state, (epoch, has_ended) = workers.pool.reads.state, workers.pool_user
        is_in_use = epoch == workers.epoch() and not has_ended  # a hook's second pass must not disturb the first
        is_same = workers.pool.reads.count == self._view.num_workers and all(state.roots[k] is roots[k] for k in roots)
        if is_in_use or not is_same or not state.is_current():
            workers.pool = None
        return workers.pool

    def _next_watched(self) -> Any:
        workers, reads = self._workers, self._reads
        assert reads
        workers.read_checks.pay()
        workers.step_checks.pay()
        if self._pool and self._own_count:  # neither the script's workers nor ours see what happens in this process
            return self._pool.next()
        if self._pool is None:
            if not self._keys.has(self._position):
                raise StopIteration
            if changed := reads.state.changed(is_thorough=False):
                raise Objection(f"{changed} changes during an epoch, which the script's workers would not see")
            assert isinstance(reads, InProcess)
            is_thorough = workers.read_checks.is_due(reads.state)
            return reads[Task(self._keys[self._position], self._position, self._seed, is_thorough)]
        if (self._position == self._length or self._keys.error) and not self._keys.has(self._position):
            raise StopIteration  # what has changed since the last batch is for the next epoch
        is_thorough = self._position > 0 and workers.step_checks.is_due(reads.state)
        if changed := reads.state.changed(is_thorough, objects=True) or self._sampler_state.changed():
            raise Objection(f"{changed} changes during an epoch, and workers read ahead")
        self._keys.waits &= self._position == 0
        batch = self._pool.next()
        self._sampler_state.save()
        return batch

    def _hand_back(self) -> Iterator[Any]:
        """The script's own iterator, from the current batch on."""
        workers = self._workers
        if self._pool:
            self._pool.stop()
        workers.pool = self._pool = None
        if self._objection:  # at once, since a hook may start another pass before this one gives a batch
            workers.switch_off()
        # Workers begin the epoch again, so that each has the state and the random numbers that it would have had.
        first, keys = self._keys.oldest, self._keys.again()
        if workers.own_workers:
            iterator, sampler = workers.own_workers
            sampler.source = keys
            torch_internals.restart_workers(iterator, self._view)
            return iterator
        sampler = Resumable(keys)
        changes = {"sampler" if self._view.batch_sampler is None else "batch_sampler": sampler, "in_order": True}
        loader = rebuild.copy_with(self._view, **workers.own, **changes, generator=self._generator)
        reads = self._reads or workers.in_process
        with reads.state.snapshot.as_saved() if reads and self._own_count else contextlib.nullcontext():
            iterator = torch_internals.new_loader_iterator(loader)
        workers.own_workers = (iterator, sampler) if loader.persistent_workers else None
        return itertools.islice(iterator, self._position - first, None)


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, Objection) else f"watching the dataset raised {describe_error(error)}"


def _users_sampler(loader: DataLoader[Any]) -> Any:
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return sampler.batches if isinstance(sampler, ShardedBatchSampler) else sampler
