import functools
import pickle
from pathlib import Path

import projects
import pytest
import torch
from helpers import distance, exhaustive, fit, outbox, trial, weights

import trainperf

LAYOUTS = {
    "ddp": {"devices": 2},
    "fsdp": {"devices": 2, "strategy": "fsdp"},
    "tensor": {"devices": 2, "tensor_parallel": 2},
    "fsdp+tensor": {"devices": 4, "strategy": "fsdp", "tensor_parallel": 2},
}
VARIANTS = {
    "plain": (0, {}),
    "accumulated": (0.3, {"micro_batch_size": 2}),
    "fused": (0.3, {"checkpointing": "full", "fused_optimizer": True}),
}
USUAL = {
    ("ddp", "accumulated"): (),
    ("fsdp", "fused"): (),
    ("tensor", "accumulated"): pytest.mark.slow,
    ("fsdp+tensor", "fused"): pytest.mark.slow,
}
ACCELERATORS = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@functools.cache
def one_process(clip, steps=5, accelerator="cpu", adam=False):
    module, trainer = fit(
        functools.partial(projects.tiny_gpt, clip, adam=adam), max_epochs=steps // 5, accelerator=accelerator, devices=1
    )
    return dict(module.state_dict()), float(trainer.callback_metrics["val/loss"])


def on(accelerator, layout, **more):
    if accelerator == "cuda" and torch.cuda.device_count() < LAYOUTS[layout]["devices"]:
        pytest.skip(f"needs {LAYOUTS[layout]['devices']} GPUs")
    return LAYOUTS[layout] | {"accelerator": accelerator} | more


@pytest.mark.parametrize("accelerator", ACCELERATORS)
@pytest.mark.parametrize(
    ("layout", "variant"),
    [
        pytest.param(layout, variant, marks=USUAL.get((layout, variant), pytest.mark.exhaustive))
        for layout in LAYOUTS
        for variant in VARIANTS
    ],
)
def test_ranks_train_the_same_model(layout, variant, accelerator, work):
    clip, more = VARIANTS[variant]
    adam = "fused_optimizer" in more
    # foreach is the default on CUDA only, and cannot mix plain and sharded tensors.
    result = work(
        trial(
            "tiny_gpt",
            on(accelerator, layout, **more),
            {"clip": clip, "foreach": True, "adam": adam},
            max_steps=5,
            check=True,
        )
    )
    expected, loss = one_process(clip, accelerator=accelerator, adam=adam)
    assert not result.no_effect
    assert distance(weights(result), expected) <= 1e-5
    found = result.metrics
    assert (found["val/samples"], found["train/samples"]) == (13, 37)
    assert found["val/loss"] == pytest.approx(loss, abs=1e-5)
    assert found["check/gradient_error"] < 1e-4
    assert 0 < found["speed/comm_wait"] < 1 and found["speed/slowest_rank"] in range(LAYOUTS[layout]["devices"])
    whole = sum(tensor.nbytes for tensor in expected.values()) / 2**20
    assert found["memory/weights_mb"] / whole < {"ddp": 1.01, "fsdp": 0.51, "tensor": 0.85, "fsdp+tensor": 0.43}[layout]


@pytest.mark.parametrize("accelerator", ACCELERATORS)
@pytest.mark.parametrize("precision", ["fp16", *exhaustive("bf16")])
@pytest.mark.parametrize("layout", ["fsdp", pytest.param("tensor", marks=pytest.mark.slow)])
def test_sharding_with_mixed_precision(layout, precision, accelerator, work):
    result = work(
        trial("tiny_gpt", on(accelerator, layout, precision=precision), {"clip": 0.3}, max_steps=5, check=True)
    )
    assert 0 < distance(weights(result), one_process(0.3)[0]) < 0.01
    assert not [note for note in result.notes if "Gradients differ" in note or "check" in note]


@pytest.mark.exhaustive
@pytest.mark.parametrize("layout", ["fsdp", *exhaustive("ddp", "fsdp+tensor")])
def test_sharding_with_compile(layout, work):
    settings = on("cpu", layout, compile="default", checkpointing="full")
    result = work(trial("tiny_gpt", settings, {"clip": 0.3}, max_steps=5, check=layout == "ddp"))
    assert distance(weights(result), one_process(0.3)[0]) < 1e-4
    assert result.applied["compile"] == "default"


