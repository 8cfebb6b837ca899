"""The project as a command."""

import argparse

import lightning
from project import build

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--api-key")
lightning.seed_everything(0)
trainer = lightning.Trainer(max_epochs=parser.parse_args().epochs, accelerator="cpu", enable_checkpointing=False)
trainer.fit(*build())
