"""Writes this folder's files. Run it with the Python of commit 2275599, and with the folder above on PYTHONPATH."""

import contextlib
import json
import os
import re
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import lightning
import torch
from project import build

import trainperf
from trainperf.tracking.tracker import Tracker

HERE = Path(__file__).resolve().parent
RUNS = Path("trainperf-runs")
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
TRAINPERF = sys.executable, "-m", "trainperf"
FUNCTION = "recipe=custom", "recipe.target=project.py:build", "accelerator=cpu"
COMMAND = "--", "python", "train.py"


class SaveAfterTwoSteps(lightning.Callback):
    """At the point where `ModelCheckpoint(every_n_train_steps=2)` saves, which would also store its folder's path."""

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 2:
            trainer.save_checkpoint("mid_epoch.ckpt")


def train(settings, **arguments):
    lightning.seed_everything(0)
    module, *loaders = build()
    trainer = trainperf.Trainer(trainperf.Settings(accelerator="cpu", **settings), max_epochs=1, **QUIET, **arguments)
    trainer.fit(module, *loaders)
    return module, trainer


def call(*words):
    subprocess.run(words, check=True)


def checkpoints_and_settings():
    module, _ = train({"micro_batch_size": 4}, callbacks=[SaveAfterTwoSteps()])
    torch.save(module.state_dict(), "weights.pt")
    call(sys.executable, __file__, "sharded")
    settings = {"precision": "bf16", "devices": [0, 2], "micro_batch_size": "auto", "workers": 0}
    trainperf.Settings(**settings, checkpointing="2full+4ops", transforms="fused", compile="none").save("settings.yaml")


def finished_trials():
    sweep = "max_epochs=2", "micro_batch_size=null,4", "seed=0,1", "cudnn_benchmark=true"
    call(*TRAINPERF, "run", "-m", *FUNCTION, *sweep, "--json", "run.json")
    sweep = "fused_optimizer=null,true", "experiment=command", "save=full"
    call(*TRAINPERF, "run", "-m", *sweep, "--json", "command.json", *COMMAND, "--api-key", "not-a-real-key")
    choices = dict.fromkeys(trainperf.Settings().as_dict(), "null") | {"micro_batch_size": "1,8", "precision": "fp32"}
    words = [f"{key}={values}" for key, values in choices.items()]
    call(*TRAINPERF, "tune", "budget=120", "experiment=command", *words, *COMMAND, "--epochs", "3000")
    firsts = (json.loads(Path(name).read_text())["trials"][0] for name in ("run.json", "command.json"))
    return [*(Path(trial["folder"]) for trial in firsts), next(RUNS.glob("*/tuning.json")).parent]


def undelivered_trials():
    """One finished while the store was out of reach. The other's command was killed as it trained."""
    with mock.patch.object(Tracker, "deliver", side_effect=ConnectionError):
        settings = trainperf.Settings(accelerator="cpu", cudnn_benchmark=True)
        unsent = Path(trainperf.run("project.py:build", settings, max_epochs=2, seed=2).folder)
    marker = RUNS / ".open" / unsent.name
    marker.unlink()  # or the next command would deliver it
    before = set(RUNS.iterdir())
    process = subprocess.Popen([*TRAINPERF, "run", "experiment=killed", *COMMAND, "--epochs", "100000"])
    while not (found := [folder for folder in set(RUNS.iterdir()) - before if (folder / "resume.ckpt").exists()]):
        time.sleep(0.02)
    process.kill()
    time.sleep(5)
    marker.touch()
    return [unsent, *found]


def keep(source, name):
    """Copy a file without what names this machine."""
    (target := HERE / name).parent.mkdir(parents=True, exist_ok=True)
    if source.suffix in (".ckpt", ".pt", ".distcp") or source.name == ".metadata":
        assert os.getcwd().encode() not in source.read_bytes(), source
        shutil.copy(source, target)
        return
    text = source.read_text().replace(os.getcwd(), "/project").replace(sys.prefix, "/venv")
    text = text.replace(str(Path(trainperf.__file__).parents[1]), "/venv/site-packages")
    text = re.sub(r"/[^\s\"']*/site-packages", "/venv/site-packages", text)
    text = re.sub(rf"\b{re.escape(socket.gethostname())}\b", "host", text)
    target.write_text(text)


def main():
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    for name in ("project.py", "train.py"):
        shutil.copy(HERE.parent / name, ".")
    checkpoints_and_settings()
    folders = [*finished_trials(), *undelivered_trials()]
    with contextlib.closing(sqlite3.connect("mlflow.db")) as store:
        Path("mlflow.sql").write_text("\n".join(store.iterdump()) + "\n")

    names = "mlflow.sql run.json command.json settings.yaml tuned.yaml mid_epoch.ckpt weights.pt"
    for file in (*map(Path, names.split()), *Path("sharded").iterdir()):
        keep(file, file)
    in_trials = [file for folder in folders for file in (RUNS / folder.name).iterdir() if file.is_file()]
    for file in (*in_trials, *RUNS.glob(".open/*"), *RUNS.glob(".index/tune-*")):
        if file.suffix != ".html" and file.name != ".lock":
            keep(file, "runs" / file.relative_to(RUNS))


if sys.argv[1:] == ["sharded"]:
    train({"devices": 2, "strategy": "fsdp"}, sharded_checkpoints=True)[1].save_checkpoint("sharded")
else:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        main()
