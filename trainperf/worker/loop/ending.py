"""Notice that a script's training is over, before any more of the script runs."""

import atexit
import inspect
import os
import sys
from collections.abc import Callable
from threading import get_ident
from types import FrameType
from typing import Any

import torch.distributed as dist

from trainperf._utils.patch import override, wrap


def watch_exits(end: Callable[[BaseException | None], object]) -> None:
    """`end` is given the error that ended the script, if one did. It is called before any of its exit handlers."""
    trainer = os.getpid(), get_ident()

    def end_here(error: BaseException | None = None) -> None:
        if (os.getpid(), get_ident()) == trainer:  # and not in a loader's worker, or another thread
            end(None if isinstance(error, SystemExit) and not error.code else error)

    atexit.register(lambda: os.getpid() == trainer[0] and end(None))
    override(atexit, "register", lambda function, /, *_, **__: function)
    sys.excepthook = lambda kind, error, trace: end_here(error)

    @wrap(None, sys, "exit")
    def leave(original: Any, status: Any = None) -> None:
        # Hydra and click print an error, and then exit with a status.
        end_here((sys.exception() or SystemExit(status)) if status else None)
        original(status)

    @wrap(None, dist, "destroy_process_group")
    def part(original: Any, group: Any = None) -> None:
        if group is None:  # the ranks could not compare their figures afterwards
            end_here(sys.exception())
        original(group)


class LoopExit:
    """Calls `end` when a frame leaves these lines. Tracing slows Python, so it is on only between passes."""

    def __init__(self, frame: FrameType, lines: range, end: Callable[[], None]) -> None:
        self._frame, self._lines, self._end = frame, lines, end
        self._is_raising = self._is_on = False

    def watch(self, is_on: bool) -> None:
        if is_on != self._is_on and not self._frame.f_code.co_flags & inspect.CO_GENERATOR:
            self._is_on, self._frame.f_trace = is_on, self._trace if is_on else None
            sys.settrace((lambda *_: None) if is_on else None)

    def _trace(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "exception":
            self._is_raising = not issubclass(argument[0], StopIteration)
        elif event == "line" and frame.f_lineno in self._lines:
            self._is_raising = False
        elif not self._is_raising:  # whether an error is fatal shows only later
            self._end()
        return self._trace
