"""How the ranks go through the check together."""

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
# How long a rank waits for the others at the end of a side that they ran together.
_PATIENCE = datetime.timedelta(seconds=60)


class SideFailed(Exception):
    """Raised on every rank when a side raised on any."""

    def __init__(self, text: str, out_of_memory: bool = False) -> None:
        super().__init__(text)
        self.out_of_memory = out_of_memory


def describe(error: BaseException) -> str:
    text = " ".join(str(error).split())[:200].rstrip(".")
    return text if isinstance(error, SideFailed) else f"{type(error).__name__}: {text}"


class Peers:
    """Every rank makes the same calls and gets the same answers, so that all of them decide alike."""

    def __init__(self, rank: int, ranks: int) -> None:
        self.rank, self.ranks = rank, ranks
        # A group of its own: a side that fails on one rank may leave the others within a collective of the default.
        self._group: Any = dist.new_group(backend="gloo") if ranks > 1 else None

    def gather(self, value: Value) -> list[Value]:
        values = [value] * self.ranks
        if self.ranks > 1:
            dist.all_gather_object(values, value, group=self._group)
        return values

    def from_first(self, value: Value) -> Value:
        box = [value]
        if self.ranks > 1:
            dist.broadcast_object_list(box, src=0, group=self._group)
        return box[0]

    def run(self, side: Callable[[], Value], together: bool) -> Value | None:
        """Run a side on every rank, or on the first as if it were the only one. The others then get None."""
        value, failure = None, None
        try:
            if together:
                value = side()
            elif self.rank == 0:
                with self.apart(), mock.patch.dict(os.environ, {"WORLD_SIZE": "1"} if self.ranks > 1 else {}):
                    value = side()
        except (Exception, SystemExit) as error:
            traceback.print_exc()  # into the trial's log
            failure = describe(error), is_out_of_memory(error)
        if together and self.ranks > 1:
            dist.monitored_barrier(self._group, _PATIENCE)
        if failures := [each for each in self.gather(failure) if each]:
            raise SideFailed(*failures[0])
        return value

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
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
