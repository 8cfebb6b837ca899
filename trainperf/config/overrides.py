"""Parse overrides with Hydra's grammar, and make the checks that need no composed config."""

import itertools
import math
import re
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, IntervalSweep, Override, Quote, QuotedString, RangeSweep
from hydra.errors import HydraException

from trainperf._utils import config_limits
from trainperf._utils.values import parse_key
from trainperf.config import schema
from trainperf.errors import ConfigError, did_you_mean

MAX_TRIALS = 10_000
_TEXT_KEYS = ("experiment", "tracking_uri", "checkpoint", "data.root", "recipe.target", "recipe.metric")
_INTERPOLATION = re.compile(r"\$\{.*\}")
_SWEEP_FUNCTION = re.compile(r"(choice|range|glob|interval|sort|shuffle|tag)\(")


def parse(parser: OverridesParser, argument: str) -> Override:
    key, equals, value = argument.partition("=")
    try:
        config_limits.check_brackets("[" * key.count(".") + value)  # each dot in the key is a level too
        config_limits.check_values([value])
    except ConfigError as error:
        raise ConfigError(f"The override for {key[:80]} is {error}") from None
    if not key or (not equals and not key.startswith("~")):
        advice = did_you_mean(key, schema.TOP_LEVEL)
        if key.endswith((".yaml", ".yml")):
            advice = f" A file goes after --config-name: -cn {key}"
        elif key.endswith(".py") or key.startswith("python"):
            advice = " Your own command goes after --, as in: -- python train.py"
        raise ConfigError(f"{argument} is not an override: write KEY=VALUE.{advice}")
    quoted = f"{key}={QuotedString(value, Quote.single).with_quotes()}"
    # Hydra's grammar would turn 007 into 7, and refuses ~, brackets and non-Latin letters in an unquoted path.
    is_plain = value != "null" and not re.search(r"""^['"]|,|\$\{""", value) and not _SWEEP_FUNCTION.match(value)
    if equals and key.lstrip("+") in _TEXT_KEYS and is_plain:
        attempts = [quoted]
    elif re.search(r"""[,(\[{'"]""", _INTERPOLATION.sub("", value)):
        attempts = [argument]  # a mistyped sweep, list or quoted value must not pass for plain text
    else:
        attempts = [argument, quoted]
    for attempt in attempts:
        try:
            return parser.parse_overrides([attempt])[0]
        except HydraException as error:
            problem = next(line for line in str(error).splitlines() if not line.startswith("Error parsing"))
    raise ConfigError(
        f"Cannot read the override for {key}: {problem[:200]}. Put odd values in quotes: \"{key}='...'\"."
    )


def sweeper_param(argument: str) -> str | None:
    """The override that `+hydra.sweeper.params.KEY=VALUES` stands for. Hydra cannot add to null `params`."""
    match = re.fullmatch(r"""\+*hydra\.sweeper\.params\.([^=]+)=(['"]?)(.*)\2""", argument)
    return f"{match[1]}={match[3]}" if match else None


def count(override: Override) -> float:
    """How many values it has, found without listing them."""
    sweep = override.value()
    if isinstance(sweep, IntervalSweep):
        return math.inf
    if isinstance(sweep, RangeSweep):
        start, stop, step = (float(bound) for bound in (sweep.start, sweep.stop, sweep.step))  # type: ignore[arg-type]
        steps = (stop - start) / step if step else 0
        return math.ceil(max(0, steps)) if math.isfinite(steps) else math.inf
    return len(list(override.sweep_iterator())) if override.is_sweep_override() else 1


def values_of(override: Override) -> list[Any]:
    """Its values. An interval gives its ends, and a range that is too long to list gives its start."""
    sweep = override.value()
    if isinstance(sweep, IntervalSweep):
        return [sweep.start, sweep.end]
    if isinstance(sweep, RangeSweep) and count(override) > MAX_TRIALS:
        return [sweep.start]
    listed = override.sweep_iterator() if override.is_sweep_override() else [sweep]
    return [getattr(value, "text", value) for value in listed]


def first_of(override: Override) -> str:
    """The override for the first trial of its sweep."""
    if not override.is_sweep_override():
        return override.input_line or ""
    texts = values_of(override) if count(override) > MAX_TRIALS else override.sweep_string_iterator()
    return f"{override.get_key_element()}={next(iter(texts))}"


def varied(overrides: list[str], fixed_keys: set[str]) -> dict[str, str]:
    """The overrides of one trial that tell it from the others, as the user would type them."""
    pairs = (text.partition("=")[::2] for text in overrides)
    return {
        key.lstrip("+"): value.lower() if value in ("True", "False") else value.strip("'\"")
        for key, value in pairs
        if key not in fixed_keys
    }


def check_sweep(override: Override) -> None:
    key = override.key_or_group
    if override.is_sweep_override() and override.is_hydra_override():
        raise ConfigError(f"{key} cannot be swept. If the commas are part of its value, quote it: \"{key}='...'\".")
    if not count(override):
        is_glob = isinstance(override.value(), Glob)
        reason = "a glob matches the options of a group, such as preset" if is_glob else "the range is empty"
        raise ConfigError(f"{override.input_line} has no values: {reason}.")


def grid(overrides: list[Override]) -> list[list[str]]:
    """The overrides of each trial: every combination, in the order of Hydra's basic sweeper."""
    for override in overrides:
        if override.is_interval_sweep():
            raise ConfigError(
                f"{override.key_or_group} must sweep over a list or a range of values. "
                "An interval needs a sweeper plugin, such as hydra/sweeper=optuna."
            )
    if math.prod(map(count, overrides)) > MAX_TRIALS:
        raise ConfigError(f"The sweep has more than {MAX_TRIALS:,} trials, which is the limit. Split it.")
    axes = [
        [f"{o.get_key_element()}={text}" for text in o.sweep_string_iterator()]
        if o.is_sweep_override()
        else [first_of(o)]
        for o in overrides
    ]
    return list(map(list, itertools.product(*axes)))


def check_options(override: Override, options: list[str], advice: str = "") -> None:
    key = override.key_or_group
    chosen = itertools.chain.from_iterable(v if isinstance(v, list) else [v] for v in values_of(override))
    for value in () if override.is_delete() else chosen:
        if not isinstance(value, dict) and str(value).removesuffix(".yaml") not in options:
            advice = _missing_plugin(key, str(value)) or did_you_mean(value, options) + advice
            raise ConfigError(f"{key}={value} is not valid: use one of {', '.join(options)}.{advice}")


def _missing_plugin(key: str, value: str) -> str:
    extra = value.partition("_")[0]
    is_extra = (key, extra) in (("hydra/sweeper", "optuna"), ("hydra/launcher", "submitit"))
    return f' {value} needs the {extra} extra: pip install ".[{extra}]" in the checkout.' if is_extra else ""


def check_values(override: Override) -> None:
    """Checks top-level keys only. The others depend on the recipe, and are checked once the config is composed."""
    key = override.key_or_group
    for value in values_of(override) if key in schema.TOP_LEVEL and not override.is_delete() else ():
        if "${" not in str(value):
            parse_key(key, value, schema.TOP_LEVEL)
