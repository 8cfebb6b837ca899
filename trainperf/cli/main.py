"""Run a command, and turn its errors into a message and an exit status."""

import argparse
import importlib
import os
import signal
import sys
import warnings
from pathlib import Path
from typing import Any

from trainperf import __version__
from trainperf._utils.streams import safe_streams
from trainperf.cli.parser import HYDRA_COMMANDS, build_parsers
from trainperf.errors import ConfigError, TrainperfError, did_you_mean
from trainperf.tracking.secrets import hide


def main(argv: list[str] | None = None) -> int:
    with safe_streams() as stdout:
        try:
            status = _dispatch(sys.argv[1:] if argv is None else argv)
        except (TrainperfError, OSError) as error:
            print(f"Error: {hide(str(error))}", file=sys.stderr)
            status = 2 if isinstance(error, ConfigError) else 1
        except KeyboardInterrupt:
            print("Stopped.", file=sys.stderr)
            status = 1
        stdout.flush()
        if stdout.failure:
            print(f"Error: Cannot write the output: {stdout.failure.strerror}.", file=sys.stderr)
            return status or 1
        return status


def _dispatch(argv: list[str]) -> int:
    main_parser, parsers = build_parsers()
    if not argv or argv[0] in ("-h", "--help", "--hydra-help", "--version"):
        print(__version__ if "--version" in argv else main_parser.format_help().rstrip())
        return 0 if argv else 2
    for position, word in enumerate(argv[:2]):
        if word in ("-sc", "--shell-completion"):
            return _load("completion")(argv[position + 1 :], parsers)
    name = argv[0]
    if name not in parsers:
        is_argument = "=" in name or name.startswith("-")
        advice = " Did you mean `trainperf run ...`?" if is_argument else did_you_mean(name, parsers)
        raise ConfigError(f"Unknown command {name}.{advice}")
    words, user_command = _split_at_dashes(name, argv[1:])
    # Only a command's own parser can take flags between overrides.
    arguments = parsers[name].parse_intermixed_args(words)
    if name == "exec":  # before our handlers: the user's program must find signals as it would without us
        return _load(name)(arguments.settings, user_command)
    _handle_signals_as_ctrl_c()
    warnings.showwarning = _warn
    for output in ("json", "csv", "report", "output"):
        if (path := getattr(arguments, output, None)) is not None:
            _check_writable(path)
    return _compose_and_run(name, arguments, user_command) if name in HYDRA_COMMANDS else _load(name)(arguments)


def _load(name: str) -> Any:
    """Each command's module is imported on demand, so that none waits for the libraries of another."""
    return importlib.import_module(f"trainperf.cli.{name}").main


def _compose_and_run(name: str, arguments: argparse.Namespace, user_command: list[str] | None) -> int:
    from trainperf.config import show
    from trainperf.config.compose import Composer
    from trainperf.config.no_effect import keys_without_effect

    if not arguments.cfg and (arguments.resolve or arguments.package):
        raise ConfigError("--resolve and --package go with --cfg, as in: --cfg job --resolve")
    composer = Composer(arguments.config_dir, arguments.config_name, user_command, arguments.config_path)
    words = arguments.overrides
    if arguments.cfg:
        print(show.config_yaml(composer, words, arguments.cfg, arguments.package, arguments.resolve), end="")
        return 0
    if arguments.info:
        print(show.info(composer, words, arguments.info), end="")
        return 0
    jobs = composer.sweep(words, arguments.multirun or name != "run")
    if composer.has_sweeper and name != "run":
        raise ConfigError(f"A sweeper plugin is for `trainperf run`. {name} chooses its own trials.")
    for warning in keys_without_effect(name, composer, jobs):
        _warn(warning)
    os.environ.update(composer.environment)
    return _load(name)(arguments, composer, jobs)


def _split_at_dashes(name: str, words: list[str]) -> tuple[list[str], list[str] | None]:
    """Our own arguments, and the user's command after the first `--`."""
    if name not in (*HYDRA_COMMANDS, "exec") or "--" not in words:
        return words, None
    position = words.index("--")
    before, after = words[:position], words[position + 1 :]
    if not after:
        raise ConfigError(f"Nothing follows the --. Put your command there: trainperf {name} -- python train.py")
    are_overrides = name != "exec" and all("=" in word and " " not in word.partition("=")[0] for word in after)
    return (before + after, None) if are_overrides else (before, after)


def _handle_signals_as_ctrl_c() -> None:
    """Only the first SIGTERM or SIGHUP interrupts, while Ctrl-C always does.

    A terminal that closes sends SIGHUP twice, and a logout adds SIGTERM. Those would interrupt the saving of results.
    """
    is_stopping = False

    def interrupt(number: int, _: Any) -> None:
        nonlocal is_stopping
        if number == signal.SIGINT or not is_stopping:
            is_stopping = True
            raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP, and that must hold
            signal.signal(number, interrupt)


def _check_writable(path: str) -> None:
    """Fail now, and not after a night of training."""
    file = Path(path).absolute()
    try:
        file.resolve()
    except RuntimeError:
        raise ConfigError(f"Cannot write the file {path}: it is a loop of links.") from None
    nearest = next(place for place in (file, *file.parents) if place.exists())
    if file.is_dir() or not os.access(nearest, os.W_OK) or (nearest != file and nearest.is_file()):
        raise ConfigError(f"Cannot write the file {path}.")


def _warn(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"Warning: {hide(str(message))}", file=sys.stderr)
