"""What a worker measures for `diagnose`. The supervisor draws the conclusions."""

from dataclasses import dataclass, field
from typing import Any

from trainperf.records.serialization import Record

# In the list of modules' costs, the name for work that belongs to no module.
OUTSIDE_THE_MODEL = "(optimizer and gradient accumulation)"


@dataclass(kw_only=True)
class OperatorCost:
    """An operator or a module in the profiled step. It is `bound` by compute, bandwidth or overhead."""

    name: str
    ms: float
    calls: int
    bound: str
    gflops: float
    mb: float


@dataclass(kw_only=True)
class LayoutCopy:
    """The copies that a module makes in one step to change a tensor's layout."""

    module: str
    line: str | None
    ms: float
    mb: float


@dataclass(kw_only=True)
class LayerLayout:
    """The layouts that a layer takes and returns. `lost` marks the one that drops channels-last."""

    module: str
    type: str
    takes: str
    returns: str
    lost: bool
    convolution: bool
    bytes: int


@dataclass(kw_only=True)
class InputStep:
    """An operation of the dataset: its time for one sample as it is written, and whether it can be fused."""

    name: str
    ms: float
    fused: bool


@dataclass(kw_only=True)
class InputPipeline:
    """What the user's training dataset does to load a sample."""

    steps: list[InputStep] = field(default_factory=list)
    why_not_fused: str | None = None
    suits_dali: bool = False
    in_memory: bool = False
    why_not_cached: str | None = None
    caches_if_fused: bool = True  # fused transforms leave a cache only the decoding of files
    fill_seconds: float = 0.0  # to read every sample once, as filling a cache does


@dataclass(kw_only=True)
class Evidence(Record):
    """Times are milliseconds for one optimizer step, and growth is bytes a step."""

    # From timing the run as it is.
    phases: dict[str, float] = field(default_factory=dict)
    samples_per_step: float = 0.0
    replayed_ms: float = 0.0  # without loading
    loader_ms: float = 0.0  # the loader alone
    loader_cpu: float = 0.0  # the share of that time in which a loading process uses the CPU
    own_data_module: bool = False  # the data comes from one of trainperf's DataModules
    decodes_files: bool = False  # and that DataModule decodes image files
    left_out: dict[str, str] = field(default_factory=dict)  # settings that its loop cannot take, with the reasons
    has_dali: bool = False
    has_convolutions: bool = True
    has_batch_norm: bool = False  # in training mode
    pipeline: InputPipeline | None = None  # None where it was not measured
    page_faults: float = 0.0
    graph_breaks: list[str] = field(default_factory=list)
    growth: float = 0.0  # in replayed steps
    allocated_mb: float | None = None

    # From profiling one uncompiled micro-batch.
    profiled_samples: int = 0
    flops_per_sample: float = 0.0
    operators: list[OperatorCost] = field(default_factory=list)
    modules: list[OperatorCost] = field(default_factory=list)
    copies: list[LayoutCopy] = field(default_factory=list)
    operator_ms: float = 0.0
    kernel_ms: float | None = None  # the part of it that is not dispatch overhead; None without a profile
    backends: list[str] = field(default_factory=list)
    syncs: dict[str, int] = field(default_factory=dict)  # the lines that read a value back, and how often
    progress_bar_lines: list[str] = field(default_factory=list)  # they log a tensor to it in every step
    misaligned: list[dict[str, Any]] = field(default_factory=list)
    layouts: list[LayerLayout] = field(default_factory=list)
    layouts_if_channels_last: list[LayerLayout] = field(default_factory=list)
    channels_last_breaks: str | None = None

    # Of the device.
    peak_flops: float = 0.0
    bandwidth: float = 0.0
    best_precision: str = "fp32"

    @property
    def loader_waits(self) -> bool:
        """Whether loading waits on a disk or a network, more than it computes."""
        return self.loader_cpu < 0.5

    @property
    def fuses(self) -> bool:
        return self.pipeline is not None and self.pipeline.why_not_fused is None

    @property
    def suits_dali(self) -> bool:
        return self.decodes_files or (self.pipeline is not None and self.pipeline.suits_dali)

    @property
    def in_memory(self) -> bool:
        return self.pipeline is not None and self.pipeline.in_memory

    @property
    def why_not_cached(self) -> str | None:
        return self.pipeline.why_not_cached if self.pipeline else None

    @property
    def fill_seconds(self) -> float:
        return self.pipeline.fill_seconds if self.pipeline else 0.0

    def passes(self, ranks: int) -> float:
        """The number of profiled micro-batches that make one rank's step."""
        return self.samples_per_step / max(1, self.profiled_samples) / ranks
