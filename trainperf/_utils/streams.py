"""Printing that cannot fail: a closed terminal or pipe must not end the work, or keep a file from being written."""

import contextlib
import errno
import io
import os
import sys
from collections.abc import Iterator
from typing import Any

# Nobody is reading any more, so nobody misses the text.
_READER_GONE = (errno.EPIPE, errno.EIO, errno.EBADF, errno.ECONNRESET)


class Outlet:
    """A text stream that discards all that is written to it from its first failure on."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream or io.StringIO()  # None if the program was started with it closed
        self.failure: OSError | None = None  # one that a reader would want to know of, such as a full disk

    def write(self, text: str) -> int:
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        with self._surviving():
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        with self._surviving():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in _READER_GONE:
                self.failure = error
            # Python flushes what is left in the buffer when it exits.
            with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextlib.contextmanager
def outlets() -> Iterator[Outlet]:
    """Put an Outlet around stdout and stderr. Yields that of stdout."""
    out: Any = Outlet(sys.stdout)
    err: Any = Outlet(sys.stderr)
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            yield out
        finally:
            out.flush()
            err.flush()
