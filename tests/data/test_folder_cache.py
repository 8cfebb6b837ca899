import pickle

import pytest
import torch
from helpers import photo_folder
from PIL import Image
from torch.utils.data import ConcatDataset, Subset, TensorDataset
from torchvision.datasets import ImageFolder

from trainperf.data.loaders.folder_cache import use_cache


class Resizing:
    def __init__(self):
        self.side, self.opened = 8, set()

    def __call__(self, path):
        self.opened.add(path)
        return Image.open(path).convert("RGB").resize((self.side, self.side))


@pytest.fixture
def folder():
    return ImageFolder(photo_folder("photos", 3, 1) + "/train", loader=Resizing())


def test_the_users_own_data_set_reads_the_cache_and_follows_later_changes(folder):
    loader, expected = folder.loader, folder[1][0].tobytes()
    train, val = Subset(folder, [0, 1]), ConcatDataset([Subset(folder, [2])])
    undos = [use_cache(data, "ram") for data in (train, val, train)]
    loader.opened.clear()
    assert train[1][0].tobytes() == expected
    folder.transform = lambda image: image.size
    assert train[0][0] == val[0][0] == (8, 8) and not loader.opened
    folder.loader.side = 4
    assert train[0][0] == (4, 4) and loader.side == 4
    for undo in undos:
        undo()
    assert folder.loader is loader


def test_another_kind_of_data_set_is_left_as_it_is(folder):
    loader = folder.loader
    assert use_cache(ConcatDataset([folder, TensorDataset(torch.zeros(2))]), "ram") is None
    assert folder.loader is loader


def test_a_pickled_data_set_outlives_its_cache(folder):
    expected, undo = folder[0][0].tobytes(), use_cache(folder, "ram")
    pickled = pickle.dumps(folder)
    assert not isinstance(pickle.loads(pickled).loader, Resizing)
    undo()
    assert isinstance(pickle.loads(pickled).loader, Resizing) and pickle.loads(pickled)[0][0].tobytes() == expected
