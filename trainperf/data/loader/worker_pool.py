"""Run tasks on DataLoader workers, such that no fault of a worker ends the training."""

import contextlib
import pickle
import warnings
from collections.abc import Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.utils.data import DataLoader

from trainperf._utils import torch_internals
from trainperf._utils.optional import psutil
from trainperf.data.loader.watched_reads import NO_BATCH, InWorker, Objection, Task
from trainperf.data.probing import unchanged
from trainperf.errors import describe_error

POLL_SECONDS = 2.0
IDLE_POLLS = 10  # workers that owe a batch and use no CPU for this long are taken to be deadlocked


class Resumable:
    """A sampler that goes on with `source`. DataLoader starts its sampler twice, and keeps it between epochs."""

    def __init__(self, source: Iterator[Any]) -> None:
        self.source = source

    def __iter__(self) -> Iterator[Any]:
        return self.source


class WorkerPool:
    """It has the loader's worker options. `start` and `next` raise Objection after any failure."""

    def __init__(self, reads: InWorker, loader: DataLoader[Any]) -> None:
        self.reads, self._loader = reads, loader
        self._tasks = Resumable(iter(()))
        self._inner: Any = None
        self._iterator: Any = None

    def start(self, tasks: Iterator[Task | None]) -> None:
        """Begin an epoch. Persistent workers may be given another."""
        self._tasks.source = tasks
        try:
            if self._iterator is None:
                self._start_workers()
            else:
                self._restart_workers()
        except Exception as error:
            raise Objection(f"the workers could not be started: {describe_error(error)}") from None

    def next(self) -> Any:
        idle_polls, used = 0, None
        while idle_polls < IDLE_POLLS:
            try:
                result = next(self._iterator)
            except StopIteration:
                raise
            except Exception as error:
                if not all(process.is_alive() for process in self._processes()):
                    self.stop(kill=True)
                    raise Objection("a worker died, perhaps for lack of memory or of space in /dev/shm") from None
                if "timed out" not in str(error):
                    raise Objection(f"a batch did not arrive: {describe_error(error)}") from None
                before, used = used, self._cpu_seconds()
                idle_polls = idle_polls + 1 if before is not None and used - before < 0.015 else 0
                continue
            if type(result) is Objection:
                raise result
            if result is not NO_BATCH:
                return result
        self.stop(kill=True)
        raise Objection("the workers hang, as they do after a fork if the dataset uses a library's thread pool")

    def stop(self, kill: bool = False) -> None:
        if self._iterator is not None:
            for process in self._processes() if kill else ():
                process.kill()
            torch_internals.stop_workers(self._iterator)

    def _start_workers(self) -> None:
        loader = self._loader
        # torch would send a generator's state to a spawned worker through shared memory that it has already freed.
        ForkingPickler.register(torch.Generator, lambda generator: (pickle.loads, (pickle.dumps(generator),)))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")  # it would be given twice
            self._inner = DataLoader(
                self.reads,  # type: ignore[arg-type]
                sampler=self._tasks,
                batch_size=None,
                collate_fn=unchanged,
                num_workers=loader.num_workers,
                prefetch_factor=loader.prefetch_factor,
                persistent_workers=loader.persistent_workers,
                multiprocessing_context=loader.multiprocessing_context,
                pin_memory=loader.pin_memory,
                timeout=POLL_SECONDS,
                generator=torch.Generator(),
            )
        self._iterator = torch_internals.new_loader_iterator(self._inner)
        torch_internals.ignore_dead_workers(self._iterator)

    def _restart_workers(self) -> None:
        """They first finish what they were given before, which may take longer than one poll."""
        torch_internals.set_timeout(self._iterator, 0)
        torch_internals.restart_workers(self._iterator, self._inner)
        torch_internals.set_timeout(self._iterator, POLL_SECONDS)

    def _processes(self) -> list[Any]:
        return torch_internals.worker_processes(self._iterator)

    def _cpu_seconds(self) -> float:
        seconds = 0.0
        for process in self._processes():
            with contextlib.suppress(psutil.Error):
                worker = psutil.Process(process.pid)
                seconds += sum(sum(each.cpu_times()[:4]) for each in (worker, *worker.children(recursive=True)))
        return seconds
