"""`trainperf diagnose`."""

import argparse
from pathlib import Path

from trainperf._utils.files import write_json
from trainperf.api import diagnose_one
from trainperf.config.compose import Composer, HydraJob
from trainperf.errors import ConfigError
from trainperf.report.diagnosis import print_diagnosis
from trainperf.report.terminal import console


def main(arguments: argparse.Namespace, composer: Composer, jobs: list[HydraJob]) -> int:
    if len(jobs) > 1:
        raise ConfigError("diagnose takes one configuration. To compare several, use `trainperf bench`.")
    diagnosis = diagnose_one(jobs[0].trial)
    if arguments.json:
        write_json(Path(arguments.json), diagnosis.to_json())
    print_diagnosis(console(), diagnosis)
    return int(diagnosis.stopped)
