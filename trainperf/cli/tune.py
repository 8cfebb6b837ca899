"""`trainperf tune`."""

import argparse
import shlex
from pathlib import Path

from trainperf._utils.files import write_json
from trainperf.api import tune_one
from trainperf.config.compose import Composer, HydraJob
from trainperf.errors import ConfigError
from trainperf.records.trial import Trial
from trainperf.report.terminal import console
from trainperf.report.tuning import exec_line, print_tuning
from trainperf.settings import DEFAULTS
from trainperf.tracking.secrets import hide, hide_command, secrets_in

_ONLY_FOR_TUNE = (*DEFAULTS, "budget", "objective", "tolerance")


def main(arguments: argparse.Namespace, composer: Composer, jobs: list[HydraJob]) -> int:
    trial = jobs[0].trial
    for key in jobs[0].varied.keys() - DEFAULTS.keys():
        raise ConfigError(f"tune takes one value for {key}. Commas list the values to search for a speed setting.")
    given = [key for key in DEFAULTS if key in composer.user_keys or key in trial.settings.given()]
    choices = {key: list(dict.fromkeys(job.trial.settings.given().get(key) for job in jobs)) for key in given}
    tuning = tune_one(trial, choices, Path(arguments.output))
    if arguments.json:
        write_json(Path(arguments.json), tuning.to_json())
    out = console()
    print_tuning(out, tuning)
    out.print(f"\nWrote {arguments.output}. To train with it:", soft_wrap=True)
    for line in _commands_to_train(arguments, trial):
        print(f"  {line}")  # not through rich, which would expand a tab
    return int(tuning.stopped or tuning.quality == "worse")


def _commands_to_train(arguments: argparse.Namespace, trial: Trial) -> list[str]:
    secrets = secrets_in(trial.config())
    if trial.recipe.command:
        return [exec_line(arguments.output, hide_command(trial.recipe.command, secrets))]
    lines = [f"trainperf.Trainer({arguments.output!r}, ...)"]
    if not (arguments.config_name or arguments.config_dir or arguments.config_path):
        words = [word for word in arguments.overrides if word.lstrip("+").partition("=")[0] not in _ONLY_FOR_TUNE]
        lines.append(hide(shlex.join(["trainperf", "run", "--config-name", arguments.output, *words]), secrets))
    return lines
