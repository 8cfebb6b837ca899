"""What a replayed step does to the world outside the model: output is dropped, and taking data is refused."""

import builtins
import contextlib
import functools
import io
import logging
import multiprocessing.connection
import multiprocessing.queues
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader

from trainperf._utils.patch import override, wrap

# By module: the functions and methods through which a step reaches an experiment tracker directly.
_TRACKERS = {
    "torch.utils.tensorboard.writer": ("FileWriter.add_event",),
    "tensorboardX.writer": ("FileWriter.add_event",),
    "wandb": ("log",),
    "wandb.sdk.wandb_run": ("Run.log",),
    "mlflow": ("log_metric", "log_metrics"),
}
_SOURCES = (
    (DataLoader, "__iter__", "a DataLoader"),
    (queue.Queue, "get", "a queue"),
    (multiprocessing.queues.Queue, "get", "a queue"),
    (multiprocessing.connection.Connection, "send", "another process"),
)


class CannotReplay(Exception):
    """The step does something that could not be taken back. It is stopped before it does."""


@contextlib.contextmanager
def muted(held: Mapping[int, Any]) -> Iterator[None]:
    """Drop what this thread prints, logs or appends to a file. `held` has the files and queues that the step holds."""
    threads, plain_call_handlers = {threading.get_ident()}, logging.Logger.callHandlers

    def drop(original: Any, *args: Any, **kwargs: Any) -> Any:
        return None if threading.get_ident() in threads else original(*args, **kwargs)

    def call_handlers(logger: logging.Logger, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING or threading.get_ident() not in threads:
            plain_call_handlers(logger, record)

    def open_file(original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        # A log handler would keep its file beyond the replay.
        is_dropped = "a" in mode and "+" not in mode and sys._getframe(2).f_globals.get("__name__") != "logging"
        return original(os.devnull if is_dropped and threading.get_ident() in threads else file, mode, *args, **kwargs)

    with contextlib.ExitStack() as undo:
        undo.callback(threads.clear)  # a module that is imported meanwhile may keep our `open`
        undo.enter_context(contextlib.redirect_stdout(io.StringIO()))
        undo.callback(override(logging.Logger, "callHandlers", call_handlers))
        for module in (builtins, io):
            wrap(undo, module, "open")(open_file)
        for name in _TRACKERS.keys() & sys.modules.keys():
            for kind, _, function in (path.rpartition(".") for path in _TRACKERS[name]):
                if hasattr(owner := getattr(sys.modules[name], kind, sys.modules[name]), function):
                    wrap(undo, owner, function)(drop)
        for each in held.values():
            method = "put" if issubclass(type(each), queue.Queue) else "write"
            if issubclass(type(each), queue.Queue | io.IOBase) and hasattr(each, "__dict__") and hasattr(each, method):
                wrap(undo, each, method)(drop)
        yield


@contextlib.contextmanager
def refusing_data(held: Mapping[int, Any], places: Iterable[tuple[Any, Any]]) -> Iterator[None]:
    """Raise CannotReplay where this thread would take data that is then gone.

    `held` has the step's iterators by id. Those in `places`, each a dict and a key, refuse a `for` loop as well.
    """
    thread, refusals = threading.get_ident(), []

    def refuse(source: str, original: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return original(*args, **kwargs)
        refusals.append(CannotReplay(f"the step takes data from {source}"))
        raise refusals[-1]

    def refusing(source: str, method: Any) -> Any:
        return lambda *args, **kwargs: refuse(source, method, *args, **kwargs)

    def checked_next(iterator: Any, *default: Any) -> Any:
        if id(iterator) in held:
            return refuse("an iterator of its own", plain_next, iterator, *default)
        return plain_next(iterator, *default)

    with contextlib.ExitStack() as undo:
        if held:
            plain_next = builtins.next
            undo.callback(override(builtins, "next", checked_next))
        for table, key in places:
            undo.callback(table.__setitem__, key, table[key])
            table[key] = _GuardedIterator(table[key], functools.partial(refuse, "an iterator of its own"))
        for kind, name, source in _SOURCES:
            undo.callback(override(kind, name, refusing(source, getattr(kind, name))))
        try:
            yield
        except Exception:
            if not refusals:
                raise
    if refusals:  # the step may have caught it
        raise refusals[0]


class _GuardedIterator:
    def __init__(self, iterator: Any, take: Callable[..., Any]) -> None:
        self._iterator, self._take = iterator, take

    def __iter__(self) -> Any:
        return self

    def __next__(self) -> Any:
        return self._take(self._iterator.__next__)

    def __bool__(self) -> bool:
        return bool(self._iterator)

    def __len__(self) -> int:
        return len(self._iterator)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._iterator, name)
        return functools.partial(self._take, value) if name == "send" else value
