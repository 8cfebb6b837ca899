"""The private names of Hydra that trainperf uses. They have no other home, and a test fails when one is gone.

Hydra's public `compose` can neither expand a sweep without running it, nor hand one to a launcher.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Override
from hydra.core.utils import JobReturn
from hydra.types import RunMode
from omegaconf import DictConfig


class HydraApp:
    """Hydra, set up as `@hydra.main` would. The user's folder of configs goes before ours."""

    def __init__(self, our_folder: Path, users_folder: Path | None) -> None:
        search_path = create_config_search_path(f"file://{our_folder}")
        if users_folder:
            search_path.prepend("command-line", f"file://{users_folder}", SearchPathQuery(provider="schema"))
        GlobalHydra.instance().clear()
        self._hydra = Hydra.create_main_hydra2("trainperf", search_path)
        self.config_loader: ConfigLoader = self._hydra.config_loader

    def compose(self, name: str, overrides: list[str], mode: RunMode) -> DictConfig:
        return self._hydra.compose_config(name, overrides, mode, validate_sweep_overrides=False)

    def launch(self, name: str, job: Callable[[DictConfig], Any], overrides: list[str]) -> list[JobReturn]:
        batches = self._hydra.multirun(name, job, overrides, with_log_configuration=False)
        return [returned for batch in batches for returned in batch]


def expand_sweep(overrides: list[Override]) -> list[list[str]]:
    """The overrides of each trial."""
    return BasicSweeper.split_arguments(overrides, None)[0]
