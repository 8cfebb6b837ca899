"""What trainperf costs and gains in training, and whether its own figures are right."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import lightning
import stock
import torch
from harness import forever, report, side_by_side
from photos import photos
from torch.nn import functional

import trainperf
from trainperf._utils.files import cache_dir
from trainperf.data import ImageFolderDataModule

FAST = trainperf.Settings(precision="auto", channels_last=True, fused_optimizer=True, allocator="pooled")


def command(*words, folder=None, program=()):
    """Run a trainperf command in an empty folder, and return its JSON."""
    with tempfile.TemporaryDirectory() as scratch:
        done = subprocess.run(
            [
                sys.executable,
                "-m",
                "trainperf",
                *map(str, words),
                "--json",
                "out.json",
                *(["--", *program] if program else []),
            ],
            cwd=folder or scratch,
            capture_output=True,
            text=True,
        )
        if os.environ.get("VERBOSE"):
            print(done.stderr, done.stdout, flush=True)
        if not (path := Path(folder or scratch, "out.json")).exists():
            raise SystemExit(done.stdout + done.stderr)
        return json.loads(path.read_text())


def overhead():
    batches = torch.utils.data.DataLoader(
        [(torch.empty(32, 3, 128, 128).normal_(), torch.zeros(32, dtype=torch.long))] * 1000, batch_size=None
    )

    def bare(step):
        model = stock.network("resnet18")
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        for images, labels in forever(batches):
            optimizer.zero_grad()
            functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            step(32)

    def baseline(step):
        trainperf.Trainer(**stock.trainer_arguments(step)).fit(stock.Classifier(stock.network("resnet18")), batches)

    rates = side_by_side({"bare PyTorch loop": bare, "trainperf, baseline": baseline}, rounds=6, seconds=5)
    report("ResNet-18, 128 px, batch 32, data in memory", rates)


def fast():
    root = photos()

    def theirs(step):
        lightning.Trainer(**stock.trainer_arguments(step)).fit(*stock.build(root, "resnet18", 128)[:2])

    def ours(step):
        from trainperf.recipes import resnet

        module, data = resnet.build({"name": "image_folder", "root": root, "size": 128})
        trainperf.Trainer(FAST, **stock.trainer_arguments(step)).fit(module, data)

    rates = side_by_side({"stock Lightning": theirs, "preset=fast": ours}, rounds=6, seconds=5, warmup=5)
    report("ResNet-18, 128 px, batch 32, JPEG photographs", rates)


def build_timed(root, log):
    """For `stopwatch`: the module notes the time of each of its steps."""

    class Timed(stock.Classifier):
        def on_train_batch_end(self, *_):
            if self.trainer.max_epochs != 1000:  # not the equivalence check
                with open(log, "a") as file:
                    print(os.getpid(), time.time(), file=file)

    return Timed(stock.network("resnet18")), ImageFolderDataModule(root, 64, drop_last=True)


def stopwatch():
    with tempfile.TemporaryDirectory(dir=cache_dir("benchmarks")) as folder:  # where a trial can really write
        arguments = f"+recipe.args.root={photos()}", f"+recipe.args.log={folder}/log", "max_steps=60", "seed=0,1,2"
        target = f"recipe.target={__file__}:build_timed"
        (project := Path(folder, "project")).mkdir()
        trials = command("run", "-m", "recipe=custom", target, *arguments, folder=project)["trials"]
        times = {}
        for line in Path(folder, "log").read_text().splitlines():
            times.setdefault(line.split()[0], []).append(float(line.split()[1]))
        outside = [32 * (len(own) - 11) / (own[-1] - own[10]) for own in times.values()]
        print("\nReported throughput over an outside stopwatch's (steps 11 to 60), ResNet-18 at 64 px")
        print(
            " ",
            ", ".join(f"{t['metrics']['speed/samples_per_s'] / o:.3f}" for t, o in zip(trials, outside, strict=True)),
        )


def startup():
    with tempfile.TemporaryDirectory() as folder:
        trials = command("run", "-m", "seed=0,1,2", "loader=torch,dali", "max_steps=10", folder=folder)["trials"]
        events = [[json.loads(line) for line in Path(t["folder"], "events.jsonl").open()] for t in trials]
    gaps = [after[0]["time"] - [e for e in before if "metrics" in e][-1]["time"] for before, after in pairwise(events)]
    print("\nFrom the end of one trial's training to the start of the next one's")
    print(f"  median {statistics.median(gaps):.2f} s, longest {max(gaps):.2f} s")


def memory():
    for recipe in (("recipe=vit", "data=synthetic"), ("recipe=gpt",)):
        trials = command("run", "-m", *recipe, "checkpointing=none,selective,full", "max_steps=4")["trials"]
        print(f"\n{recipe[0]}")
        for trial in trials:
            found = trial["metrics"]
            print(
                f"  {trial['label']:<26} activations {found['memory/activations_mb']:6.1f} MB, peak {found['memory/peak_mb']:6.1f} MB"
            )
    print("\nrecipe=gpt recipe.size=medium batch_size=2 devices=2, each rank")
    sweep = "recipe=gpt", "data=synthetic", "data.samples=16", "recipe.size=medium", "batch_size=2", "devices=2"
    for trial in command("run", "-m", *sweep, "strategy=ddp,fsdp", "max_steps=4", "save=none")["trials"]:
        found = trial["metrics"]
        state = sum(found[f"memory/{part}_mb"] for part in ("weights", "gradients", "optimizer"))
        print(
            f"  {trial['label']:<26} weights, gradients and optimizer {state:6.1f} MB, peak {found['memory/peak_mb']:6.1f} MB"
        )

    def gpt(mode):
        def contender(step):
            from trainperf.recipes.gpt import build

            settings = trainperf.Settings(checkpointing=mode)
            trainperf.Trainer(settings, **stock.trainer_arguments(step)).fit(*build())

        return contender

    report("recipe=gpt", side_by_side({f"checkpointing={m}": gpt(m) for m in ("none", "selective", "full")}, seconds=2))


def meter():
    """The meter's whole cost is timed on empty steps, where it cannot hide in the noise of a real one."""
    batches = [{"images": torch.empty(32, 3, 8, 8), "labels": torch.empty(32)}] * 20_000

    def seconds(loader):
        start = time.perf_counter()
        for _ in loader:
            pass
        return (time.perf_counter() - start) / len(batches)

    cost = seconds(trainperf.Meter().watch(batches)) - seconds(batches)
    print(f"\nThe meter takes {1e6 * cost:.1f} microseconds a step: {cost / 0.02:.3%} of a 20 ms step")


def accuracy():
    root = os.environ.get("TRAINPERF_FASHION_MNIST", "/usr/share/datasets/fashion-mnist")
    where = [f"data.root={root}"] if os.path.isdir(root) else []
    print("\nconvnet on Fashion-MNIST's test set after 3 epochs")
    for trial in command("run", "-m", "data=fashion_mnist", *where, "preset=baseline,fast", "max_epochs=3")["trials"]:
        print(f"  {trial['label']:<18} {trial['metrics']['val/accuracy']:.4f} of {trial['metrics']['val/samples']}")
