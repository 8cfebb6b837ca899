"""Train a classifier of MiniLM-L6's shape on texts of mixed length, each batch padded to its longest."""

import argparse

import lightning
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset
from transformers import BertConfig, BertForSequenceClassification

VOCABULARY, TOPICS, MAX_LENGTH = 30522, 4, 256
CLS, SEP, FIRST_WORD = 101, 102, 1000
WORDS_OF_A_TOPIC = 10


class Comments(Dataset):
    """Lengths are log-normal, as those of comments and reviews are. A third of the words belong to the topic."""

    def __init__(self, count, seed):
        generator = torch.Generator().manual_seed(seed)
        self.labels = torch.randint(TOPICS, (count,), generator=generator)
        lengths = torch.empty(count).log_normal_(3.5, 0.8, generator=generator).clamp(2, MAX_LENGTH - 2).long()
        self.texts = []
        for label, length in zip(self.labels, lengths.tolist(), strict=True):
            topical = label * WORDS_OF_A_TOPIC + torch.randint(WORDS_OF_A_TOPIC, (length,), generator=generator)
            common = torch.randint(TOPICS * WORDS_OF_A_TOPIC, VOCABULARY - FIRST_WORD, (length,), generator=generator)
            words = FIRST_WORD + torch.where(torch.rand(length, generator=generator) < 1 / 3, topical, common)
            self.texts.append(torch.tensor([CLS, *words.tolist(), SEP]))

    def __len__(self):
        return len(self.texts)

    def __getitem__(self, index):
        return self.texts[index], self.labels[index]


def pad_to_longest(samples):
    texts, labels = zip(*samples, strict=True)
    tokens = pad_sequence(texts, batch_first=True)
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": torch.stack(labels)}


class CommentClassifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
        self.model = BertForSequenceClassification(BertConfig(vocab_size=VOCABULARY, num_labels=TOPICS, **sizes))

    def training_step(self, batch, batch_idx):
        loss = self.model(**batch).loss
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        output = self.model(**batch)
        self.log("val_loss", output.loss)
        self.log("val_accuracy", (output.logits.argmax(-1) == batch["labels"]).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--samples", type=int, default=512, help="training texts; a quarter as many validate")
    args = parser.parse_args()

    lightning.seed_everything(0)
    train = DataLoader(Comments(args.samples, seed=1), 16, shuffle=True, collate_fn=pad_to_longest)
    val = DataLoader(Comments(args.samples // 4, seed=2), 16, collate_fn=pad_to_longest)
    trainer = lightning.Trainer(max_epochs=args.epochs, logger=False, enable_checkpointing=False)
    trainer.fit(CommentClassifier(), train, val)
    print({name: round(float(value), 4) for name, value in trainer.callback_metrics.items()})
