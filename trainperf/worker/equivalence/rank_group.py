"""Keep the ranks in step during the check, also when a short fit fails on only one of them."""

import contextlib
import datetime
import os
import traceback
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from unittest import mock

import torch.distributed as dist

from trainperf.measure.memory import is_out_of_memory

Value = TypeVar("Value")
# How long a rank waits for the others at the end of a fit on all ranks.
_TIMEOUT = datetime.timedelta(seconds=60)


class FitFailed(Exception):
    """Raised on every rank when a short fit raised on any."""

    def __init__(self, text: str, out_of_memory: bool = False) -> None:
        super().__init__(text)
        self.out_of_memory = out_of_memory


class RanksOutOfStep(Exception):
    """Other ranks wait in a collective that this one will never join. Only the failure of this rank ends them."""


def describe(error: BaseException) -> str:
    text = " ".join(str(error).split())[:200].rstrip(".")
    return text if isinstance(error, FitFailed) else f"{type(error).__name__}: {text}"


class RankGroup:
    """Every rank makes the same calls and gets the same answers, so that all of them decide alike."""

    def __init__(self, rank: int, ranks: int) -> None:
        self.rank, self.ranks = rank, ranks
        # A group of its own: a fit that fails on one rank may leave the others within a collective of the default.
        self._group: Any = dist.new_group(backend="gloo") if ranks > 1 else None

    def gather(self, value: Value) -> list[Value]:
        values = [value] * self.ranks
        if self.ranks > 1:
            dist.all_gather_object(values, value, group=self._group)
        return values

    def broadcast(self, value: Value) -> Value:
        box = [value]
        if self.ranks > 1:
            dist.broadcast_object_list(box, src=0, group=self._group)
        return box[0]

    def run(self, fit: Callable[[], Value], on_all_ranks: bool) -> Value | None:
        """Call `fit` on every rank, or on the first as if it were the only one. The others then get None."""
        value, failure = None, None
        try:
            if on_all_ranks:
                value = fit()
            elif self.rank == 0:
                with (
                    self.without_process_group(),
                    mock.patch.dict(os.environ, {"WORLD_SIZE": "1"} if self.ranks > 1 else {}),
                ):
                    value = fit()
        except (Exception, SystemExit) as error:
            traceback.print_exc()  # into the trial's log
            failure = describe(error), is_out_of_memory(error)
        if on_all_ranks and self.ranks > 1:
            try:  # not monitored_barrier, which times out on the first rank only
                dist.barrier(self._group, async_op=True).wait(_TIMEOUT)
            except RuntimeError as error:
                raise RanksOutOfStep("A short fit of the equivalence check ended on some ranks only.") from error
        if failures := [each for each in self.gather(failure) if each]:
            raise FitFailed(*failures[0])
        return value

    @contextlib.contextmanager
    def without_process_group(self) -> Iterator[None]:
        """Without a default group, torchmetrics and the project's own collectives behave as on one device."""
        group: Any = dist.group
        world = group.WORLD
        if self.ranks > 1:
            group.WORLD = None
        try:
            yield
        finally:
            if self.ranks > 1:
                group.WORLD = world
