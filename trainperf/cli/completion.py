"""Tab completion. Hydra writes the shells' scripts and completes overrides; commands and flags are ours."""

import argparse
import contextlib
import os
import re
import sys
import warnings
from unittest import mock

from trainperf.cli.parser import HYDRA_COMMANDS
from trainperf.config.compose import Composer
from trainperf.errors import ConfigError


def main(words: list[str], parsers: dict[str, argparse.ArgumentParser]) -> int:
    request = " ".join(words)
    if not re.fullmatch(r"(install|uninstall|query)=(bash|zsh|fish)", request):
        raise ConfigError(
            '-sc takes install= or uninstall=, and bash, zsh or fish: eval "$(trainperf -sc install=bash)"'
        )
    if request.startswith("query"):
        matches = []
        # A half-typed line is often wrong, and a message would land in the middle of it.
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            matches = _matches(os.environ.get("COMP_LINE", ""), parsers)
        print(("\n" if request.endswith("fish") else " ").join(matches))
    else:
        with mock.patch.object(sys, "argv", ["trainperf"]):  # Hydra takes the name to complete from here
            Composer(None, None).hydra.print_completion_script(request)
    return 0


def _matches(line: str, parsers: dict[str, argparse.ArgumentParser]) -> list[str]:
    _, *before, last = re.split(r"\s+", line.lstrip())
    if not before:
        return [name for name in parsers if name.startswith(last)]
    usage = parsers[before[0]].format_help().partition("\nexamples:")[0]
    if "--" in before:
        return []
    if last.startswith("-"):
        return sorted({flag for flag in re.findall(r"(?<![\w-])--\w[\w-]*", usage) if flag.startswith(last)})
    if before[0] not in HYDRA_COMMANDS:
        return []
    arguments = parsers[before[0]].parse_intermixed_args([word for word in before[1:] if word not in ("-h", "--help")])
    composer = Composer(arguments.config_dir, arguments.config_name, None, arguments.config_path)
    return composer.hydra.completions(" ".join(["-m", *arguments.overrides, last]))
