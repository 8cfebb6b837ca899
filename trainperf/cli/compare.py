"""`trainperf compare`."""

import argparse
import gc
import json
from pathlib import Path

from trainperf import api
from trainperf._utils.files import write_atomically, write_json
from trainperf.analysis.comparison import Comparison
from trainperf.cli.ui import split_keys
from trainperf.report.comparison import as_csv, as_markdown, print_comparison
from trainperf.report.terminal import console


def main(arguments: argparse.Namespace) -> int:
    # The command is short-lived, and garbage collection over MLflow's rows would take a quarter of its time.
    gc.disable()
    given, names = split_keys(arguments.sources, "recipe.goal")
    names = [given["experiment"], *names] if "experiment" in given else names
    keys = ("baseline", "target", "fail_if_slower", "fail_if_larger", "fail_if_worse", "report")
    options = {key: getattr(arguments, key) for key in keys}
    comparison = api.compare(*names, tracking_uri=given.get("tracking_uri"), goal=given.get("recipe.goal"), **options)
    show_comparison(comparison, arguments)
    return int(bool(comparison.failures))


def show_comparison(comparison: Comparison, arguments: argparse.Namespace) -> None:
    if arguments.json:
        write_json(Path(arguments.json), comparison.to_json())
    if arguments.csv:
        write_atomically(Path(arguments.csv), as_csv(comparison))
    if arguments.format == "table":
        print_comparison(console(), comparison)
    elif arguments.format == "json":
        print(json.dumps(comparison.to_json(), indent=2))
    else:
        print({"csv": as_csv, "markdown": as_markdown}[arguments.format](comparison), end="")
