"""The environment in which a trial will run. A command's may be another than trainperf's own."""

import contextlib
import functools
import json
import os
import re
import shutil
import subprocess
import sys

from trainperf._utils import machine
from trainperf.bootstrap import plan
from trainperf.records.trial import Recipe

_ASK = "import json; from trainperf._utils import machine; print(); print(json.dumps(machine.versions()))"


def expected_versions(recipe: Recipe) -> dict[str, str]:
    """Empty where only running the command will tell, as for a shell script. A trial's result has the real ones."""
    if not recipe.command:
        return machine.versions()
    python = _python_of(recipe.command)
    return _versions_in(python) if python else {}


def _python_of(command: list[str]) -> str | None:
    """The program itself, or the one that its first line names."""
    words = command[:1]
    with contextlib.suppress(OSError), open(shutil.which(command[0]) or command[0], "rb") as file:
        words += os.fsdecode(file.readline(1000)).split() if file.read(2) == b"#!" else []
    return next((shutil.which(word) for word in words if re.fullmatch(r"python[\d.]*t?", os.path.basename(word))), None)


@functools.cache
def _versions_in(python: str) -> dict[str, str]:
    if os.path.dirname(python) == os.path.dirname(sys.executable) and os.path.samefile(python, sys.executable):
        return machine.versions()
    try:
        answer = subprocess.check_output(
            [python, "-P", "-c", _ASK],
            env=plan.hooked_environment(),
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=60,
        )
        return json.loads(answer.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):  # the trial will say what is wrong
        return {}
