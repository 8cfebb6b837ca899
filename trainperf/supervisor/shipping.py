"""Describe a user's function so that another process can call it: by name where that works, else pickled."""

import base64
import functools
import inspect
import json
import sys
from collections.abc import Callable
from typing import Any

from trainperf import values
from trainperf.errors import ConfigError
from trainperf.trial import Recipe


def recipe_for(build: Callable[..., Any] | str, fields: dict[str, Any]) -> Recipe:
    if isinstance(build, str):
        return Recipe(name="custom", target=values.parsed("build", build, values.target), **fields)
    if not callable(build):
        raise ConfigError(
            f"build must be a function that returns the module and its data, and not {type(build).__name__}."
        )
    args = fields.pop("args", {})
    while isinstance(build, functools.partial) and not build.args:
        args = build.keywords | args
        build = build.func
    module, name = getattr(build, "__module__", "functools"), getattr(build, "__qualname__", type(build).__name__)
    importable = inspect.isfunction(build) and module != "__main__" and _is_plain(args)
    if importable and getattr(sys.modules.get(module), name, None) is build and _can_import(module):
        return Recipe(name="custom", target=f"{module}:{name}", args=args, **fields)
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
    return Recipe(name="custom", target=f"{module}:{name}", args=plain, pickled=pickled.decode(), **fields)


def _can_import(module: str) -> bool:
    top = module.partition(".")[0]
    return any(getattr(finder, "find_spec", lambda *_: None)(top, None) for finder in sys.meta_path)


def _is_plain(args: dict[str, Any]) -> bool:
    try:
        return json.loads(json.dumps(args)) == args
    except (TypeError, ValueError):
        return False
