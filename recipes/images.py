"""The image datasets. Each function is the `_target_` of an option of the data group, whose `name` is only a label."""

import functools
import gzip
from pathlib import Path
from typing import Any

import numpy as np

from trainperf._utils.files import cache_dir, replacing
from trainperf.data.image_folder.augmentation import CropAugmentation
from trainperf.data.image_folder.module import ImageDataModule, ImageFolderDataModule
from trainperf.data.image_folder.sources import ImageArrays
from trainperf.errors import ConfigError
from trainperf.recipes.extras import require_torchvision
from trainperf.recipes.instantiate import create_data, wrong_kind
from trainperf.settings import Settings

Splits = tuple[ImageArrays, ImageArrays]


class ArrayData(ImageDataModule):
    """Small images that are all in memory."""

    def __init__(
        self, splits: Splits, transform: CropAugmentation, batch_size: int, epochs: int, classes: int = 10
    ) -> None:
        super().__init__(transform, Settings(batch_size=batch_size), drop_last=True)
        self.splits, self.epochs_to_train, self.num_classes = splits, epochs, classes
        self.classes = [str(label) for label in range(classes)]
        self.synthetic = False

    def sources(self) -> Splits:
        return self.splits


class FolderData(ImageFolderDataModule):
    epochs_to_train = 3


ImageData = ArrayData | ImageFolderDataModule


def image_data(data: Any = None) -> Any:
    """As `create_data`. A DataModule of the user's needs `num_classes`, and `size` unless that is 224."""
    made = create_data(data)
    if type(made).__module__.startswith("trainperf.") and not isinstance(made, ImageData):
        raise wrong_kind(data, "digits")
    if isinstance(made, ImageFolderDataModule) and len(made.classes) == 1 and made.layout != "classes":
        raise ConfigError(  # it would score 100% and learn nothing
            f"{made.root} has only the class {made.classes[0]}. Put each class in a folder of its own, "
            "or set data.layout=classes to train on one."
        )
    if not hasattr(made, "num_classes"):
        raise ConfigError(f"{type(made).__name__} needs the attribute num_classes, for the model's last layer.")
    return made


def inputs_of(images: Any) -> dict[str, Any]:
    if isinstance(images, ImageDataModule):
        return {key: getattr(images.transform, key) for key in ("size", "mean", "std")}
    return {"size": getattr(images, "size", 224)}


def facts_of(images: Any) -> dict[str, Any]:
    """The arguments of a Classifier that its data decides."""
    classes = [str(name) for name in getattr(images, "classes", range(images.num_classes))]
    return {"classes": classes, "inputs": inputs_of(images), "scored": not getattr(images, "synthetic", False)}


