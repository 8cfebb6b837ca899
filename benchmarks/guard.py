"""What the guard costs, and whether it ends bf16 on trainings that bf16 does not harm."""

import contextlib
import gc
import io
import multiprocessing
import runpy
import sys
import tempfile
import time

import lightning
from whole_runs import NAMES, script

import trainperf
from trainperf._utils.patch import override, wrap
from trainperf.core.guard import Guard

STEPS, SEEDS = 1000, (0, 1, 2)
STRICT = {"precision": "bf16", "guard": "strict", "channels_last": True, "fused_optimizer": True, "allocator": "pooled"}
# The faster the rest of a step, the larger the guard's share.
INPUT = {
    "table": {"transforms": "fused"},
    "arrays": {"transforms": "fused"},
    "jpegs": {"transforms": "fused", "cache": "disk"},
    "text": {"trim_padding": True},
    "resnet": {"transforms": "fused", "cache": "disk", "workers": 0},
    "gpt": {},
}
RECIPES = ("convnet", "resnet", "vit", "gpt", "image_classifier", "segmentation", "text_classifier", "causal_lm")
LONG = {"text": ("--epochs", 10), "resnet": ("--epochs", 14), "gpt": ("--steps", STEPS)}


def _run_script(name, seed, arguments):
    """Returns the steps, the seconds of the fit and of the guard within it, and what was switched off."""
    seconds, found = {"guard": 0.0}, []

    def timed(sign, function, *args, **kwargs):
        start = time.perf_counter()
        try:
            return function(*args, **kwargs)
        finally:
            seconds["guard"] += sign * (time.perf_counter() - start)

    @wrap(None, Guard, "train")
    def train(original, guard, step, batch, train_batch):
        return timed(1, original, guard, step, batch, lambda samples: timed(-1, train_batch, samples))

    for method in ("before_update", "batch_end"):
        wrap(None, Guard, method)(lambda original, *args: timed(1, original, *args))

    @wrap(None, lightning.Trainer, "fit")
    def fit(original, trainer, *args, **kwargs):
        trainer.fit_loop.epoch_loop.max_steps = STEPS if trainer.max_steps < 0 else trainer.max_steps
        trainperf.attach(trainer, STRICT | INPUT[name])
        gc.collect()  # the imports have made a full collection due, and it would fall on whoever allocates next
        start = time.perf_counter()
        original(trainer, *args, **kwargs)
        found.extend((trainer.global_step, time.perf_counter() - start, seconds["guard"]))
        found.append(trainer.trainperf.ledger.switched_off)

    wrap(None, lightning, "seed_everything")(lambda original, _: original(seed))
    override(sys, "argv", script(name, *arguments))
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()):
        runpy.run_path(sys.argv[0], run_name="__main__")
    return found


def _run_recipe(name, seed):
    lightning.seed_everything(seed)
    recipe = trainperf.load_recipe(name, *(f"{key}={value}" for key, value in STRICT.items()))
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        trainer = recipe.trainer(max_steps=70, max_epochs=-1, enable_progress_bar=False, enable_model_summary=False)
        trainer.fit(recipe.module, recipe.datamodule)
    return trainer.trainperf.ledger.switched_off


def _in_a_fork(function, *arguments):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(_may_have_children, (function, arguments))


def _may_have_children(function, arguments):
    multiprocessing.current_process().daemon = False
    return function(*arguments)


def cost():
    print(f"\nThe guard's share of a fit of {STEPS} steps, with imports left out")
    for name in NAMES:
        steps, total, guarded, off = _in_a_fork(_run_script, name, 0, LONG.get(name, ()))
        print(f"  {name}: {guarded / total:.1%} of {total:.1f} s for {steps} steps; switched off: {off}", flush=True)


def alarms():
    print("\nWhat the guard switches off, for each seed")
    for name in NAMES:
        print(f"  {name}:", *(_in_a_fork(_run_script, name, seed, ())[-1] for seed in SEEDS), flush=True)
    for name in RECIPES:
        print(f"  recipe={name}:", *(_in_a_fork(_run_recipe, name, seed) for seed in SEEDS), flush=True)
