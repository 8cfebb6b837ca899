"""Train a small BERT to tell the topic of a short sentence, with Hugging Face's Trainer."""

from text_job import arguments, bert, datasets
from transformers import Trainer, TrainingArguments, set_seed


def accuracy(result):
    return {"accuracy": (result.predictions.argmax(1) == result.label_ids).mean()}


args = arguments()
set_seed(0)
train, val = datasets(args.samples)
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
)
Trainer(bert(), options, train_dataset=train, eval_dataset=val, compute_metrics=accuracy).train()
