"""`trainperf tune`."""

import argparse
import shlex
from pathlib import Path

from trainperf.api import tune_one
from trainperf.cli.compose import Composer, Point
from trainperf.errors import ConfigError
from trainperf.files import write_json
from trainperf.report.terminal import console
from trainperf.report.tuning import print_tuning
from trainperf.settings import DEFAULTS
from trainperf.tracking.secrets import hide, secrets_in

_ONLY_FOR_TUNE = (*DEFAULTS, "budget", "objective", "tolerance")


def tune(arguments: argparse.Namespace, composer: Composer, points: list[Point]) -> int:
    trial = points[0].trial
    for key in points[0].varied.keys() - DEFAULTS.keys():
        raise ConfigError(f"tune takes one value for {key}. Commas list the values to search for a speed setting.")
    given = [key for key in DEFAULTS if key in composer.named or key in trial.settings.given()]
    choices = {key: list(dict.fromkeys(point.trial.settings.given().get(key) for point in points)) for key in given}
    tuning = tune_one(trial, choices, Path(arguments.output))
    out = console()
    print_tuning(out, tuning)
    if arguments.json:
        write_json(Path(arguments.json), tuning.to_json())
    words = [word for word in arguments.overrides if word.lstrip("+").partition("=")[0] not in _ONLY_FOR_TUNE]
    out.print(f"\nWrote {arguments.output}. To train with it:", soft_wrap=True)
    out.print(f"  trainperf.Trainer(trainperf.Settings.load({arguments.output!r}), ...)", soft_wrap=True)
    if not arguments.config_name and not arguments.config_dir:
        command = shlex.join(["trainperf", "run", "--config-name", arguments.output, *words])
        out.print(f"  {hide(command, secrets_in(trial.config()))}", soft_wrap=True)
    return int(tuning.stopped or tuning.quality == "worse")
