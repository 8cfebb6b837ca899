"""How a fast path says that the batch that is being read must go the original way.

It is a call and not an exception, since a fast path often runs inside the dataset's own `try`. The caller may go on
or raise: either way its result is dropped, and the batch is read again from the same state.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass
class Fallback:
    """What the fast paths asked for during one read."""

    is_needed: bool = False
    switched_off: dict[str, str] = field(default_factory=dict)  # settings, each with the reason


_current: ContextVar[Fallback | None] = ContextVar("fallback", default=None)


def read_original() -> None:
    """For this batch only. The user is not told."""
    if fallback := _current.get():
        fallback.is_needed = True


def switch_off(key: str, reason: str) -> None:
    """For this batch and the rest of the run. `key` is "transforms" or "cache". It may be called in a worker."""
    if fallback := _current.get():
        fallback.is_needed = True
        fallback.switched_off.setdefault(key, reason)


@contextlib.contextmanager
def watch_fallback() -> Iterator[Fallback]:
    """Put this around a read. Outside of it the two calls above do nothing."""
    fallback = Fallback()
    token = _current.set(fallback)
    try:
        yield fallback
    finally:
        _current.reset(token)
