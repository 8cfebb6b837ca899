"""`trainperf exec`: become the user's command, with the settings in its environment."""

import dataclasses
import json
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
from trainperf.records.rules import check_rules, known_ranks, split_batch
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
    _check_batch_size(settings)
    plan.check_keeps_hook(command)
    if plan.is_found(command) and not plan.is_python(command):
        _warn(f"{command[0]} is not Python. The settings apply only to a training in a Python program that it starts.")
    marker = os.path.join(tempfile.gettempdir(), f"trainperf-exec-{uuid.uuid4().hex}")
    # Through JSON, since YAML can hold what JSON cannot, such as a date.
    tuned = settings.tuned and json.loads(json.dumps(dataclasses.asdict(settings.tuned), default=str, skipkeys=True))
    environment = plan.environment_with(
        plan.EXEC, settings=settings.given(), tuned=tuned, options=options, command_pid=os.getpid(), marker=marker
    )
    if known_ranks(settings) != 1:
        # Sets then have one order in all ranks, also in those that are not forked.
        environment.setdefault("PYTHONHASHSEED", "0")
        # `torch.cuda.is_available()` then leaves CUDA uninitialised, so that ranks can be forked.
        environment.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        print(f"Error: {plan.why_not_started(command, error)}", file=sys.stderr)
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE


def _check_batch_size(settings: Settings) -> None:
    """It is part of the maths, so it is never dropped. The script's own ranks are not known yet."""
    if settings.batch_size:
        micro = settings.micro_batch_size if isinstance(settings.micro_batch_size, int) else None
        split_batch(settings.batch_size, micro, max(1, (known_ranks(settings) or 1) // settings.tensor_parallel))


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
