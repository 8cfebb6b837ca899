"""What passes between the supervisor and the workers: a Trial in, a Result out, as versioned JSON."""

import dataclasses
import itertools
import os
import shlex
from dataclasses import dataclass, field
from typing import Any, Self

from trainperf._utils import values
from trainperf._utils.values import option
from trainperf.errors import TrainperfError
from trainperf.records.applied import Applied
from trainperf.records.equivalence import Equivalence
from trainperf.records.notes import kind_of, stored_note
from trainperf.records.serialization import SCHEMA, Record, decode
from trainperf.records.shapes import Shapes
from trainperf.settings import DEFAULTS, Settings

# The files in a trial's folder.
RESULT_FILE = "result.json"
OUTCOME_FILE = "outcome.json"
EVENTS_FILE = "events.jsonl"
LOG_FILE = "log.txt"
STACKS_FILE = "stacks.txt"
RESUME_FILE = "resume.ckpt"
TRACE_FILE = "trace.json.gz"
WHOLE_RUN_FILE = "whole_run.json"

_SANDBOXES = ("auto", "overlay", "landlock", "python", "off")
_sandbox = values.choice(*_SANDBOXES, aliases={"false": "off"})  # YAML reads a bare `off` as false


@dataclass(frozen=True, kw_only=True)
class Options:
    """The config keys that are not speed settings."""

    seed: int = option(0, values.integer(0, 2**32 - 1), "seeds the weights, the data order and the augmentation")
    max_steps: int | None = option(None, values.integer(1), "optimizer steps to train for")
    max_epochs: int | None = option(None, values.integer(1), "epochs to train for")
    experiment: str = option("trainperf", values.text, "the MLflow experiment")
    tracking_uri: str | None = option(None, values.text, "default: MLFLOW_TRACKING_URI, else SQLite in ./mlflow.db")
    timeout: float | None = option(None, values.duration, "seconds before a trial is ended")
    memory_budget: int | None = option(None, values.byte_size, "limit on memory/peak_mb, such as 16GB")
    resume: bool = option(False, values.boolean, "skip finished trials and continue unfinished ones")
    save: str = option(
        "weights", values.choice("none", "weights", "full", "sharded"), "final checkpoint: none, weights, full, sharded"
    )
    check: bool = option(True, values.boolean, "after each trial of run, check that the training is the same")
    sandbox: str = option("auto", _sandbox, "what keeps trials from changing your files: " + ", ".join(_SANDBOXES))
    checkpoint: str | None = option(None, values.text, "a checkpoint to start from")
    budget: float | None = option(None, values.duration, "seconds for bench, diagnose and tune")
    objective: str = option("speed", values.choice("speed", "memory"), "what tune improves: speed or memory")
    tolerance: float = option(0.01, values.fraction, "the share of the quality that tune may lose, such as 1%")
    mode: str = option("train", values.choice("train", "inference"), "what bench times: train or inference")

    def __post_init__(self) -> None:
        values.normalise(self)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What to train: a function, reached by its import path or file, and its arguments."""

    name: str
    target: str
    args: dict[str, Any] = field(default_factory=dict)
    metric: str | None = None
    goal: str | None = None
    blocks: list[str] | None = None
    trainer: dict[str, Any] = field(default_factory=dict)
    # A function from a script or notebook has no import path, so it travels pickled, in base 64.
    pickled: str | None = None
    # Instead of a function: a command's argv. Its first training is the workload.
    command: list[str] | None = None
    # The callbacks, loggers and other objects among the arguments of `trainer`, pickled like the function.
    pickled_trainer: str | None = None
    # The config had a `_target_` of the user's. As under Hydra, `data` and other arguments are then made into objects.
    instantiates: bool = False
    # The default data, where nothing chose any for a recipe of the user's, whose function may well make its own.
    fallback_data: dict[str, Any] | None = None

    @classmethod
    def for_command(cls, words: list[str], **fields: Any) -> "Recipe":
        return cls(name="command", target=shlex.join(words), command=words, **fields)


def program_of(command: list[str]) -> str:
    """The script, module or console script that a command runs."""
    for before, word in itertools.pairwise(["", *command]):
        if word.endswith(".py") or (before == "-m" and not word.startswith("-") and "=" not in word):
            return word
        if before and not word.startswith("-") and "=" in word:  # the program's own arguments have begun
            break
    return command[0]


@dataclass(frozen=True, kw_only=True)
class Trial:
    recipe: Recipe
    settings: Settings = field(default_factory=Settings)
    options: Options = field(default_factory=Options)
    task: str = "train"
    # Limits for a task that adapts to a time budget: its seconds, and the batches in each validation.
    seconds: float | None = None
    validation_batches: int | None = None
    # For timing a setting that gains only from the second epoch on: the loader gives the same few batches in turn.
    repeats_samples: bool = False
    skips_sanity_check: bool = False
    steps_only: bool = False  # a survey then neither validates nor cuts an epoch short

    def to_json(self) -> dict[str, Any]:
        return {"schema": SCHEMA, **dataclasses.asdict(self), "settings": self.settings.given()}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Trial":
        options = dict(content["options"])
        # JSON loses the type that tells a count of bytes from a number without a unit.
        options["memory_budget"] = options["memory_budget"] and values.Bytes(options["memory_budget"])
        return decode(cls, content | {"options": options})

    def config(self) -> dict[str, Any]:
        """The keys that shape the result, flat and named as in an override.

        A setting that was not given has its default. For a command it is None, since the script makes that choice.
        """
        recipe, args = self.recipe, dict(self.recipe.args)
        flat: dict[str, Any] = {"recipe": recipe.name}
        settings = self.settings.as_dict()
        if recipe.command:
            flat["command"] = shlex.join(recipe.command)
            settings = dict.fromkeys(settings) | self.settings.given()
        elif recipe.name == "custom":
            flat |= {"recipe.target": recipe.target} | _flatten("recipe.args", args)
        else:
            data = dict(args.pop("data", None) or {})
            for group in ("optimizer", "scheduler"):
                if isinstance(keys := args.get(group), dict) and "_target_" in keys:
                    flat[group] = args.pop(group)["_target_"].rpartition(".")[2]
                    flat |= _flatten(group, {key: value for key, value in keys.items() if not key.startswith("_")})
                elif keys is None:
                    args.pop(group, None)
            name = data.pop("name", None) or data.pop("_target_", None)
            flat |= _flatten("recipe", args) | {"data": name} | _flatten("data", data)
        flat |= _flatten("recipe.trainer", recipe.trainer)
        named = {"recipe.metric": recipe.metric, "recipe.blocks": recipe.blocks, "checkpoint": self.options.checkpoint}
        flat |= {key: value for key, value in named.items() if value}
        flat |= {key: getattr(self.options, key) for key in ("seed", "max_steps", "max_epochs", "memory_budget")}
        return flat | settings

    def with_settings(self, **changes: Any) -> "Trial":
        return dataclasses.replace(self, settings=self.settings.with_changes(**changes))

    def with_options(self, **changes: Any) -> "Trial":
        return dataclasses.replace(self, options=dataclasses.replace(self.options, **changes))


def _flatten(prefix: str, content: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in content.items():
        flat |= _flatten(f"{prefix}.{key}", value) if isinstance(value, dict) else {f"{prefix}.{key}": value}
    return flat


@dataclass(kw_only=True)
class Result(Record):
    """How one trial ended. `status` is ok, oom, diverged, unsupported, timeout, crashed or interrupted."""

    status: str
    reason: str | None = None
    run_id: str | None = None
    label: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    # The keys in `settings` that were given. None in a result from before that was recorded.
    given: list[str] | None = None
    applied: dict[str, Any] = field(default_factory=dict)
    no_effect: dict[str, str] = field(default_factory=dict)
    # The settings that the guard ended during the run, each with the reason. They are in `no_effect` too.
    switched_off: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    # The key in `metrics` that stands for quality, and whether its goal is `max` or `min`.
    metric: str | None = None
    goal: str | None = None
    # Samples seen, seconds of training and quality, at each validation.
    curve: list[list[float]] = field(default_factory=list)
    config: dict[str, Any] = field(default_factory=dict)
    hardware: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    traceback: str | None = None
    folder: str | None = None
    checkpoint: str | None = None
    # A digest of what the seed decides. It is equal for two seeds if the project overrides them with its own.
    seed_digest: str | None = None
    # None if no step finished, and in older results.
    shapes: Shapes | None = None
    equivalence: Equivalence | None = None
    # Digests by name, under `code`, `data` and `hidden` (the config's hidden values). Empty in older results.
    inputs: dict[str, dict[str, str]] = field(default_factory=dict)
    # The module logs its accuracy in percent, so `val/accuracy` is a hundredth of what it logged.
    logs_percent: bool = False

    def changed_inputs(self, other: "Result", kind: str) -> list[str]:
        """The inputs of that kind that both results recorded, and whose digests differ."""
        here, there = self.inputs.get(kind, {}), other.inputs.get(kind, {})
        return [name for name in here if there.get(name, here[name]) != here[name]]

    @property
    def ran(self) -> Applied:
        """`applied`, typed."""
        return Applied.from_stored(self.applied)

    @property
    def asked(self) -> dict[str, str]:
        """The settings that were given, as they are typed in an override."""
        typed = {key: values.format_value(self.config[key]) for key in DEFAULTS if key in self.config}
        if self.given is not None:
            return {key: value for key, value in typed.items() if key in self.given}
        return {key: value for key, value in typed.items() if value not in ("null", values.format_value(DEFAULTS[key]))}

    @property
    def quality(self) -> float | None:
        return self.metrics.get(self.metric or "")

    def to_json(self) -> dict[str, Any]:
        notes = {"notes": list(map(str, self.notes)), "note_kinds": [kind_of(note).value for note in self.notes]}
        return {"schema": SCHEMA, **super().to_json(), **notes}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        if content["schema"] > SCHEMA:
            raise TrainperfError(f"A stored result has schema {content['schema']}. Upgrade trainperf to read it.")
        kinds = itertools.chain(content.get("note_kinds", []), itertools.repeat(None))
        return decode(cls, content | {"notes": list(map(stored_note, content.get("notes", []), kinds))})


def differing_keys(configs: list[dict[str, Any]]) -> list[str]:
    """The keys whose values differ. A key such as `recipe.lr` counts only if it differs within one recipe."""
    keys = list(dict.fromkeys(key for config in configs for key in config))

    def varies(key: str, among: list[dict[str, Any]]) -> bool:
        return len({values.format_value(config.get(key)) for config in among}) > 1

    def matters(key: str) -> bool:
        group = key.partition(".")[0]
        if group == key:
            return varies(key, configs)
        return any(
            varies(key, [c for c in configs if c.get(group) == name]) for name in {c.get(group) for c in configs}
        )

    return [key for key in keys if matters(key)]


def labels(configs: list[dict[str, Any]]) -> list[str]:
    """A name for each config: the overrides that differ among them, or else those that differ from the defaults."""
    if keys := differing_keys(configs):
        return [overrides({key: config[key] for key in keys if key in config}) for config in configs]
    config = configs[0]
    if command := config.get("command"):
        name = os.path.basename(program_of(shlex.split(command)))
        changed = {key: config[key] for key in DEFAULTS if config.get(key) is not None}
    else:
        name = config["recipe"]
        changed = {key: value for key, value in config.items() if DEFAULTS.get(key, value) != value}
    return [f"{name} {overrides(changed) or 'baseline'}"] * len(configs)


def trial_labels(trials: list[Trial]) -> list[str]:
    """As `labels`, but a setting that is given at its default value differs from one that is not given."""
    given = [trial.settings.given() for trial in trials]
    restated = {key for settings in given for key, value in settings.items() if value == DEFAULTS[key]}
    absent = [dict.fromkeys(restated - settings.keys()) for settings in given]
    return labels([trial.config() | keys for trial, keys in zip(trials, absent, strict=True)])


def overrides(config: dict[str, Any]) -> str:
    """A config as it is typed on the command line."""
    return " ".join(f"{key}={values.format_value(value)}" for key, value in config.items())
