"""Training loops without Lightning: as an expert would set one up, and as pytorch-autotune chooses."""

import functools
import json
import multiprocessing
import signal
import sys

import torch
from harness import forever
from torch.nn import functional


def loss_of(output, target):
    return functional.cross_entropy(output.flatten(0, -2), target.flatten())


def plain(model, batches, step, device="cpu"):
    model.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for inputs, target in forever(batches):
        optimizer.zero_grad()
        loss_of(model(inputs.to(device)), target.to(device)).backward()
        optimizer.step()
        step(len(target))


def expert(model, batches, step, device="cpu", clip=False):
    """bf16 where there are instructions for it, channels-last, a fused optimizer, cuDNN's autotuner and compile."""
    from trainperf.techniques.precision import has_hardware

    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high" if device == "cuda" else "highest")
    autocast = functools.partial(torch.autocast, device, torch.bfloat16, has_hardware("bf16", torch.device(device)))
    compiled = torch.compile(model.to(device, memory_format=torch.channels_last))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    for inputs, target in forever(batches):
        layout = torch.channels_last if inputs.dim() == 4 else torch.preserve_format
        optimizer.zero_grad()
        with autocast():
            loss = loss_of(compiled(inputs.to(device, memory_format=layout)), target.to(device))
        loss.backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        step(len(target))


def autotune_choice(make, file, budget, device="cpu"):
    """Its search runs once, in a process of its own. `make` gives the model and its batches."""

    def search():
        from pytorch_autotune import autotune

        # It reads the clock only between trials. On Ctrl-C it returns the best so far, so that ends its budget.
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.alarm(budget)
        model, batches = make()
        found = autotune(model, next(iter(batches)), loss_of, budget=budget, device=device, cache=False, verbose=False)
        signal.alarm(0)
        print(found.report, file=sys.stderr, flush=True)
        file.write_text(json.dumps(found.config.to_dict()))

    if not file.exists():
        (process := multiprocessing.get_context("fork").Process(target=search)).start()
        process.join()
    return json.loads(file.read_text())


def autotuned(model, batches, step, choice, device="cpu"):
    from pytorch_autotune import tuner

    # What its own cache does to restore a choice.
    config = tuner.TrialConfig.from_dict(choice)
    tuned = tuner._finalize(model.to(device), config, None, None, loss_of, "adamw", 1e-3, device)
    for inputs, target in forever(batches):
        layout = torch.channels_last if config.channels_last else torch.preserve_format
        tuned.step(inputs.to(device, memory_format=layout), target.to(device))
        step(len(target))
