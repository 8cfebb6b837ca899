"""Loops of many shapes. The file that SHAPE names chooses one, after the point at which trials park the script."""

import atexit
import itertools
import json
import os
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset


def record(event, **details):
    with open(os.environ["RECORD"], "a") as file:
        print(json.dumps({"event": event, "pid": os.getpid(), **details}), file=file)


class Slow(TensorDataset):
    def __getitem__(self, index):
        time.sleep(0.001)
        return super().__getitem__(index)


class Script:
    def __init__(self):
        torch.manual_seed(3)
        self.x = torch.randn(96, 6)
        self.y = (self.x[:, 0] > 0).long()
        self.model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 2))
        self.train = DataLoader(TensorDataset(self.x, self.y), 4, shuffle=True)
        self.validation = DataLoader(Slow(self.x.repeat(4, 1), self.y.repeat(4)), 8)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.01)
        self.mean = torch.cat([x for x, _ in self.train]).mean(0)

    def backward(self, x, y):
        F.cross_entropy(self.model(x - self.mean), y).backward()

    def update(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def epochs(self, epochs=5):
        """With accumulation, a schedule that raises after its last step, and a validation."""
        schedule = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, 0.01, total_steps=epochs * 12)
        for _ in range(1, epochs + 1):
            self.model.train()
            for index, (x, y) in enumerate(self.train):
                self.backward(x, y)
                if index % 2:
                    self.update()
                    schedule.step()
            self.model.eval()
            with torch.no_grad():
                for x, _ in self.validation:
                    self.model(x)
            torch.save(self.model.state_dict(), "final.pt")

    def one_epoch(self):
        self.epochs(1)

    def counted(self):
        """No DataLoader."""
        step, most = 0, 39
        while True:
            for _ in range(3):
                rows = torch.randint(96, (4,))
                self.backward(self.x[rows], self.y[rows])
            self.update()
            step += 1
            if step > most:
                break

    def sliced(self):
        for _ in range(3):
            for start in range(0, len(self.x), 8):
                self.backward(self.x[start : start + 8], self.y[start : start + 8])
                self.update()

    def capped(self):
        steps = 0
        for _ in range(10**6):
            for x, y in self.train:
                self.backward(x, y)
                self.update()
                steps += 1
                if steps >= 60:
                    return

    def endless(self):
        for x, y in itertools.cycle(self.train):
            self.backward(x, y)
            self.update()

    def indexed(self):
        """It relies on the loader's length."""
        for _ in range(2):
            seen = [False] * len(self.train)
            for index, (x, y) in enumerate(self.train):
                self.backward(x, y)
                self.update()
                seen[index] = True

    def failing(self):
        for index, (x, y) in enumerate(self.train):
            self.backward(x, y)
            self.update()
            if index == 5:
                raise KeyError("its own")

    def diverging(self):
        self.mean *= torch.nan
        try:
            self.endless()
        finally:
            record("after_fit")


def main(arguments=()):
    record("start")
    atexit.register(record, "atexit") if __name__ == "__main__" else None
    script = Script()
    record("loaded", modules=[name for name in ("lightning", "hydra", "mlflow") if name in sys.modules])
    getattr(script, Path(os.environ["SHAPE"]).read_text())()
    record("after_fit")


if __name__ == "__main__":
    main()
