"""What a worker observes for `selftest`. The supervisor judges it."""

from dataclasses import dataclass, field

OBSERVATIONS_FILE = "seen.json"


@dataclass(kw_only=True)
class Observations:
    """Read from torch and Lightning within a fit, and never from trainperf's own record of what it applied."""

    device: str = ""
    gpus: int = 0
    ranks: int = 1
    sharded: bool = False
    threads: int = 0
    tf32: bool = False
    cudnn_benchmark: bool = False
    pooled: bool = False
    fused: bool = False
    weight_is_nhwc: bool = False
    compiled: bool = False
    graphs: bool = False
    own_kernels: int = 0  # calls of oneDNN's product, or of Winograd's method
    steps: int = 0
    allocator_mb: float = 0.0  # what the device's allocator held for the last step, before its backward pass

    # Of the first step.
    batch: int = 0
    input_is_nhwc: bool = False
    layer_calls: int = 0  # of one layer inside the first block
    layer_batch: int = 0
    layer_length: int = 0  # the second dimension of its output
    layer_dtype: str = ""
    # Of the last step: whether that layer's output is held until the backward pass.
    result_is_kept: bool = True

    linear_rows: int = 0  # that all linear layers together were given, in the step with the fewest

    # Of the training loader.
    workers: int | None = None
    prefetch: int | None = None
    dali: bool = False
    cache_file: str = ""
    pinned: bool = False
    worker_starts: int = 0  # in all epochs
    # Of the project's own dataset, while it trains.
    images_opened: int = 0
    images_finished: int = 0  # by its transform, one at a time

    # Of a training under the guard.
    replays: int = 0
    guard_notes: list[str] = field(default_factory=list)  # what it told the user
    unguarded_mb: float = 0.0  # `allocator_mb` without it

    # The largest difference in any weight or buffer from plain Lightning's, and in any weight from its start.
    error: float = 0.0
    moved: float = 0.0
