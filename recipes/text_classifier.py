"""Text classification with any Hugging Face encoder."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from lightning import LightningModule
from torch.nn import functional
from torchmetrics import MeanMetric, MetricCollection
from torchmetrics.classification import MulticlassAccuracy, MulticlassF1Score

from trainperf.data.image_folder.layout import join_names
from trainperf.errors import ConfigError
from trainperf.recipes import huggingface
from trainperf.recipes.hparams import describe
from trainperf.recipes.instantiate import create_data
from trainperf.recipes.optimization import optimizer_with_schedule
from trainperf.recipes.table_data import Row
from trainperf.recipes.text_table import TextTableData, label_key

PUBLISHED_MODEL = "distilbert/distilbert-base-uncased"
_SMALL_MODEL = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


@dataclass
class TextCollator:
    """Rows to a batch that is padded to its longest text."""

    tokenizer: Any
    classes: list[str]
    max_length: int

    def __post_init__(self) -> None:
        self._numbers = {label_key(name): number for number, name in enumerate(self.classes)}

    def __call__(self, rows: list[Row]) -> dict[str, torch.Tensor]:
        options = {"padding": True, "truncation": True, "max_length": self.max_length, "return_attention_mask": True}
        batch = dict(self.tokenizer([row["text"] for row in rows], return_tensors="pt", **options))
        if "label" in rows[0]:
            batch["labels"] = torch.tensor([self._number(row["label"]) for row in rows])
        return batch

    def _number(self, label: Any) -> int:
        key = label_key(label.item() if isinstance(label, torch.Tensor) else label)
        if key not in self._numbers:
            raise ConfigError(f"The label {label} is none of the model's classes: {join_names(self.classes)}.")
        return self._numbers[key]


class TextClassifier(LightningModule):
    """`model` is a hub name or a folder, or None for a small BERT on bytes. A checkpoint holds all that it needs."""

    def __init__(
        self,
        classes: list[str],
        model: str | None = None,
        pretrained: bool = False,
        max_length: int = 256,
        lr: float = 5e-5,
        weight_decay: float = 0.01,
        optimizer: Any = None,
        scheduler: Any = None,
        config: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        classes, optimizer, scheduler = list(classes), describe(optimizer), describe(scheduler)
        if config is None:
            self.tokenizer = huggingface.load_tokenizer(model)
            config = _config(model, classes, self.tokenizer)
        self.save_hyperparameters(ignore=["pretrained"])
        self.classes = classes
        self.model = huggingface.load_network("SequenceClassification", config, model if pretrained else None)
        options: Any = {"num_classes": len(classes), "validate_args": False}
        scores = {"accuracy": MulticlassAccuracy(average="micro", **options), "f1": MulticlassF1Score(**options)}
        self.val_scores = MetricCollection(scores, prefix="val/", compute_groups=False)  # type: ignore[arg-type]
        self.test_scores = self.val_scores.clone(prefix="test/")
        self.val_loss, self.test_loss = MeanMetric(nan_strategy="disable"), MeanMetric(nan_strategy="disable")

    @functools.cached_property
    def tokenizer(self) -> Any:
        return huggingface.load_tokenizer(self.hparams["model"])

    @property
    def collate(self) -> TextCollator:
        limit = huggingface.context_length(self.model.config, self.tokenizer)
        return TextCollator(self.tokenizer, self.classes, min(self.hparams["max_length"], limit))

    def forward(self, batch: Any) -> torch.Tensor:
        """The logits, for a tokenized batch or a list of texts."""
        inputs = {name: value for name, value in self._tokenized(batch).items() if name != "labels"}
        return self.model(**inputs).logits

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        batch = self._tokenized(batch)
        return functional.cross_entropy(self(batch), batch["labels"])

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self._evaluate(batch, "val", self.val_loss, self.val_scores)

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self._evaluate(batch, "test", self.test_loss, self.test_scores)

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> torch.Tensor:
        """The probability of each of `classes`."""
        return self(batch).float().softmax(1)

    def configure_optimizers(self) -> Any:
        hp = self.hparams
        return optimizer_with_schedule(self, hp["lr"], hp["weight_decay"], hp["optimizer"], hp["scheduler"])

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["tokenizer"] = huggingface.tokenizer_to_files(self.tokenizer)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.tokenizer = huggingface.tokenizer_from_files(checkpoint["tokenizer"])

    def _tokenized(self, batch: Any) -> Any:
        return huggingface.tokenized(batch, "text", lambda rows: self.collate(rows), self.device)

    def _evaluate(self, batch: Any, stage: str, loss: MeanMetric, scores: MetricCollection) -> None:
        batch = self._tokenized(batch)
        logits, labels = self(batch).float(), batch["labels"]
        loss.update(functional.cross_entropy(logits, labels, reduction="none"))
        scores.update(logits.argmax(1), labels)
        self.log_dict({f"{stage}/loss": loss, **dict(scores.items())}, batch_size=len(labels))


def build(
    data: Any = None,
    model: str | None = None,
    pretrained: bool | None = None,
    max_length: int = 256,
    lr: float | None = None,
    weight_decay: float = 0.01,
    optimizer: Any = None,
    scheduler: Any = None,
) -> tuple[TextClassifier, TextTableData]:
    data = create_data(data, "text_table", TextTableData)
    model, pretrained = huggingface.choose_model(model, pretrained, PUBLISHED_MODEL)
    lr = (5e-5 if pretrained else 2e-3 if model is None else 1e-4) if lr is None else lr
    module = TextClassifier(data.classes, model, pretrained, max_length, lr, weight_decay, optimizer, scheduler)
    data.collate = collate = module.collate
    if collate.max_length <= module.tokenizer.num_special_tokens_to_add():
        raise ConfigError(f"recipe.max_length={max_length} leaves no room for the text. Raise it.")
    texts = [row["text"] for row in data.sample()]
    encoded = module.tokenizer(texts, truncation=True, max_length=collate.max_length + 1)["input_ids"]
    data.note_model(model, [len(ids) for ids in encoded], collate.max_length)
    return module, data


def _config(model: str | None, classes: list[str], tokenizer: Any) -> dict[str, Any]:
    if model is None:
        config = huggingface.transformers().BertConfig(**_SMALL_MODEL, **_NO_DROPOUT, **huggingface.BYTE_TOKENS)
    else:
        config = huggingface.load_config(model)
    config.id2label, config.label2id = dict(enumerate(classes)), {name: i for i, name in enumerate(classes)}
    config.problem_type, config.use_cache = "single_label_classification", False
    config.pad_token_id = tokenizer.pad_token_id  # a decoder finds a text's last token by it
    return config.to_dict()
