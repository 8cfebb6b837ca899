"""Train a three-layer CNN on folders of JPEGs, with Hugging Face's Trainer."""

import torch
from photo_job import arguments, cnn, datasets
from torch.nn import functional
from transformers import Trainer, TrainingArguments, set_seed


class Classifier(torch.nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.model = cnn(classes)

    def forward(self, pixel_values, labels):
        logits = self.model(pixel_values)
        return {"loss": functional.cross_entropy(logits, labels), "logits": logits}


def collate(samples):
    images, labels = zip(*samples, strict=True)
    return {"pixel_values": torch.stack(images), "labels": torch.tensor(labels)}


def accuracy(result):
    return {"accuracy": (result.predictions.argmax(1) == result.label_ids).mean()}


args = arguments()
set_seed(0)
train, val = datasets(args.data)
options = TrainingArguments(
    "out",
    per_device_train_batch_size=32,
    per_device_eval_batch_size=32,
    num_train_epochs=args.epochs,
    learning_rate=1e-3,
    weight_decay=0.01,
    max_grad_norm=0,
    eval_strategy="epoch",
    save_strategy="no",
    disable_tqdm=True,
    report_to="none",
    lr_scheduler_type="constant",
    dataloader_num_workers=args.workers,
)
Trainer(Classifier(len(train.classes)), options, collate, train, val, compute_metrics=accuracy).train()
