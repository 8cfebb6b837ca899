"""Which settings count as given, and what follows the `--`."""

import shlex
import sys
import types
from pathlib import Path

import pytest
import yaml

from trainperf.cli.main import main
from trainperf.config.compose import Composer
from trainperf.records.trial import Recipe, Trial, labels, trial_labels
from trainperf.supervisor.identity import Identities
from trainperf.tracking.secrets import hide, secrets_in

COMMAND = ["python", "src/train.py", "--name", "a b", "lr=0.1"]


def trials(*words, name=None, command=None):
    return [point.trial for point in Composer(None, name, command).sweep(list(words), multirun=True)]


def given(*words, **keys):
    return [trial.settings.given() for trial in trials(*words, **keys)]


def test_only_what_the_user_gave_is_given():
    assert given() == [{}]
    assert given("loader=null,torch", "compile=none") == [{"compile": "none"}, {"compile": "none", "loader": "torch"}]
    assert given("preset=baseline,low_memory", "fused_optimizer=null") == [
        {},
        {"precision": "auto", "checkpointing": "full"},
    ]
    Path("mine.yaml").write_text("precision: fp32\ncache: null\nexperiment: ${loader}\n")
    (trial,) = trials(name="mine")
    assert trial.settings.given() == {"precision": "fp32"}
    assert trial.options.experiment == "torch"


def test_cfg_shows_the_defaults(capsys):
    assert main(["run", "--cfg", "job", "workers=2"]) == 0
    shown = yaml.safe_load(capsys.readouterr().out)
    assert (shown["precision"], shown["loader"], shown["workers"]) == ("fp32", "torch", 2)


def test_a_given_default_is_another_trial():
    absent, restated = trials("loader=null,torch")
    assert Identities().key(absent, "") != Identities().key(restated, "")
    assert trial_labels([absent, restated]) == ["loader=null", "loader=torch"]
    assert Trial.from_json(restated.to_json()).settings.given() == {"loader": "torch"}


def test_a_command_is_the_recipe():
    (trial,) = trials("precision=fp32", "recipe.goal=min", command=COMMAND)
    assert trial.recipe == Recipe(name="command", target=shlex.join(COMMAND), command=COMMAND, goal="min")
    config = trial.config()
    assert (config["command"], config["precision"], config["loader"]) == (shlex.join(COMMAND), "fp32", None)
    assert "data" not in config and labels([config]) == ["train.py precision=fp32"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run recipe=convnet -- python train.py", "recipe cannot go with a command"),
        ("tune data.size=8 -- python train.py", "data.size cannot go with a command"),
        ("bench +recipe.args.x=1 -- python train.py", "after the --"),
        ("diagnose --", "Nothing follows"),
    ],
)
def test_what_cannot_go_with_a_command(words, message, capsys):
    assert main(words.split()) == 2 and message in capsys.readouterr().err


def test_only_credentials_are_hidden_in_a_command():
    kept = "python t.py --max-token 512 use_auth_token=true --pad-token x --no-token data --tokenizer bert sig=0.5"
    words = f"{kept} --api-key abc +hub.token=hunter22 --password=12 --url http://me:pw@127.0.0.1/x".split()
    config = Trial(recipe=Recipe.for_command(words)).config()
    shown = f"{kept} --api-key *** +hub.token=*** --password=*** --url http://***@127.0.0.1/x"
    assert shlex.split(hide(config)["command"]) == shown.split() and "hunter22" in secrets_in(config)


def test_exec_gets_its_words_as_they_are(monkeypatch):
    received = []
    module = types.SimpleNamespace(main=lambda *words: received.append(words) or 7)
    monkeypatch.setitem(sys.modules, "trainperf.cli.exec", module)
    assert main(["exec", "a.yaml", "--", "python", "--help"]) == 7
    assert received == [(["a.yaml"], ["python", "--help"])]
