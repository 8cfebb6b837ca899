"""The name of every metric, and its direction in words. docs/results.md says what each means."""

from collections.abc import Mapping

SPEED, MEMORY = "speed/", "memory/"

SAMPLES_PER_S = "speed/samples_per_s"
TOKENS_PER_S = "speed/tokens_per_s"
STEP_MS = "speed/step_ms"
DATA_WAIT = "speed/data_wait"
WARMUP_S = "speed/warmup_s"
CACHE_FILL_S = "speed/cache_fill_s"
MFU = "speed/mfu"
COMM_WAIT = "speed/comm_wait"
SLOWEST_RANK = "speed/slowest_rank"
SCALING_EFFICIENCY = "speed/scaling_efficiency"

PEAK_MB = "memory/peak_mb"
WEIGHTS_MB = "memory/weights_mb"
GRADIENTS_MB = "memory/gradients_mb"
OPTIMIZER_MB = "memory/optimizer_mb"
ACTIVATIONS_MB = "memory/activations_mb"
RESERVED_MB = "memory/reserved_mb"
DEVICE_MB = "memory/device_mb"
HOST_MB = "memory/host_mb"
MEMORY_PARTS = {
    "weights": WEIGHTS_MB,
    "gradients": GRADIENTS_MB,
    "optimizer": OPTIMIZER_MB,
    "activations": ACTIVATIONS_MB,
}

TRAIN_LOSS = "train/loss"
FIRST_LOSS = "train/first_loss"
LATE_LOSS = "train/late_loss"
TRAIN_SAMPLES = "train/samples"
TRAIN_SECONDS = "train/seconds"
SAMPLES_PER_STEP = "train/samples_per_step"
STEPS_PER_EPOCH = "train/steps_per_epoch"
PLANNED_STEPS = "train/planned_steps"

VAL_LOSS = "val/loss"
VAL_ACCURACY = "val/accuracy"
VAL_PERPLEXITY = "val/perplexity"
VAL_SAMPLES = "val/samples"

LOSS_SCALE = "amp/loss_scale"
SKIPPED_STEPS = "amp/skipped_steps"
GRADIENT_ERROR = "check/gradient_error"
WEIGHT_ERROR = "check/weight_error"
SKIPPED_FILES = "data/skipped_files"

SPEEDUP = "bench/speedup"
SPEEDUP_LOW = "bench/speedup_low"
SPEEDUP_HIGH = "bench/speedup_high"
ROUNDS = "bench/rounds"
TUNE_GAIN = "tune/gain"

# A quality metric's goal is `max`, `min`, or None where it is unknown.
ASK_FOR_GOAL = "Give recipe.goal=min or recipe.goal=max."
_DIRECTIONS = {"max": "higher is better", "min": "lower is better", None: "direction unknown"}


def switched_off_at(setting: str) -> str:
    return f"guard/{setting}_off_at_step"


def run_seconds(part: str) -> str:
    return f"run/{part.replace(' ', '_')}_s"


def latency_ms(percentile: int) -> str:
    return f"latency/p{percentile}_ms"


def phase_ms(phase: str) -> str:
    return f"step/{phase}_ms"


def rounded(figures: Mapping[str, float | None]) -> dict[str, float]:
    """Those that were measured, to five digits, since MLflow's tables show every digit."""
    return {name: float(f"{value:.5g}") for name, value in figures.items() if value is not None}


def named_with_direction(metric: str | None, goal: str | None) -> str:
    return f"{metric} ({_DIRECTIONS[goal]})"


def direction_sentence(metric: str | None, goal: str | None) -> str:
    if goal is None:
        return f"{metric}: it is unknown whether higher or lower is better. {ASK_FOR_GOAL}"
    return f"{metric}: {_DIRECTIONS[goal]}."
