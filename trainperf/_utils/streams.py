"""Printing that cannot fail: a closed terminal or pipe must not end the work, or keep a file from being written."""

import contextlib
import errno
import io
import os
import sys
from collections.abc import Iterator
from typing import Any

# The reader has gone, so the lost text is not worth an error.
_READER_GONE = (errno.EPIPE, errno.EIO, errno.EBADF, errno.ECONNRESET)


class SafeStream:
    """A text stream that discards all that is written to it from its first failure on."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream or io.StringIO()  # None if the program was started with it closed
        self.failure: OSError | None = None  # an error worth reporting, such as a full disk

    def write(self, text: str) -> int:
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        with self._ignoring_errors():
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        with self._ignoring_errors():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextlib.contextmanager
    def _ignoring_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in _READER_GONE:
                self.failure = error
            # Otherwise Python would fail again when it flushes the buffer at exit.
            with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextlib.contextmanager
def safe_streams() -> Iterator[SafeStream]:
    """Wrap stdout and stderr. Yields the wrapper of stdout."""
    out: Any = SafeStream(sys.stdout)
    err: Any = SafeStream(sys.stderr)
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            yield out
        finally:
            out.flush()
            err.flush()
