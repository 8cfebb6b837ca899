"""A planted project as a plain script, for the peers: script.py lightning|loop NAME STEPS [SLOWDOWN]."""

import sys

import lightning
import planted
import torch

kind, name, steps, *slowdown = sys.argv[1:]
module, loader = getattr(planted, name)(*map(float, slowdown))
overrides = planted.CASES.get(name, [[]])[0]
if {"channels_last=true", "preset=fast"} & set(overrides):
    module.to(memory_format=torch.channels_last)
if kind == "lightning":
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(max_steps=int(steps), accelerator="cpu", devices=1 + ("devices=2" in overrides), **quiet).fit(
        module, loader
    )
else:
    optimizer = module.configure_optimizers()
    for step, batch in zip(range(int(steps)), loader, strict=False):
        optimizer.zero_grad()
        module.training_step(batch, step).backward()
        optimizer.step()
        module.on_train_batch_end(None, batch, step)
