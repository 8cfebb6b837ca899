"""Input settings in a plain loop, with no trainer."""

import contextlib
import random

import numpy as np
import torch

from trainperf.data.loader.context import LoaderContext
from trainperf.data.loader.prepare import prepare_dataloader
from trainperf.records.applied import Ledger
from trainperf.settings import Settings


@contextlib.contextmanager
def prepared(loader, /, stage="train", skips_failures=False, **settings):
    """Yields the loader to iterate, and the ledger."""
    ledger = Ledger(Settings(**settings), skips_failures=skips_failures)
    with contextlib.ExitStack() as undo:
        yield prepare_dataloader(loader, ledger.asked, LoaderContext(), undo, stage=stage, ledger=ledger).loader, ledger


def train_on(loader, epochs=2, after_step=None):
    """Every batch as lists, each with the random number that a step would draw."""
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    seen = []
    for _ in range(epochs):
        for batch in loader:
            seen.append((as_lists(batch), torch.rand(()).item()))
            if after_step:
                after_step(loader, len(seen))
    return seen


def as_lists(batch):
    return [as_lists(part) for part in batch] if isinstance(batch, list | tuple) else np.asarray(batch).tolist()


def against_original(make, settings, **options):
    """Asserts that the training is the same to the bit, and returns the ledger. `make` gives a new loader."""
    expected = train_on(make(), **options)
    with prepared(make(), **settings) as (loader, ledger):
        assert train_on(loader, **options) == expected
    return ledger
