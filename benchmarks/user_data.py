"""Users' own datasets under the input settings: unedited scripts, other loaders, more data, and the accuracy."""

import importlib.util
import multiprocessing
import os
import runpy
import statistics
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import lightning
import ordinary
import psutil
import stock
import torch
from harness import forever, report, side_by_side
from photos import photos
from torch.utils.data import DataLoader
from torchvision import transforms

import trainperf
from trainperf.data import ImageFolderDataModule
from trainperf.worker import exec_hook

FASHION = os.environ.get("TRAINPERF_FASHION_MNIST", "/usr/share/datasets/fashion-mnist")
FUSED, CACHED = "transforms=fused", "transforms=fused cache=disk"
MODEL = "channels_last=true allocator=pooled fused_optimizer=true"
# Loading beside the step, each on a core of its own.
BESIDE = "persistent_workers=true threads=1 workers="


def _script(kind, workers, data, settings=""):
    """Under the hook that `trainperf exec` installs. The process is forked, so that no round waits for imports."""

    def contender(step):
        if settings:
            exec_hook.install(dict(word.split("=") for word in settings.split()), {}, os.getpid(), marker="")
        sys.argv = [ordinary.__file__, kind, str(workers), str(data)]
        runpy.run_path(sys.argv[0], {"print": lambda samples, flush: step(samples)}, "__main__")

    return contender


def _unedited(title, kind, data, settings, workers=(0, 2)):
    contenders = {f"alone, num_workers={count}": _script(kind, count, data) for count in workers}
    contenders |= {text: _script(kind, 0, data, text) for text in settings}
    rates = side_by_side(contenders, rounds=4, seconds=2, warmup=12)
    report(title, rates)
    if len(workers) > 1:
        report("The same, over the script with two workers", rates, list(rates)[1])


def table():
    _unedited("An MLP on a TensorDataset", "table", "none", [FUSED, f"{FUSED} fused_optimizer=true"], workers=(0,))


def fashion():
    _unedited("A two-layer CNN on Fashion-MNIST", "fashion", FASHION, [FUSED, f"{FUSED} {MODEL}"])


def jpegs():
    _unedited("A three-layer CNN on a Dataset of JPEGs", "jpegs", photos(), [CACHED, f"{CACHED} {MODEL}"])


def folder():
    uncached = [FUSED, f"{FUSED} {BESIDE}2", f"{FUSED} {BESIDE}2 {MODEL}"]
    cached = [CACHED, f"{CACHED} {BESIDE}1", f"{CACHED} {BESIDE}1 {MODEL}"]
    _unedited("ImageFolder with RandomResizedCrop", "folder", photos(), uncached + cached)


def _drain(make):
    def contender(step):
        for batch in forever(make()):
            step(len(batch[0]))

    return contender


def _attached(make, **settings):
    """The user's own loader, as a training under these settings would read it."""

    def contender(step):
        class Draining(stock.Classifier):
            def on_train_start(self):
                _drain(lambda: self.trainer.train_dataloader)(step)

        trainer = lightning.Trainer(**stock.trainer_arguments(step))
        trainperf.attach(trainer, trainperf.Settings(**settings)).fit(Draining(torch.nn.Linear(1, 1)), make())

    return contender


def _turboloader(archive):
    import turboloader

    options = {"output_format": "pytorch", "image_size": 224, "train_aug": True, "antialias": True, "shuffle": True}
    return turboloader.DataLoader(archive, batch_size=32, transform=turboloader.ImageNetNormalize(), **options)


def _spdl(root):
    import spdl.io
    from spdl.pipeline import PipelineBuilder

    paths, size = [str(path) for path in Path(root, "train").glob("*/*.jpg")], torch.empty(1, 375, 500)
    mean, std = (255 * torch.tensor(part).view(3, 1, 1) for part in (stock.NORMALISE.mean, stock.NORMALISE.std))

    def decode(path):
        top, left, height, width = transforms.RandomResizedCrop.get_params(size, (0.08, 1), (3 / 4, 4 / 3))
        flip = "hflip," if torch.rand(1) < 0.5 else ""
        filters = f"crop={width}:{height}:{left}:{top},scale=224:224:flags=bilinear,{flip}format=rgb24"
        return spdl.io.decode_packets(spdl.io.demux_image(path), filter_desc=filters)

    def join(frames):
        images = spdl.io.to_torch(spdl.io.convert_frames(frames)).permute(0, 3, 1, 2)
        return (images.float().sub_(mean).div_(std),)

    cores = len(os.sched_getaffinity(0))
    steps = PipelineBuilder().add_source(forever(paths)).pipe(decode, concurrency=cores).aggregate(32).pipe(join)
    pipeline = steps.add_sink(2).build(num_threads=cores)
    pipeline.start()
    return pipeline


