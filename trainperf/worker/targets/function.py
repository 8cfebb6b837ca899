"""Call a recipe's function, wherever it lives, and check what it returns."""

import base64
import importlib
import importlib.abc
import importlib.util
import inspect
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning

from trainperf.errors import ConfigError, did_you_mean
from trainperf.trial import Recipe

_SHAPES = "(module, datamodule) or (module, train_loader, val_loader)"


@dataclass
class Project:
    module: lightning.LightningModule
    data: dict[str, Any]  # as arguments for `fit`


def build_project(recipe: Recipe, seed: int) -> Project:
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
    if isinstance(built, lightning.LightningModule):  # it has its own train_dataloader
        return Project(built, {})
    if not isinstance(built, tuple | list) or len(built) not in (2, 3):
        raise ConfigError(f"{recipe.target} must return {_SHAPES}, and it returned {type(built).__name__}.")
    module, first, second = (*built, None)[:3]
    if not isinstance(module, lightning.LightningModule):
        raise ConfigError(f"{recipe.target} must return a LightningModule first, and not {type(module).__name__}.")
    if isinstance(first, lightning.LightningDataModule):
        return Project(module, {"datamodule": first})
    return Project(module, {"train_dataloaders": first, "val_dataloaders": second})


def _function(recipe: Recipe) -> Callable[..., Any]:
    _alias_pytorch_lightning()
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


class _Alias(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """`pytorch_lightning` is a second copy of `lightning.pytorch`, and a Trainer refuses the other's modules."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        return importlib.util.spec_from_loader(name, self) if name.split(".")[0] == "pytorch_lightning" else None

    def exec_module(self, module: Any) -> None:
        real = module.__name__.replace("pytorch_lightning", "lightning.pytorch", 1)
        sys.modules[module.__name__] = importlib.import_module(real)


def _alias_pytorch_lightning() -> None:
    if "pytorch_lightning" not in sys.modules and not any(isinstance(finder, _Alias) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Alias())
