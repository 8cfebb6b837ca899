"""What trimming padding, recomputing by operator and compiling by block gain."""

import functools
import multiprocessing
import os
import statistics
import tempfile
import time

import lightning
import stock
import torch
from harness import report, side_by_side
from projects import text
from torch.utils.data import DataLoader

from trainperf import Settings, attach
from trainperf.recipes import gpt, vit

RECIPES = {"gpt": gpt.build, "vit": functools.partial(vit.build, {"name": "synthetic"})}


def _apart(function, *args):
    """In a fresh process, since one that has computed with torch cannot fork contenders."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, args)


def _train(build, step, memory_budget=None, **settings):
    trainer = lightning.Trainer(**stock.trainer_arguments(step))
    attach(trainer, Settings(**settings), memory_budget=memory_budget).fit(*build())


def _sentences(dropout=0.1, lr=1e-3):
    lightning.seed_everything(0, verbose=False)
    return text.TopicClassifier(dropout, lr), DataLoader(text.Sentences(3200, seed=1), batch_size=32, shuffle=True)


def _gradients(settings):
    """Of the third step, from the first weights, since a technique may only look on during the first."""
    gradients = []

    def keep(trainer, module, optimizer):
        gradients[:] = (weight.grad.flatten().clone() for weight in module.parameters())

    watch = lightning.pytorch.callbacks.LambdaCallback(on_before_optimizer_step=keep)
    trainer = lightning.Trainer(**stock.trainer_arguments(None) | {"callbacks": [watch], "max_steps": 3})
    (attach(trainer, Settings(**settings)) if settings else trainer).fit(*_sentences(dropout=0.0, lr=0))
    return torch.cat(gradients)


def padding():
    def plain(step):
        lightning.Trainer(**stock.trainer_arguments(step)).fit(*_sentences())

    contenders = {
        "plain Lightning": plain,
        "trim_padding=true": functools.partial(_train, _sentences, trim_padding=True),
        "and fused_optimizer=true": functools.partial(_train, _sentences, trim_padding=True, fused_optimizer=True),
    }
    report("BERT on sentences of 8 to 24 tokens, padded to 128", side_by_side(contenders, seconds=2))
    whole, cut = _gradients({}), _gradients({"trim_padding": True})
    difference = whole - cut
    print(f"  Gradients without dropout differ by {difference.norm() / whole.norm():.1e} of their size", end="")
    print(f", and by at most {difference.abs().max():.1e}")


def _memory(recipe, checkpointing, budget_mb=None):
    """The activations, the peak and the value that ran."""
    trainer = lightning.Trainer(**stock.trainer_arguments(lambda _: None), max_steps=4)
    budget = budget_mb and int(budget_mb * 2**20)
    attach(trainer, Settings(checkpointing=checkpointing), memory_budget=budget)
    trainer.fit(*RECIPES[recipe]())
    figures = trainer.trainperf.metrics
    return figures["memory/activations_mb"], figures["memory/peak_mb"], trainer.trainperf.applied["checkpointing"]


def _choices(recipe):
    """The memory of each named choice, and of `auto` within a budget that is 3% over that choice's peak."""
    memory = {value: _apart(_memory, recipe, value) for value in ("none", "ops", "selective", "full")}
    budgets = [1.03 * memory[value][1] for value in ("ops", "selective", "full")]
    return memory, {budget: _apart(_memory, recipe, "auto", budget) for budget in budgets}


def _time_choices(recipe, memory, chosen):
    print(f"\nrecipe={recipe}")
    for value, (activations, peak, _) in memory.items():
        saved = 1 - activations / memory["none"][0]
        print(f"  {value:<10} activations {activations:6.1f} MB ({saved:.0%} saved), peak {peak:6.1f} MB")
    # The search is over before the first step, so each outcome is timed by its own name.
    values = dict.fromkeys([*memory, *(ran for _, _, ran in chosen.values())])
    contenders = {value: functools.partial(_train, RECIPES[recipe], checkpointing=value) for value in values}
    rates = side_by_side(contenders, seconds=4)
    report(f"recipe={recipe}, checkpointing=", rates)
    for budget, (_, peak, ran) in chosen.items():
        fitting = [value for value in memory if memory[value][1] <= budget]
        best = max(fitting, key=lambda value: statistics.geometric_mean(rates[value]))
        title = f"auto within {budget:.1f} MB chose {ran}, with a peak of {peak:.1f} MB"
        report(title, {f"the fastest that fits, {best}": rates[best], "auto": rates[ran]})


def recompute():
    for recipe in RECIPES:
        _time_choices(recipe, *_choices(recipe))


def _small():
    return gpt.build(size="small")


def _seconds_compiling(mode, cache):
    """The first step's time, less the second's."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    times = []
    watch = lightning.pytorch.callbacks.LambdaCallback(
        on_train_start=lambda *_: times.append(time.perf_counter()),
        on_train_batch_end=lambda *_: times.append(time.perf_counter()),
    )
    trainer = lightning.Trainer(**stock.trainer_arguments(None) | {"callbacks": [watch], "max_steps": 2})
    attach(trainer, Settings(compile=mode)).fit(*_small())
    return 2 * times[1] - times[0] - times[2]


def _compiled(mode, cache, step):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    _train(_small, step, compile=mode)


def _build_header():
    torch.compile(lambda x: x.sin() + 1)(torch.ones(64))


def compile_blocks():
    """torch keeps its precompiled C++ header outside the cache, for all models. It is built first, for both."""
    _apart(_build_header)
    with tempfile.TemporaryDirectory() as whole, tempfile.TemporaryDirectory() as by_block:
        caches = {"default": whole, "blocks": by_block}
        seconds = {mode: _apart(_seconds_compiling, mode, cache) for mode, cache in caches.items()}
        print("\nrecipe=gpt recipe.size=small, with an empty cache")
        for mode, taken in seconds.items():
            print(f"  compile={mode:<8} {taken:5.1f} s  {taken / seconds['default']:.2f}x", flush=True)
        contenders = {f"compile={mode}": functools.partial(_compiled, mode, cache) for mode, cache in caches.items()}
        report("Steady speed", side_by_side(contenders, rounds=3, seconds=5))
