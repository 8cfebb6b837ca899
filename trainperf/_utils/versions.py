"""The versions of torch and Lightning that trainperf supports, and one line about any other."""

import re
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from trainperf.errors import Unsupported

# The oldest that is supported, and the newest that is tested. `scripts/test-oldest` installs the former.
SUPPORTED = {"torch": ((2, 6), (2, 14)), "lightning": ((2, 1), (2, 6)), "pytorch_lightning": ((2, 1), (2, 6))}


def release(version: str) -> tuple[int, ...]:
    """(2, 6) for `2.6.0+cu124`, and for a build on the way there, such as `2.6.0a0+df5bbc0`."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def why_too_old(name: str, version: str) -> str | None:
    major, minor = oldest = SUPPORTED[name][0]
    if release(version) < oldest:
        return f"trainperf needs {name} {major}.{minor} or later, and this is {version}"
    return None


def why_torch_is_too_old() -> str | None:
    """Without importing it."""
    spec = find_spec("torch")
    file = Path(spec.origin).with_name("version.py") if spec and spec.origin else None
    found = file and file.is_file() and re.search(r"__version__ = .([\w.+]+)", file.read_text())
    return why_too_old("torch", found[1]) if found else None


def why_lightning_is_too_old(package: Any) -> str | None:
    """`package` is `lightning.pytorch` or `pytorch_lightning`."""
    return why_too_old(package.__name__.partition(".")[0], package.__version__)


def imported() -> dict[str, str]:
    """The versions of those libraries that this process has loaded."""
    found = {name: getattr(sys.modules.get(name), "__version__", None) for name in SUPPORTED}
    return {name: str(version) for name, version in found.items() if version}


def require(name: str, version: str) -> None:
    if reason := why_too_old(name, version):
        raise Unsupported(f"{reason}.")


def untested(installed: Mapping[str, str]) -> str | None:
    """A sentence about those of the libraries that are newer than any that was tested."""
    known = {name: version for name, version in installed.items() if name in SUPPORTED}
    newer = [f"{name} {version}" for name, version in known.items() if release(version) > SUPPORTED[name][1]]
    return f"This trainperf has not been tested with {' or '.join(newer)}." if newer else None
