"""The private names of Hydra that trainperf uses. They have no other home, and a test fails when one is gone.

Hydra's public `compose` can neither expand a sweep without running it, nor hand one to a sweeper or a launcher.
"""

import contextlib
import io
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.defaults_list import DefaultsList
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Override
from hydra.plugins.completion_plugin import DefaultCompletionPlugin
from hydra.types import RunMode
from omegaconf import DictConfig


class HydraApp:
    """Hydra, set up as `@hydra.main` would for the primary config `name`. The user's sources go before our folder."""

    def __init__(self, name: str, our_folder: Path, users_sources: list[str]) -> None:
        version.setbase("1.3")
        search_path = create_config_search_path(f"file://{our_folder}")
        for source in users_sources:
            search_path.prepend("command-line", source, SearchPathQuery(provider="main"))
        GlobalHydra.instance().clear()
        self._name, self._hydra = name, Hydra.create_main_hydra2("trainperf", search_path)
        self.config_loader: ConfigLoader = self._hydra.config_loader

    def compose(self, overrides: list[str], mode: RunMode) -> DictConfig:
        return self._hydra.compose_config(self._name, overrides, mode, validate_sweep_overrides=False)

    def defaults_list(self, overrides: list[str]) -> DefaultsList:
        return self.config_loader.compute_defaults_list(self._name, overrides, RunMode.MULTIRUN)

    def options(self, group: str, overrides: list[str]) -> list[str]:
        return self.config_loader.get_group_options(group, config_name=self._name, overrides=overrides)

    def multirun(self, job: Callable[[DictConfig], Any], overrides: list[str]) -> None:
        self._hydra.multirun(self._name, job, overrides, with_log_configuration=False)

    def info(self, topic: str, overrides: list[str]) -> str:
        """What `--info` prints. Hydra logs it, through a handler that it leaves on the root logger."""
        root = logging.getLogger()
        level, handlers = root.level, list(root.handlers)
        try:
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                self._hydra.show_info(topic, self._name, overrides)
        finally:
            root.setLevel(level)
            root.handlers[:] = handlers
        return printed.getvalue()

    def completions(self, line: str) -> list[str]:
        """For the last word of a line of overrides."""
        return DefaultCompletionPlugin(self.config_loader)._query(self._name, line)

    def shell_script(self, request: str) -> None:
        """Print the script for a request such as `install=bash`."""
        self._hydra.shell_completion(self._name, [request])


def expand_sweep(overrides: list[Override]) -> list[list[str]]:
    """The overrides of each trial."""
    return BasicSweeper.split_arguments(overrides, None)[0]
