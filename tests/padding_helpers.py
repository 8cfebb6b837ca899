"""Train a model with and without `trim_padding` in a plain loop, and compare."""

import copy
from dataclasses import dataclass

import pytest
import torch
import transformers
from torch import nn

from trainperf._utils.intercept import as_written
from trainperf.core.adapter import Adapter
from trainperf.core.run import Run
from trainperf.records.applied import Ledger
from trainperf.settings import Settings
from trainperf.techniques.trim_padding import groups
from trainperf.techniques.trim_padding.calls import PaddedCall

WORDS, WIDTH, PAD, END = 64, 16, 1, 2
SIZES = {"vocab_size": WORDS, "hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {
    "intermediate_size": 24,
    "pad_token_id": PAD,
    "bos_token_id": 0,
    "eos_token_id": END,
    "initializer_range": 0.2,
}


@pytest.fixture(autouse=True)
def cheap_calls(monkeypatch):
    """So that tiny models are split as large ones would be."""
    for table, value in ((groups._LAYER_CALL, 0), (groups._JOINING, 0), (groups._TOKENS_FOR_A_CALL, 8)):
        for kind in table:
            monkeypatch.setitem(table, kind, value)
    torch.manual_seed(0)


def hugging_face(kind="bert", task="", dropout=False, **options):
    config = transformers.AutoConfig.for_model(kind, **SIZES | options)
    for key, value in list(vars(config).items()):
        if not dropout and ("drop" in key or "jitter" in key) and isinstance(value, float):
            setattr(config, key, 0.0)
    model = getattr(transformers, f"AutoModelFor{task}" if task else "AutoModel").from_config(config).train()
    for layer in model.modules():
        if not dropout and isinstance(layer, nn.Dropout):
            layer.p = 0
    return model


def texts(length=40, count=6, left=False):
    """Padded to the longest."""
    lengths = torch.randint(3, length // 2, (count, 1))
    lengths[torch.randint(count, ())] = length
    columns = torch.arange(length)
    mask = columns >= length - lengths if left else columns < lengths
    tokens = torch.randint(5, WORDS, mask.shape).masked_fill(columns == (length if left else lengths) - 1, END)
    return {"input_ids": tokens.where(mask, PAD), "attention_mask": mask.long()}


@dataclass
class Outcome:
    error: float  # the largest, over the steps, of the loss and of the gradients
    trimmed: list[int]  # the steps in which a module ran in groups
    ledger: Ledger
    model: nn.Module

    @property
    def reason(self):
        return self.ledger.no_effect.get("trim_padding", "")


def start(model, **settings):
    run = Run(Adapter(next(model.parameters()).device), Ledger(Settings(trim_padding=True, **settings)))
    run.prepare_model(model)
    return run


def compare(model, loss, make=lambda step: texts(), steps=3, rate=0.01, **settings):
    """`loss(model, batch, step)`. Both models are updated alike."""
    ours, errors, trimmed = copy.deepcopy(model), [], set()
    run, cut = start(ours, **settings), PaddedCall.cut

    def noting(call, group, plan, *fill):
        if not (as_written or fill):  # as in an experiment
            trimmed.add(step)
        return cut(call, group, plan, *fill)

    with run.undo, pytest.MonkeyPatch.context() as patch:
        patch.setattr(PaddedCall, "cut", noting)
        for step in range(steps):
            batch, results = make(step), []
            for each in (model, ours):
                each.zero_grad()
                (value := loss(each, copy.deepcopy(batch), step)).backward()
                gradients = [weight.grad.flatten() for weight in each.parameters() if weight.grad is not None]
                results.append((value.item(), torch.cat(gradients).float()))
                torch.optim.SGD(each.parameters(), rate / float(results[0][1].norm())).step()
            (right_loss, right), (found_loss, found) = results
            errors += [abs(found_loss - right_loss) / max(1, abs(right_loss)), (found - right).norm() / right.norm()]
    return Outcome(float(torch.tensor(errors).max()), sorted(trimmed), run.ledger, ours)
