"""The commands, their arguments and their help."""

import argparse
import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any, NoReturn

from trainperf import __version__
from trainperf._utils.values import format_value
from trainperf.errors import ConfigError
from trainperf.records.trial import Options
from trainperf.settings import Settings
from trainperf.settings_file import conf_folder

# These compose a config with Hydra.
HYDRA_COMMANDS = ("run", "bench", "diagnose", "tune")
# Each command's summary and examples.
_COMMANDS = {
    "run": (
        "Train and validate. With -m, sweep and compare.",
        "run -m precision=fp32,bf16 channels_last=false,true",
        "run -m precision=fp32,bf16 max_steps=200 -- python train.py --lr 0.01",
        "run preset=fast",
        "run -m recipe=resnet data=image_folder data.root=photos loader=torch,dali",
        "run recipe=custom recipe.target=train.py:build +recipe.args.width=64",
        "run --config-name my_settings.yaml",
    ),
    "compare": (
        "Compare stored runs over seeds, and recommend one configuration.",
        "compare",
        "compare resnets --format markdown",
        "compare before.json after.json --fail-if-slower 5%",
    ),
    "bench": (
        "Measure speedups with confidence intervals, against the first configuration.",
        "bench recipe=resnet channels_last=false,true budget=120",
        "bench mode=inference precision=fp32,int8 recipe=vit checkpoint=last.ckpt",
    ),
    "diagnose": (
        "Find where the time and memory go, and what to change.",
        "diagnose -- python train.py",
        "diagnose recipe=custom recipe.target=train.py:build",
    ),
    "tune": (
        "Search for the fastest settings that keep quality, and write them to a file.",
        "tune budget=300 -- python train.py experiment=big",
        "tune recipe=custom recipe.target=train.py:build budget=600 memory_budget=16GB",
        "tune recipe=vit objective=memory tolerance=0.5%",
        "tune recipe=resnet precision=fp32 workers=2,4,8 max_epochs=90",
    ),
    "exec": (
        "Run your own command, with settings applied and nothing else changed.",
        "exec tuned.yaml -- python train.py experiment=big",
        "exec preset=fast compile=true -- torchrun --nproc-per-node 4 train.py",
    ),
    "cache": ("List what is cached on disk, or remove it.", "cache", "cache clear"),
    "selftest": (
        "Test every setting and measurement on this machine's devices.",
        "selftest",
        "selftest precision compile --json report.json",
    ),
    "ui": (
        "Start the MLflow UI on loopback and print the link to the comparison.",
        "ui",
        "ui --port 8080 experiment=resnets",
    ),
}
_HYDRA_HELP = """your own command:
  After --, the command that you train with. Its first training is measured, in place of a recipe.
  A setting that you give overrides the command's own choice. One that you leave out, or set to null, does not.

groups:
{groups}
  hydra/sweeper     basic, or optuna (needs the optuna extra, and optimized_metric=NAME)

`--cfg job` shows the keys of the options that you choose."""
_EXEC_HELP = """The keys are the settings that `trainperf run --help` lists, preset, memory_budget and recipe.blocks.
A key overrides a preset, which overrides the file."""
_MAIN_HELP = """`trainperf COMMAND --help` explains a command, and `trainperf run --help` lists the settings.
For tab completion: eval "$(trainperf -sc install=bash)\""""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def build_parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """The parser of `trainperf`, and that of each command."""
    main = _Parser(
        prog="trainperf",
        usage="%(prog)s COMMAND [KEY=VALUE ...] [-- python train.py ...]",
        description="Make PyTorch training faster without making it worse.",
        epilog=f"{_examples([examples[0] for _, *examples in _COMMANDS.values()])}\n\n{_MAIN_HELP}",
    )
    main.add_argument("--version", action="version", version=__version__)
    subparsers = main.add_subparsers(title="commands", metavar="COMMAND", prog="trainperf")
    for name, (summary, *examples) in _COMMANDS.items():
        parser = subparsers.add_parser(name, help=summary, description=summary, epilog=_examples(examples))
        if name in HYDRA_COMMANDS:
            parser.usage = "%(prog)s [KEY=VALUE ...] [OPTIONS] [-- COMMAND ...]"
            sections = parser.epilog, _hydra_help(), _keys("settings", Settings), _keys("other keys", Options)
            parser.epilog = "\n\n".join(map(str, sections))
            _add_hydra_arguments(parser.add_argument)
    _add_own_arguments(subparsers.choices)
    return main, dict(subparsers.choices)


