"""The private names of Hydra that trainperf uses. They have no other home, and a test fails when one is gone.

Hydra's public `compose` can neither take a config source of ours, nor hand a sweep to a sweeper or a launcher.
"""

import contextlib
import io
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal import defaults_list as hydra_defaults
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.plugins.completion_plugin import DefaultCompletionPlugin
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from trainperf._utils.config_limits import MAX_CONFIGS, check_values
from trainperf._utils.interpolation import omegaconf_limits
from trainperf._utils.patch import wrap
from trainperf.errors import ConfigError

TOO_MANY_CONFIGS = (
    f"The defaults lists are over the limit of {MAX_CONFIGS} configs. Do they include each other without end?"
)


@contextlib.contextmanager
def _composition_limits() -> Iterator[None]:
    """Defaults lists multiply as aliases do, where each includes the next twice."""
    count = 0
    with omegaconf_limits(), contextlib.ExitStack() as undo:

        @wrap(undo, hydra_defaults, "_create_defaults_tree_impl")
        def _(original: Callable[..., Any], *, root: Any, **kwargs: Any) -> Any:
            nonlocal count
            count = 0 if root.node.is_virtual() else count + 1  # each composition starts from a virtual root
            if count > MAX_CONFIGS:
                raise ConfigError(TOO_MANY_CONFIGS)
            return original(root=root, **kwargs)

        @wrap(undo, ConfigLoaderImpl, "_compose_config_from_defaults_list")
        def _(original: Callable[..., Any], self: Any, defaults: list[Any], repo: Any) -> Any:
            try:
                check_values(OmegaConf.to_container(repo.load_config(entry.config_path).config) for entry in defaults)
            except ConfigError as error:
                raise ConfigError(f"The configs of the defaults lists are together {error}") from None
            return original(self, defaults, repo)

        yield


@contextlib.contextmanager
def preserve_hydra() -> Iterator[None]:
    """Put back the global state that a HydraApp changes, for a program that may be a Hydra app itself."""
    states = [vars(kind.instance()) for kind in (GlobalHydra, HydraConfig, version.VersionBase)]
    before = [dict(state) for state in states]
    try:
        yield
    finally:
        for state, saved in zip(states, before, strict=True):
            state.update(saved)


class HydraApp:
    """Hydra, set up as `@hydra.main` would for the primary config `name`. The user's sources go before our folder."""

    def __init__(self, name: str, our_folder: Path, user_sources: list[str]) -> None:
        version.setbase("1.3")
        search_path = create_config_search_path(f"file://{our_folder}")
        for source in user_sources:
            search_path.prepend("command-line", source, SearchPathQuery(provider="main"))
        GlobalHydra.instance().clear()
        self._name, self._hydra = name, Hydra.create_main_hydra2("trainperf", search_path)
        self.config_loader: ConfigLoader = self._hydra.config_loader

    @_composition_limits()
    def compose(self, overrides: list[str], mode: RunMode) -> DictConfig:
        return self._hydra.compose_config(self._name, overrides, mode, validate_sweep_overrides=False)

    @_composition_limits()
    def defaults_list(self, overrides: list[str]) -> hydra_defaults.DefaultsList:
        return self.config_loader.compute_defaults_list(self._name, overrides, RunMode.MULTIRUN)

    @_composition_limits()
    def options(self, group: str, overrides: list[str]) -> list[str]:
        return self.config_loader.get_group_options(group, config_name=self._name, overrides=overrides)

    def multirun(self, job: Callable[[DictConfig], Any], overrides: list[str]) -> None:
        self._hydra.multirun(self._name, job, overrides, with_log_configuration=False)

    @_composition_limits()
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

    @_composition_limits()
    def completions(self, line: str) -> list[str]:
        """Completions of the last word in a line of overrides."""
        return DefaultCompletionPlugin(self.config_loader)._query(self._name, line)

    def print_completion_script(self, request: str) -> None:
        """`request` is, for example, `install=bash`."""
        self._hydra.shell_completion(self._name, [request])
