"""`trainperf exec`: become the user's command, with the settings in its environment."""

import os
import signal
import sys
import tempfile
import uuid
import warnings
from pathlib import Path
from typing import Any

from trainperf._utils import values
from trainperf.bootstrap import plan
from trainperf.errors import ConfigError
from trainperf.records.rules import check_rules
from trainperf.records.trial import Options
from trainperf.settings import PARSERS, Settings, load_settings

_USAGE = "trainperf exec [FILE.yaml] [KEY=VALUE ...] -- COMMAND ..."
_PARSERS = PARSERS | {"memory_budget": values.parsers(Options)["memory_budget"], "recipe.blocks": values.names}
_NOT_FOUND, _NOT_EXECUTABLE = 127, 126  # a shell's exit statuses


def main(words: list[str], command: list[str] | None) -> int:
    """Returns only if the command cannot be started."""
    if not command:
        raise ConfigError(f"The command to run goes after --, as in: {_USAGE}")
    given = _load(words)
    options = {"memory_budget": given.pop("memory_budget", None), "blocks": given.pop("recipe.blocks", None)}
    settings = Settings(**given)
    check_rules(settings, None, training=False)
    plan.check_keeps_hook(command)
    if plan.is_found(command) and not plan.is_python(command):
        _warn(f"{command[0]} is not Python. The settings apply only to a Trainer in a Python program that it starts.")
    marker = os.path.join(tempfile.gettempdir(), f"trainperf-exec-{uuid.uuid4().hex}")
    environment = plan.environment_with(
        plan.EXEC, settings=settings.given(), options=options, command_pid=os.getpid(), marker=marker
    )
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        print(f"Error: {plan.why_not_started(command, error)}", file=sys.stderr)
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE


def _warn(message: object, *_: Any) -> None:
    print(f"trainperf: {message}", file=sys.stderr, flush=True)


def _load(words: list[str]) -> dict[str, Any]:
    files = [word for word in words if "=" not in word or os.path.isfile(word)]
    if len(files) > 1:
        raise ConfigError(f"{files[1]} is neither KEY=VALUE nor the only settings file. Usage: {_USAGE}")
    overrides = dict(_split_override(word) for word in words if word not in files)
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = _warn  # type: ignore[assignment]
        return load_settings(Path(files[0]) if files else {}, overrides, _parse)


def _split_override(word: str) -> tuple[str, Any]:
    key, _, text = word.lstrip("+").partition("=")
    if text.startswith("[") and text.endswith("]"):
        return key, [item.strip(" '\"") for item in text[1:-1].split(",")]
    if "," in text and "${" not in text:
        raise ConfigError(f"{key}={text} has several values, and exec runs the command once.")
    return key, text


def _parse(key: str, value: Any) -> Any:
    if key not in _PARSERS and (key in values.parsers(Options) or key.partition(".")[0] in ("recipe", "data")):
        raise ConfigError(f"{key} is not a setting, and exec changes nothing else. Give it to your own command.")
    return values.parse_key(key, value, _PARSERS | {"preset": values.text})
