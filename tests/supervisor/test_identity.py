"""`resume` and `compare` notice changed code and data, and nothing else."""

import os
import shutil
from pathlib import Path

import pytest
from helpers import PROJECTS, trial

from trainperf.analysis.grouping import compare_runs
from trainperf.records.trial import Options, Recipe, Trial
from trainperf.supervisor.identity import Identities
from trainperf.supervisor.session import Session

SCRIPT = """
import nets
import yaml
from shared_code import layers
@hydra.main(config_path="conf")
def main():
    table, photos = read_csv("tables/a.csv"), ImageFolder("photos")
    table.to_csv("scores.csv")
    Trainer(default_root_dir="stuff")
"""
INPUTS = {
    "app/train.py": "code",
    "app/nets.py": "code",
    "app/models/big.py": "code",
    "app/conf/config.yaml": "code",
    "shared_code/layers.py": "code",
    "tables/a.csv": "data",
    "photos/cat/1.jpg": "data",
    "by_config/1.npy": "data",
    "by_argument.txt": "data",
}
OTHERS = [
    "yaml/run/copy.py",
    "scores.csv",
    "stuff/x.bin",
    "elsewhere/a.csv",
    "tuned.yaml",
    "trainperf-runs/a/result.json",
    "mlflow.db",
]
COMMAND = Trial(
    recipe=Recipe.for_command(["python", "app/train.py", "--vocab", "by_argument.txt", "--out-dir", "elsewhere"])
)


def write(name, text="# one\n"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    with open(name, "a") as file:
        file.write(text)


@pytest.fixture
def project():
    for name in (*INPUTS, *OTHERS, "app/plot.py"):
        write(name)
    write("app/train.py", SCRIPT)
    write("app/conf/config.yaml", "_target_: models.big.Net\nfeatures: by_config\noutput_dir: elsewhere\n")


def identity(of=COMMAND):
    return Identities().key(of, ""), Identities().inputs(of)


@pytest.mark.parametrize("name", INPUTS)
def test_a_change_to_what_a_command_uses_is_noticed(project, name):
    key, inputs = identity()
    write(name, "# two\n")
    new_key, new_inputs = identity()
    assert new_key != key and [kind for kind in inputs if inputs[kind] != new_inputs[kind]] == [INPUTS[name]]


def test_outputs_new_times_and_a_move_change_nothing(project, monkeypatch, tmp_path_factory):
    before = identity()
    for name in OTHERS:
        write(name, "# two\n")
    for name in INPUTS:
        os.utime(name, (1, 1))
    monkeypatch.chdir(shutil.copytree(".", tmp_path_factory.mktemp("moved") / "project"))
    assert identity() == before
    write("app/plot.py", "# two\n")
    assert identity()[1] == before[1]


def test_a_trial_is_the_same_only_with_the_same_config_code_and_data():
    names = "code/train.py", "code/nets.py", "data.csv"
    list(map(write, names))

    def key(**options):
        return identity(trial(f"{Path.cwd()}/code/train.py:build", args={"data_file": "data.csv"}, **options))[0]

    keys = [key(), key(seed=1)]
    assert key(resume=True, timeout=5) == keys[0]
    for name in names:
        write(name)
        keys.append(key())
    assert len(set(keys)) == 5


@pytest.mark.parametrize("content_files", [5000, 0])
def test_the_data_may_be_the_folder_that_holds_the_results(content_files, monkeypatch):
    monkeypatch.setattr("trainperf.supervisor.fingerprints._CONTENT_FILES", content_files)
    list(map(write, ["cat/1.jpg", "dog/1.jpg", "fox/1.jpg"]))
    data = {"name": "image_folder", "root": os.getcwd()}
    here = Trial(recipe=Recipe(name="convnet", target="trainperf.recipes.convnet:build", args={"data": data}))
    before = identity(here)
    list(map(write, ["mlflow.db", "out.json", "trainperf-runs/a/log.txt", "mlartifacts/a/log.txt"]))
    assert identity(here) == before
    shutil.rmtree("fox")
    assert identity(here)[0] != before[0]


@pytest.mark.slow
def test_real_runs_before_and_after_an_edit_and_a_failure_that_has_gone():
    write("train.py", f"import os, runpy, trainperf\nmlp = runpy.run_path({str(PROJECTS)!r})['mlp']\n")
    write("train.py", "def build():\n    if os.path.exists('.blocked'):\n        raise trainperf.Unsupported('no')\n")
    write("train.py", "    return mlp()\n")

    def run(**settings):
        return session.run(trial(f"{Path.cwd()}/train.py:build", settings, resume=True, save="none"), "a run")

    with Session(Options()) as session:
        Path(".blocked").touch()
        assert run().status == "unsupported"
        Path(".blocked").unlink()
        before = run()
        assert before.status == "ok" and run().run_id == before.run_id
        write("train.py", "# an edit\n")
        found = compare_runs([("", [before, run(threads=1)])])
    assert "the code differs: train.py" in found.rows[1].notes[0] and "the code differs" in found.recommendation
