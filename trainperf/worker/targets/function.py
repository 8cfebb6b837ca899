"""Call a recipe's function, wherever it lives, and check what it returns."""

import base64
import importlib
import importlib.util
import inspect
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning

from trainperf.errors import ConfigError, did_you_mean
from trainperf.trainer import lightning_internals as internals
from trainperf.trial import Recipe
from trainperf.worker.targets.workload import Workload

_SHAPES = "(module, datamodule) or (module, train_loader, val_loader)"


def build_workload(recipe: Recipe, seed: int) -> Workload:
    """The Trainer is that of `recipe.trainer`, on one device and for one epoch unless that says otherwise."""
    module, data = _call(recipe, seed)
    epochs = getattr(data.get("datamodule"), "epochs_to_train", 1)
    arguments = {"enable_checkpointing": False, "enable_model_summary": False, "num_sanity_val_steps": 0, "devices": 1}
    arguments |= {} if "max_steps" in recipe.trainer else {"max_epochs": epochs}
    environment = internals.part_of(module, "plugins.environments").LightningEnvironment()
    arguments |= {"logger": False, "enable_progress_bar": False, "plugins": [environment]}
    try:
        return Workload(internals.package_of(module).Trainer(**arguments | recipe.trainer), module, data)
    except TypeError as error:
        raise ConfigError(f"recipe.trainer: {error}.") from None


def _is_a(thing: Any, name: str) -> bool:
    return isinstance(thing, getattr(internals.package_of(thing), name))


def _call(recipe: Recipe, seed: int) -> tuple[Any, dict[str, Any]]:
    function = _function(recipe)
    try:
        inspect.signature(function).bind(**recipe.args)
    except TypeError as error:
        unknown = [key for key in recipe.args if key not in inspect.signature(function).parameters]
        advice = did_you_mean(unknown[0], inspect.signature(function).parameters) if unknown else ""
        raise ConfigError(
            f"{recipe.target}: {error}.{advice or ' Arguments are given as +recipe.args.NAME=VALUE.'}"
        ) from None
    lightning.seed_everything(seed, workers=True, verbose=False)
    built = function(**recipe.args)
    if _is_a(built, "LightningModule"):  # it has its own train_dataloader
        return built, {}
    if not isinstance(built, tuple | list) or len(built) not in (2, 3):
        raise ConfigError(f"{recipe.target} must return {_SHAPES}, and it returned {type(built).__name__}.")
    module, first, second = (*built, None)[:3]
    if not _is_a(module, "LightningModule"):
        raise ConfigError(f"{recipe.target} must return a LightningModule first, and not {type(module).__name__}.")
    if _is_a(first, "LightningDataModule"):
        return module, {"datamodule": first}
    return module, {"train_dataloaders": first, "val_dataloaders": second}


def _function(recipe: Recipe) -> Callable[..., Any]:
    if recipe.pickled:
        return pickle.loads(base64.b64decode(recipe.pickled))
    place, _, name = recipe.target.rpartition(":")
    try:
        found: Any = _import_file(Path(place)) if place.endswith(".py") else importlib.import_module(place)
    except ModuleNotFoundError as error:
        if not f"{place}.".startswith(f"{error.name}."):
            raise
        raise ConfigError(f"recipe.target: there is no module {place}. A file is written as train.py:build.") from None
    for part in name.split("."):
        if not hasattr(found, part):
            raise ConfigError(f"recipe.target: {place} has no {name}.{did_you_mean(part, dir(found))}")
        found = getattr(found, part)
    return found


def _import_file(path: Path) -> Any:
    """As `python train.py` would see its siblings; inside a package, relative imports work too."""
    path = path.expanduser().resolve()
    top = path.parent
    while (top / "__init__.py").is_file():
        top = top.parent
    sys.path[:0] = [str(folder) for folder in {path.parent: 0, top: 0} if str(folder) not in sys.path[:2]]
    if top != path.parent:
        return importlib.import_module(".".join(path.relative_to(top).with_suffix("").parts))
    name = path.stem.replace(".", "_")
    if name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(path):
        name = f"trainperf_target_{name}"  # a file called code.py or profile.py
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]
