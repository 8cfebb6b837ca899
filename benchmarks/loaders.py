"""The loaders against ImageFolder with PIL, alone and under a small model; and indexing a large folder."""

import os
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

import lightning
import stock
from harness import forever, report, side_by_side
from photos import photos
from PIL import Image

import trainperf
from trainperf.data import ImageFolderDataModule

WORKERS = (0, 2, 3)
OURS = {"torch": (0, 2), "dali": (2,)}


def against_best_stock(title, rates):
    best = max((name for name in rates if name.startswith("ImageFolder")), key=lambda n: statistics.mean(rates[n]))
    report(title, rates, best)


def alone():
    root = photos()

    def drain(make):
        def contender(step):
            for _, labels in forever(make()):
                step(len(labels))

        return contender

    contenders = {f"ImageFolder, {n} workers": drain(lambda n=n: stock.image_folder(root, 224, n)) for n in WORKERS}
    for loader, counts in OURS.items():
        for n in counts:
            data = ImageFolderDataModule(root, 224, loader=loader, workers=n)
            contenders[f"loader={loader} workers={n}"] = drain(data.train_dataloader)
    against_best_stock("The loader alone, 224 px", side_by_side(contenders, warmup=8))


def training():
    root = photos()

    def theirs(workers):
        def contender(step):
            trainer = lightning.Trainer(**stock.trainer_arguments(step))
            trainer.fit(stock.Classifier(stock.three_layer_cnn()), stock.image_folder(root, 64, workers))

        return contender

    def ours(**settings):
        def contender(step):
            trainer = trainperf.Trainer(trainperf.Settings(**settings), **stock.trainer_arguments(step))
            trainer.fit(stock.Classifier(stock.three_layer_cnn()), ImageFolderDataModule(root, 64))

        return contender

    contenders = {f"ImageFolder, {n} workers": theirs(n) for n in WORKERS}
    for loader in OURS:
        for cache in ("none", "disk"):
            contenders[f"loader={loader} cache={cache}"] = ours(loader=loader, cache=cache)
    against_best_stock("A three-layer CNN, 64 px", side_by_side(contenders, warmup=10))


def index():
    """Hard links to small JPEGs, in 1,000 classes. The file system's cache is warm."""
    print("\nIndexing")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TRAINPERF_CACHE"] = f"{scratch}/cache"
        made = 0
        for classes in (250, 1000):
            for label in range(made, made := classes):
                (folder := Path(scratch, "data", f"n{label:08}")).mkdir(parents=True)
                Image.effect_noise((128, 96), 50).convert("RGB").save(folder / "first.JPEG")
                for i in range(1299):
                    os.link(folder / "first.JPEG", folder / f"n{label:08}_{i}.JPEG")
            for stored in Path(scratch, "cache").glob("index/*"):
                stored.unlink()
            for state in ("first time", "again"):
                if os.fork() == 0:
                    _index_once(f"{scratch}/data", f"{1300 * classes:,} files, {state}")
                os.wait()


def _index_once(root, title):
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    ImageFolderDataModule(root).setup()
    seconds, grown = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    print(f"  {title:<32} {seconds:5.1f} s  {grown / 1024:5.0f} MB", file=sys.stdout, flush=True)
    os._exit(0)
