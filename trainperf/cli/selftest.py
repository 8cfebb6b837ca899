"""`trainperf selftest`. It loads neither Hydra nor MLflow."""

import argparse
import dataclasses
from collections import Counter
from pathlib import Path

from trainperf._utils import machine
from trainperf._utils.files import write_json
from trainperf.commands.selftest.checks import FAILED, PASSED, SKIPPED, CheckResult
from trainperf.commands.selftest.runner import chosen_names, run_checks
from trainperf.records.serialization import SCHEMA
from trainperf.report.terminal import Display, console


def main(arguments: argparse.Namespace) -> int:
    names, out = chosen_names(arguments.names), console()
    verdicts: list[CheckResult] = []
    about = {"schema": SCHEMA, "hardware": machine.hardware(), "versions": machine.versions()}
    out.print(f"Checks on {machine.hardware()}: {len(names)}", soft_wrap=True)
    with Display() as display:
        for verdict in run_checks(names, display):
            verdicts.append(verdict)
            # Written after each check, since a driver fault may take the machine down.
            checks = [dataclasses.asdict(each) for each in verdicts]
            write_json(Path(arguments.json), about | {"complete": len(checks) == len(names), "checks": checks})
            # On a terminal, a line must go above the progress bar.
            shown = display.out if out.is_terminal and display.out.is_terminal else out
            shown.print(f"{verdict.status:<8}{verdict.name}: {verdict.detail}", soft_wrap=True)
    counts = Counter(verdict.status for verdict in verdicts)
    out.print("\n" + ", ".join(f"{counts[status]} {status}" for status in (PASSED, FAILED, SKIPPED)) + ".")
    advice = " Do not rely on what failed, and attach that file to a bug report." if counts[FAILED] else ""
    out.print(f"Wrote {arguments.json}.{advice}", soft_wrap=True)
    return int(bool(counts[FAILED]))
