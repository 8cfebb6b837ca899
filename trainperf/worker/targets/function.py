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

from trainperf._utils.rng import preserve_rng
from trainperf.errors import ConfigError, did_you_mean
from trainperf.integrations.lightning import lightning_internals as internals
from trainperf.integrations.lightning.lightning_internals import seed_everything
from trainperf.records.trial import Recipe
from trainperf.sandbox.layers import preparing_data
from trainperf.worker.targets.arguments import construct, trainer_arguments
from trainperf.worker.targets.workload import HAS_DEFAULT_LENGTH, Workload

_SHAPES = "(module, datamodule) or (module, train_loader, val_loader)"


def build_workload(recipe: Recipe, seed: int, folder: Path) -> Workload:
    with preparing_data():
        module, sources, trainer = build_parts(recipe, seed)
    return Workload(trainer or _make_trainer(recipe, module, sources.get("datamodule"), folder), module, sources)


def build_parts(recipe: Recipe, seed: int) -> tuple[Any, dict[str, Any], Any]:
    """The module, its data as arguments of `fit`, and the Trainer if the function made one."""
    returned = call_recipe(recipe, seed)
    parts = list(returned) if isinstance(returned, tuple | list) else [returned]
    trainers = [part for part in parts if _is_a(part, "Trainer")]
    module, *data = [part for part in parts if not _is_a(part, "Trainer")] or [None]
    if len(trainers) > 1 or len(data) > 2 or not (data or _is_a(module, "LightningModule")):
        raise ConfigError(f"{recipe.target} must return {_SHAPES}, and it returned {type(returned).__name__}.")
    if not _is_a(module, "LightningModule"):
        raise ConfigError(f"{recipe.target} must return a LightningModule first, and not {type(module).__name__}.")
    if trainers and recipe.trainer:
        raise ConfigError(f"{recipe.target} returns a Trainer, so recipe.trainer cannot be used. Keep one.")
    # With no data, the module has its own `train_dataloader`.
    sources = dict(zip(("train_dataloaders", "val_dataloaders"), [*data, None], strict=False)) if data else {}
    if data and _is_a(data[0], "LightningDataModule"):
        sources = {"datamodule": data[0]}
    return module, sources, trainers[0] if trainers else None


def _make_trainer(recipe: Recipe, module: Any, datamodule: Any, folder: Path) -> Any:
    """On one device and for one epoch, unless `recipe.trainer` says otherwise."""
    package = internals.package_of(module)
    with preserve_rng():  # adding a callback must not change the order of the data
        given = trainer_arguments(recipe.trainer, package.__name__)
        given |= _unpickled(recipe.pickled_trainer) if recipe.pickled_trainer else {}
    callbacks = given.get("callbacks") or []
    callbacks = list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks]
    kinds = package.callbacks
    # Lightning refuses such a callback while its switch is off.
    switches = {
        "enable_checkpointing": kinds.Checkpoint,
        "enable_progress_bar": kinds.ProgressBar,
        "enable_model_summary": kinds.ModelSummary,
    }
    arguments: dict[str, Any] = {key: any(isinstance(c, kind) for c in callbacks) for key, kind in switches.items()}
    arguments |= {"num_sanity_val_steps": 0, "devices": 1, "logger": False, "default_root_dir": folder}
    arguments["plugins"] = [internals.part_of(module, "plugins.environments").LightningEnvironment()]
    has_length = "max_steps" in given or "max_epochs" in given
    if not has_length:
        arguments["max_epochs"] = getattr(datamodule, "epochs_to_train", 1)
    try:
        trainer = package.Trainer(**arguments | given | {"callbacks": callbacks})
    except (TypeError, ValueError, package.utilities.exceptions.MisconfigurationException) as error:
        raise ConfigError(f"recipe.trainer: {str(error).rstrip('.')}.") from None
    if not has_length:
        setattr(trainer, HAS_DEFAULT_LENGTH, True)
    return trainer


def _unpickled(text: str) -> Any:
    return pickle.loads(base64.b64decode(text))


def _is_a(thing: Any, name: str) -> bool:
    return isinstance(thing, getattr(internals.package_of(thing), name))


def call_recipe(recipe: Recipe, seed: int | None = None) -> Any:
    function, args = _function(recipe), dict(recipe.args)
    signature = inspect.signature(function)
    data = args.get("data", recipe.fallback_data)
    if recipe.fallback_data and "data" in signature.parameters:
        args["data"] = data
    elif recipe.instantiates and "data" not in signature.parameters:
        args.pop("data", None)
    try:
        signature.bind(**args)
    except TypeError as error:
        unknown = [key for key in args if key not in signature.parameters]
        advice = did_you_mean(unknown[0], signature.parameters) if unknown else ""
        usual = " Arguments are given as +recipe.args.NAME=VALUE." if recipe.name == "custom" else ""
        raise ConfigError(f"{recipe.target}: {error}.{advice or usual}") from None
    if seed is not None:
        seed_everything(seed)
    if not recipe.instantiates:
        return function(**args)
    data = construct(data, "data")
    made = function(**{key: data if key == "data" else construct(item, f"recipe.{key}") for key, item in args.items()})
    return (made, data) if _is_a(made, "LightningModule") and data is not None else made


def _function(recipe: Recipe) -> Callable[..., Any]:
    if recipe.pickled:
        return _unpickled(recipe.pickled)
    place, _, name = recipe.target.rpartition(":")
    try:
        owner: Any = _import_file(Path(place)) if place.endswith(".py") else importlib.import_module(place)
    except ModuleNotFoundError as error:
        if not f"{place}.".startswith(f"{error.name}."):
            raise
        raise ConfigError(f"recipe.target: there is no module {place}. A file is written as train.py:build.") from None
    for part in name.split("."):
        if not hasattr(owner, part):
            raise ConfigError(f"recipe.target: {place} has no {name}.{did_you_mean(part, dir(owner))}")
        owner = getattr(owner, part)
    return owner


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
