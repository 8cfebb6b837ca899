"""Refuse a library that is too old, as after `pip install --no-deps` into an environment that works on its GPUs."""

import contextlib
import re
from importlib import metadata

OLDEST = {"torch": (2, 9), "lightning": (2, 4)}


def require(name: str) -> None:
    with contextlib.suppress(metadata.PackageNotFoundError):
        found, oldest = metadata.version(name), OLDEST[name]
        if tuple(map(int, re.findall(r"\d+", found)[:2])) < oldest:
            raise ImportError(f"trainperf needs {name} {oldest[0]}.{oldest[1]} or later, and this is {found}")
