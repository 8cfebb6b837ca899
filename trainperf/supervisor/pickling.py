"""Describe a user's function so that another process can call it: by name where that works, else pickled."""

import base64
import copyreg
import functools
import inspect
import io
import json
import sys
from collections.abc import Callable
from typing import Any

from trainperf._utils import values
from trainperf.errors import ConfigError
from trainperf.records.trial import Recipe


def recipe_for(build: Callable[..., Any] | str, fields: dict[str, Any]) -> Recipe:
    """`fields` are the recipe's other keys, such as `args` and `trainer`."""
    objects = {key: value for key, value in fields.get("trainer", {}).items() if not _is_json(value)}
    if objects:
        named = {key: _class_names(value) for key, value in objects.items()}
        fields = fields | {"trainer": fields["trainer"] | named, "pickled_trainer": _pickled(objects, "trainer=")}
    if isinstance(build, str):
        return Recipe(name="custom", target=values.parse_value("build", build, values.target), **fields)
    if not callable(build):
        raise ConfigError(f"build must be a function that returns the module and its data, not {type(build).__name__}.")
    args = fields.pop("args", {})
    while isinstance(build, functools.partial) and not build.args:
        args = build.keywords | args
        build = build.func
    module, name = getattr(build, "__module__", "functools"), getattr(build, "__qualname__", type(build).__name__)
    importable = inspect.isfunction(build) and module != "__main__" and _is_json(args)
    if importable and getattr(sys.modules.get(module), name, None) is build and _can_import(module):
        return Recipe(name="custom", target=f"{module}:{name}", args=args, **fields)
    if not _is_json(args):
        build, args = functools.partial(build, **args), {}
    return Recipe(name="custom", target=f"{module}:{name}", args=args, pickled=_pickled(build, name), **fields)


def _pickled(content: Any, name: str) -> str:
    import cloudpickle

    by_value = []

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, obj: Any) -> Any:
            # A trial mutes every logger, and pickling W&B's or Comet's would open its run.
            if any(base.__module__.endswith("loggers.logger") for base in type(obj).__mro__):
                return copyreg.__newobj__, (type(obj),), "muted"  # type: ignore[attr-defined]
            # A module that was loaded from a path cannot be imported by name in another process.
            is_named = inspect.isclass(obj) or inspect.isfunction(obj)
            module = sys.modules.get(obj.__module__) if is_named and obj.__module__ != "__main__" else None
            if module and module not in by_value and not _can_import(module.__name__):
                cloudpickle.register_pickle_by_value(module)
                by_value.append(module)
            return super().reducer_override(obj)

    file = io.BytesIO()
    try:
        Pickler(file).dump(content)
    except Exception as error:
        raise ConfigError(
            f"{name} cannot be sent to another process: {error}. Create that object inside the function."
        ) from None
    finally:
        for module in by_value:
            cloudpickle.unregister_pickle_by_value(module)
    return base64.b64encode(file.getvalue()).decode()


def _class_names(value: Any) -> Any:
    """What a result shows in place of the objects."""
    return [type(item).__name__ for item in value] if isinstance(value, list | tuple) else type(value).__name__


def _can_import(module: str) -> bool:
    top = module.partition(".")[0]
    return any(getattr(finder, "find_spec", lambda *_: None)(top, None) for finder in sys.meta_path)


def _is_json(value: Any) -> bool:
    """Whether it survives a round trip through JSON."""
    try:
        return json.loads(json.dumps(value)) == value
    except (TypeError, ValueError):
        return False
