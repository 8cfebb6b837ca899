"""What a worker measures for `diagnose`. The supervisor draws the conclusions."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from trainperf.errors import TrainperfError

# The name, among the costs of modules, for the work of none.
OUTSIDE_THE_MODEL = "(optimizer and gradient accumulation)"


@dataclass(kw_only=True)
class Cost:
    """An operator or a module in the profiled step. It is `bound` by compute, bandwidth or overhead."""

    name: str
    ms: float
    calls: int
    bound: str
    gflops: float
    mb: float


@dataclass(kw_only=True)
class Copy:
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

    def to_json(self) -> dict[str, Any]:
        row = dataclasses.asdict(self)
        return {"in": row.pop("takes"), "out": row.pop("returns"), **row}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "LayerLayout":
        row = dict(content)
        return cls(takes=row.pop("in"), returns=row.pop("out"), **row)


@dataclass(kw_only=True)
class InputStep:
    """An operation of the data set: its time for one sample as it is written, and whether it can be fused."""

    name: str
    ms: float
    fused: bool


@dataclass(kw_only=True)
class InputPipeline:
    """The work of a user's training data set."""

    steps: list[InputStep] = field(default_factory=list)
    why_not_fused: str | None = None
    suits_dali: bool = False
    in_memory: bool = False
    fill_seconds: float = 0.0  # to read every sample once, as filling a cache does


@dataclass(kw_only=True)
class Evidence:
    """Times are milliseconds for one optimizer step, and growth is bytes a step."""

    # From timing the run as it is.
    phases: dict[str, float] = field(default_factory=dict)
    steps: int = 0
    samples_per_step: float = 0.0
    replayed_ms: float = 0.0  # on one batch, again and again
    unsynced_ms: float | None = None  # the same with gradient sync off, on several ranks
    loader_ms: float = 0.0  # the loader alone
    loader_cpu: float = 0.0  # the share of that in which a loading process computes
    own_data_module: bool = False  # trainperf's
    decodes_files: bool = False  # in trainperf's data module
    padding_share: float | None = None  # of the tokens, that `trim_padding` would cut; None without a mask
    has_convolutions: bool = True
    pipeline: InputPipeline | None = None  # None where it was not measured
    page_faults: float = 0.0
    recompiles: int = 0
    graph_breaks: list[str] = field(default_factory=list)
    host_growth: float = 0.0
    tensor_growth: float = 0.0
    growing: list[str] = field(default_factory=list)  # lists and dicts on the module that get longer in each step
    allocated_mb: float | None = None

    # From profiling one uncompiled micro-batch.
    profiled_samples: int = 0
    flops_per_sample: float = 0.0
    operators: list[Cost] = field(default_factory=list)
    modules: list[Cost] = field(default_factory=list)
    copies: list[Copy] = field(default_factory=list)
    operator_ms: float = 0.0
    kernel_ms: float | None = None  # of that, in calls that are more than dispatch; None without a profile
    backends: list[str] = field(default_factory=list)
    syncs: dict[str, int] = field(default_factory=dict)  # the lines that read a value back, and how often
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
    def fill_seconds(self) -> float:
        return self.pipeline.fill_seconds if self.pipeline else 0.0

    def to_json(self) -> dict[str, Any]:
        layouts = {key: [row.to_json() for row in getattr(self, key)] for key in _LAYOUT_KEYS}
        return dataclasses.asdict(self) | layouts

    @classmethod
    def from_json(cls, content: dict[str, Any] | None) -> "Evidence":
        if content is None:
            raise TrainperfError("The trial left no evidence to diagnose. Check that its disk has room.")
        rows: dict[str, Any] = {key: [Cost(**row) for row in content[key]] for key in ("operators", "modules")}
        rows |= {key: [LayerLayout.from_json(row) for row in content[key]] for key in _LAYOUT_KEYS}
        rows["copies"] = [Copy(**row) for row in content["copies"]]
        if pipeline := content.get("pipeline"):
            rows["pipeline"] = InputPipeline(**pipeline | {"steps": [InputStep(**row) for row in pipeline["steps"]]})
        return cls(**content | rows)


_LAYOUT_KEYS = ("layouts", "layouts_if_channels_last")
