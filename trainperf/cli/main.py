"""Read the command line, and turn errors into a message and an exit status."""

import argparse
import contextlib
import dataclasses
import importlib
import math
import os
import sys
import warnings
from pathlib import Path
from typing import Any, NoReturn

from trainperf import __version__
from trainperf._utils.streams import outlets
from trainperf._utils.values import show
from trainperf.cli.signals import stop_as_on_ctrl_c
from trainperf.errors import ConfigError, TrainperfError, did_you_mean
from trainperf.records.trial import Options
from trainperf.settings import Settings
from trainperf.tracking.secrets import hide

# Each command: its job, and examples.
_COMMANDS = {
    "run": (
        "Train and validate. With -m, sweep and compare.",
        """trainperf run -m precision=fp32,bf16 channels_last=false,true
  trainperf run -m precision=fp32,bf16 max_steps=200 -- python train.py --lr 0.01
  trainperf run preset=fast
  trainperf run -m recipe=resnet data=image_folder data.root=photos loader=torch,dali
  trainperf run recipe=custom recipe.target=train.py:build +recipe.args.width=64
  trainperf run --config-name my_settings.yaml""",
    ),
    "compare": (
        "Compare stored runs over seeds, and recommend one configuration.",
        """trainperf compare
  trainperf compare resnets --format markdown
  trainperf compare before.json after.json --fail-if-slower 5%""",
    ),
    "bench": (
        "Measure speedups with intervals. Commas sweep; the first combination is the baseline.",
        """trainperf bench recipe=resnet channels_last=false,true budget=120
  trainperf bench mode=inference precision=fp32,int8 recipe=vit checkpoint=last.ckpt""",
    ),
    "diagnose": (
        "Find where the time and memory go, and what to change.",
        "trainperf diagnose -- python train.py\n  trainperf diagnose recipe=custom recipe.target=train.py:build",
    ),
    "tune": (
        "Search for the fastest settings that keep quality, and write them to a file.",
        """trainperf tune budget=300 -- python train.py experiment=big
  trainperf tune recipe=custom recipe.target=train.py:build budget=600 memory_budget=16GB
  trainperf tune recipe=vit objective=memory tolerance=0.5%
  trainperf tune recipe=resnet precision=fp32 workers=2,4,8 max_epochs=90""",
    ),
    "exec": (
        "Run your own command, with settings applied and nothing else changed.",
        "trainperf exec tuned.yaml -- python train.py experiment=big",
    ),
    "cache": ("List what is cached on disk, or remove it.", "trainperf cache\n  trainperf cache clear"),
    "selftest": (
        "Prove on this machine's devices that each setting and each measurement works.",
        "trainperf selftest\n  trainperf selftest precision compile --json report.json",
    ),
    "ui": (
        "Start the MLflow UI on loopback and print the link to the comparison.",
        "trainperf ui\n  trainperf ui --port 8080 experiment=resnets",
    ),
}
_COMPOSED = ("run", "bench", "diagnose", "tune")
_INFO = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")
_YOUR_COMMAND = """your own command:
  After --, the command that you train with. Its first Trainer.fit is the workload, in place of a recipe.
  A setting that you give overrides the command's own choice; one that you leave out, or set to null, does not."""
