"""Writes this folder's files. Run it with the Python of commit 426bae6, and with the folder above on PYTHONPATH."""

import contextlib
import os
import re
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import lightning
import torch
from project import build

import trainperf

HERE = Path(__file__).resolve().parent
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class SaveAfterTwoSteps(lightning.Callback):
    """At the point where `ModelCheckpoint(every_n_train_steps=2)` saves, which would also store its folder's path."""

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 2 and not Path("mid_epoch.ckpt").exists():
            trainer.save_checkpoint("mid_epoch.ckpt")


def train(settings, **arguments):
    lightning.seed_everything(0)
    module, *loaders = build()
    trainer = trainperf.Trainer(trainperf.Settings(accelerator="cpu", **settings), max_epochs=1, **QUIET, **arguments)
    trainer.fit(module, *loaders)
    return module, trainer


def python(*words):
    subprocess.run([sys.executable, *words], check=True)


def scrubbed(text):
    text = text.replace(os.getcwd(), "/project").replace(sys.prefix, "/venv")
    return re.sub(rf"\b{re.escape(socket.gethostname())}\b", "host", text)


def main():
    shutil.copy(HERE.parent / "project.py", ".")
    module, _ = train({"micro_batch_size": 4}, callbacks=[SaveAfterTwoSteps()])
    torch.save(module.state_dict(), HERE / "weights.pt")
    python(str(HERE / "make.py"), "sharded")
    recipe = "recipe=custom", "recipe.target=project.py:build", "accelerator=cpu", "max_epochs=2"
    sweep = "micro_batch_size=null,4", "seed=0,1", "cudnn_benchmark=true"
    python("-m", "trainperf", "run", "-m", *recipe, *sweep, "--json", "run.json")
    trainperf.Settings(precision="bf16", devices=[0, 2], micro_batch_size="auto", workers=0).save("settings.yaml")

    trial = sorted(Path("trainperf-runs").glob("2*"))[0]
    shutil.copy("mid_epoch.ckpt", HERE)
    shutil.copytree("sharded", HERE / "sharded", dirs_exist_ok=True)
    shutil.copytree(trial, HERE / "trial", dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.html", "log.txt"))
    with contextlib.closing(sqlite3.connect("mlflow.db")) as store:
        (HERE / "mlflow.sql").write_text(scrubbed("\n".join(store.iterdump())) + "\n")
    for name in ("run.json", "settings.yaml"):
        (HERE / name).write_text(scrubbed(Path(name).read_text()))
    for file in (HERE / "trial").glob("*.json*"):
        file.write_text(scrubbed(file.read_text()))


if sys.argv[1:] == ["sharded"]:
    train({"devices": 2, "strategy": "fsdp"}, sharded_checkpoints=True)[1].save_checkpoint("sharded")
else:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        main()
