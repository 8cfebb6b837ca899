"""`trainperf exec`: become the user's command, with the settings in its environment."""

import os
import signal
import sys
import tempfile
import uuid
import warnings
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from trainperf._utils import values
from trainperf.bootstrap import plan
from trainperf.errors import ConfigError
from trainperf.records.rules import check_rules
from trainperf.records.trial import Options
from trainperf.settings import PARSERS, Settings, interpolated, read_settings_file

_USAGE = "trainperf exec [FILE.yaml] [KEY=VALUE ...] -- COMMAND ..."
_HELP = f"""usage: {_USAGE}

Run your own command, with settings applied and nothing else changed.

examples:
  trainperf exec tuned.yaml -- python train.py experiment=big
  trainperf exec preset=fast compile=true -- torchrun --nproc-per-node 4 train.py

The keys are the settings that `trainperf run --help` lists, preset, memory_budget and recipe.blocks.
A key overrides a preset, which overrides the file."""
_NOT_FOUND, _NOT_EXECUTABLE = 127, 126  # a shell's exit statuses


def exec_command(argv: list[str]) -> int:
    """Returns only if the command cannot be started."""
    position = argv.index("--") if "--" in argv else len(argv)
    words, command = argv[:position], argv[position + 1 :]
    if "-h" in words or "--help" in words:
        print(_HELP)
        return 0
    if not command:
        raise ConfigError(f"The command to run goes after --, as in: {_USAGE}")
    given = _read(words)
    options = {"memory_budget": given.pop("memory_budget", None), "blocks": given.pop("recipe.blocks", None)}
    settings = Settings(**given)
    check_rules(settings, None, training=False)
    plan.check_keeps_hook(command)
    if plan.is_found(command) and not plan.is_python(command):
        _say(f"{command[0]} is not Python. The settings apply only to a Trainer in a Python program that it starts.")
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


def _say(text: str) -> None:
    print(f"trainperf: {text}", file=sys.stderr, flush=True)


def _read(words: list[str]) -> dict[str, Any]:
    files = [word for word in words if "=" not in word or os.path.isfile(word)]
    for word in files:
        if word.startswith("-") or len(files) > 1:
            raise ConfigError(f"{word if word.startswith('-') else files[1]} is not understood. Usage: {_USAGE}")
    typed = {}
    for word in (word for word in words if word not in files):
        key, _, text = word.lstrip("+").partition("=")
        typed[key] = _value(key, text)
    in_file = _from_file(Path(files[0]), typed) if files else {}
    layers = [in_file, _parsed({key: interpolated(key, value, in_file | typed) for key, value in typed.items()})]
    given: dict[str, Any] = {}
    for layer in layers:
        given |= _preset(layer.pop("preset")) if "preset" in layer else {}
        given |= layer
    return given


def _value(key: str, text: str) -> Any:
    if text.startswith("[") and text.endswith("]"):
        return [item.strip(" '\"") for item in text[1:-1].split(",")]
    if "," in text and "${" not in text:
        raise ConfigError(f"{key}={text} has several values, and exec runs the command once.")
    return text


def _from_file(path: Path, typed: dict[str, Any]) -> dict[str, Any]:
    with warnings.catch_warnings(record=True, action="always") as warned:
        given = read_settings_file(path, lambda key, value: _parsed({key: value})[key], typed)
    for warning in warned or ():
        _say(str(warning.message))
    return given


def _parsed(content: dict[str, Any]) -> dict[str, Any]:
    for_trials = values.parsers(Options)
    known = PARSERS | {
        "memory_budget": for_trials.pop("memory_budget"),
        "preset": values.choice(*_presets(), aliases={name.replace("_", "-"): name for name in _presets()}),
        "recipe.blocks": lambda names: [values.text(name) for name in (names if isinstance(names, list) else [names])],
    }
    for key in content:
        if key not in known and (key in for_trials or key.partition(".")[0] in ("recipe", "data")):
            raise ConfigError(f"{key} is not a setting, and exec changes nothing else. Give it to your own command.")
    return {key: values.parse_key(key, value, known) for key, value in content.items()}


def _presets() -> dict[str, Any]:
    files = resources.files("trainperf.conf").joinpath("preset").iterdir()
    return {file.name.removesuffix(".yaml"): file for file in files if file.name.endswith(".yaml")}


def _preset(name: str) -> dict[str, Any]:
    return _parsed(yaml.safe_load(_presets()[name].read_text()) or {})