def digits(size: int = 16, batch_size: int = 64, name: str = "digits") -> ArrayData:
    """The UCI handwritten digits that scikit-learn bundles: 1,797 scans of 8 x 8. Every fifth is for validation."""
    table = _digits_table()
    images, labels = (table[:, :-1] * 255 // 16).astype(np.uint8).reshape(-1, 8, 8), table[:, -1]
    held_out = np.arange(len(labels)) % 5 == 0
    splits = _as_rgb(images[~held_out], labels[~held_out]), _as_rgb(images[held_out], labels[held_out])
    return ArrayData(splits, CropAugmentation(size, 1, False, 1, (0.305,) * 3, (0.376,) * 3), batch_size, epochs=10)


def _digits_table() -> np.ndarray:
    """A row of 64 pixels and the label for each scan. Cached: importing scikit-learn adds a second to a trial."""
    path = cache_dir() / "digits-v1.npy"
    if not path.exists():
        from sklearn.datasets import load_digits

        with replacing(path) as file:
            np.save(file, np.column_stack(load_digits(return_X_y=True)).astype(np.int64))
    return np.load(path)


def fashion_mnist(
    root: str | None = None, size: int = 28, batch_size: int = 128, name: str = "fashion_mnist"
) -> ArrayData:
    transform = CropAugmentation(size, 1, False, 1, (0.286,) * 3, (0.353,) * 3)
    return ArrayData(_fashion_mnist(root), transform, batch_size, epochs=3)


@functools.cache
def _fashion_mnist(root: str | None) -> Splits:
    base = Path(root).expanduser() if root else cache_dir("downloads")
    folders = base, base / "FashionMNIST/raw", base / "raw"
    if not any(any(folder.glob("t10k-labels*")) for folder in folders):
        _torchvision_dataset("FashionMNIST", base, train=True, download=root is None)

    def read(name: str, header: int) -> np.ndarray:
        paths = [path for folder in folders for path in (folder / name, folder / f"{name}.gz") if path.is_file()]
        if not paths:
            raise ConfigError(f"data.root={base} lacks Fashion-MNIST's {name}.gz.")
        raw = paths[0].read_bytes()
        return np.frombuffer(gzip.decompress(raw) if raw[:2] == b"\x1f\x8b" else raw, np.uint8, offset=header)

    def split(prefix: str) -> ImageArrays:
        images = read(f"{prefix}-images-idx3-ubyte", 16).reshape(-1, 28, 28)
        return _as_rgb(images, read(f"{prefix}-labels-idx1-ubyte", 8).astype(np.int64))

    return split("train"), split("t10k")


def cifar10(root: str | None = None, size: int = 32, batch_size: int = 128, name: str = "cifar10") -> ArrayData:
    transform = CropAugmentation(size, 0.64, True, 1, (0.491, 0.482, 0.447), (0.247, 0.243, 0.262))
    return ArrayData(_cifar10(root), transform, batch_size, epochs=10)


@functools.cache
def _cifar10(root: str | None) -> Splits:
    base = Path(root).expanduser() if root else cache_dir("downloads")
    base = base.parent if base.name == "cifar-10-batches-py" else base
    # With the archive in place, torchvision unpacks it and fetches nothing.
    download = root is None or (base / "cifar-10-python.tar.gz").exists()
    train, test = (_torchvision_dataset("CIFAR10", base, train=train, download=download) for train in (True, False))
    return ImageArrays(train.data, np.array(train.targets)), ImageArrays(test.data, np.array(test.targets))


def image_folder(root: str | None, size: int = 224, name: str = "image_folder", **options: Any) -> FolderData:
    if not root:
        raise ConfigError("data=image_folder needs the folder: data.root=PATH.")
    return FolderData(root, size, drop_last=True, **options)


def synthetic(
    size: int = 64, samples: int = 1024, classes: int = 10, batch_size: int | None = None, name: str = "synthetic"
) -> ArrayData:
    """Noise with random labels."""
    rng = np.random.default_rng(0)
    # Each sample starts one pixel further into the same noise, so any number of them fits in memory.
    noise = rng.integers(0, 256, 3 * (size * size + samples), np.uint8)
    images = np.lib.stride_tricks.as_strided(noise, (samples, size, size, 3), (3, 3 * size, 3, 1))
    train = ImageArrays(images, rng.integers(0, classes, samples))
    held_out = max(1, samples // 16)
    splits = train, ImageArrays(images[:held_out], train.labels[:held_out])
    data = ArrayData(splits, CropAugmentation(size, 1, False, 1), batch_size or 32, epochs=1, classes=classes)
    data.synthetic = True
    return data


def _as_rgb(images: np.ndarray, labels: np.ndarray) -> ImageArrays:
    """Grey images with three channels, which every model takes."""
    return ImageArrays(np.repeat(images[..., None], 3, axis=3), labels)


def _torchvision_dataset(name: str, base: Path, **options: Any) -> Any:
    datasets = require_torchvision().datasets
    try:
        return getattr(datasets, name)(base, **options)
    except (OSError, RuntimeError) as error:
        problem = (
            f"could not be downloaded ({str(error).splitlines()[0]})" if options["download"] else f"is not in {base}"
        )
        raise ConfigError(f"{name} {problem}. Point data.root at a folder that holds its files.") from None
