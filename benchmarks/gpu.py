"""The rivals on a GPU, and a JSON file to attach to a report. It needs neither Hydra, MLflow nor DALI.

Without a GPU it runs a small model uncompiled on the CPU, which shows only that the benchmark works.
"""

import importlib.util
import os
import statistics
import tempfile
from pathlib import Path

import loops
import stock
import torch
from harness import side_by_side

import trainperf
from trainperf._utils import machine, nvml
from trainperf._utils.files import write_json

FILE = Path("gpu-benchmark.json")
# Unless TRAINPERF_TUNED names a file from `trainperf tune`, which needs Hydra and MLflow to write.
SETTINGS = trainperf.Settings(
    precision="bf16", channels_last=True, fused_optimizer=True, cudnn_benchmark=True, compile="reduce-overhead"
)
WORKLOADS = {"cuda": {"resnet50": (64, 3, 224, 224), "vit_b_32": (64, 3, 224, 224)}, "cpu": {"cnn": (16, 3, 32, 32)}}
SECONDS = {"cuda": 5, "cpu": 0.5}
AUTOTUNE_BUDGET = 180


def contenders(model, shape, settings, device):
    """The batch stays on the device, as in pytorch-autotune's published figures."""

    def make():
        batch = torch.randn(shape, device=device), torch.randint(stock.CLASSES, shape[:1], device=device)
        return stock.network(model), torch.utils.data.DataLoader([batch] * 10_000, batch_size=None)

    def ours(step, chosen):
        network, batches = make()
        trainer = trainperf.Trainer(chosen, accelerator=device, devices=1, **stock.trainer_arguments(step))
        trainer.fit(stock.Classifier(network), batches)

    yield "PyTorch's defaults", lambda step: loops.plain(*make(), step, device)
    yield "expert's loop", lambda step: loops.expert(*make(), step, device)
    yield "trainperf, no settings", lambda step: ours(step, None)
    yield "trainperf, uncompiled", lambda step: ours(step, settings.without("compile"))
    yield "trainperf", lambda step: ours(step, settings)
    if device == "cuda" and importlib.util.find_spec("pytorch_autotune"):
        with tempfile.TemporaryDirectory() as folder:
            choice = loops.autotune_choice(make, Path(folder, "choice.json"), AUTOTUNE_BUDGET, device)
        yield "pytorch-autotune", lambda step: loops.autotuned(*make(), step, choice, device)


def race(contender, defaults, device):
    """In pairs, so that the GPU holds two models, and a contender that fails costs only its own row."""
    pair = {"defaults": defaults, "own": contender}
    try:
        # Steps are timed on the device, which is idle at the start of a turn. So the first of each turn is left out.
        rates = side_by_side(pair, 2, SECONDS[device], warmup=20, settle=int(device == "cuda"), device=device)
    except SystemExit:
        return {"status": "failed"}
    speedups = [a / b for a, b in zip(rates["own"], rates["defaults"], strict=True)]
    figures = {"samples_per_s": rates["own"], "defaults_samples_per_s": rates["defaults"], "speedups": speedups}
    return {"status": "ok"} | figures


def describe(row):
    if row["status"] != "ok":
        return "failed"
    speedups = ", ".join(f"{speedup:.2f}x" for speedup in row["speedups"])
    return f"{statistics.geometric_mean(row['samples_per_s']):9,.1f} samples/s; over the defaults: {speedups}"


def rivals():
    device = "cuda" if nvml.gpus() or Path("/dev/nvidiactl").exists() else "cpu"
    if device == "cpu":
        print("\nThere is no NVIDIA GPU here, so this is the reduced form. Its figures say nothing about a GPU.")
        torch.compiler.set_stance("force_eager")
    tuned = os.environ.get("TRAINPERF_TUNED")
    settings, rows = trainperf.Settings.load(tuned) if tuned else SETTINGS, []
    about = {"schema": 1, "hardware": machine.hardware(), "versions": machine.versions(), "device": device}
    about |= {"settings": settings.changed(), "rows": rows}
    for model, shape in WORKLOADS[device].items():
        print(f"\n{model}, batch {shape[0]}, on {machine.hardware()}; trainperf has {settings.changed()}")
        each = contenders(model, shape, settings, device)
        _, defaults = next(each)
        for name, contender in each:
            rows.append({"model": model, "batch": shape, "contender": name} | race(contender, defaults, device))
            print(f"  {name:<24} {describe(rows[-1])}", flush=True)
            write_json(FILE, about | {"complete": False})  # a driver fault may take the machine down
    write_json(FILE, about | {"complete": True})
    print(f"\nWrote {FILE}.")
