"""A recipe in your own process, composed as `trainperf run` composes it."""

import os
import warnings
from dataclasses import dataclass
from typing import Any

from trainperf.config.compose import Composer
from trainperf.config.hydra_internals import preserve_hydra
from trainperf.errors import ConfigError
from trainperf.integrations.lightning import lightning_internals as internals
from trainperf.integrations.lightning.checkpoints import load_checkpoint, weights_in
from trainperf.integrations.lightning.trainer import Trainer
from trainperf.records.trial import Options, Trial
from trainperf.settings import Settings
from trainperf.worker.targets.arguments import trainer_arguments
from trainperf.worker.targets.function import build_parts

# The other options tell a command how to run and track its trials.
_OPTIONS_IN_USE = ("seed", "max_steps", "max_epochs", "memory_budget", "checkpoint")


@dataclass
class LoadedRecipe:
    """What `load_recipe` returns. `datamodule` is None if the module has its own loaders."""

    module: Any
    datamodule: Any
    settings: Settings
    _trial: Trial

    def trainer(self, **arguments: Any) -> Trainer:
        """A Trainer with the settings attached. Lightning's arguments beat the config's `recipe.trainer` and length."""
        recipe, options = self._trial.recipe, self._trial.options
        configured = trainer_arguments(recipe.trainer, internals.package_of(self.module).__name__)
        lengths = {"max_steps": options.max_steps, "max_epochs": options.max_epochs}
        for chosen in ({key: value for key, value in lengths.items() if value}, arguments):
            if chosen.keys() & lengths.keys():
                configured = {key: value for key, value in configured.items() if key not in lengths}
            configured |= chosen
        if not configured.keys() & {*lengths, "max_time"}:
            configured["max_epochs"] = getattr(self.datamodule, "epochs_to_train", 1)
        if self.settings.devices is None and "LOCAL_WORLD_SIZE" not in os.environ:
            configured.setdefault("devices", 1)  # as in a trial. Lightning would take every GPU, and so a larger batch
        own: dict[str, Any] = {"blocks": recipe.blocks, "memory_budget": options.memory_budget}
        return Trainer(self.settings, **own | configured)


def load_recipe(name: str, *overrides: str, config_dir: str | os.PathLike[str] | None = None) -> LoadedRecipe:
    """Build a recipe's module and data. It seeds the random generators with `seed`, as a trial does.

    Args:
        name: An option of the `recipe` group.
        overrides: As on the command line, such as "data=cifar10", "recipe.lr=1e-3" and "preset=fast".
        config_dir: A folder with groups of your own, as for `--config-dir`.
    """
    for override in (name, *overrides):
        if not isinstance(override, str):
            raise ConfigError(f"load_recipe takes a name, then overrides such as 'recipe.lr=1e-3', not {override!r}.")
    with preserve_hydra():
        composer = Composer(os.fspath(config_dir) if config_dir else None, None)
        first, *others = composer.sweep([f"recipe={name}", *overrides], multirun=True)
    if others:
        raise ConfigError("load_recipe builds one recipe, so an override cannot have several values.")
    trial = first.trial
    for key in sorted(composer.user_keys & vars(Options()).keys() - {*_OPTIONS_IN_USE}):
        warnings.warn(f"{key} has no effect on load_recipe. It is for trainperf's commands.", stacklevel=2)
    module, data, trainer = build_parts(trial.recipe, trial.options.seed)
    if trainer:
        raise ConfigError(f"{trial.recipe.target} returns a Trainer. Call it yourself, and use trainperf.attach.")
    if trial.options.checkpoint:
        module.load_state_dict(weights_in(load_checkpoint(trial.options.checkpoint)))
    datamodule = data.get("datamodule")
    if data and not datamodule:
        datamodule = _holding(internals.package_of(module), data["train_dataloaders"], data["val_dataloaders"])
    return LoadedRecipe(module, datamodule, trial.settings, trial)


def _holding(package: Any, train: Any, val: Any) -> Any:
    datamodule = package.LightningDataModule()
    datamodule.train_dataloader = lambda: train
    datamodule.val_dataloader = datamodule.test_dataloader = datamodule.predict_dataloader = lambda: val or []
    return datamodule
