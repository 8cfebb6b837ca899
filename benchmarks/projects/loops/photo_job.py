"""The data and the model of ../jpegs.py. Importing that would load Lightning, which these scripts do not use."""

import argparse
from pathlib import Path

from PIL import Image
from torch import nn
from torch.utils.data import Dataset
from torchvision import transforms


class Photographs(Dataset):
    def __init__(self, root, transform):
        self.paths, self.transform = sorted(Path(root).glob("*/*.jpg")), transform
        self.classes = sorted({path.parent.name for path in self.paths})

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        path = self.paths[index]
        return self.transform(Image.open(path).convert("RGB")), self.classes.index(path.parent.name)


def arguments():
    parser = argparse.ArgumentParser()
    parser.add_argument("--data", required=True, help="holds train/ and val/, each with a folder for each class")
    parser.add_argument("--epochs", type=int, default=14)
    parser.add_argument("--workers", type=int, default=0)
    return parser.parse_args()


def datasets(root):
    floats = [transforms.ToTensor(), transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
    augment = transforms.Compose(
        [transforms.Resize(72), transforms.RandomCrop(64), transforms.RandomHorizontalFlip(), *floats]
    )
    center = transforms.Compose([transforms.Resize(72), transforms.CenterCrop(64), *floats])
    return Photographs(f"{root}/train", augment), Photographs(f"{root}/val", center)


def cnn(classes):
    layers = []
    for inputs, outputs in ((3, 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))
