"""Run an unedited Lightning script as if its author had set some flags: `python flags.py JSON SCRIPT ARGUMENTS...`.

This is how the rivals' choices get into a script. It uses nothing of trainperf.
"""

import functools
import json
import runpy
import sys

import lightning
import torch
from torch.utils.data import DataLoader, RandomSampler


def at_fit(words, action):
    """Run the script, with `action(fit, trainer, module, train, val)` in the place of `Trainer.fit`."""
    fit = lightning.Trainer.fit

    def replaced(trainer, module, train=None, val=None, datamodule=None):
        if datamodule:
            train, val = datamodule.train_dataloader(), datamodule.val_dataloader()
        action(fit, trainer, module, train, val)

    lightning.Trainer.fit, sys.argv = replaced, list(words)
    runpy.run_path(words[0], run_name="__main__")


def with_workers(loader, flags):
    if "workers" not in flags:
        return loader
    options = {"persistent_workers": True, "prefetch_factor": flags.get("prefetch")} if flags["workers"] else {}
    options |= {"shuffle": isinstance(loader.sampler, RandomSampler), "drop_last": loader.drop_last}
    return DataLoader(loader.dataset, loader.batch_size, num_workers=flags["workers"], **options)


def fit_with(flags, fit, trainer, module, train, val):
    if flags.get("threads"):
        torch.set_num_threads(flags["threads"])
    if flags.get("channels_last"):
        module.to(memory_format=torch.channels_last)
    if flags.get("precision"):
        trainer.strategy.precision_plugin = lightning.pytorch.plugins.MixedPrecision(flags["precision"], "cpu")
    if flags.get("compile"):
        module.model.compile(mode=flags["compile"])
    if flags.get("fused"):
        for optimizer in (torch.optim.Adam, torch.optim.AdamW):
            optimizer.__init__.__kwdefaults__["fused"] = True
    fit(trainer, module, with_workers(train, flags), with_workers(val, flags))


if __name__ == "__main__":
    at_fit(sys.argv[2:], functools.partial(fit_with, json.loads(sys.argv[1])))
