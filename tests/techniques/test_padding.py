"""`trim_padding` under Lightning: on batches of every form, in validation, and with the other settings."""

import random

import lightning
import pytest
import torch
import transformers
from helpers import QUIET, distance, exhaustive, fit, trial, weights
from padding_helpers import cheap_calls  # noqa: F401
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, default_collate

import trainperf
from trainperf.techniques.trim_padding.module import TrimmedModule

LENGTH, WORDS, TRIM = 32, 30, {"trim_padding": True}
SMALL = {"vocab_size": WORDS, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
BERT = SMALL | {"intermediate_size": 16, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def padded(count=16, length=LENGTH, longest=7):
    mask = (torch.arange(length) < torch.randint(3, longest + 1, (count, 1))).long()
    return torch.randint(2, WORDS, (count, length)) * mask, mask


def loaders(columns, collate=default_collate):
    samples = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return [DataLoader(samples, 8, collate_fn=collate) for _ in range(2)]


@pytest.fixture
def trimmed(monkeypatch):
    """The stages in which a module has run in groups."""
    stages, run_groups = set(), TrimmedModule._run_groups

    def noting(self, *args):
        stages.add(self.trimmer.stage)
        return run_groups(self, *args)

    monkeypatch.setattr(TrimmedModule, "_run_groups", noting)
    return stages


class Project(lightning.LightningModule):
    def __init__(self, model, loss=lambda model, batch: model(**batch).loss):
        super().__init__()
        self.model, self.loss = model, loss

    def training_step(self, batch, batch_idx):
        return self.loss(self.model, batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(self.model, batch), batch_size=8)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def classifier(collate=default_collate, loss=None):
    tokens, mask = padded()
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**BERT))
    columns = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * mask, "labels": tokens[:, 0] % 2}
    return Project(model, *filter(None, [loss])), *loaders(columns, collate)


def encoding():
    return classifier(lambda samples: transformers.BatchEncoding(default_collate(samples)))


def in_tuples():
    def loss(model, batch):
        (tokens, mask, types), labels = batch
        return model(tokens, mask, types, labels=labels).loss

    def collate(samples):
        *inputs, labels = default_collate(samples).values()
        return tuple(inputs), labels

    return classifier(collate, loss)


def in_the_step():
    """The batch holds no mask: the step pads to the longest text, as a tokenizer would."""

    def loss(model, texts):
        tokens = nn.utils.rnn.pad_sequence([torch.tensor(text) for text in texts], batch_first=True)
        return model(tokens, (tokens != 0).long(), labels=tokens[:, 0] % 2).loss

    texts = [[random.randrange(2, WORDS) for _ in range(3 + number**3 % 29)] for number in range(16)]
    return Project(classifier()[0].model, loss), *(DataLoader(texts, 8, collate_fn=list) for _ in range(2))


def causal():
    tokens, mask = padded(longest=20)
    config = transformers.GPT2Config(**SMALL, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, bos_token_id=0, eos_token_id=0)
    config.num_hidden_layers = 2
    columns = {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}
    columns["position_ids"] = torch.arange(LENGTH).expand_as(tokens)
    return Project(transformers.GPT2LMHeadModel(config)), *loaders(columns)


def as_many_classes_as_columns():
    tokens, mask = padded()
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**BERT, num_labels=LENGTH))
    labels = functional.one_hot(tokens[:, 0] % 3, LENGTH).float()  # they end in zeros, as padding does
    return Project(model), *loaders({"labels": labels, "input_ids": tokens, "attention_mask": mask})


def masked_tags(model, batch):
    real = ~batch["src_key_padding_mask"]
    return functional.cross_entropy(model(batch["words"])[real], batch["words"][real] % 2)


def tagger():
    """Only the step sees the mask."""
    tokens, mask = padded()
    model = nn.Sequential(nn.Embedding(WORDS, 16), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 2))
    return Project(model, masked_tags), *loaders({"words": tokens, "src_key_padding_mask": mask == 0})


@pytest.mark.parametrize(
    "build", [in_tuples, in_the_step, causal, tagger, *exhaustive(classifier, encoding, as_many_classes_as_columns)]
)
def test_it_trims_training_and_validation_and_trains_the_same(build, trimmed):
    (plain, reference), (module, trainer) = fit(build), fit(build, TRIM)
    assert trimmed == {"train", "validate"} and distance(plain, module) < 1e-5
    assert abs(trainer.callback_metrics["val_loss"] - reference.callback_metrics["val_loss"]) < 1e-5
    assert trainer.applied["trim_padding"] and not trainer.no_effect and not trainer.notes


