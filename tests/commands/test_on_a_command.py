"""The supervisor's side of `-- COMMAND`."""

import json
import shlex
import sys
from pathlib import Path

import pytest
from helpers import PROJECTS, start

import trainperf
from trainperf.analysis import space
from trainperf.records.trial import Options, Recipe, Trial
from trainperf.supervisor.identity import Identities
from trainperf.supervisor.session import Session, check_before_launch

SCRIPT = f"""
import sys, time
sys.path.append({str(PROJECTS.parent)!r})
import lightning
from projects import Supervised, loaders, mlp

class SlowInDouble(Supervised):
    def training_step(self, batch, batch_idx):
        time.sleep(0.05 if self.trainer.precision == "64-true" else 0.005)
        return super().training_step(batch, batch_idx)

trainer = lightning.Trainer(precision="64-true", max_epochs=4, accelerator="cpu", logger=False)
trainer.fit(SlowInDouble(mlp()[0].model), *loaders(6))
"""


def on(*words, settings=None, **options):
    recipe = Recipe.for_command([sys.executable, *words])
    return Trial(recipe=recipe, settings=trainperf.Settings(**settings or {}), options=Options(**options))


def test_a_command_may_have_the_devices_that_a_setting_needs():
    check_before_launch(on("train.py", settings={"tensor_parallel": 2}))
    with pytest.raises(trainperf.Unsupported, match="does not divide"):
        check_before_launch(on("train.py", settings={"tensor_parallel": 2, "devices": 1}))


def test_a_command_is_the_same_only_with_the_same_code_and_config():
    Path("src").mkdir()
    trial, names = on("src/train.py", "--config", "big.yaml"), ("src/train.py", "src/nets.py", "big.yaml")
    for name in names:
        Path(name).write_text("# one")
    keys = [Identities().key(trial, "")]
    for name in names:
        Path(name).write_text("# another")
        keys.append(Identities().key(trial, ""))
    assert len(set(keys)) == 4


def test_the_timeout_ends_a_script_that_hangs_before_fit():
    Path("train.py").write_text("import time; time.sleep(600)")
    with Session(Options(), first_node=False) as session:
        result = session.run(on("train.py", timeout=1), "hangs")
    assert result.status == "timeout" and "had not begun to train" in result.reason


@pytest.mark.exhaustive
def test_tune_starts_from_the_scripts_own_choices_and_ends_with_the_exec_line():
    Path("train.py").write_text(SCRIPT)
    words = [sys.executable, "train.py", "--name", "a b"]
    fixed = [f"{key}=null" for key in space.SEARCHED if key != "precision"]
    process_words = ["tune", *fixed, "precision=null,fp32", "budget=120", "--json", "out.json", "--", *words]
    text = start(*process_words).communicate(timeout=600)[0]
    tuning = json.loads(Path("out.json").read_text())
    assert (tuning["overrides"], tuning["run_steps"], tuning["goal"]) == (["precision=fp32"], 12, "max"), text
    assert trainperf.Settings.load("tuned.yaml").given() == {"precision": "fp32"} and "higher is better" in text
    line = shlex.join(["trainperf", "exec", "tuned.yaml", "--", *words])
    assert text.splitlines()[-1].strip() == line and line in Path("tuned.yaml").read_text()
