"""What holds for every file in conf/recipe/."""

import math

import lightning
import pytest
import torch
from helpers import QUIET, distance
from hydra import compose, initialize_config_module
from hydra.core.global_hydra import GlobalHydra
from hydra.utils import instantiate
from small_recipes import RECIPES, SMALL

import trainperf
from trainperf.config.compose import Composer

SHORT = QUIET | {"accelerator": "cpu", "num_sanity_val_steps": 0, "max_steps": 2}
SHORT |= {f"limit_{stage}_batches": 2 for stage in ("val", "test", "predict")}
TOGGLES = {
    "bf16": {"precision": "bf16"},
    "fp16": {"precision": "fp16"},
    "channels_last": {"channels_last": True},
    "checkpointing": {"checkpointing": "full"},
    "micro_batches": {"batch_size": 4, "micro_batch_size": 2},
    "ddp": {"batch_size": 4, "devices": 2, "strategy": "ddp"},
    "fsdp": {"batch_size": 4, "devices": 2, "strategy": "fsdp"},
    "dali": {"loader": "dali"},
}
SPLITTING = ("micro_batches", "ddp", "fsdp")
# Between them these reach each toggle. The other pairs are exhaustive.
SLOW = [("vit", "fsdp"), ("gpt", "micro_batches"), ("gpt", "checkpointing"), ("convnet", "fp16"), ("convnet", "bf16")]
SLOW += [("image_classifier", "ddp"), ("image_classifier", "dali"), ("resnet", "channels_last")]
SLOW += [("segmentation", "dali"), ("causal_lm", "micro_batches"), ("text_classifier", "checkpointing")]


def test_each_recipe_has_a_small_form():
    assert sorted(SMALL) == RECIPES


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_instantiates_trains_reloads_tests_and_predicts_under_plain_lightning(name, tmp_path):
    overrides = SMALL[name].overrides(tmp_path)
    GlobalHydra.instance().clear()
    with initialize_config_module("trainperf.conf", version_base="1.3"):
        config = compose("config", [f"recipe={name}", "optimizer=sgd", "scheduler=linear", *overrides])
    data = instantiate(config.data)
    module = instantiate(config.recipe, data=data)
    trainer = lightning.Trainer(**SHORT)
    trainer.fit(module, data)
    assert type(trainer.optimizers[0]) is torch.optim.SGD
    trainer.save_checkpoint("last.ckpt")
    assert torch.load("last.ckpt", weights_only=True)["hyper_parameters"]

    reloaded = type(module).load_from_checkpoint("last.ckpt", map_location="cpu")
    assert distance(module, reloaded) == 0
    trainer = lightning.Trainer(**SHORT)
    (scores,), (again,) = (trainer.test(each, data, verbose=False) for each in (module, reloaded))
    assert scores == again and all(key.startswith("test/") for key in scores) and math.isfinite(scores["test/loss"])
    predicted, again = (trainer.predict(each, data) for each in (module, reloaded))
    assert len(predicted) and repr(predicted) == repr(again)


def pairs():
    for name in RECIPES:
        for toggle in (toggle for toggle in TOGGLES if name in SMALL and toggle not in SMALL[name].meaningless):
            yield pytest.param(
                name, toggle, marks=pytest.mark.slow if (name, toggle) in SLOW else pytest.mark.exhaustive
            )


@pytest.mark.parametrize(("name", "toggle"), list(pairs()))
def test_a_toggle_takes_effect_and_keeps_the_training(name, toggle, tmp_path, work):
    small, settings = SMALL[name], TOGGLES[toggle]
    words = [f"recipe={name}", *small.overrides(tmp_path), *(f"{key}={value}" for key, value in settings.items())]
    words += ["accelerator=cpu", "max_steps=6", "+recipe.trainer.limit_val_batches=2"]
    (job,) = Composer(None, None).sweep(words, multirun=False)
    result = work(job.trial)
    assert result.status == "ok", f"{result.reason}\n{result.traceback}"
    assert not result.no_effect and {key: result.applied[key] for key in settings} == settings
    assert math.isfinite(result.quality) and result.goal
    assert ("amp/loss_scale" in result.metrics) == (toggle == "fp16")
    check = result.equivalence
    if small.batch_norm and toggle in SPLITTING:
        assert check.verdict == "differs" and "BatchNorm" in check.cause
    else:
        assert (check.verdict, check.left_out) == ("same", {}), check.reason
    module = trainperf.load_recipe(name, *small.overrides(tmp_path)).module
    type(module).load_from_checkpoint(result.checkpoint)
