"""The data and the model of ../text.py. Importing that would load Lightning, which these scripts do not use."""

import argparse

import torch
from torch.utils.data import Dataset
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


def arguments():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--samples", type=int, default=3200, help="training sentences; a quarter as many validate")
    return parser.parse_args()


def datasets(samples):
    return Sentences(samples, seed=1), Sentences(samples // 4, seed=2)


def bert():
    sizes = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 512}
    config = BertConfig(vocab_size=VOCABULARY, max_position_embeddings=MAX_LENGTH, num_labels=TOPICS, **sizes)
    return BertForSequenceClassification(config)
