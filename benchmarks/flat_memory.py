"""Whether the host's memory stays flat while every batch has other lengths, for which oneDNN keeps other kernels."""

import multiprocessing

import lightning
import psutil
import torch
from projects.masked_lm import FIRST_WORD
from stock import QUIET
from torch.utils.data import DataLoader
from transformers import BertConfig, BertForMaskedLM

from trainperf import Settings, attach

STEPS, MARKS, VOCABULARY = 2000, (250, 500, 1000, 2000), 2000
EXACT = {"trim_padding": True, "lazy_logits": True, "matmul": "onednn", "allocator": "pooled"}
CASES = {"no settings": {}, "exact settings": EXACT, "the same in bf16": EXACT | {"precision": "bf16"}}


def batch_of(lengths):
    lengths = torch.stack(lengths)
    mask = torch.arange(lengths.max()) < lengths[:, None]
    tokens = torch.randint(FIRST_WORD, VOCABULARY, mask.shape) * mask
    labels = tokens.where(mask & (torch.rand(mask.shape) < 0.15), -100)
    labels[:, 0] = tokens[:, 0]
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}


class Watched(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 512}
        self.model, self.held = BertForMaskedLM(BertConfig(vocab_size=VOCABULARY, **sizes)), []

    def training_step(self, batch, batch_idx):
        return self.model(**batch).loss

    def on_train_batch_end(self, *_):
        self.held.append(psutil.Process().memory_info().rss / 2**20)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4)


def _train(name):
    lightning.seed_everything(0, verbose=False)
    lengths = torch.empty(8 * STEPS).log_normal_(3.5, 0.8).clamp(2, 256).long()
    trainer, module = attach(lightning.Trainer(max_epochs=1, **QUIET), Settings(**CASES[name])), Watched()
    trainer.fit(module, DataLoader(lengths, 8, collate_fn=batch_of))
    peaks = ", ".join(f"{max(module.held[:mark]):,.0f}" for mark in MARKS)
    print(f"  {name}: {peaks}; without effect: {', '.join(trainer.trainperf.no_effect) or 'none'}", flush=True)


def varying_lengths():
    print(f"\nThe most resident MB up to steps {', '.join(map(str, MARKS))}")
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        pool.map(_train, CASES, chunksize=1)
