"""Run as a program, by root: `ordinary_user.py COMMAND ...` becomes that command as an ordinary user."""

import ctypes
import os
import sys
from pathlib import Path

USER = 4242
_libc = ctypes.CDLL(None, use_errno=True)


def _mount(source, target, kind, flags):
    assert _libc.mount(os.fsencode(source), os.fsencode(target), kind, flags, None) == 0, ctypes.get_errno()


def open_the_way_to(folder):
    """Python may be installed in root's home. This process gets a private mount in which that home can be entered."""
    for closed in reversed(folder.parents):
        if not closed.stat().st_mode & 0o001:
            inner = closed / folder.relative_to(closed).parts[0]
            original = os.open(inner, os.O_PATH)
            _mount("tmpfs", closed, b"tmpfs", 0)
            inner.mkdir()
            _mount(f"/proc/self/fd/{original}", inner, None, 0x5000)


if __name__ == "__main__":
    assert _libc.unshare(0x20000) == 0, "needs a mount namespace"
    _mount("none", "/", None, 0x44000)
    for needed in (sys.base_prefix, sys.prefix, __file__):
        open_the_way_to(Path(needed).resolve())
    os.setgroups([])
    os.setgid(USER)
    os.setuid(USER)
    os.execvpe(sys.argv[1], sys.argv[1:], os.environ | {"USER": "someone", "LOGNAME": "someone"})
