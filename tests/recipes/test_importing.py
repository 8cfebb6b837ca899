"""Recipes in the user's own script and Hydra app, and recipes of the user's."""

import re
import shlex
import sys
from pathlib import Path

import pytest
import torch
from helpers import QUIET, command, distance, files_and_examples
from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.utils import instantiate

import trainperf
from trainperf import ConfigError, Settings
from trainperf.cli.main import main
from trainperf.config import schema
from trainperf.config.compose import Composer
from trainperf.recipes.extras import require

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/recipes.md").read_text()
CPU = QUIET | {"accelerator": "cpu"}
OWN = """
import lightning, torch

class Net(lightning.LightningModule):
    def __init__(self, width, activation=None, data=None):
        super().__init__()
        self.layer, self.activation, self.classes = torch.nn.Linear(2, width), activation, data and data.num_classes

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

def with_its_data(width):
    return Net(width), torch.utils.data.DataLoader(torch.ones(4, 2), 2)

class Data(lightning.LightningDataModule):
    def __init__(self, num_classes):
        super().__init__()
        self.num_classes = num_classes
"""


@pytest.fixture(autouse=True)
def own_modules(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in ("own", "mlp", "my_convnet"):
        sys.modules.pop(name, None)


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def app(defaults):
    write({"conf/config.yaml": f"defaults: {defaults}\nhydra: {{searchpath: ['pkg://trainperf.conf']}}\n"})
    GlobalHydra.instance().clear()
    return initialize_config_dir(str(Path("conf").resolve()), version_base="1.3")


def trial(*words, folder="conf", name=None):
    Path("conf").mkdir(exist_ok=True)
    (job,) = Composer(folder, name).sweep(list(words), multirun=False)
    return job.trial


@pytest.mark.parametrize(
    ("defaults", "overrides", "data"),
    [
        ("[trainperf_defaults, _self_]", "recipe=gpt", "text"),
        ("[trainperf_defaults, _self_, {override recipe: gpt}]", "data=synthetic", "synthetic"),
        ("[{recipe: gpt}, {data: text}, _self_]", "", "text"),
        ("[{data: synthetic}, {recipe: gpt}, _self_]", "", "synthetic"),
        ("[{recipe: convnet}, _self_]", "recipe=gpt", None),
    ],
)
def test_a_recipes_default_data_gives_way_to_the_apps_choice(defaults, overrides, data):
    with app(defaults):
        config = compose("config", overrides.split())
    assert config.recipe.name == "gpt" and config.get("data", {}).get("name") == data


def test_every_option_composes_alone_and_the_small_groups_instantiate():
    with app("[_self_]"):
        for group in ("recipe", "data"):
            assert all(compose("config", [f"+{group}={name}"])[group]._target_ for name in schema.built_in(group))
        for optimizer, scheduler in zip(schema.built_in("optimizer"), schema.built_in("scheduler"), strict=True):
            config = compose("config", [f"+optimizer={optimizer}", f"+scheduler={scheduler}"])
            made = instantiate(config.optimizer)([torch.nn.Parameter(torch.ones(1))], lr=1)
            assert 0 < instantiate(config.scheduler)(made, total_steps=100).get_last_lr()[0] <= 1
        for name in schema.built_in("preset"):
            config = compose("config", [f"+preset={name}", "+devices=[0,1]", "+epochs=3"])
            assert Settings.from_config(config).given() == Settings.from_preset(name).given() | {"devices": (0, 1)}
    with pytest.raises(ConfigError, match="Did you mean fast"):
        Settings.from_preset("fsat")


@pytest.mark.slow
def test_load_recipe_trains_as_a_trial_does_and_leaves_the_apps_hydra_alone(work):
    words = "recipe.width=4", "seed=3", "max_steps=3", "optimizer=sgd", "micro_batch_size=32", "accelerator=cpu"
    with app("[{preset: fast}, _self_]"):
        recipe = trainperf.load_recipe("convnet", *words)
        assert "recipe" not in compose("config")
    recipe.trainer(**QUIET).fit(recipe.module, recipe.datamodule)
    result = work(trial(*words, "check=false", folder=None))
    assert (
        distance(recipe.module, trainperf.load_recipe("convnet", *words, f"checkpoint={result.checkpoint}").module)
        < 1e-5
    )


def test_the_trainers_arguments_beat_the_configs():
    recipe = trainperf.load_recipe("convnet", "max_steps=7", "+recipe.trainer.gradient_clip_val=2")
    configured, given = recipe.trainer(**CPU), recipe.trainer(**CPU, max_epochs=2, gradient_clip_val=3)
    assert (configured.max_steps, configured.gradient_clip_val) == (7, 2)
    assert (given.max_steps, given.max_epochs, given.gradient_clip_val) == (-1, 2, 3)
    with pytest.warns(UserWarning, match="experiment has no effect"):
        assert trainperf.load_recipe("convnet", "experiment=a").trainer(**CPU).max_epochs == 10


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("convnett", "Did you mean convnet?"),
        ("convnet seed=1,2", "several values"),
        ("convnet recipe.pretrained=maybe", "use true or false"),
        ("convnet recipe.pretrained=true", "needs a published model"),
        ("convnet recipe.ema=1", "from 0 to below 1"),
        ("convnet data=text", "cannot train on data=text"),
        ("gpt data=digits", "cannot train on data=digits"),
        ("convnet recipe.optimizer=sgd", "choose from the group"),
        ("convnet optimizer=sgd optimizer.lr=1", "Did you mean recipe.lr?"),
        ("convnet scheduler.warmup=0", "scheduler=constant|cosine|linear"),
        ("convnet +scheduler.warmup=0", "scheduler=constant|cosine|linear"),
        ("custom recipe.target=a.b:c optimizer=sgd", "takes no optimizer"),
    ],
)
def test_mistakes_are_named(words, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        trainperf.load_recipe(*words.split())


def test_a_missing_extra_is_named():
    with pytest.raises(ConfigError, match=r'needs not_installed.*pip install ".\[text\]"'):
        require("not_installed.part", extra="text")


def test_an_optimizer_of_the_users_is_never_ignored(capsys):
    custom = "recipe: {name: custom, target: 'a.b:c', args: {kind: '${optimizer}'}}\n"
    write({"key.yaml": f"optimizer: adam\n{custom}", "group.yaml": custom, "choice.yaml": "optimizer: sgd\n"})
    write({"conf/optimizer/lion.yaml": "lr: 1\n"})
    assert trial(name="key").recipe.args == {"kind": "adam"}
    write({"referred.yaml": "optimizer: {lr: 0.5}\nrecipe: {name: resnet, lr: '${optimizer.lr}'}\n"})
    assert trial("optimizer.lr=0.25", name="referred").config() == trial("recipe=resnet", "recipe.lr=0.25").config()
    assert trial("+optimizer=lion", name="group").recipe.args == {"kind": {"lr": 1}}
    assert trial(name="choice").config() == trial("optimizer=sgd").config() | {"optimizer": "SGD"}
    assert main(["run", "-cn", "key", "optimizer=sgd"]) == main(["run", "optimizer=sgd", "--", "python", "a.py"]) == 2
    assert re.search("Rename the key.*cannot go with a command", capsys.readouterr().err, re.DOTALL)


def test_a_function_with_its_own_keys_and_data():
    text = "target: own.py:with_its_data\nwidth: 3\n"
    write(
        {
            "own.py": OWN,
            "conf/recipe/mine.yaml": text,
            "inline.yaml": "recipe: {name: mine, target: 'own.py:with_its_data', width: 3}",
        }
    )
    assert trial("recipe=mine") == trial(name="inline") and trial("recipe=mine").config()["data"] is None
    recipe = trainperf.load_recipe("mine", "recipe.width=5", config_dir="conf")
    trainer = recipe.trainer(**CPU)
    trainer.fit(recipe.module, recipe.datamodule)
    assert (recipe.module.layer.out_features, trainer.global_step) == (5, 2)
    with pytest.raises(ConfigError, match="unexpected keyword argument 'data'"):
        trainperf.load_recipe("mine", "data=synthetic", config_dir="conf")


def test_a_recipe_and_data_with_targets_of_the_users():
    write({"own.py": OWN, "conf/data/mine.yaml": "_target_: own.Data\nnum_classes: 4\n"})
    write({"conf/recipe/mine.yaml": "_target_: own.Net\nwidth: 3\nactivation: {_target_: torch.nn.ReLU}\n"})
    for words, classes in (([], 10), (["data=mine"], 4)):
        recipe = trainperf.load_recipe("mine", *words, config_dir="conf")
        assert recipe.module.classes == recipe.datamodule.num_classes == classes
        assert isinstance(recipe.module.activation, torch.nn.ReLU)
    assert trainperf.load_recipe("convnet", "data=mine", config_dir="conf").module.model[-1].out_features == 4


def test_a_recipe_that_is_copied_out_and_edited():
    source, keys = ((ROOT / name).read_text() for name in ("recipes/convnet.py", "conf/recipe/convnet.yaml"))
    write({"my_convnet.py": source.replace("nn.ReLU(inplace=True)", "nn.GELU()")})
    write({"conf/recipe/mine.yaml": keys.replace("trainperf.recipes.convnet:", "my_convnet.py:")})
    recipe = trainperf.load_recipe("mine", "recipe.width=4", "optimizer=adam", config_dir="conf")
    trainer = recipe.trainer(**CPU, max_steps=1, limit_val_batches=0)
    trainer.fit(recipe.module, recipe.datamodule)
    trainer.save_checkpoint("last.ckpt")
    assert "GELU" in repr(type(recipe.module).load_from_checkpoint("last.ckpt"))


def test_a_checkpoint_cannot_name_any_function_as_its_network():
    from trainperf.recipes.classifier import Classifier

    with pytest.raises(ConfigError, match="not a subclass of Module"):
        Classifier({"_target_": "os.mkdir", "path": "made"})
    assert not Path("made").exists()


@pytest.mark.slow
def test_the_examples_in_python():
    files, examples = files_and_examples(PAGE + (ROOT / "README.md").read_text().partition("\n## ")[0])
    write(files)
    for example in examples:
        exec(example, names := {})
        if "probabilities" in names:
            labels = torch.from_numpy(names["recipe"].datamodule.sources()[1].labels)
            assert (torch.cat(names["probabilities"]).argmax(1) == labels).float().mean() > 0.9
    assert trainperf.load_recipe("mlp", "recipe.hidden=5", config_dir="conf").module.model[1].out_features == 5


@pytest.mark.exhaustive
def test_the_examples_on_the_command_line():
    write(files_and_examples(PAGE)[0])
    lines = re.findall(r"^trainperf (run .*)", PAGE + (ROOT / "README.md").read_text(), re.MULTILINE)
    for line in (line for line in lines if "data.root=" not in line):
        status, text, _ = command(*shlex.split(line, comments=True), "max_steps=3", "check=false")
        assert status == 0, text
