"""`trainperf tune` against stock Lightning, an expert's bare loop and pytorch-autotune, data loading included."""

import json
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import lightning
import loops
import peers
import stock
from harness import ratio, report, side_by_side
from photos import photos
from training import command

import trainperf
from trainperf.data import ImageFolderDataModule
from trainperf.recipes import gpt, resnet

BUDGET = 600


def cnn_on_our_data(root):
    return stock.Classifier(stock.three_layer_cnn()), ImageFolderDataModule(root, 64)


class TextPairs:
    def __init__(self, data):
        data.setup("fit")
        self.loader = data.train_dataloader()

    def __iter__(self):
        return ((batch["input_ids"], batch["labels"]) for batch in self.loader)


def workload(name):
    """The words for `tune`; what they build; the same as stock Lightning; and as a bare model with its batches."""
    if name == "gpt":

        def bare(**_):
            module, data = gpt.build()
            return module.model, TextPairs(data)

        return ["recipe=gpt"], gpt.build, gpt.build, bare
    root = str(photos())
    model, size = ("resnet18", 128) if name == "resnet" else ("cnn", 64)
    custom = "recipe=custom", f"+recipe.args.root={root}"
    words, ours = {
        "resnet": (
            ["recipe=resnet", "data=image_folder", f"data.root={root}", "data.size=128"],
            partial(resnet.build, {"name": "image_folder", "root": root, "size": 128}),
        ),
        "cnn": ([*custom, f"recipe.target={__file__}:cnn_on_our_data"], partial(cnn_on_our_data, root)),
        "unedited": ([*custom, f"recipe.target={stock.__file__}:build"], partial(stock.build, root)),
    }[name]

    def bare(**options):
        return stock.network(model), stock.image_folder(root, size, **options)

    return words, ours, partial(stock.build, root, model, size), bare


def compare(name):
    """With TRAINPERF_CHOICES set, both tuners' choices are kept in that folder, and those it holds are used again."""
    sys.path.append(str(peers.installed()))
    words, ours, theirs, bare = workload(name)
    with tempfile.TemporaryDirectory() as scratch:
        kept = Path(os.environ.get("TRAINPERF_CHOICES", scratch)).resolve()
        (folder := kept / name).mkdir(parents=True, exist_ok=True)
        if not (folder / "out.json").exists():
            command("tune", *words, f"budget={BUDGET}", folder=folder)
        found, settings = json.loads((folder / "out.json").read_text()), trainperf.Settings.load(folder / "tuned.yaml")
        choice = loops.autotune_choice(bare, kept / f"autotune-{name.replace('unedited', 'cnn')}.json", BUDGET)

    def fit(make, build, step):
        make(**stock.trainer_arguments(step)).fit(*build()[:2])

    contenders = {
        "stock Lightning": partial(fit, lightning.Trainer, theirs),
        "expert's loop": lambda step: loops.expert(*bare(persistent_workers=True), step, clip=name == "gpt"),
        "pytorch-autotune": lambda step: loops.autotuned(*bare(), step, choice),
        "tuned": partial(fit, partial(trainperf.Trainer, settings), ours),
    }
    if name in ("resnet", "cnn"):  # their baseline has trainperf's loader
        contenders["baseline"] = partial(fit, trainperf.Trainer, ours)
    rates = side_by_side(contenders, rounds=4, seconds=4, warmup=4 if name == "resnet" else 8)
    report(name, rates)
    swapped = " (with trainperf's data module, which is not `tune`'s gain)" if "baseline" in rates else ""
    for rival in ("expert's loop", "pytorch-autotune"):
        print(f"  tuned over {rival}{swapped}: {ratio(rates['tuned'], rates[rival])}")
    measured = ratio(rates["tuned"], rates.get("baseline", rates["stock Lightning"]))
    print(f"  tuned over its baseline: {measured}; `tune` reported {found['speedup']:.2f}x")
    print(f"  in {found['seconds']:.0f} s it chose {' '.join(found['overrides'])}; quality {found['quality']}")
    print(f"  pytorch-autotune chose {choice}", flush=True)


resnet18, cnn, language, unedited = (partial(compare, name) for name in ("resnet", "cnn", "gpt", "unedited"))


def exhaustive():
    """Eight combinations, searched by `tune` and all measured by `bench`."""
    space = "channels_last=false,true", "allocator=default,pooled", "threads=2,1"
    fixed = "precision=fp32", "compile=none", "fused_optimizer=false", "workers=0", "micro_batch_size=null"
    project = "recipe=custom", f"recipe.target={Path(__file__).with_name('planted.py')}:heavy_model"
    found = command("tune", *project, *space, *fixed, "budget=60")
    rows = command("bench", *project, *space, "budget=80")["rows"]
    (pick,) = (row for row in rows if sorted(row["overrides"]) == sorted(found["overrides"]))
    best = max(rows, key=lambda row: row["speedup"])
    print(f"\n`tune` took {found['seconds']:.0f} s of 60 and reported {found['speedup']:.2f}x")
    for title, row in (("its pick", pick), ("the best of all", best)):
        print(
            f"  {title}: {row['label']}, {row['speedup']:.2f}x ({row['speedup_low']:.2f} to {row['speedup_high']:.2f})"
        )
