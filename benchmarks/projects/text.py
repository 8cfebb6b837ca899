"""Train a small BERT to tell the topic of a short sentence."""

import argparse

import lightning
import torch
from torch.utils.data import DataLoader, Dataset
from transformers import BertConfig, BertForSequenceClassification

VOCABULARY, TOPICS, MAX_LENGTH = 4000, 4, 128
PAD, CLS, SEP, FIRST_WORD = 0, 1, 2, 3
WORDS_OF_A_TOPIC = 25


class Sentences(Dataset):
    """Sentences of 6 to 22 words. A few words belong to the sentence's topic, and a few to the others."""

    def __init__(self, count: int, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        shape = (count, MAX_LENGTH)
        self.labels = torch.randint(TOPICS, (count,), generator=generator)
        chance = torch.rand(shape, generator=generator)
        topic = torch.where(chance < 0.22, self.labels[:, None], torch.randint(TOPICS, shape, generator=generator))
        topical = FIRST_WORD + topic * WORDS_OF_A_TOPIC + torch.randint(WORDS_OF_A_TOPIC, shape, generator=generator)
        common = torch.randint(FIRST_WORD + TOPICS * WORDS_OF_A_TOPIC, VOCABULARY, shape, generator=generator)
        lengths = torch.randint(8, 25, (count,), generator=generator)
        self.attention_mask = (torch.arange(MAX_LENGTH) < lengths[:, None]).long()
        self.input_ids = torch.where(chance < 0.4, topical, common).masked_fill(self.attention_mask == 0, PAD)
        self.input_ids[:, 0] = CLS
        self.input_ids[torch.arange(count), lengths - 1] = SEP

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return {
            "input_ids": self.input_ids[index],
            "attention_mask": self.attention_mask[index],
            "labels": self.labels[index],
        }


class TopicClassifier(lightning.LightningModule):
    def __init__(self, dropout: float, lr: float = 1e-3) -> None:
        super().__init__()
        config = BertConfig(
            vocab_size=VOCABULARY,
            hidden_size=128,
            num_hidden_layers=2,
            num_attention_heads=2,
            intermediate_size=512,
            max_position_embeddings=MAX_LENGTH,
            hidden_dropout_prob=dropout,
            attention_probs_dropout_prob=dropout,
            num_labels=TOPICS,
        )
        self.model, self.lr = BertForSequenceClassification(config), lr

    def training_step(self, batch: dict[str, torch.Tensor], batch_idx: int) -> torch.Tensor:
        loss = self.model(**batch).loss
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch: dict[str, torch.Tensor], batch_idx: int) -> None:
        output = self.model(**batch)
        self.log("val_loss", output.loss)
        self.log("val_accuracy", (output.logits.argmax(-1) == batch["labels"]).float().mean(), prog_bar=True)

    def configure_optimizers(self) -> dict:
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.lr, weight_decay=0.01)
        steps = int(self.trainer.estimated_stepping_batches)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--samples", type=int, default=3200, help="training sentences; a quarter as many validate")
    parser.add_argument("--dropout", type=float, default=0.1)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    lightning.seed_everything(args.seed)
    train = DataLoader(Sentences(args.samples, seed=1), batch_size=32, shuffle=True)
    val = DataLoader(Sentences(args.samples // 4, seed=2), batch_size=32)
    trainer = lightning.Trainer(max_epochs=args.epochs, logger=False, enable_checkpointing=False)
    trainer.fit(TopicClassifier(args.dropout), train, val)
    print({name: round(float(value), 4) for name, value in trainer.callback_metrics.items()})


if __name__ == "__main__":
    main()
