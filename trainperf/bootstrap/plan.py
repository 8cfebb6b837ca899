"""What the hook is to do in a command's processes. The plan travels in the environment, so it reaches every rank."""

import importlib
import json
import os
import re
import shutil
from typing import Any

from trainperf._utils.optional import lend_helpers
from trainperf.errors import ConfigError

VARIABLE = "TRAINPERF_HOOK"
# By `pauses.clock`: when a trial's command was started, had nothing of ours come first.
STARTED_VARIABLE = "TRAINPERF_STARTED"
# The modules whose `install` takes a plan.
TRIAL, EXEC = "trainperf.worker.targets.command", "trainperf.worker.exec_hook"

_SITE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")
_PYTHON = re.compile(r"(python|pypy)[\d.]*t?")
# Their ranks cannot be taken over, as those of torchrun are.
_LAUNCHERS = ("srun", "sbatch", "mpirun", "mpiexec", "deepspeed")


def hooked_environment() -> dict[str, str]:
    """This process's environment, under which every Python loads the hook."""
    others = [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder != _SITE]
    return {**os.environ, **lend_helpers(), "PYTHONPATH": os.pathsep.join([_SITE, *others]) if any(others) else _SITE}


def environment_with(module: str, **plan: Any) -> dict[str, str]:
    """As `hooked_environment`, with a plan for the hook."""
    return hooked_environment() | {VARIABLE: json.dumps({"module": module, **plan})}


def follow_plan() -> None:
    if VARIABLE in os.environ:
        plan = json.loads(os.environ[VARIABLE])
        importlib.import_module(plan.pop("module")).install(**plan)


def is_found(command: list[str]) -> bool:
    return shutil.which(command[0]) is not None


def why_not_started(command: list[str], error: OSError) -> str:
    cause = "was not found" if isinstance(error, FileNotFoundError) else f"cannot be started: {error.strerror}"
    advice = f" Try -- python {command[0]}" if command[0].endswith(".py") else ""
    return f"The command {command[0]} {cause}.{advice}"


def is_python(command: list[str]) -> bool:
    return _python_arguments(command) is not None


def check_keeps_hook(command: list[str]) -> None:
    words = iter(_python_arguments(command) or [])
    for word in words:
        # The letters up to one that takes a value are flags.
        match = re.match(r"-([^-cmWX]*)([cmWX]?)(.*)", word)
        if not match:
            return
        flags, takes_value, value = match.groups()
        if lost := re.search("[IES]", flags):
            raise ConfigError(f"Python's -{lost[0]} would keep trainperf out of the command. Leave that flag out.")
        if takes_value in ("c", "m"):
            return
        if takes_value and not value:
            next(words, None)


def check_starts_no_ranks(command: list[str]) -> None:
    if os.path.basename(command[0]) in _LAUNCHERS:
        raise launcher_refusal(os.path.basename(command[0]))


def launcher_refusal(launcher: str) -> ConfigError:
    return ConfigError(
        f"A trial cannot run on ranks that {launcher} starts. Start the script with torchrun or accelerate launch, "
        "or give a Lightning script itself, with devices=N: trainperf run devices=2 -- python train.py"
    )


def _python_arguments(command: list[str]) -> list[str] | None:
    """What Python gets, if the command is Python or a script whose first line names it."""
    if _PYTHON.fullmatch(os.path.basename(command[0])):
        return command[1:]
    try:
        with open(shutil.which(command[0]) or command[0], "rb") as file:
            first_line = file.readline(1000).decode(errors="replace")
    except OSError:
        return None
    words = first_line[2:].split() if first_line.startswith("#!") else []
    for position, word in enumerate(words):
        if _PYTHON.fullmatch(os.path.basename(word)):
            return words[position + 1 :] + command
    return None
