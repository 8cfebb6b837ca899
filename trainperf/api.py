"""The commands, as functions."""

import base64
import functools
import inspect
import json
import sys
from collections.abc import Callable
from typing import Any

from trainperf import values
from trainperf.errors import ConfigError
from trainperf.report.terminal import Display
from trainperf.running.session import Session
from trainperf.settings import Settings
from trainperf.trial import Options, Recipe, Result, Trial, labels

Build = Callable[..., Any] | str
_RECIPE_KEYS = ("args", "metric", "goal", "blocks", "trainer")


def run(build: Build, settings: Settings | None = None, **keys: Any) -> Result:
    """Train and validate in a process of its own, log to MLflow, and return how it went.

    `build` is a function, or `"train.py:build"`. It returns `(module, datamodule)` or
    `(module, train_loader, val_loader)`. `keys` are the config keys, such as `max_steps` and `experiment`, and
    the recipe's `args`, `metric`, `goal`, `blocks` and `trainer`. A failed trial is a Result too: see its `status`.
    """
    trial = _trial(build, settings, keys)
    with Display() as display, Session(trial.options, display) as session:
        result = session.run(trial, labels([trial.config()])[0])
        if result.status != "ok":
            display.say(f"{result.status}: {result.reason}\n{result.traceback or ''}".strip())
        return result


def _trial(build: Build, settings: Settings | None, keys: dict[str, Any]) -> Trial:
    if not isinstance(settings, Settings | None):
        raise ConfigError(f"The settings must be a trainperf.Settings, and not {type(settings).__name__}.")
    own = {key: keys.pop(key) for key in _RECIPE_KEYS if keys.get(key) is not None}
    known = values.parsers(Options) | dict.fromkeys(_RECIPE_KEYS, lambda value: value)
    options = {key: values.parse_key(key, value, known) for key, value in keys.items() if key not in _RECIPE_KEYS}
    return Trial(recipe=_recipe(build, own), settings=settings or Settings(), options=Options(**options))


def _recipe(build: Build, own: dict[str, Any]) -> Recipe:
    if isinstance(build, str):
        return Recipe(name="custom", target=values.parsed("build", build, values.target), **own)
    if not callable(build):
        raise ConfigError(
            f"build must be a function that returns the module and its data, and not {type(build).__name__}."
        )
    args = own.pop("args", {})
    while isinstance(build, functools.partial) and not build.args:
        build, args = build.func, build.keywords | args
    module, name = getattr(build, "__module__", "functools"), getattr(build, "__qualname__", type(build).__name__)
    importable = inspect.isfunction(build) and module != "__main__" and _is_plain(args)
    if importable and getattr(sys.modules.get(module), name, None) is build and _can_import(module):
        return Recipe(name="custom", target=f"{module}:{name}", args=args, **own)
    import cloudpickle

    # A module that was loaded from a path cannot be imported by name in another process.
    unreachable = sys.modules.get(module) if module != "__main__" and not _can_import(module) else None
    if unreachable:
        cloudpickle.register_pickle_by_value(unreachable)
    try:
        pickled = base64.b64encode(cloudpickle.dumps(build if _is_plain(args) else functools.partial(build, **args)))
    except Exception as error:
        raise ConfigError(f"{name} cannot be sent to another process: {error}. Create that object inside it.") from None
    finally:
        if unreachable:
            cloudpickle.unregister_pickle_by_value(unreachable)
    plain = args if _is_plain(args) else {}
    return Recipe(name="custom", target=f"{module}:{name}", args=plain, pickled=pickled.decode(), **own)


def _can_import(module: str) -> bool:
    top = module.partition(".")[0]
    return any(getattr(finder, "find_spec", lambda *_: None)(top, None) for finder in sys.meta_path)


def _is_plain(args: dict[str, Any]) -> bool:
    try:
        return json.loads(json.dumps(args)) == args
    except (TypeError, ValueError):
        return False
