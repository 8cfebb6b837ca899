"""Let a rival choose its flags for a script: `python choosing.py RIVAL BUDGET OUT.json SCRIPT ARGUMENTS...`.

Each writes a list of flag sets for flags.py. The whole run is timed with each set, and the fastest counts.
"""

import dataclasses
import functools
import itertools
import json
import signal
import statistics
import sys
from pathlib import Path

import flags
import lightning
import loops
import stock
import torch
from harness import side_by_side

from trainperf._utils import machine


def expert(words, budget):
    """Channels-last and a fused optimizer; the best workers and threads; bf16 and compiling only where they help."""

    def contender(chosen, step):
        def fit(original, trainer, *project):
            trainer = lightning.Trainer(**stock.trainer_arguments(step))
            flags.fit_with(chosen, original, trainer, *project)

        flags.at_fit(words, fit)

    def rates_of(options):
        contenders = {json.dumps(option): functools.partial(contender, option) for option in options}
        rates = side_by_side(contenders, rounds=1, seconds=1.5, warmup=8)
        return [statistics.geometric_mean(own) for own in rates.values()]

    def fastest(options):
        rates = rates_of(options)
        return options[rates.index(max(rates))]

    usual = {"channels_last": True, "fused": True}
    cores = machine.cores()
    pairs = itertools.product(sorted({0, cores // 2, cores}), sorted({max(1, cores // 2), cores}))
    best = fastest([usual | {"workers": workers, "threads": threads} for workers, threads in pairs])
    if machine.cpu_supports("bf16"):
        best = fastest([best, best | {"precision": "bf16-mixed"}])
    eager, compiled = rates_of([best, best | {"compile": "default"}])
    return [best, best | {"compile": "default"}] if compiled > 1.03 * eager else [best]


def autotune(words, budget):
    from pytorch_autotune import autotune as search

    found = []

    def choose(fit, trainer, module, train, val):
        # It reads the clock only between trials. On Ctrl-C it returns the best so far, so that ends its budget.
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.alarm(budget)
        batch = next(iter(train))
        loss = None if isinstance(batch, dict) else loops.loss_of
        found.append(search(module.model, batch, loss, budget=budget, device="cpu", cache=False).config)
        signal.alarm(0)

    flags.at_fit(words, choose)
    (config,) = found
    chosen = {
        "precision": {"amp_bf16": "bf16-mixed", "amp_fp16": "16-mixed"}.get(config.precision),
        "compile": None if config.compile == "off" else config.compile,
        "channels_last": config.channels_last,
        "fused": config.fused_opt,
    }
    chosen = {key: value for key, value in chosen.items() if value}
    # It does not count the time to compile, so it also gets the benefit of leaving that out.
    return [chosen, chosen | {"compile": None}] if "compile" in chosen else [chosen]


def loadtune(words, budget):
    import loadtune as rival

    found = []

    def choose(fit, trainer, module, train, val):
        module.train_dataloader = lambda: train
        workload = rival.from_lightning(module, batch_size=train.batch_size)
        # A script's own schedule may need its Trainer.
        workload = dataclasses.replace(workload, make_optimizer=lambda model: torch.optim.AdamW(model.parameters()))
        result = rival.tune(workload, steps=min(50, len(train) - 10), warmup=5)
        found.append(result.best.knobs if result.speedup > 1 else None)

    flags.at_fit(words, choose)
    (knobs,) = found
    if not knobs:
        return [{}]
    chosen = {"workers": knobs.num_workers, "prefetch": knobs.prefetch_factor, "threads": knobs.num_threads}
    return [chosen | {"compile": "default"}, chosen] if knobs.compile else [chosen]


if __name__ == "__main__":
    name, seconds, out, *script = sys.argv[1:]
    rival = {"expert": expert, "pytorch-autotune": autotune, "loadtune": loadtune}[name]
    Path(out).write_text(json.dumps(rival(script, int(seconds))))