_GROUPS = """groups:
  recipe            convnet, resnet, vit, gpt, custom (see their keys with --cfg job)
  data              digits, fashion_mnist, cifar10, image_folder, text, synthetic
  preset            baseline, fast, low_memory
  hydra/sweeper     basic; with the optuna extra, optuna, on optimized_metric=NAME"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def _finite(text: str) -> float:
    with contextlib.suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    raise argparse.ArgumentTypeError(f"use a number, and not {text}")


def _keys(title: str, cls: Any) -> str:
    lines = [f"  {f.name:<17} {f.metadata['doc']} [{show(f.default)}]" for f in dataclasses.fields(cls)]
    return "\n".join([f"{title}:", *lines])


def _parser(command: str) -> argparse.ArgumentParser:
    job, examples = _COMMANDS[command]
    sections = [f"examples:\n  {examples}"]
    if command in _COMPOSED:
        sections += [_YOUR_COMMAND, _GROUPS, _keys("settings", Settings), _keys("other keys", Options)]
    parser = _Parser(
        f"trainperf {command}",
        usage="%(prog)s [KEY=VALUE ...] [OPTIONS] [-- COMMAND ...]" if command in _COMPOSED else None,
        description=job,
        epilog="\n\n".join(sections),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    if command in _COMPOSED:
        add("--hydra-help", action="help", help=argparse.SUPPRESS)
        add("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides")
        add("--run", action="store_true", help=argparse.SUPPRESS)  # Hydra's name for the default
        add("-m", "--multirun", action="store_true", help="sweep over the values between commas")
        add("-c", "--cfg", choices=["job", "hydra", "all"], nargs="?", const="job", help="show the config and stop")
        add("--resolve", action="store_true", help="with --cfg, fill in interpolations")
        add("-p", "--package", help="with --cfg, show only this part")
        add("-i", "--info", choices=_INFO, nargs="?", const="all", help="show how Hydra composes the config and stop")
        add("-cd", "--config-dir", metavar="DIR", help="a folder of your own configs and groups")
        add("-cp", "--config-path", metavar="DIR", help="the same, and its config.yaml is read")
        add("-cn", "--config-name", metavar="FILE", help="a config or settings file of your own")
    elif command == "compare":
        add(
            "overrides",
            nargs="*",
            metavar="SOURCE",
            help="experiments, run ids or JSON files; tracking_uri=, recipe.goal=",
        )
        add("--baseline", metavar="LABEL", help="a label or run id; default: the first source's plainest settings")
        add("--target", type=_finite, help="the quality to time; default: within 1%% of the baseline's")
        add("--report", metavar="FILE", help="where to write the HTML report")
        add("--fail-if-slower", metavar="SHARE", help="exit with 1 if throughput fell by more, as in 5%%")
        add("--fail-if-larger", metavar="SHARE", help="the same, if peak memory grew by more")
        add("--fail-if-worse", metavar="SHARE", help="the same, if quality fell by more")
    elif command == "cache":
        add("action", nargs="?", choices=["clear"], help="remove all of it; it is made again when it is needed")
    elif command == "selftest":
        add("names", nargs="*", metavar="WORD", help="run only the checks with one of these in their names")
    else:
        add("overrides", nargs="*", metavar="KEY=VALUE", help="experiment=NAME, tracking_uri=URI")
    if command in ("compare", "bench"):
        add("--format", choices=["table", "json", "csv", "markdown"], default="table")
        add("--csv", metavar="FILE", help="also write the rows here")
    if command == "tune":
        add("-o", "--output", metavar="FILE", default="tuned.yaml", help="the settings file to write [%(default)s]")
    if command == "ui":
        add("--port", type=int, help="default: the first free one from 5000")
    elif command == "selftest":
        add("--json", metavar="FILE", default="selftest.json", help="the file for a bug report [%(default)s]")
    elif command != "cache":
        add("--json", metavar="FILE", help="also write the results here")
    return parser


def _overview() -> str:
    commands = "\n".join(f"  {name:<9} {job}" for name, (job, _) in _COMMANDS.items())
    examples = "\n".join(f"  {examples.splitlines()[0]}" for _, examples in _COMMANDS.values())
    return (
        "usage: trainperf COMMAND [KEY=VALUE ...] [-- python train.py ...]\n\n"
        "Make PyTorch training faster without making it worse.\n\n"
        f"commands:\n{commands}\n\nexamples:\n{examples}\n\n`trainperf COMMAND --help` lists the settings.\n"
        'For tab completion: eval "$(trainperf -sc install=bash)"'
    )


def _dispatch(argv: list[str]) -> int:
    if not argv or argv[0] in ("-h", "--help", "--hydra-help", "--version"):
        print(__version__ if "--version" in argv else _overview())
        return 0 if argv else 2
    command = argv[0]
    for position, word in enumerate(argv[:2]):
        if word in ("-sc", "--shell-completion"):
            parsers = {name: _parser(name) for name in _COMMANDS}
            return importlib.import_module("trainperf.cli.completion").complete(argv[position + 1 :], parsers)
    if command not in _COMMANDS:
        advice = (
            " Did you mean `trainperf run ...`?"
            if "=" in command or command.startswith("-")
            else did_you_mean(command, _COMMANDS)
        )
        raise ConfigError(f"Unknown command {command}.{advice}")
    if command == "exec":
        # Before any handler of ours: the user's program must find signals and warnings as it would without us.
        return importlib.import_module("trainperf.cli.exec").exec_command(argv[1:])
    stop_as_on_ctrl_c()
    warnings.showwarning = _warn
    words, users_command = _split(command, argv[1:])
    arguments = _parser(command).parse_intermixed_args(words)
    for output in ("json", "csv", "report", "output"):
        _check_output(getattr(arguments, output, None))
    if command not in _COMPOSED:
        return getattr(importlib.import_module(f"trainperf.cli.{command}"), command)(arguments)
    return _compose_and_run(command, arguments, users_command)


def _compose_and_run(command: str, arguments: argparse.Namespace, users_command: list[str] | None) -> int:
    from trainperf.config import showing, unused
    from trainperf.config.compose import Composer

    if not arguments.cfg and (arguments.resolve or arguments.package):
        raise ConfigError("--resolve and --package go with --cfg, as in: --cfg job --resolve")
    composer = Composer(arguments.config_dir, arguments.config_name, users_command, arguments.config_path)
    if arguments.cfg:
        print(
            showing.as_yaml(composer, arguments.overrides, arguments.cfg, arguments.package, arguments.resolve), end=""
        )
        return 0
    if arguments.info:
        print(showing.info(composer, arguments.overrides, arguments.info), end="")
        return 0
    points = composer.sweep(arguments.overrides, arguments.multirun or command != "run")
    if composer.has_sweeper and command != "run":
        raise ConfigError(f"A sweeper plugin is for `trainperf run`. {command} chooses its own trials.")
    for text in unused.without_effect(command, composer, points):
        _warn(text)
    os.environ.update(composer.environment)
    return getattr(importlib.import_module(f"trainperf.cli.{command}"), command)(arguments, composer, points)


def _split(command: str, words: list[str]) -> tuple[list[str], list[str] | None]:
    """Our own words, and the user's command after the first `--`."""
    if command not in _COMPOSED or "--" not in words:
        return words, None
    position = words.index("--")
    before, after = words[:position], words[position + 1 :]
    if not after:
        raise ConfigError(f"Nothing follows the --. Put your command there: trainperf {command} -- python train.py")
    if all(
        "=" in word and " " not in word.partition("=")[0] for word in after
    ):  # no program: overrides, as in argparse
        return before + after, None
    return before, after


def _check_output(path: str | None) -> None:
    """Now, and not after a night of training."""
    if path is None:
        return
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


def _run(argv: list[str]) -> int:
    try:
        return _dispatch(argv)
    except (TrainperfError, OSError) as error:
        print(f"Error: {hide(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        print("Stopped.", file=sys.stderr)
        return 1


def main(argv: list[str] | None = None) -> int:
    with outlets() as stdout:
        status = _run(sys.argv[1:] if argv is None else argv)
        stdout.flush()
        if stdout.failure:
            print(f"Error: Cannot write the output: {stdout.failure.strerror}.", file=sys.stderr)
            return status or 1
        return status
