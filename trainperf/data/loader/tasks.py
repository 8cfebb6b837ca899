"""Turn a sampler's keys into tasks for changed workers, and keep the keys for the script's own loader."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from trainperf.data.loader.watched_reads import InWorker, LoaderState, Task
from trainperf.data.read_effects import BYTES_PER_BATCH


class ThoroughChecks:
    """When to look inside large arrays: at the first chance, and then whenever the batches since have paid for it."""

    def __init__(self) -> None:
        self._bytes = math.inf

    def pay(self) -> None:
        self._bytes += BYTES_PER_BATCH

    def is_due(self, state: LoaderState) -> bool:
        if is_due := max(self._bytes, BYTES_PER_BATCH) >= state.contents.cost:
            self._bytes = 0
        return is_due


class EpochKeys:
    """The keys of one pass, as the script's sampler gives them. They are kept until they are forgotten."""

    def __init__(self, source: Iterator[Any]) -> None:
        self._source = source
        self._drawn: dict[int, Any] = {}
        self._count = self.oldest = 0
        self.waits = False  # whether to draw no further keys for now
        self.error: Exception | None = None

    def has(self, position: int) -> bool:
        """An error of the sampler ends the keys, and is left for `again` to raise in its place."""
        if position == self._count and self.error is None:
            try:
                keys = next(self._source)
                self._drawn[position] = list(keys) if type(keys) is list else keys  # a sampler may reuse its list
                self._count += 1
            except StopIteration:
                self.error = StopIteration()  # its traceback would keep the pass, and so the workers, alive
            except Exception as error:
                self.error = error
        return position < self._count

    def __getitem__(self, position: int) -> Any:
        return self._drawn[position]

    def forget_before(self, position: int) -> None:
        while self.oldest < position:
            del self._drawn[self.oldest]
            self.oldest += 1

    def again(self) -> Iterator[Any]:
        """From the oldest on."""
        yield from (self._drawn.pop(position) for position in range(self.oldest, self._count))
        if self.error is None:
            yield from self._source
        elif not isinstance(self.error, StopIteration):
            raise self.error


def make_tasks(
    keys: EpochKeys, reads: InWorker, seed: int, checks: ThoroughChecks, is_kept: bool
) -> Iterator[Task | None]:
    """None holds a place in the workers' queue."""
    is_thorough = False
    for position in itertools.count():
        while position and keys.waits:
            yield None
        if not keys.has(position):
            return
        if position and not reads.own_count and reads.state.snapshot.changed():  # by the sampler, for this batch
            reads.state.snapshot.save()  # the batches before it are still right
            reads.state.is_outdated = True
            return
        # The script's own number of workers is checked only when they are kept, which is at an epoch's start.
        if position % reads.count == 0:
            is_watched = reads.count != reads.own_count or (is_kept and position == 0)
            is_thorough = is_watched and checks.is_due(reads.state)
        yield Task(keys[position], position, seed, is_thorough)
