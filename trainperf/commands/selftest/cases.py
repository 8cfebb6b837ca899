"""For each setting, a case that shows that it took effect and that the weights match plain Lightning's.

`trainperf selftest` runs them, and so do the tests, on a CPU and under the `gpu` mark.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from trainperf.records import metrics
from trainperf.records.observations import Observations
from trainperf.records.trial import Result, overrides


@dataclass(frozen=True)
class Case:
    settings: dict[str, Any]
    took_effect: Callable[[Observations, Result], bool]
    tolerance: float = 1e-5
    project: str = "cnn"  # a function in worker/selftest/projects.py
    args: dict[str, Any] = field(default_factory=dict)
    trainer: dict[str, Any] = field(default_factory=dict)
    needs_gpu: bool = False
    # Some devices lack what it takes. It is then skipped, with trainperf's reason.
    optional: bool = False

    @property
    def name(self) -> str:
        return overrides(self.settings | self.trainer)


def _kernel(name: str, **more: Any) -> Case:
    """A GPU's fast kernels need half precision."""
    halved = {"precision": "bf16"} if more.get("needs_gpu") else {}
    tolerance = 0.005 if halved else 1e-5
    return Case(
        {"attention": name} | halved, lambda _, result: result.ran.attention == name, tolerance, "transformer", **more
    )


def _compiled(settings: dict[str, Any], graphs: bool, **more: Any) -> Case:
    def took_effect(seen: Observations, result: Result) -> bool:
        return seen.compiled and result.ran.compile != "none" and seen.graphs == graphs

    # Equal batches, since each further shape is compiled again.
    return Case(settings, took_effect, 1e-4, "mlp_in_parts" if graphs else "mlp", {"samples": 32}, **more)


def _ranks(settings: dict[str, Any], sharded: bool, tolerance: float = 1e-5) -> Case:
    return Case({"devices": 2} | settings, lambda seen, _: (seen.ranks, seen.sharded) == (2, sharded), tolerance, "mlp")


CASES = [
    Case({"accelerator": "auto"}, lambda seen, _: seen.device == ("cuda" if seen.gpus else "cpu"), 0),
    Case({"precision": "bf16"}, lambda seen, _: seen.layer_dtype == "torch.bfloat16", 0.005, optional=True),
    Case(
        {"precision": "fp16"},
        lambda seen, result: seen.layer_dtype == "torch.float16" and result.metrics.get(metrics.LOSS_SCALE) == 65536,
        0.005,
        optional=True,
    ),
    Case({"precision": "tf32"}, lambda seen, _: seen.tf32, 0.005, needs_gpu=True, optional=True),
    Case({"channels_last": True}, lambda seen, _: seen.weight_is_nhwc and seen.input_is_nhwc),
    Case({"trim_padding": True}, lambda seen, _: seen.layer_length == 8, project="sentences"),
    Case(
        {"trim_padding": True, "micro_batch_size": 2, "devices": 2},
        lambda seen, _: seen.layer_length <= 8 and (seen.layer_batch, seen.ranks) == (2, 2),
        project="sentences",
    ),
    Case({"cache_frozen": True}, lambda seen, _: seen.linear_rows == 8, project="linear_probe"),
    Case({"lazy_logits": True}, lambda seen, _: seen.linear_rows == 8 * 2, project="few_labels"),
    Case({"checkpointing": "full"}, lambda seen, _: seen.layer_calls == 2, 0, args={"dropout": 0.3}),
    Case({"checkpointing": "selective"}, lambda seen, _: seen.layer_calls == 2, 0),
    Case({"checkpointing": "ops"}, lambda seen, _: seen.layer_calls == 1 and not seen.result_is_kept, 0, "normed"),
    Case({"checkpointing": "1full+1ops"}, lambda seen, _: seen.layer_calls == 2, 0),
    Case({"batch_size": 6}, lambda seen, _: seen.batch == 6, 0),
    Case(
        {"micro_batch_size": 2},
        lambda seen, _: (seen.layer_batch, seen.batch, seen.steps) == (2, 8, 6),
        args={"batch_norm": False},
    ),
    Case({"matmul": "onednn", "threads": 1}, lambda seen, _: seen.own_kernels > 0, project="wide_mlp", optional=True),
    Case(
        {"convolution": "winograd", "threads": 1},
        lambda seen, _: seen.own_kernels > 0,
        project="wide_cnn",
        optional=True,
    ),
    Case({"fused_optimizer": True}, lambda seen, _: seen.fused),
    Case({"cudnn_benchmark": True}, lambda seen, _: seen.cudnn_benchmark, needs_gpu=True),
    _kernel("math"),
    _kernel("flash", optional=True),
    _kernel("flash", needs_gpu=True, optional=True),
    _kernel("efficient", needs_gpu=True, optional=True),
    _kernel("cudnn", needs_gpu=True, optional=True),
    Case({"allocator": "pooled"}, lambda seen, _: seen.pooled, 0, optional=True),
    Case({"threads": 3}, lambda seen, _: seen.threads == 3),
    Case({"workers": 2}, lambda seen, _: seen.workers == 2, 0),
    Case({"workers": 1, "prefetch": 5}, lambda seen, _: seen.prefetch == 5, 0),
    Case({"loader": "dali"}, lambda seen, _: seen.dali, 0.01, "photos", optional=True),
    Case({"cache": "ram"}, lambda seen, _: seen.cache_file.startswith("/proc/"), 0.01, "photos"),
    Case({"cache": "disk"}, lambda seen, _: bool(seen.cache_file) and "/proc/" not in seen.cache_file, 0.01, "photos"),
    Case(
        {"transforms": "fused"},
        lambda seen, _: seen.images_opened > 0 and not seen.images_finished,
        0.001,
        "own_photos",
    ),
    Case({"transforms": "fused", "cache": "disk"}, lambda seen, _: not seen.images_opened, 0.001, "own_photos"),
    Case(
        {"transforms": "fused", "loader": "dali"},
        lambda seen, _: seen.dali and not seen.images_finished,
        0.003,
        "own_photos",
        optional=True,
    ),
    Case(
        {"workers": 2, "persistent_workers": True},
        lambda seen, _: seen.worker_starts == 2,
        0,
        args={"validates": False},
    ),
    Case({"workers": 2, "pin_memory": True}, lambda seen, _: seen.pinned, 0, needs_gpu=True),
    _ranks({}, sharded=False),
    _ranks({"strategy": "fsdp"}, sharded=True),
    _ranks({"strategy": "fsdp", "micro_batch_size": 2, "checkpointing": "full"}, sharded=True),
    Case(
        {"devices": 2, "strategy": "fsdp", "checkpointing": "ops"},
        lambda seen, _: seen.sharded and not seen.result_is_kept,
        project="normed",
    ),
    _ranks({"tensor_parallel": 2}, sharded=True),
    _compiled({"compile": "default"}, graphs=False),
    _compiled({"compile": "default", "checkpointing": "full"}, graphs=False),
    _compiled({"compile": "blocks", "checkpointing": "ops"}, graphs=False),
    _compiled({"compile": "reduce-overhead"}, graphs=True, needs_gpu=True),
    _compiled({"compile": "reduce-overhead"}, graphs=False, needs_gpu=True, trainer={"accumulate_grad_batches": 2}),
    _compiled({"compile": "max-autotune"}, graphs=True, needs_gpu=True),
]
