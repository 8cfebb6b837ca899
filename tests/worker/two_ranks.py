"""A script whose own Trainer has two ranks."""

import sys
from pathlib import Path

import lightning as L

sys.path.insert(0, str(Path(__file__).parents[1]))
import projects

L.seed_everything(0)
L.Trainer(devices=2, accelerator="cpu", max_epochs=2, logger=False).fit(*projects.cnn(sys.argv[1]))
