"""The speed settings: their defaults and parsers, and what `tune` does with each."""

import dataclasses
import os
import re
from collections.abc import Callable, Mapping, MutableSequence
from dataclasses import InitVar, dataclass
from enum import Enum, IntEnum
from pathlib import Path
from typing import Any

from trainperf._utils.files import write_atomically
from trainperf._utils.values import (
    Parser,
    boolean,
    choice,
    integer,
    normalise,
    nullable,
    option,
    parse_key,
    parsers,
)
from trainperf.errors import ConfigError, did_you_mean
from trainperf.settings_file import FILE_VERSION, TunedFile, overridden, preset_file, read_settings

# As in `2full+4ops`: 2 blocks are recomputed in full, and the next 4 recompute only their cheap operators.
CHECKPOINTING_COUNTS = re.compile(r"(\d{1,5})full\+(\d{1,5})ops")

_PRECISIONS = {"32": "fp32", "32-true": "fp32", "float32": "fp32", "16": "fp16", "16-mixed": "fp16"}
_PRECISIONS |= {"float16": "fp16", "bf16-mixed": "bf16", "bfloat16": "bf16"}


class Arithmetic(IntEnum):
    """How far a setting can change a step's numbers. When quality drops, `tune` undoes the highest first."""

    UNCHANGED = 0
    ROUNDING = 1  # the same operations, in another order
    KERNELS = 2  # other implementations of them
    DATA = 3  # other input values
    MATHS = 4  # other operations, or another precision


class Stage(Enum):
    """When `tune` tries a setting. Input settings go before the model's where the input is the bottleneck."""

    MODEL = "model"
    INPUT = "input"
    MINOR = "minor"  # after both: it seldom gains more than a few percent
    LAST = "last"  # it is slow to try, as compiling is


@dataclass(frozen=True)
class Searched:
    """`tune` tries these values. Without any, `analysis.space` computes them from the run."""

    stage: Stage
    arithmetic: Arithmetic
    values: tuple[Any, ...] = ()
    needs_repeats: bool = False  # it gains only on samples that an earlier epoch has seen


@dataclass(frozen=True)
class NotSearched:
    """`tune` leaves the setting to the user."""

    reason: str


_HARDWARE = NotSearched("it chooses the hardware")


def setting(default: Any, parse: Parser, doc: str, tuning: Searched | NotSearched) -> Any:
    """A field of Settings. The command line, its help, `tune` and its quality check are all derived from these."""
    return option(default, parse, doc, tuning=tuning)


def _true_means(name: str) -> dict[str, str]:
    return dict.fromkeys(("true", "yes", "on"), name)


def _checkpointing(value: Any) -> str:
    text = str(value).strip().lower()
    named = choice("none", "ops", "selective", "full", "auto", aliases=_true_means("full"))
    return text if CHECKPOINTING_COUNTS.fullmatch(text) else named(value)


