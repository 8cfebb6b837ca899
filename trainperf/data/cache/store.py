"""Where a cache's file is kept, in RAM or on disk, so that all workers and ranks of a machine can share it."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import IO

from trainperf._utils import machine
from trainperf._utils.caches import SAMPLES
from trainperf._utils.files import cache_dir, writing
from trainperf.errors import TrainperfError, Unsupported

_MAX_SHARE_OF_FREE = 0.8


def cache_folder(mode: str) -> Path:
    """A RAM cache keeps only its lock and its address in the folder, so it can fall back to a temporary one."""
    try:
        folder = cache_dir(SAMPLES)
        with (
            writing(folder, "Set TRAINPERF_CACHE to a folder that can be written."),
            tempfile.TemporaryFile(dir=folder),
        ):
            return folder
    except TrainperfError:
        if mode == "disk":
            raise
    folder = Path(tempfile.gettempdir(), f"trainperf-{os.getuid()}-samples")
    with writing(folder, "Set TRAINPERF_CACHE to a folder that can be written."):
        folder.mkdir(0o700, exist_ok=True)
        if folder.stat().st_uid != os.getuid():
            raise PermissionError("it belongs to another user")
    return folder


def memory_file(key: str) -> tuple[IO[bytes], str]:
    """Not in /dev/shm: containers keep that small, and a killed process would leave the file behind."""
    if not hasattr(os, "memfd_create"):
        file = tempfile.NamedTemporaryFile(prefix=f"trainperf-{key}")  # noqa: SIM115
        return file, file.name
    fd = os.memfd_create(f"trainperf-{key}")
    return os.fdopen(fd, "wb"), f"/proc/{os.getpid()}/fd/{fd}"


def ram_cache_address(pointer: Path, key: str) -> str:
    """The path under /proc at which another rank holds the RAM cache open."""
    address = pointer.read_text()
    if f"trainperf-{key}" not in os.path.realpath(address):
        raise FileNotFoundError(address)
    return address


def check_space(mode: str, size: int, folder: Path) -> None:
    free = machine.free_memory() if mode == "ram" else shutil.disk_usage(folder).free
    if size > _MAX_SHARE_OF_FREE * free:
        way_out = "Try cache=disk." if mode == "ram" else "Set TRAINPERF_CACHE to a larger disk, or use cache=none."
        raise Unsupported(
            f"cache={mode} needs {size / 1e9:.2f} GB and may take {_MAX_SHARE_OF_FREE:.0%} of the {free / 1e9:.2f} GB "
            f"that are free. {way_out}"
        )
