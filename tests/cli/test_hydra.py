"""What Hydra's users know works as they know it, and no key is ignored silently."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from helpers import custom

from trainperf.cli.main import main
from trainperf.config.compose import Composer
from trainperf.config.no_effect import keys_without_effect

pytestmark = pytest.mark.slow

CUSTOM = "recipe: custom\n", "recipe=custom recipe.target=a.b:c"


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())


def trials(*words, folder=None, name=None, path=None, multirun=True):
    return [point.trial for point in Composer(folder, name, None, path).sweep(list(words), multirun)]


def config(*words, **where):
    (trial,) = trials(*words, **where)
    return trial.config() | {"experiment": trial.options.experiment}


def shown(capsys, line):
    assert main(line.split()) == 0
    return capsys.readouterr().out


def test_a_number_in_a_file_is_the_number_of_the_command_line():
    write({"mine.yaml": "recipe:\n  name: custom\n  target: a.b:c\n  args: {lr: 1e-3, eps: 1E8, day: 2024-01-31}\n"})
    typed = "recipe=custom recipe.target=a.b:c +recipe.args.lr=1e-3 +recipe.args.eps=1E8 +recipe.args.day=2024-01-31"
    assert config(name="mine") == config(*typed.split())
    assert trials(name="mine")[0].recipe.args == {"lr": 0.001, "eps": 1e8, "day": "2024-01-31"}


def test_a_name_in_a_file_stays_as_it_is_typed():
    write({"mine.yaml": "# @author A B\nexperiment: 1.10\n"})
    assert config(name="mine")["experiment"] == "1.10"


def test_interpolations_and_resolvers(monkeypatch):
    monkeypatch.setenv("LOADERS", "3")
    found = trials(
        "seed=5,6",
        "batch_size=16",
        "micro_batch_size=${batch_size}",
        "workers=${oc.env:LOADERS}",
        "threads=${oc.env:NOT_SET,${seed}}",
        "experiment=é ${seed}-${hydra:job.num}-${hydra:runtime.choices.recipe}-${precision}-${hydra:job.name}",
        "tracking_uri=${hydra:runtime.cwd}/${now:%Y-%f}",
    )
    assert [trial.options.experiment.removesuffix("-trainperf") for trial in found] == [
        "é 5-0-convnet-fp32",
        "é 6-1-convnet-fp32",
    ]
    assert found[1].settings.given() == {"batch_size": 16, "micro_batch_size": 16, "workers": 3, "threads": 6}
    (uri,) = {trial.options.tracking_uri for trial in found}
    assert re.fullmatch(rf"{re.escape(os.getcwd())}/20\d\d-\d+", uri)
    write({"m.yaml": "experiment: ${hydra:job.override_dirname}"})
    assert [trial.options.experiment for trial in trials("seed=1,2", name="m")] == ["seed=1", "seed=2"]
    assert config("experiment=${hydra:runtime.output_dir}")["experiment"].startswith(f"{os.getcwd()}/multirun/")


def test_an_interpolation_may_be_one_value_of_a_sweep_or_hold_quotes():
    assert [trial.options.experiment for trial in trials("seed=7", "experiment=a,${seed}")] == ["a", "7"]
    assert config("experiment=${oc.env:NOT_SET,'a b'}")["experiment"] == "a b"


def test_a_key_of_the_users_that_others_refer_to():
    write({"mine.yaml": "shared: {lr: 1e-2}\nrecipe:\n  lr: ${shared.lr}\n"})
    assert [trial.config()["recipe.lr"] for trial in trials("shared.lr=0.5,0.25", name="mine")] == [0.5, 0.25]
    words = *CUSTOM[1].split(), "data=synthetic", "+recipe.args.size=${data.size}"
    assert config(*words)["recipe.args.size"] == 64


def test_a_name_chooses_its_recipe_or_data():
    write({"mine.yaml": "recipe: {name: resnet, lr: 0.5}\ndata: {name: synthetic}\n"})
    assert trials(name="mine") == trials("recipe=resnet", "recipe.lr=0.5", "data=synthetic")
    assert trials("recipe=vit", name="mine") == trials("recipe=vit", "recipe.lr=0.5", "data=synthetic")


@pytest.mark.parametrize(
    ("word", "key", "expected"),
    [
        ("preset=glob(*)", "checkpointing", ["none", "none", "full"]),
        ("recipe=glob([res*,v*,c*],exclude=c*)", "recipe", ["resnet", "vit"]),
        ("precision=choice(fp32,bf16)", "precision", ["fp32", "bf16"]),
        ("seed=range(1,6,2)", "seed", [1, 3, 5]),
        ("recipe.lr=sort(1e-2,1e-3)", "recipe.lr", [0.001, 0.01]),
    ],
)
def test_sweep_functions(word, key, expected):
    assert [trial.config()[key] for trial in trials(word)] == expected


def test_a_config_may_ask_for_the_sweep():
    assert len(trials("hydra.mode=MULTIRUN", "seed=1,2", multirun=False)) == 2
    assert len(trials("+hydra.sweeper.params.recipe.lr='1,2,3'", multirun=False)) == 3
    write({"m.yaml": "hydra:\n  mode: MULTIRUN\n  sweeper:\n    params:\n      seed: range(2)\n      workers: 1,2\n"})
    found = trials("workers=4", name="m", multirun=False)
    assert [(trial.options.seed, trial.settings.workers) for trial in found] == [(0, 4), (1, 4)]


def test_config_names_and_the_files_beside_them():
    write(
        {"config.yaml": "defaults: [base]\nworkers: 2\n", "base.yml": "version: 1\nrecipe: vit\nworkers: 1\nseed: 7\n"}
    )
    write(
        {
            "a b (1).txt": "defaults: [config, _self_]\nrecipe: resnet\n",
            "last.yaml": "defaults: [_self_, base]\nseed: 1\n",
        }
    )
    assert config()["seed"] == 0
    for where in ({"name": "config"}, {"name": "./config.yaml"}, {"path": "."}):
        assert trials(**where) == trials("recipe=vit", "workers=2", "seed=7")
    assert trials(name="a b (1).txt") == trials("recipe=resnet", "workers=2", "seed=7")
    assert config(name="last")["seed"] == 7
    with pytest.warns(UserWarning, match="config.yaml is not read"):
        assert config(folder=".")["seed"] == 0


def test_a_presets_place_in_the_defaults_list_counts():
    write({"a.yaml": "defaults: [_self_, {preset: fast}]\nchannels_last: no\n"})
    write({"b.yaml": "defaults: [{preset: fast}, {data: synthetic}, {recipe: gpt}]\nchannels_last: no\n"})
    assert config(name="a")["channels_last"] and not config(name="b")["channels_last"]
    assert config(name="b")["data"] == "synthetic"


def test_the_users_option_goes_before_ours_and_may_extend_one():
    write({"conf/preset/fast.yaml": "threads: 7\n".encode("utf-16")})
    write({"conf/recipe/big.yaml": "defaults: [resnet]\nname: big\nmodel: resnet50\n"})
    (trial,) = trials("preset=fast", "recipe=big", folder="conf")
    assert trial.settings.given() == {"threads": 7} and trial.config()["recipe.model"] == "resnet50"


EXPERIMENTS = {
    "conf/experiment/big.yaml": "# @package _global_\ndefaults:\n  - override /recipe: resnet\nbatch_size: 256\n",
    "conf/experiment/small.yaml": "batch_size: 8\nexperiment: little\n",
    "conf/main.yaml": "defaults:\n  - recipe: vit\n  - _self_\n  - experiment: null\nbatch_size: 1\n",
}


def test_experiment_groups():
    write(EXPERIMENTS)
    big = trials("recipe=resnet", "batch_size=256")
    assert trials("experiment=big", folder="conf") == trials("+experiment=big", folder="conf") == big
    assert trials("experiment=big", folder="conf", name="main") == trials(name="experiment/big", folder="conf") == big
    found = trials("experiment=glob(*)", "seed=3", name="conf/main.yaml")
    assert [(t.recipe.name, t.options.experiment) for t in found] == [("resnet", "trainperf"), ("vit", "little")]
    assert config("++experiment=mine", folder="conf")["experiment"] == "mine"


def test_folders_beside_a_settings_file_take_no_key_away():
    write({"tuned.yaml": "workers: 1\n", "cache/a.bin": "", "data/x.png": "", "experiment/hparams.yaml": "a: 1\n"})
    with pytest.warns(UserWarning, match="experiment= sets the key"):
        found = config("cache=disk", "experiment=mine", name="tuned.yaml")
    assert (found["cache"], found["experiment"], found["data"]) == ("disk", "mine", "digits")


@pytest.mark.parametrize(
    ("words", "text", "message"),
    [
        ("-cd conf experiment=bgi", "", "use one of big, small. Did you mean big? A folder makes experiment a group"),
        ("-cd conf +solver=adam", "", "adam.yaml, line 1: Unknown key solver.lr. To set top-level keys"),
        ("recipe.name=resnet", "", "Choose recipe=resnet"),
        ("", "recipe: {name: resnet50}", "line 1: recipe.name=resnet50 would only label"),
        ("", "seed: 1\nrecipe:\n  widht: 3", "line 3: Unknown key recipe.widht for recipe=convnet. Did you mean"),
        ("", "seed: 1\nrecipe:\n  width: wide", "line 3: recipe.width=wide is not valid"),
        ("", "data: {root: .}", "line 1: Unknown key data.root for data=digits"),
        ("", "recipe.lr: 0.1", "indented below `recipe:`"),
        ("", "defaults: [bad]", "bad.yaml, line 2: Unknown key precison. Did you mean precision?"),
        ("", "defaults: [nowhere]", "m.yaml, line 1: There is no config nowhere"),
        ("", "defaults: [m]", "without end"),
        ("", "defaults: base", "line 1: defaults is a list"),
        ("", "\nrecipe: resnett", "line 2: recipe=resnett is not valid: use one of"),
        ("", "\nexperiment:", "line 2: experiment=null is not valid"),
        ("", "recipe: [a]", "line 1: recipe takes"),
        ("", "a: {b: 1, c: 2}\nseed: ${a.b}", "Unknown key a.c"),
        ("", "\nseed: ???", "line 2: seed is ???"),
        ("", "\nseed: ${oops", "line 2"),
        ("", "\nseed: ${oc.env:NOT_SET}", "line 2: Cannot resolve seed"),
        ("", "hydra: {nothing: 1}", "nothing"),
        ("seed=${seed}", "", "Cannot resolve seed"),
        ("experiment=a workers=${experiment}", "", "workers=a is not valid"),
        (f"{CUSTOM[1]} data=image_folder", "", "data cannot go with recipe=custom"),
        (f"{CUSTOM[1]} data.size=8", "", "data.size cannot go with recipe=custom"),
        (CUSTOM[1], "\ndata: {size: 8}", "line 2: data.size cannot go with recipe=custom"),
        (f"{CUSTOM[1]} +recipe.lr=1", "", "+recipe.args.lr"),
        ("-cd conf experiment=big -- python train.py", "", "big.yaml, line 2: recipe cannot go with a command"),
        ("-- python train.py", "\nrecipe:\n  trainer: {max_steps: 5}", "line 3: recipe.trainer.max_steps cannot go"),
        ("-m seed=glob(*)", "", "has no values"),
        ("-m seed=range(0)", "", "has no values"),
        ("-m recipe.lr=interval(0,1)", "", "hydra/sweeper=optuna"),
        ("-m hydra.verbose=true,false", "", "cannot be swept"),
        ("hydra/sweeper=nevergrad", "", "use one of basic"),
        ("-m hydra/sweeper=optuna seed=1,2", "", "optimized_metric=val/accuracy"),
        ("-m hydra/sweeper=optuna seed=1,2 optimized_metric=f1", "", "hydra.sweeper.direction=maximize"),
        ("+recipe.args.lr=1 recipe.lr=2", "", "set the same argument"),
        ("hydra/sweeper=optuna optimized_metric=val/loss hydra.sweeper.storage=sqlite:///a", "", "SQLAlchemy 1"),
        ("--resolve", "", "go with --cfg"),
        ("~recipe", "", "recipe"),
        ("tuned.yaml", "", "-cn tuned.yaml"),
    ],
)
def test_what_would_be_ignored_or_cannot_work_is_refused(words, text, message, capsys):
    write(EXPERIMENTS | {"m.yaml": text, "bad.yaml": "\nprecison: bf16\n", "conf/solver/adam.yaml": "lr: 1\n"})
    assert main(["run", *(["-cn", "m"] if text else []), *words.split()]) == 2
    error = capsys.readouterr().err
    assert message in error and len(error.splitlines()) == 1


@pytest.mark.parametrize(
    ("command", "words", "keys"),
    [
        ("run", "budget=5 hydra.run.dir=x optimized_metric=a hydra.mode=RUN", "budget optimized_metric hydra.run.dir"),
        ("bench", "budget=5 resume=true hydra/launcher=submitit_local", "resume hydra/launcher"),
        ("tune", "tolerance=2% recipe.model=resnet18 recipe.width=8", "recipe.width"),
        ("run", "hydra.run.dir=x experiment=${hydra:run.dir}", ""),
    ],
)
def test_a_key_that_this_command_does_not_read_is_named(command, words, keys):
    composer = Composer(None, None)
    said = keys_without_effect(command, composer, composer.sweep(words.split(), False))
    assert [sentence.split()[0] for sentence in said] == keys.split()


def test_a_jobs_environment():
    composer = Composer(None, None)
    composer.sweep(["+hydra.job.env_set.SEED=s${seed}"], False)
    assert composer.environment == {"SEED": "s0"}


def test_a_trainers_length_in_the_config_is_kept(work):
    (trial,) = trials(*custom("mlp"), "+recipe.trainer.max_steps=7", "check=false", "accelerator=cpu")
    assert work(trial).metrics["train/samples"] == 2 * 21 + 8


@pytest.mark.parametrize("words", ["recipe=resnet data=synthetic", "recipe=gpt", f"{CUSTOM[1]} +recipe.args.lr=1e-3"])
def test_what_cfg_shows_is_a_config_for_the_same_trial(words, capsys):
    write({"shown.yaml": shown(capsys, f"run {words} --cfg job")})
    assert config(name="shown") == config(*words.split())


def test_cfg_resolves_and_selects(capsys):
    line = "run seed=4 experiment=e${seed}-${hydra:job.num} --cfg"
    assert yaml.safe_load(shown(capsys, f"{line} job"))["experiment"] == "e${seed}-${hydra:job.num}"
    assert yaml.safe_load(shown(capsys, f"{line} all --resolve"))["experiment"] == "e4-0"
    assert shown(capsys, f"{line} job -p data").startswith(
        "# @package data\n_target_: trainperf.recipes.images.digits\n"
    )
    assert shown(capsys, f"{line} hydra -p hydra.job.name") == "trainperf\n"


def test_info_and_cfg_show_no_credentials(capsys):
    write(EXPERIMENTS)
    line = f"run {CUSTOM[1]} +recipe.args.api_key=abc tracking_uri=http://me:hunter22@127.0.0.1:1"
    for flags in ("--info", "--cfg all", "--cfg all --resolve"):
        text = shown(capsys, f"{line} {flags}")
        assert "a.b:c" in text and "abc" not in text and "hunter22" not in text
    assert "experiment: big" in shown(capsys, "tune -cd conf experiment=big --info defaults-tree")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("trainperf b", "bench"),
        ("trainperf run preci", "precision="),
        ("trainperf run -m seed=1,2 --json x recipe=res", "recipe=resnet"),
        ("trainperf tune recipe=vit recipe.he", "recipe.heads="),
        ("trainperf run -cd conf experiment=", "experiment=big experiment=small"),
        ("trainperf compare --fail-if-s", "--fail-if-slower"),
        ("trainperf run -- python pre", ""),
        ("trainperf nothing -cn", ""),
    ],
)
def test_tab_completion(line, expected, monkeypatch, capsys):
    write(EXPERIMENTS)
    monkeypatch.setenv("COMP_LINE", line)
    assert shown(capsys, "-sc query=bash") == f"{expected}\n"


def test_tab_completion_in_bash():
    script = """eval "$(trainperf --shell-completion install=bash)"; complete -p trainperf
        COMP_LINE="trainperf run preset=l" COMP_CWORD=2; hydra_bash_completion; echo "${COMPREPLY[@]}" """
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    printed = subprocess.check_output(["bash", "-c", script], env=os.environ | {"PATH": path}, text=True)
    assert printed.endswith("hydra_bash_completion trainperf\npreset=low_memory\n")
