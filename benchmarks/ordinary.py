"""Four trainings as they are usually written, with no thought of trainperf: `python ordinary.py KIND WORKERS [DATA]`.

Each prints the samples of its steps as it goes.
"""

import gzip
import sys
from pathlib import Path

import lightning
import numpy as np
import stock
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset
from torchvision import transforms


def table(workers, data=None):
    inputs = torch.randn(200_000, 64)
    rows = TensorDataset(inputs, inputs[:, :10].argmax(1))
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
    return model, DataLoader(rows, 512, shuffle=True, num_workers=workers)


class Fashion(Dataset):
    def __init__(self, folder, prefix, transform):
        def read(name, header):
            return np.frombuffer(gzip.open(Path(folder, f"{prefix}-{name}-ubyte.gz")).read(), np.uint8, offset=header)

        self.images, self.labels = read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8)
        self.transform = transform

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.images[index])), int(self.labels[index])


FASHION_FLOATS = [transforms.ToTensor(), transforms.Normalize((0.286,), (0.353,))]


def fashion(workers, data):
    augment = transforms.Compose(
        [transforms.RandomCrop(28, padding=2), transforms.RandomHorizontalFlip(), *FASHION_FLOATS]
    )
    layers = [nn.Conv2d(1, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU(), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(32 * 7 * 7, 10))
    return model, DataLoader(Fashion(data, "train", augment), 128, shuffle=True, num_workers=workers)


class Jpegs(Dataset):
    def __init__(self, root, transform):
        self.paths, self.transform = sorted(Path(root).glob("*/*.jpg")), transform
        self.classes = sorted({path.parent.name for path in self.paths})

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        path = self.paths[index]
        return self.transform(Image.open(path).convert("RGB")), self.classes.index(path.parent.name)


def jpegs(workers, data):
    steps = [transforms.Resize(72), transforms.RandomCrop(64), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    images = Jpegs(f"{data}/train", transforms.Compose([*steps, stock.NORMALISE]))
    return stock.three_layer_cnn(), DataLoader(images, 32, shuffle=True, num_workers=workers)


def folder(workers, data):
    return stock.three_layer_cnn(), stock.image_folder(data, 64, workers)


if __name__ == "__main__":
    kind, workers, *data = sys.argv[1:]
    model, loader = globals()[kind](int(workers), *data)
    trainer = lightning.Trainer(**stock.trainer_arguments(lambda samples: print(samples, flush=True)))
    trainer.fit(stock.Classifier(model), loader)
