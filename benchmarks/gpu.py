"""The rivals on a GPU: ResNet-50 at batch 64. It needs neither Hydra, MLflow nor DALI."""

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

# Unless TRAINPERF_TUNED names a file from `trainperf tune`, which needs Hydra and MLflow to write.
SETTINGS = trainperf.Settings(
    precision="bf16", channels_last=True, fused_optimizer=True, cudnn_benchmark=True, compile="reduce-overhead"
)


def rivals(device="cuda", model="resnet50", shape=(64, 3, 224, 224), budget=180):
    """The batch stays on the device, as in pytorch-autotune's published figures."""
    if device == "cuda" and not nvml.gpus() and not Path("/dev/nvidiactl").exists():
        print("\nThere is no NVIDIA GPU here, so the GPU half is skipped.")
        return
    tuned = os.environ.get("TRAINPERF_TUNED")
    settings = trainperf.Settings.load(tuned) if tuned else SETTINGS

    def make():
        batch = torch.randn(shape, device=device), torch.randint(stock.CLASSES, shape[:1], device=device)
        return stock.network(model), torch.utils.data.DataLoader([batch] * 10_000, batch_size=None)

    def ours(step):
        network, batches = make()
        trainer = trainperf.Trainer(settings, accelerator=device, devices=1, **stock.trainer_arguments(step))
        trainer.fit(stock.Classifier(network), batches)

    contenders = {
        "PyTorch's defaults": lambda step: loops.plain(*make(), step, device),
        "expert's loop": lambda step: loops.expert(*make(), step, device),
        "trainperf": ours,
    }
    if importlib.util.find_spec("pytorch_autotune"):
        with tempfile.TemporaryDirectory() as folder:
            choice = loops.autotune_choice(make, Path(folder, "choice.json"), budget, device)
        contenders["pytorch-autotune"] = lambda step: loops.autotuned(*make(), step, choice, device)
    # Steps are timed on the device, which is idle at the start of a turn. So the first of each turn is left out.
    rates = side_by_side(contenders, rounds=2, seconds=5, warmup=20, settle=int(device == "cuda"), device=device)
    print(f"\n{model}, batch {shape[0]}, on {machine.hardware()}; trainperf has {settings.changed()}")
    for name, own in rates.items():
        ratios = ", ".join(f"{a / b:.2f}x" for a, b in zip(own, rates["PyTorch's defaults"], strict=True))
        print(
            f"  {name:<20} {statistics.geometric_mean(own):9,.1f} samples/s; over the defaults in each round: {ratios}"
        )