def _add_hydra_arguments(add: Callable[..., Any]) -> None:
    topics = "all", "config", "defaults", "defaults-tree", "plugins", "searchpath"
    add("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides")
    add("--hydra-help", action="help", help=argparse.SUPPRESS)
    add("--run", action="store_true", help=argparse.SUPPRESS)  # Hydra's name for the default
    add("-m", "--multirun", action="store_true", help="sweep over the values between commas")
    add("-c", "--cfg", choices=["job", "hydra", "all"], nargs="?", const="job", help="show the config and stop")
    add("--resolve", action="store_true", help="with --cfg, fill in interpolations")
    add("-p", "--package", help="with --cfg, show only this part")
    add("-i", "--info", choices=topics, nargs="?", const="all", help="show how Hydra composes the config and stop")
    add("-cd", "--config-dir", metavar="DIR", help="a folder of your own configs and groups")
    add("-cp", "--config-path", metavar="DIR", help="like --config-dir, and its config.yaml is read")
    add("-cn", "--config-name", metavar="FILE", help="a config or settings file of your own")


def _add_own_arguments(parsers: dict[str, Any]) -> None:
    add = parsers["compare"].add_argument
    add("sources", nargs="*", metavar="SOURCE", help="experiments, run ids or JSON files; tracking_uri=, recipe.goal=")
    add("--baseline", metavar="LABEL", help="a label or run id; default: the first source's run with fewest changes")
    add("--target", type=_finite, help="report the time to reach this quality; default: within 1%% of the baseline's")
    add("--report", metavar="FILE", help="where to write the HTML report")
    add("--fail-if-slower", metavar="SHARE", help="exit with 1 if throughput fell by more than this, as in 5%%")
    add("--fail-if-larger", metavar="SHARE", help="exit with 1 if peak memory grew by more than this")
    add("--fail-if-worse", metavar="SHARE", help="exit with 1 if quality fell by more than this")
    for name in ("compare", "bench"):
        parsers[name].add_argument("--format", choices=["table", "json", "csv", "markdown"], default="table")
        parsers[name].add_argument("--csv", metavar="FILE", help="also write the rows here")
    for name in ("compare", *HYDRA_COMMANDS):
        parsers[name].add_argument("--json", metavar="FILE", help="also write the results here")
    add = parsers["tune"].add_argument
    add("-o", "--output", metavar="FILE", default="tuned.yaml", help="the settings file to write [%(default)s]")
    parsers["exec"].usage = "%(prog)s [FILE.yaml] [KEY=VALUE ...] -- COMMAND ..."
    parsers["exec"].epilog += f"\n\n{_EXEC_HELP}"
    parsers["exec"].add_argument("settings", nargs="*", metavar="FILE.yaml, KEY=VALUE", help="the settings to apply")
    parsers["cache"].add_argument("action", nargs="?", choices=["clear"], help="remove it all; it is rebuilt on demand")
    add = parsers["selftest"].add_argument
    add("names", nargs="*", metavar="WORD", help="run only the checks with one of these in their names")
    add("--json", metavar="FILE", default="selftest.json", help="the file for a bug report [%(default)s]")
    parsers["ui"].add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="experiment=NAME, tracking_uri=URI")
    parsers["ui"].add_argument("--port", type=int, help="default: the first free one from 5000")


def _finite(text: str) -> float:
    with contextlib.suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    raise argparse.ArgumentTypeError(f"use a number, and not {text}")


def _examples(examples: list[str]) -> str:
    return "\n  trainperf ".join(["examples:", *examples])


def _hydra_help() -> str:
    groups = ("recipe", "data", "optimizer", "scheduler", "preset")
    options = {group: sorted(file.stem for file in conf_folder().glob(f"{group}/*.yaml")) for group in groups}
    return _HYDRA_HELP.format(groups="\n".join(f"  {group:<18}{', '.join(options[group])}" for group in groups))


def _keys(title: str, cls: Any) -> str:
    lines = [f"  {f.name:<17} {f.metadata['doc']} [{format_value(f.default)}]" for f in dataclasses.fields(cls)]
    return "\n".join([f"{title}:", *lines])
