"""Resolve `${...}` with OmegaConf, which has no limits of its own."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from omegaconf.grammar_visitor import GrammarVisitor

from trainperf._utils import config_limits as limits
from trainperf._utils.patch import wrap
from trainperf.errors import ConfigError, error_at


@contextlib.contextmanager
def omegaconf_limits() -> Iterator[None]:
    """Hold all that OmegaConf resolves or loads in this block to the limits of one config.

    Keys can be computed and resolvers can make new interpolations, so the work is counted as it is done.
    """
    count = depth = characters = 0
    with contextlib.ExitStack() as undo:

        @wrap(undo, GrammarVisitor, "visitInterpolation")
        def _(original: Callable[..., Any], self: Any, context: Any) -> Any:
            nonlocal count, depth, characters
            count += 1
            if count > limits.MAX_INTERPOLATIONS:
                raise ConfigError(f"over the limit of {limits.MAX_INTERPOLATIONS:,} interpolations in a config.")
            if depth >= limits.MAX_DEPTH:
                raise ConfigError(f"over the limit of {limits.MAX_DEPTH} interpolations that lead to one another.")
            depth += 1
            try:
                result = original(self, context)
            finally:
                depth -= 1
            characters += len(context.getText()) + len(str(result))
            if characters > limits.MAX_INTERPOLATED_CHARACTERS:
                raise ConfigError(limits.TOO_MUCH_INTERPOLATED)
            return result

        @wrap(undo, yaml, "load")  # reached by `${oc.create:...}`, and by Hydra for files on `hydra.searchpath`
        def _(original: Callable[..., Any], stream: Any, *args: Any, **kwargs: Any) -> Any:
            text = stream if isinstance(stream, str) else stream.read(limits.MAX_BYTES + 1)
            name = getattr(stream, "name", "The YAML text")
            if len(text) > limits.MAX_BYTES:
                raise ConfigError(f"{name} is over the limit of {limits.MAX_BYTES:,} bytes for a config.")
            limits.check_yaml(text, name)
            limits.check_values([content := original(text, *args, **kwargs)])
            return content

        yield


def resolve(config: Any, keys: list[str], places: Mapping[str, str], allow_missing: bool = False) -> dict[str, Any]:
    """The plain values of these keys of a DictConfig or a dict. `places` has the file and line for an error."""
    resolved, key = {}, next(iter(keys), "")
    try:
        config = OmegaConf.create(config) if isinstance(config, dict) else config
        with omegaconf_limits():
            for key in keys:
                value = config[key]
                if OmegaConf.is_config(value):
                    value = OmegaConf.to_container(
                        value, resolve=True, throw_on_missing=not allow_missing, enum_to_str=True
                    )
                limits.check_values([value])
                resolved[key] = value
    except (OmegaConfBaseException, ConfigError, RecursionError) as error:
        key = str(getattr(error, "full_key", None) or key).partition("[")[0]  # an item of a list has no place
        if isinstance(error, MissingMandatoryValue):
            raise error_at(places, key, needs_value(key)) from None
        raise error_at(places, key, f"Cannot resolve {key}: {cause_of(error)}") from None
    return resolved


def needs_value(key: str) -> str:
    return f"{key} is ???, so it needs a value: {key}=..."


def cause_of(error: BaseException) -> str:
    """An error of OmegaConf's, in one line."""
    line = str(error).partition("\n")[0]
    if "maximum recursion depth" in line:
        return limits.TOO_DEEP
    return re.sub(r"^\w+ raised while resolving interpolation: ", "", line)[:300]
