import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from trainperf import Settings
from trainperf.cli.main import main
from trainperf.config.compose import Composer


def trials(*words, folder=None, name=None):
    return [point.trial for point in Composer(folder, name).sweep(list(words), multirun=True)]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run -m precision=fp32,bf16,bf61", "Did you mean bf16?"),
        ("run precison=bf16", "Did you mean precision?"),
        ("run +precison=bf16", "Did you mean precision?"),
        ("run -m recipe=convnet,resnett", "Did you mean resnet?"),
        ("run recipe=resnet recipe.model=resnet81", "Did you mean resnet18?"),
        ("run recipe.widht=3", "Did you mean recipe.width?"),
        ("run -m recipe=vit,resnet recipe.depth=2", "recipe.depth for recipe=resnet"),
        ("run -m recipe.width=8,wide", "whole number"),
        ("run lr=0.1", "Did you mean recipe.lr?"),
        ("run data=image_folder", "data.root=PATH"),
        ("run data=image_folder data.root=nowhere", "no such file or folder"),
        ("run recipe=custom", "recipe.target=train.py:build"),
        ("run recipe=custom recipe.target=a.b:c recipe.args.x=1", "+recipe.args.x"),
        ("run workers=1,2", "Add -m"),
        ("run -m seed=range(1000000000)", "10,000 trials"),
        ("run -m seed=range(200) batch_size=range(1,200)", "10,000 trials"),
        ("run fast", "KEY=VALUE"),
        ("run --jsno x", "--help"),
        ("run --json /proc/version/x", "Cannot write"),
        ("rnu", "Did you mean run?"),
    ],
)
def test_mistakes_are_refused_before_anything_starts(words, message, capsys):
    assert main(words.split()) == 2
    error = capsys.readouterr().err
    assert message in error and len(error.splitlines()) == 1
    assert not list(Path().iterdir())


def test_refusing_loads_neither_torch_nor_mlflow():
    script = (
        "import sys; from trainperf.cli.main import main\n"
        "assert main(['run', '-m', 'recipe=resnet', 'recipe.model=resnet18,resnet81']) == 2\n"
        "assert not {'torch', 'mlflow', 'numpy'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


def test_the_defaults_change_nothing():
    (trial,) = trials()
    assert trial.settings == Settings() and trial.config()["recipe"] == "convnet" and trial.config()["data"] == "digits"


def test_overrides_beat_presets_and_gpt_brings_its_data():
    first, second = trials("recipe=gpt", "preset=fast,low_memory", "fused_optimizer=false")
    assert first.settings.channels_last and second.settings.checkpointing == "full"
    assert not first.settings.fused_optimizer and first.config()["data"] == "text"
    assert trials("recipe=gpt", "data=synthetic")[0].config()["data"] == "synthetic"


def test_values_as_people_type_them():
    Path("Fotos (é) 1").mkdir()
    (trial,) = trials(
        "data=image_folder", "data.root=Fotos (é) 1", "experiment=007", "memory_budget=8 GiB", "max_steps=1e3"
    )
    assert trial.config()["data.root"] == str(Path("Fotos (é) 1").resolve())
    assert (trial.options.experiment, trial.options.memory_budget, trial.options.max_steps) == ("007", 2**33, 1000)


@pytest.mark.parametrize(
    "text",
    [
        "recipe: vit\nprecision: BF16\n",
        "defaults:\n  - config\n  - override recipe: vit\n  - _self_\nprecision: bf16\n",
        "\ufeffdefaults:\r\n  - recipe: vit\r\nversion: 1\r\nprecision: bf16-mixed\r\n",
    ],
)
def test_a_config_file_of_the_users(text):
    Path("conf").mkdir()
    Path("conf/mine.yaml").write_text(text)
    for (trial,) in (trials("workers=3", folder="conf", name="mine"), trials("workers=3", name="conf/mine.yaml")):
        assert trial.recipe.name == "vit" and trial.settings == Settings(precision="bf16", workers=3)


def test_a_users_file_beats_its_preset_and_can_sweep():
    Path("mine.yaml").write_text(
        "preset: fast\nchannels_last: no\nrecipe: {width: 8}\nexperiment: w${recipe.width}-${workers}\n"
        "hydra: {sweeper: {params: {workers: '1,2'}}}\n"
    )
    found = trials(name="mine")
    assert [trial.options.experiment for trial in found] == ["w8-1", "w8-2"]
    assert found[0].settings.fused_optimizer and not found[0].settings.channels_last


def test_a_group_of_the_users():
    Path("conf/preset").mkdir(parents=True)
    Path("conf/preset/ours.yaml").write_text("# @package _global_\nthreads: 7\n")
    assert trials("preset=ours", folder="conf")[0].settings.threads == 7


def test_cfg_shows_the_config_without_credentials(capsys):
    assert main(["run", "recipe=resnet", "--cfg", "job", "tracking_uri=http://me:hunter22@127.0.0.1:1"]) == 0
    shown = capsys.readouterr().out
    assert yaml.safe_load(shown)["recipe"]["model"] == "resnet18" and "hunter22" not in shown


def test_help_has_examples_and_settings(capsys):
    with pytest.raises(SystemExit):
        main(["run", "--help"])
    shown = capsys.readouterr().out
    assert "trainperf run -m" in shown and "micro_batch_size" in shown
