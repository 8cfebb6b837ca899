"""Clean up after a trial that was killed while torch's compiler was linking a kernel.

The linker leaves an empty library in the compiler's cache. torch takes it for a finished one, so that every later
compile of that kernel would fail with "file too short", the user's real run included.
"""

import contextlib

from filelock import FileLock

from trainperf.sandbox.create import compile_cache


def remove_unfinished_kernels(since: float) -> None:
    """`since` is a time of day. Each kernel has torch's own lock, which a linker that is still alive holds."""
    with contextlib.suppress(OSError):  # there is no cache
        cache = compile_cache()
        recent = [folder for folder in cache.glob("??") if folder.stat().st_mtime >= since - 1]
        for library in (library for folder in recent for library in folder.glob("*.so")):
            lock = cache / "locks" / f"{library.name.partition('.')[0]}.lock"
            with contextlib.suppress(OSError), FileLock(lock, timeout=0):
                if not library.stat().st_size:
                    library.unlink()
