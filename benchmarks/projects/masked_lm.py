"""Train BERT-mini, with BERT's full vocabulary, to fill in masked words of Python's own documentation topics."""

import argparse
import re
import zlib
from pydoc_data.topics import topics

import lightning
import torch
from torch.utils.data import DataLoader
from transformers import BertConfig, BertForMaskedLM

VOCABULARY, LENGTH, MASK, FIRST_WORD = 30522, 128, 103, 1000
MASKED = 0.15


def passages():
    words = re.findall(r"\w+|\S", " ".join(topics.values()).lower())
    tokens = torch.tensor([FIRST_WORD + zlib.crc32(word.encode()) % (VOCABULARY - FIRST_WORD) for word in words])
    return list(tokens.unfold(0, LENGTH, LENGTH))


def mask_words(samples):
    """As in BERT: of the chosen words, 80% become [MASK], 10% a random word, and 10% stay."""
    tokens = torch.stack(samples)
    chosen, chance = torch.rand(tokens.shape) < MASKED, torch.rand(tokens.shape)
    inputs = torch.where(chosen & (chance < 0.9), torch.randint_like(tokens, FIRST_WORD, VOCABULARY), tokens)
    return {"input_ids": inputs.masked_fill(chosen & (chance < 0.8), MASK), "labels": tokens.where(chosen, -100)}


class MaskedLanguageModel(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 1024}
        self.model = BertForMaskedLM(BertConfig(vocab_size=VOCABULARY, **sizes))

    def training_step(self, batch, batch_idx):
        loss = self.model(**batch).loss
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.model(**batch).loss)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 5e-4)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=80)
    args = parser.parse_args()

    lightning.seed_everything(0)
    samples = passages()
    train = DataLoader(samples[48:], 16, shuffle=True, drop_last=True, collate_fn=mask_words)
    val = DataLoader(samples[:48], 16, collate_fn=mask_words)
    trainer = lightning.Trainer(
        max_steps=args.steps,
        val_check_interval=40,
        check_val_every_n_epoch=None,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(MaskedLanguageModel(), train, val)
    print({name: round(float(value), 4) for name, value in trainer.callback_metrics.items()})