def rivals():
    """TurboLoader and SPDL take part if they are installed: pip install turboloader spdl. SPDL needs FFmpeg."""
    root = photos()
    with tempfile.TemporaryDirectory() as scratch:
        contenders = {}
        if importlib.util.find_spec("turboloader"):
            with tarfile.open(archive := f"{scratch}/photos.tar", "w") as file:
                for number, path in enumerate(root.glob("train/*/*.jpg")):
                    file.add(path, f"{number:06}.jpg")
            contenders["TurboLoader, from a tar file"] = _drain(lambda: _turboloader(archive))
        contenders["ImageFolder, 2 workers"] = _drain(lambda: stock.image_folder(root, 224, 2))
        if importlib.util.find_spec("spdl"):
            contenders["SPDL"] = _drain(lambda: _spdl(root))
        for name, value in (("transforms", "fused"), ("loader", "dali")):
            contenders[f"ImageFolder, {name}={value}"] = _attached(
                lambda: stock.image_folder(root, 224, 0), **{name: value}
            )
        for loader in ("torch", "dali"):
            contenders[f"our DataModule, loader={loader}"] = _drain(
                ImageFolderDataModule(root, loader=loader).train_dataloader
            )
        report(
            "The loader alone: random resized crops of 224 px, flipped and normalised",
            side_by_side(contenders, rounds=3, warmup=8),
        )


def growth():
    print("\nThe Dataset of JPEGs, with transforms=fused cache=ram workers=2")
    originals = sorted(photos().glob("train/*/*.jpg"))[::2]
    for copies in (1, 10):
        with tempfile.TemporaryDirectory(dir=photos().parent) as scratch:
            for copy in range(copies):
                for path in originals:
                    (target := Path(scratch, "train", path.parent.name)).mkdir(parents=True, exist_ok=True)
                    os.link(path, target / f"{copy}-{path.name}")
            process = multiprocessing.get_context("fork").Process(target=_one_epoch, args=(scratch,))
            process.start()
            process.join()


def _one_epoch(root):
    model, loader = ordinary.jpegs(0, root)
    rank, times, sizes = psutil.Process(), [time.perf_counter()], []

    def step(samples):
        times.append(time.perf_counter())
        if len(times) == len(loader) - 4:  # while the workers are still there
            memory = [process.memory_full_info() for process in (rank, *rank.children())]
            sizes.extend([sum(part.pss for part in memory) / 2**20, max(part.uss for part in memory[1:]) / 2**20])

    trainer = lightning.Trainer(**stock.trainer_arguments(step) | {"max_epochs": 1})
    trainperf.attach(trainer, trainperf.Settings(transforms="fused", cache="ram", workers=2))
    trainer.fit(stock.Classifier(model), loader)
    print(
        f"  {len(loader.dataset):6,} images: {times[1] - times[0]:.1f} s to the first step, {times[-1] - times[1]:.1f} s "
        f"an epoch, {sizes[0]:.0f} MB in all, {sizes[1]:.0f} MB of a worker's own",
        flush=True,
    )


def accuracy():
    print("\nFashion-MNIST after one epoch, on seeds 0 to 2")
    held_out = DataLoader(ordinary.Fashion(FASHION, "t10k", transforms.Compose(ordinary.FASHION_FLOATS)), 500)
    for setting in ("original", "fused"):
        reached = []
        for seed in range(3):
            lightning.seed_everything(seed, verbose=False)
            model, loader = ordinary.fashion(0, FASHION)
            trainer = lightning.Trainer(
                **stock.trainer_arguments(lambda _: None) | {"max_epochs": 1, "limit_val_batches": 1.0}
            )
            trainperf.attach(trainer, trainperf.Settings(transforms=setting)).fit(
                stock.Classifier(model), loader, held_out
            )
            reached.append(float(trainer.callback_metrics["val_acc"]))
        print(
            f"  transforms={setting:<9} {statistics.mean(reached):.4f} ({', '.join(f'{value:.4f}' for value in reached)})",
            flush=True,
        )
