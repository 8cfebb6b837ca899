"""Run a training function as `trainperf exec` would run it as a script, in this process."""

import contextlib
import random
import warnings

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from trainperf import Settings
from trainperf.integrations.torch.watcher import watch


@contextlib.contextmanager
def watching(settings=None, on_begin=None, **options):
    """Yields the watcher, whose `loop` is set once a training has begun."""

    def begin(loop):
        loop.monitor.probes = False
        if on_begin:
            on_begin(loop)
        loop.configure(settings if isinstance(settings, Settings) else Settings(**settings or {}), **options)

    seed()
    watcher = watch(begin)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield watcher
            if watcher.loop:
                watcher.loop.finish()
    finally:
        watcher.close()


def watched(script, settings=None, on_begin=None, **options):
    """What the script returns, and the loop."""
    with watching(settings, on_begin, **options) as watcher:
        result = script()
    return result, watcher.loop


def plain(script):
    seed()
    return script()


def seed():
    torch.manual_seed(0)
    random.seed(0)


def distance(first, second):
    """The largest difference between the weights and buffers of two models."""
    pairs = zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    return max((a.double() - b.double()).abs().max().item() for a, b in pairs)


class Images(Dataset):
    def __init__(self, count=24):
        generator = torch.Generator().manual_seed(count)
        self.images = torch.randn(count, 3, 8, 8, generator=generator)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.images[index], index % 4


class Sentences(Dataset):
    def __init__(self, count=24):
        generator = torch.Generator().manual_seed(count)
        self.mask = (torch.arange(32) < torch.randint(3, 9, (count, 1), generator=generator)).long()
        self.tokens = torch.randint(1, 50, (count, 32), generator=generator) * self.mask

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        return {"input_ids": self.tokens[index], "attention_mask": self.mask[index], "labels": index % 2}


def images(count=24, **options):
    return DataLoader(Images(count), 6, **options)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)

    def forward(self, x):
        return x + self.norm(self.conv(x)).relu()


class Net(nn.Module):
    def __init__(self, classes=4):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), Block(), Block())
        self.head = nn.Linear(4, classes)

    def forward(self, x):
        return self.head(self.features(x).mean((2, 3)))


def bert(kind="BertForSequenceClassification"):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.BertConfig(vocab_size=50, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)
    return getattr(transformers, kind)(config)
