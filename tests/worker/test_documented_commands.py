"""The examples that docs/your-code.md leads with, as they are printed."""

import json
import os
import re
import shlex
import sys
from pathlib import Path

import pytest
from helpers import start

PAGE = (Path(__file__).parents[2] / "docs" / "your-code.md").read_text()


@pytest.fixture
def example(monkeypatch):
    """Writes the page's files, and gives the command lines under a heading."""
    for content, name in re.findall(r"```\w+\n(# (\S+)\n.*?)```", PAGE, re.DOTALL):
        Path(name).write_text(content)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")

    def lines(heading):
        block = re.search(rf"### {heading}\n.*?```bash\n(.*?)```", PAGE, re.DOTALL)[1]
        return [shlex.split(line)[1:] for line in block.splitlines()]

    return lines


def with_json(words):
    process = start(words[0], "--json", "out.json", *words[1:])
    text = process.communicate(timeout=900)[0]
    assert process.returncode == 0, text
    return text, json.loads(Path("out.json").read_text())


def for_real(words):
    process = start(*words)
    text = process.communicate(timeout=900)[0]
    assert process.returncode == 0, text
    assert len(list(Path("lightning_logs").glob("version_0/checkpoints/*.ckpt"))) == 1


@pytest.mark.slow
def test_argparse(example):
    sweep, real = example("argparse")
    trials = with_json(sweep)[1]["trials"]
    assert [trial["applied"]["channels_last"] for trial in trials] == [False, True]
    assert {(trial["metric"], trial["metrics"]["train/samples"]) for trial in trials} == {("val/accuracy", 3 * 640)}
    assert not Path("lightning_logs").exists()
    for_real(real)


@pytest.mark.slow
def test_hydra_as_a_module_that_changes_its_folder(example):
    (sweep,) = example("Hydra")
    trials = with_json(sweep)[1]["trials"]
    assert [trial["metrics"]["train/samples"] for trial in trials] == [30 * 32] * 2
    assert len({trial["seed_digest"] for trial in trials}) == 2
    assert not Path("outputs").exists()


@pytest.mark.exhaustive
def test_lightning_cli(example):
    tune, real = example("LightningCLI")
    text, _ = with_json(tune)
    assert f"trainperf {shlex.join(real)}" in " ".join(text.split())
    assert not Path("lightning_logs").exists() and not Path("config.yaml").read_text().count("seed_everything")
    for_real(real)
    assert Path("lightning_logs/version_0/config.yaml").exists()