@pytest.mark.filterwarnings("ignore:trim_padding")
@pytest.mark.parametrize("way", ["kept", "returned", "counted"])
@pytest.mark.slow
def test_what_steps_collect_return_or_log_has_its_padding(way, trimmed):
    class Collecting(Project):
        def training_step(self, batch, batch_idx):
            output = self.model(**batch)
            if self.global_step >= 2 and way != "returned":
                self.seen.append(output.logits.detach() if way == "kept" else output.logits.detach().mean())
            return {"loss": output.loss} | ({"logits": output.logits} if way == "returned" else {})

        def on_train_batch_end(self, outputs, *_):
            self.seen += [outputs["logits"].detach()] if way == "returned" else []

        def predict_step(self, batch, batch_idx):
            return self.model(**batch).logits

    def build():
        module, train, _ = causal()
        (module := Collecting(module.model)).seen = []
        return module, train

    results = []
    for settings in (None, TRIM):
        module, trainer = fit(build, settings, max_epochs=3)
        torch.manual_seed(0)
        results.append((module.seen, trainer.predict(module, causal()[1])))
    torch.testing.assert_close(*results)
    assert all(type(each) is torch.Tensor for each in results[1][1]) and "predict" in trimmed


def test_a_step_that_fails_with_its_padding_too_raises_its_own_error():
    with pytest.raises(IndexError, match="index out of range"):
        fit(
            lambda: classifier(loss=lambda model, batch: model(batch["input_ids"] + WORDS, batch["attention_mask"])),
            TRIM,
        )


@pytest.mark.parametrize(
    ("more", "tolerance"),
    [({"micro_batch_size": 4, "checkpointing": "full"}, 1e-5), ({"precision": "bf16", "checkpointing": "ops"}, 5e-3)],
    ids=str,
)
@pytest.mark.slow
def test_with_other_settings(more, tolerance, trimmed):
    module, trainer = fit(causal, TRIM | more)
    assert not trainer.no_effect and trimmed >= {"train", "validate"}
    assert distance(fit(causal)[0], module) < tolerance


def test_validate_by_itself(trimmed):
    module, _, loader = classifier()
    trainer = trainperf.attach(lightning.Trainer(accelerator="cpu", **QUIET), trainperf.Settings(**TRIM))
    (ours,) = trainer.validate(module, loader, verbose=False)
    (plain,) = lightning.Trainer(accelerator="cpu", **QUIET).validate(module, loader, verbose=False)
    assert ours == pytest.approx(plain, abs=1e-5) and trimmed == {"validate"}


def with_dropout():
    module, *data = classifier()
    for layer in module.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.2
    return module, *data


def test_the_guard_compares_other_settings_under_the_same_dropout(trimmed):
    _, trainer = fit(with_dropout, TRIM | {"attention": "math"}, max_epochs=4)
    assert not trainer.no_effect and not trainer.notes and "train" in trimmed


@pytest.mark.parametrize("more", [pytest.param({}, marks=pytest.mark.slow), *exhaustive({"devices": 2})], ids=str)
def test_the_equivalence_check_allows_for_other_dropout_masks(untracked, more):
    result = untracked.run(trial(f"{__file__}:with_dropout", TRIM | more, check=True, max_epochs=2), "trimmed")
    assert result.applied["trim_padding"], result.reason
    assert (result.equivalence.verdict, result.equivalence.left_out) == ("same", {})
    assert result.equivalence.gradient_error < 1e-5


def read_on_one_rank():
    def loss(model, batch):
        output = model(**batch)
        is_read = batch["input_ids"][:, 0] == marked
        return output.loss + (output.logits[is_read].square().sum() / 1000 if is_read.any() else 0)

    module, *data = causal()
    marked = data[0].dataset[-1]["input_ids"][0]
    return Project(module.model, loss), *data


@pytest.mark.exhaustive
def test_ranks_need_not_agree(untracked):
    results = [
        untracked.run(trial(f"{__file__}:read_on_one_rank", {"devices": 2} | more, max_epochs=2), "ranks")
        for more in ({}, TRIM)
    ]
    assert distance(*map(weights, results)) < 1e-5