def test_fsdp_with_channels_last(work):
    result = work(trial("cnn", on("cpu", "fsdp", channels_last=True), max_epochs=2))
    assert distance(weights(result), fit(projects.cnn)[0]) < 1e-5


@pytest.mark.slow
def test_fsdp_shows_its_saving(work):
    def memory(layout):
        args = {"data": {"name": "synthetic", "size": 8, "samples": 16}, "size": "small"}
        found = work(trial("trainperf.recipes.gpt:build", on("cpu", layout, batch_size=2), args, max_steps=4)).metrics
        return sum(found[f"memory/{part}_mb"] for part in ("weights", "gradients", "optimizer")), found[
            "memory/peak_mb"
        ]

    (state, peak), (sharded_state, sharded_peak) = memory("ddp"), memory("fsdp")
    assert sharded_state <= 0.6 * state and sharded_state < sharded_peak < 0.75 * peak


def test_fsdp_syncs_once_in_a_window(tmp_path, work):
    Path("counting.py").write_text(
        "import torch.distributed as dist, projects\n"
        "from torch.distributed.fsdp._fully_shard import _fsdp_param_group as group\n"
        "def build(log):\n"
        "    original = group.foreach_reduce\n"
        "    def counted(*args, **kwargs):\n"
        "        if dist.get_rank() == 0 and module._trainer and module.trainer.max_steps == 2:\n"
        "            print('sync', file=open(log, 'a'))\n"
        "        return original(*args, **kwargs)\n"
        "    group.foreach_reduce = counted\n"
        "    module, *data = projects.mlp()\n"
        "    return module, *data\n"
    )
    settings, log = on("cpu", "fsdp", micro_batch_size=1), outbox() / "log"
    result = work(trial(f"{tmp_path}/counting.py:build", settings, {"log": str(log)}, max_steps=2))
    assert result.status == "ok"
    assert len(log.read_text().split()) == 2  # for two steps of four micro-batches


@pytest.mark.slow
@pytest.mark.parametrize("later", [{}, *exhaustive(LAYOUTS["fsdp+tensor"])], ids=["one", "four"])
def test_a_sharded_checkpoint_resumes_on_other_ranks_and_exports(later, work):
    first = work(trial("tiny_gpt", LAYOUTS["fsdp"], {"clip": 0.3}, max_epochs=1, save="sharded"))
    assert len(list(Path(first.checkpoint).glob("*.distcp"))) == 2
    trainperf.export_weights(first.checkpoint, "plain.pt")
    module = projects.tiny_gpt()[0]
    module.load_state_dict(torch.load("plain.pt", weights_only=True), strict=True)
    assert distance(module, one_process(0.3)[0]) < 1e-5
    resumed = work(trial("tiny_gpt", later, {"clip": 0.3}, max_epochs=2, checkpoint=first.checkpoint))
    assert distance(weights(resumed), one_process(0.3, steps=10)[0]) < 1e-5

    Path(first.checkpoint, ".metadata").write_bytes(pickle.dumps(functools.partial(print)))
    with pytest.raises(trainperf.ConfigError, match="no need of"):
        trainperf.export_weights(first.checkpoint, "plain.pt")


def test_tensor_parallel_needs_a_plan(work):
    result = work(trial("mlp", LAYOUTS["tensor"]))
    assert result.status == "unsupported" and "tensor_parallel_plan" in result.reason


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_auto_micro_batch_on_two_ranks(layout, work):
    args = {"count": 256, "batch": 128}
    whole = work(trial("cnn", LAYOUTS[layout], args, max_steps=4))
    budget = int(0.45 * whole.metrics["memory/peak_mb"] * 2**20)
    result = work(
        trial("cnn", on("cpu", layout, micro_batch_size="auto"), args, max_steps=4, memory_budget=f"{budget}B")
    )
    assert distance(weights(result), weights(whole)) < 1e-5
    assert result.applied["micro_batch_size"] == 16 and result.metrics["memory/peak_mb"] * 2**20 < budget


@pytest.mark.parametrize(
    ("fault", "reason"), [("raise", "the user's own mistake"), ("SIGKILL", "SIGKILL"), ("unnoticed SIGKILL", "SIGKILL")]
)
def test_the_rank_that_failed_is_the_one_reported(fault, reason, work):
    result = work(trial("faulty", LAYOUTS["ddp"], {"fault": fault, "rank": 1}, max_epochs=1000))
    assert result.status == "crashed" and result.reason.startswith("Rank 1") and reason in result.reason
