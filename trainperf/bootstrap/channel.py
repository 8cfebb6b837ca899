"""JSON messages, one a line, over a Unix socket. A trial may hold credentials, so it never travels in a file."""

import contextlib
import json
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._pending = b""

    def fileno(self) -> int:
        return self._connection.fileno()

    def send(self, **message: Any) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` will tell that the other end has gone
            self._connection.sendall(json.dumps(message).encode() + b"\n", socket.MSG_NOSIGNAL)

    def receive(self) -> list[dict[str, Any]]:
        """Wait for data, and return the messages that it completes. Raises EOFError once the other end has gone."""
        try:
            received = self._connection.recv(65536)
        except ConnectionError:
            received = b""
        if not received:
            raise EOFError
        *lines, self._pending = (self._pending + received).split(b"\n")
        return [json.loads(line) for line in lines]

    def receive_one(self) -> dict[str, Any]:
        """For when the other end sends one message and then waits."""
        while not (messages := self.receive()):
            pass
        return messages[0]

    def close(self) -> None:
        self._connection.close()


def listen(folder: Path) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    with _address(folder) as address:
        listener.bind(address)
    listener.listen()
    return listener


def connect(folder: Path) -> Channel:
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(None)  # a script may have set a default
    with _address(folder) as address:
        connection.connect(address)
    return Channel(connection)


@contextlib.contextmanager
def _address(folder: Path) -> Iterator[str]:
    """An address holds at most 107 bytes, and a cluster's TMPDIR can be longer."""
    descriptor = os.open(folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/socket"
    finally:
        os.close(descriptor)
