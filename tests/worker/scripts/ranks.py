"""A project with two ranks of its own, which it would spawn, and no seed."""

import json
import os
import random
import sys
import time

import lightning
import numpy as np
import torch


def record(event, **facts):
    with open(os.environ.get("RECORD", "record.jsonl"), "a") as file:
        file.write(json.dumps({"event": event, **facts}) + "\n")


class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def on_train_end(self):
        record("train", rank=self.global_rank, drawn=[random.random(), np.random.rand(), float(torch.rand(1))])

    def teardown(self, stage):
        if self.global_rank == 0:  # the other rank is done first
            time.sleep(1)

    def training_step(self, batch, batch_idx):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


if __name__ == "__main__":
    record("start", rank=os.environ.get("LOCAL_RANK") if "--asks-for-rank" in sys.argv else None)
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp_spawn", max_steps=2)
    trainer.fit(Net(), torch.utils.data.DataLoader(torch.randn(16, 2), 4, shuffle=True))
