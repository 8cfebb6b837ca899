"""Every speed option, its default and its spellings."""

import dataclasses
import os
import warnings
from collections.abc import Mapping
from dataclasses import InitVar, dataclass
from pathlib import Path
from typing import Any

import yaml

from trainperf import machine
from trainperf.errors import ConfigError
from trainperf.files import write_atomically
from trainperf.values import Parser, choice, flag, normalise, nullable, option, parse_key, parsers, whole
from trainperf.yamlfile import read_yaml

FILE_VERSION = 1

_PRECISIONS = {"32": "fp32", "32-true": "fp32", "float32": "fp32", "16": "fp16", "16-mixed": "fp16"}
_PRECISIONS |= {"float16": "fp16", "bf16-mixed": "bf16", "bfloat16": "bf16"}


def _when_on(name: str) -> dict[str, str]:
    return dict.fromkeys(("true", "yes", "on"), name)


def _devices(value: Any) -> int | str | tuple[int, ...]:
    if isinstance(value, list | tuple) and value:
        return tuple(whole(0, 1024)(index) for index in value)
    return "auto" if str(value) == "-1" else whole(1, 1024, words=("auto",))(value)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How to train, as opposed to what. `Settings()` changes nothing.

    A key that is given overrides the project's own choice, even with its default value. An absent key, or None,
    leaves it.
    """

    precision: str = option(
        "fp32",
        choice("fp32", "tf32", "bf16", "fp16", "auto", "int8", aliases=_PRECISIONS),
        "fp32, tf32, bf16, fp16 (with loss scaling), auto, int8 (inference)",
    )
    channels_last: bool = option(False, flag, "NHWC layout for convolution weights and inputs")
    checkpointing: str = option(
        "none",
        choice("none", "selective", "full", aliases=_when_on("full")),
        "recompute activations: none, selective (every other block), full",
    )
    batch_size: int | None = option(None, whole(1), "samples in one optimizer step, over all devices")
    micro_batch_size: int | str | None = option(
        None, whole(1, words=("auto",)), "samples in one forward pass on one device, or auto"
    )
    compile: str = option(
        "none",
        choice("none", "default", "reduce-overhead", "max-autotune", aliases=_when_on("default")),
        "torch.compile: none, default, reduce-overhead, max-autotune",
    )
    fused_optimizer: bool = option(False, flag, "one kernel for the optimizer step")
    cudnn_benchmark: bool = option(False, flag, "let cuDNN time its convolution algorithms")
    attention: str = option(
        "auto", choice("auto", "math", "flash", "efficient", "cudnn"), "kernel: auto, math, flash, efficient, cudnn"
    )
    allocator: str = option("default", choice("default", "pooled"), "default, pooled (keep freed memory for reuse)")
    threads: int | None = option(None, whole(1, 4096), "compute threads for each rank")
    accelerator: str = option("auto", choice("auto", "cpu", "gpu", "cuda", "mps"), "auto, cpu, gpu, cuda, mps")
    devices: int | str | tuple[int, ...] | None = option(None, _devices, "devices on each node: a count, [0,2] or auto")
    num_nodes: int = option(1, whole(1, 65536), "machines that train together")
    strategy: str = option("ddp", choice("ddp", "fsdp", aliases={"fsdp2": "fsdp"}), "ddp or fsdp (FSDP2)")
    tensor_parallel: int = option(1, whole(1, 1024), "ranks in a tensor-parallel group")
    loader: str = option("torch", choice("torch", "dali"), "torch or dali")
    workers: int | None = option(None, whole(0, 1024), "loader processes (torch) or threads (dali) for each rank")
    prefetch: int | None = option(None, whole(1, 1024), "batches ahead, for each worker (torch) or in all (dali)")
    cache: str = option("none", choice("none", "ram", "disk"), "keep decoded images: none, ram, disk")
    # `dataclasses.replace` passes every field. It passes this too, which tells what the original was given.
    _origin: InitVar[Any] = None

    def __new__(cls, **passed: Any) -> "Settings":
        settings = super().__new__(cls)
        vars(settings)["_given"] = frozenset(passed)
        return settings

    def __post_init__(self, _origin: tuple[dict[str, Any], frozenset[str]] | None) -> None:
        absent = [field for field in dataclasses.fields(self) if getattr(self, field.name) is None]
        vars(self).update({field.name: field.default for field in absent})
        normalise(self)
        current, given = self.as_dict(), vars(self)["_given"]
        if _origin:
            before, given = _origin
            given |= {key for key in current if current[key] != before[key]}
        given = frozenset(key for key in given if current[key] is not None) - {field.name for field in absent}
        vars(self).update(_given=given, _origin=(current, given))

    def given(self) -> dict[str, Any]:
        """The keys that were given, with their values. `None` is never given: it stands for the project's own."""
        return {key: value for key, value in self.as_dict().items() if key in vars(self)["_given"]}

    def with_changes(self, **changes: Any) -> "Settings":
        return Settings(**self.given() | changes)

    def without(self, *keys: str) -> "Settings":
        """With these keys left to the project."""
        return Settings(**{key: value for key, value in self.given().items() if key not in keys})

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def changed(self) -> dict[str, Any]:
        """The settings that are not at their defaults."""
        return {key: value for key, value in self.as_dict().items() if value != DEFAULTS[key]}

    @classmethod
    def of(cls, settings: "Settings | str | os.PathLike[str] | None") -> "Settings":
        """What the functions that take settings accept: Settings, the path of a file, or nothing."""
        if isinstance(settings, str | os.PathLike):
            return cls.load(settings)
        if not isinstance(settings, Settings | None):
            raise ConfigError(f"The settings must be a trainperf.Settings or a path, not {type(settings).__name__}.")
        return settings or Settings()

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Settings":
        """Read a YAML file, as written by `trainperf tune`, by `save` or by hand."""
        content, lines = read_yaml(Path(path))
        values = {}
        for key, value in without_header(content, Path(path)).items():
            try:
                values[key] = parse_key(key, value, PARSERS)
            except ConfigError as error:
                raise ConfigError(f"{path}, line {lines.get(key, 1)}: {error}") from None
        return cls(**values)

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(Path(path), yaml.safe_dump({"version": FILE_VERSION, **self.given()}, sort_keys=False))


DEFAULTS: dict[str, Any] = Settings().as_dict()
# In a file or an override, `null` leaves any setting to the project.
PARSERS: dict[str, Parser] = {key: nullable(parse) for key, parse in parsers(Settings).items()}


def without_header(content: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Check a settings file's version and the hardware that it was tuned for, and return its other keys."""
    rest = dict(content)
    version = rest.pop("version", FILE_VERSION)
    if str(version) != str(FILE_VERSION):
        raise ConfigError(f"{path} has version {version}, and this trainperf reads {FILE_VERSION}. Upgrade trainperf.")
    if (tuned_for := rest.pop("tuned_for", None)) and tuned_for != (here := machine.hardware()):
        warnings.warn(f"{path} was tuned for {tuned_for}, and this is {here}. Tune again here.", stacklevel=3)
    return rest
