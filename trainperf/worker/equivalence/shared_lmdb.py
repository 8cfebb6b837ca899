"""LMDB refuses to open a database twice in one process, and each short fit builds the project's datasets again."""

import gc
import os
import sys
from contextlib import ExitStack
from typing import Any

from trainperf._utils.patch import wrap


def share_open_lmdb(undo: ExitStack) -> None:
    """Until `undo` closes, opening a database that is open already gives that one."""
    if (lmdb := sys.modules.get("lmdb")) is None:
        return

    @wrap(undo, lmdb, "open")
    def open_or_share(original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(path, *args, **kwargs)
        except lmdb.Error as error:
            environments = _open_environments(lmdb) if "already open" in str(error) else {}
            if not environments or (identity := os.stat(path).st_ino) not in environments:
                raise
            return _Borrowed(environments[identity])


def _open_environments(lmdb: Any) -> dict[int, Any]:
    """By inode. The collector does not track them, nor a dict that holds nothing else."""
    held = gc.get_referents(*gc.get_objects())
    held += gc.get_referents(*(value for value in held if type(value) is dict and not gc.is_tracked(value)))
    found = {}
    for environment in (value for value in held if type(value) is lmdb.Environment):
        try:
            found[os.stat(environment.path()).st_ino] = environment
        except (lmdb.Error, OSError):  # it has been closed
            continue
    return found


class _Borrowed:
    """Closing it leaves the database open for its owner."""

    def __init__(self, environment: Any) -> None:
        self._environment = environment

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_environment"), name)

    def __enter__(self) -> "_Borrowed":
        return self

    def __exit__(self, *_: Any) -> None:
        pass

    def close(self) -> None:
        pass