def _devices(value: Any) -> int | str | tuple[int, ...]:
    if isinstance(value, list | tuple) and value:
        return tuple(integer(0, 1024)(index) for index in value)
    return "auto" if str(value) == "-1" else integer(1, 1024, words=("auto",))(value)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How to train, as opposed to what. `Settings()` changes nothing.

    A key that is given overrides the project's own choice, even with its default value. An absent key, or None,
    leaves it.
    """

    precision: str = setting(
        "fp32",
        choice("fp32", "tf32", "bf16", "fp16", "auto", "int8", aliases=_PRECISIONS),
        "fp32, tf32, bf16, fp16 (with loss scaling), auto, int8 (inference)",
        Searched(Stage.MODEL, Arithmetic.MATHS, ("bf16", "fp16", "tf32")),
    )
    channels_last: bool = setting(
        False,
        boolean,
        "NHWC layout for convolution weights and inputs",
        Searched(Stage.MODEL, Arithmetic.ROUNDING, (True,)),
    )
    trim_padding: bool = setting(
        False,
        boolean,
        "skip the padding: run samples in groups of like length, each cut to its own tokens",
        Searched(Stage.MODEL, Arithmetic.ROUNDING, (True,)),
    )
    cache_frozen: bool = setting(
        False,
        boolean,
        "keep the outputs of the frozen first layers for each sample, across epochs",
        Searched(Stage.MODEL, Arithmetic.ROUNDING, (True,), needs_repeats=True),
    )
    lazy_logits: bool = setting(
        False,
        boolean,
        "compute a language model's logits only where there are labels",
        Searched(Stage.MODEL, Arithmetic.ROUNDING, (True,)),
    )
    matmul: str = setting(
        "default",
        choice("default", "onednn"),
        "the library for fp32 matrix products on a CPU: default, onednn",
        Searched(Stage.MODEL, Arithmetic.ROUNDING, ("onednn",)),
    )
    convolution: str = setting(
        "default",
        choice("default", "winograd"),
        "the algorithm for fp32 convolutions with small filters on a CPU: default, winograd",
        Searched(Stage.MODEL, Arithmetic.ROUNDING, ("winograd",)),
    )
    checkpointing: str = setting(
        "none",
        _checkpointing,
        "recompute activations: none, ops (the cheap ones), selective (every other block), full, auto (to fit)",
        Searched(Stage.MINOR, Arithmetic.ROUNDING, ("none", "ops", "selective")),
    )
    batch_size: int | None = setting(
        None, integer(1), "samples in one optimizer step, over all devices", NotSearched("it changes the maths")
    )
    micro_batch_size: int | str | None = setting(
        None,
        integer(1, words=("auto",)),
        "samples in one forward pass on one device, or auto",
        Searched(Stage.MINOR, Arithmetic.MATHS),
    )
    compile: str = setting(
        "none",
        choice("none", "default", "blocks", "reduce-overhead", "max-autotune", aliases=_true_means("default")),
        "torch.compile: none, default, blocks (the repeated block, once), reduce-overhead, max-autotune",
        Searched(Stage.LAST, Arithmetic.KERNELS, ("blocks", "default", "reduce-overhead", "max-autotune")),
    )
    fused_optimizer: bool = setting(
        False, boolean, "one kernel for the optimizer step", Searched(Stage.MODEL, Arithmetic.ROUNDING, (True,))
    )
    cudnn_benchmark: bool = setting(
        False, boolean, "let cuDNN time its convolution algorithms", Searched(Stage.MODEL, Arithmetic.ROUNDING, (True,))
    )
    attention: str = setting(
        "auto",
        choice("auto", "math", "flash", "efficient", "cudnn"),
        "scaled_dot_product_attention backend: auto, math, flash, efficient, cudnn",
        Searched(Stage.MINOR, Arithmetic.KERNELS, ("flash", "efficient", "cudnn")),
    )
    allocator: str = setting(
        "default",
        choice("default", "pooled"),
        "default, pooled (keep freed memory for reuse)",
        Searched(Stage.MODEL, Arithmetic.UNCHANGED, ("pooled",)),
    )
    threads: int | None = setting(
        None, integer(1, 4096), "compute threads for each rank", Searched(Stage.MINOR, Arithmetic.UNCHANGED)
    )
    accelerator: str = setting(
        "auto", choice("auto", "cpu", "gpu", "cuda", "mps"), "auto, cpu, gpu, cuda, mps", _HARDWARE
    )
    devices: int | str | tuple[int, ...] | None = setting(
        None, _devices, "devices on each node: a count, [0,2] or auto", _HARDWARE
    )
    num_nodes: int = setting(1, integer(1, 65536), "machines that train together", _HARDWARE)
    strategy: str = setting(
        "ddp",
        choice("ddp", "fsdp", aliases={"fsdp2": "fsdp"}),
        "ddp or fsdp (FSDP2)",
        Searched(Stage.MODEL, Arithmetic.ROUNDING, ("ddp", "fsdp")),
    )
    tensor_parallel: int = setting(
        1, integer(1, 1024), "ranks in a tensor-parallel group", NotSearched("it needs a plan for the model")
    )
    loader: str = setting(
        "torch", choice("torch", "dali"), "torch or dali", Searched(Stage.INPUT, Arithmetic.DATA, ("torch", "dali"))
    )
    workers: int | None = setting(
        None,
        integer(0, 1024),
        "loader processes (torch) or threads (dali) for each rank",
        Searched(Stage.INPUT, Arithmetic.UNCHANGED),
    )
    prefetch: int | None = setting(
        None,
        integer(1, 1024),
        "batches to load ahead, per worker (torch) or in total (dali)",
        Searched(Stage.MINOR, Arithmetic.UNCHANGED, (4,)),
    )
    cache: str = setting(
        "none",
        choice("none", "ram", "disk"),
        "cache decoded samples, before their random augmentation: none, ram, disk",
        Searched(Stage.INPUT, Arithmetic.DATA, ("disk",)),
    )
    transforms: str = setting(
        "original",
        choice("original", "fused"),
        "the dataset's transforms: original (per sample), fused (per batch; also indexes tensors by batch)",
        Searched(Stage.INPUT, Arithmetic.DATA, ("fused",)),
    )
    pin_memory: bool | None = setting(
        None,
        boolean,
        "page-locked batches, copied to a GPU while it computes",
        Searched(Stage.MINOR, Arithmetic.UNCHANGED, (True,)),
    )
    persistent_workers: bool | None = setting(
        None,
        boolean,
        "keep the workers from one epoch to the next",
        Searched(Stage.MINOR, Arithmetic.UNCHANGED, (True,)),
    )
    guard: str = setting(
        "default",
        choice("default", "strict", "none", aliases=_true_means("default")),
        "compare with the original during the run: default, strict (also ends a precision once rounding matters), none",
        NotSearched("it changes no speed"),
    )
    # `dataclasses.replace` passes every field, as if all were given. This tells it which the original was given.
    _origin: InitVar[Any] = None
    _tuned: InitVar[Any] = None

    def __new__(cls, **passed: Any) -> "Settings":
        for key in passed.keys() - cls.__dataclass_fields__.keys():
            raise ConfigError(f"Unknown setting {key}.{did_you_mean(key, DEFAULTS)}")
        settings = super().__new__(cls)
        vars(settings)["_given"] = frozenset(passed) - {"_tuned"}
        return settings

    def __post_init__(self, _origin: tuple[dict[str, Any], frozenset[str]] | None, _tuned: Any) -> None:
        absent = [field for field in dataclasses.fields(self) if getattr(self, field.name) is None]
        vars(self).update({field.name: field.default for field in absent})
        normalise(self)
        current, given = self.as_dict(), vars(self)["_given"]
        if _origin:
            before, given = _origin
            given |= {key for key in current if current[key] != before[key]}
        given = frozenset(key for key in given if current[key] is not None) - {field.name for field in absent}
        vars(self).update(_given=given, _origin=(current, given), _tuned=_tuned)

    @property
    def tuned(self) -> TunedFile | None:
        return vars(self).get("_tuned")

    def given(self) -> dict[str, Any]:
        """The keys that were given, with their values. `None` is never given: it stands for the project's own."""
        return {key: value for key, value in self.as_dict().items() if key in vars(self)["_given"]}

    def with_changes(self, **changes: Any) -> "Settings":
        return Settings(**overridden(self.given() | {"_tuned": self.tuned}, changes))

    def joined(self, other: "Settings") -> "Settings":
        """With the keys that `other` gives over these."""
        return self.with_changes(**other.given(), **{"_tuned": other.tuned} if other.tuned else {})

    def without(self, *keys: str) -> "Settings":
        """A copy in which these keys are not given."""
        return Settings(**{key: value for key, value in self.given().items() if key not in keys}, _tuned=self.tuned)

    def as_dict(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def changed(self) -> dict[str, Any]:
        """The settings that are not at their defaults."""
        return {key: value for key, value in self.as_dict().items() if value != DEFAULTS[key]}

    @classmethod
    def of(cls, settings: "Settings | Mapping[str, Any] | str | os.PathLike[str] | None") -> "Settings":
        """Convert a `settings` argument: Settings, the path of a settings file, that file's content, or None."""
        if isinstance(settings, Mapping):  # LightningCLI reads a file that it is given the name of
            return cls(**load_settings(settings))
        if isinstance(settings, str | os.PathLike):
            return cls.load(settings)
        if not isinstance(settings, Settings | None):
            raise ConfigError(f"The settings must be a trainperf.Settings or a path, not {type(settings).__name__}.")
        return settings or Settings()

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Settings":
        """Read a YAML file, as written by `trainperf tune`, by `save` or by hand."""
        return cls(**load_settings(Path(path)))

    @classmethod
    def from_preset(cls, name: str) -> "Settings":
        """The settings of `preset=NAME`: baseline, fast or low_memory."""
        return cls.load(preset_file(name))

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Settings":
        """The settings among the top-level keys of a composed Hydra config. Its other keys are ignored."""
        given = {key: config[key] for key in DEFAULTS if key in config}
        given |= {key: list(value) for key, value in given.items() if isinstance(value, MutableSequence)}  # ListConfig
        return cls(**given)

    def save(self, path: str | os.PathLike[str]) -> None:
        import yaml

        write_atomically(Path(path), yaml.safe_dump({"version": FILE_VERSION, **self.given()}, sort_keys=False))


# The settings of the input pipeline.
INPUT_KEYS = ("loader", "workers", "prefetch", "cache", "transforms", "pin_memory", "persistent_workers")
DEFAULTS: dict[str, Any] = Settings().as_dict()
TUNING: dict[str, Searched | NotSearched] = {
    field.name: field.metadata["tuning"] for field in dataclasses.fields(Settings)
}
NEEDS_REPEATS = {key for key, entry in TUNING.items() if isinstance(entry, Searched) and entry.needs_repeats}
# In a file or an override, `null` leaves any setting to the project.
PARSERS: dict[str, Parser] = {key: nullable(parse) for key, parse in parsers(Settings).items()}


def parse_setting(key: str, value: Any) -> Any:
    return parse_key(key, value, PARSERS)


def load_settings(
    source: Path | Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    parse: Callable[[str, Any], Any] = parse_setting,
) -> dict[str, Any]:
    """The checked values of a settings file or its content, with overrides over them."""
    return read_settings(source, overrides or {}, parse, DEFAULTS)
