"""`trim_padding` on real Hugging Face models, and on batches of every form."""

import dataclasses
import random

import lightning
import pytest
import torch
import transformers
from helpers import QUIET, distance, exhaustive, fit, trial
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, default_collate

import trainperf
from trainperf.errors import Unsupported
from trainperf.techniques.trim_padding.masks import MULTIPLE, kept_lengths, likely_plans, padding_share, trimmed

LENGTH, WORDS, TRIM = 32, 30, {"trim_padding": True}
SMALL = {"vocab_size": WORDS, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
BERT = SMALL | {"intermediate_size": 16, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def padded(count=16, length=LENGTH, longest=7):
    mask = (torch.arange(length) < torch.randint(3, longest + 1, (count, 1))).long()
    return torch.randint(2, WORDS, (count, length)) * mask, mask


def loaders(columns, collate=default_collate):
    samples = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return [DataLoader(samples, 8, collate_fn=collate) for _ in range(2)]


class Project(lightning.LightningModule):
    def __init__(self, model, loss=lambda model, batch: model(**batch).loss):
        super().__init__()
        self.model, self.loss = model, loss
        lengths = {"train": set(), "val": set()}
        self.shapes = lambda: lengths

        def note(layer, args, output):
            if len(args[0]) == 8:  # a whole batch; the experiment takes four samples
                lengths["train" if layer.training else "val"].add(args[0].shape[1])

        for layer in model.modules():
            if isinstance(layer, nn.Embedding) and layer.num_embeddings == WORDS:
                layer.register_forward_hook(note)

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


def causal(left=False, ignores_padding=True):
    tokens, mask = (tensor.flip(1) if left else tensor for tensor in padded())
    config = transformers.GPT2Config(**SMALL, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, bos_token_id=0, eos_token_id=0)
    labels = tokens.masked_fill(mask == 0, -100) if ignores_padding else tokens
    columns = {"input_ids": tokens, "attention_mask": mask, "labels": labels}
    columns["position_ids"] = torch.arange(LENGTH).expand_as(tokens)
    return Project(transformers.GPT2LMHeadModel(config)), *loaders(columns)


def encoder_decoder(target_length=24, decoder_mask=False):
    (tokens, mask), (targets, target_mask) = padded(), padded(length=target_length)
    targets[-1, :13], target_mask[-1, :13] = 5, 1  # longer than any source, and than any that the experiment sees
    config = transformers.T5Config(
        vocab_size=WORDS, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, dropout_rate=0.0
    )
    config.decoder_start_token_id = 0
    columns = {"input_ids": tokens, "attention_mask": mask, "labels": targets.masked_fill(target_mask == 0, -100)}
    columns |= {"decoder_attention_mask": target_mask} if decoder_mask else {}
    return Project(transformers.T5ForConditionalGeneration(config)), *loaders(columns)


def token_labels():
    tokens, mask = padded()
    model = transformers.BertForTokenClassification(transformers.BertConfig(**BERT))
    labels = (tokens % 2).masked_fill(mask == 0, -100)
    return Project(model), *loaders({"input_ids": tokens, "attention_mask": mask, "labels": labels})


def as_many_classes_as_columns():
    tokens, mask = padded()
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**BERT, num_labels=LENGTH))
    labels = functional.one_hot(tokens[:, 0] % 3, LENGTH).float()  # they end in zeros, as padding does
    return Project(model), *loaders({"labels": labels, "input_ids": tokens, "attention_mask": mask})


class Pooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, 8), nn.Linear(8, 2)


def own_model(loss, **columns):
    tokens, mask = padded()
    columns = {"words": tokens, "src_key_padding_mask": mask == 0} | {k: make(tokens) for k, make in columns.items()}
    return Project(Pooling(), loss), *loaders(columns)


def masked_tags(model, batch):
    real = ~batch["src_key_padding_mask"]
    return functional.cross_entropy(model.head(model.embedding(batch["words"]))[real], batch["tags"][real])


def tagger():
    return own_model(masked_tags, tags=lambda tokens: torch.randint(2, tokens.shape))


def unmasked_mean(model, batch):
    return functional.cross_entropy(model.head(model.embedding(batch["words"]).mean(1)), batch["words"][:, 0] % 2)


@pytest.mark.parametrize(
    ("build", "lengths"),
    [
        (classifier, {8}),
        (encoding, {8}),
        (in_tuples, {8}),
        (causal, {8}),
        (token_labels, {8}),
        (as_many_classes_as_columns, {8}),
        (tagger, {8}),
        (encoder_decoder, {8, 16}),
        (lambda: encoder_decoder(decoder_mask=True), {8, 16}),
        (lambda: encoder_decoder(LENGTH), {8, 16}),
    ],
)
def test_it_trims_training_and_validation_and_trains_the_same(build, lengths):
    (plain, reference), (module, trainer) = fit(build, max_epochs=1), fit(build, TRIM, max_epochs=1)
    assert module.shapes() == {"train": lengths, "val": lengths}
    assert distance(plain, module) < 1e-5
    assert abs(trainer.callback_metrics["val_loss"] - reference.callback_metrics["val_loss"]) < 1e-5
    assert trainer.applied["trim_padding"] and not trainer.no_effect and not trainer.notes


def test_left_padding_is_left_whole():
    with pytest.warns(UserWarning, match="padding is on the left"):
        module, trainer = fit(lambda: causal(left=True), TRIM)
    assert module.shapes()["train"] == {LENGTH} and not trainer.applied["trim_padding"]
    assert distance(fit(lambda: causal(left=True))[0], module) == 0


def silent_head():
    module, *data = own_model(unmasked_mean)
    nn.init.zeros_(module.model.head.weight)
    return module, *data


@pytest.mark.parametrize(
    ("build", "sign"),
    [
        (lambda: own_model(unmasked_mean), "the loss goes from"),
        (lambda: causal(ignores_padding=False), "the loss goes from"),
        (silent_head, "the gradients change"),
        (lambda: own_model(lambda model, batch: model.embedding(batch["words"]).view(-1, 8 * LENGTH)[0, 0]), "fails"),
    ],
)
@pytest.mark.filterwarnings("ignore:trim_padding leaves")
def test_a_model_that_reads_its_padding_is_refused(build, sign):
    with pytest.raises(Unsupported, match=f"reads its padding.*{sign}"):
        fit(build, TRIM)


@pytest.mark.filterwarnings("ignore:trim_padding leaves")
def test_a_model_that_replaces_its_attention_for_short_batches_is_refused_and_left_as_it_was():
    config = transformers.BigBirdConfig(**BERT, block_size=8, num_random_blocks=1)
    project, (tokens, mask) = Project(transformers.BigBirdForSequenceClassification(config)), padded(length=128)
    data, layers = (
        loaders({"input_ids": tokens, "attention_mask": mask, "labels": tokens[:, 0] % 2}),
        [*project.modules()],
    )
    with pytest.raises(Unsupported, match=r"it replaces the layer .*attention\.self"):
        fit(lambda: (project, *data), TRIM)
    assert list(project.modules()) == layers and project.model.bert.attention_type == "block_sparse"


def test_a_step_that_fails_with_its_padding_too_raises_its_own_error():
    def broken(model, batch):
        raise KeyError("targets")

    with pytest.raises(KeyError, match="targets"):
        fit(lambda: own_model(broken), TRIM)


def test_validation_that_joins_its_tokens_is_left_whole():
    class Joining(Project):
        def on_validation_start(self):
            self.seen = []

        def validation_step(self, batch, batch_idx):
            self.seen.append(self.model(**batch).logits)

        def on_validation_epoch_end(self):
            assert torch.cat(self.seen).shape[:2] == (16, LENGTH)

    def build():
        module, *data = token_labels()
        return Joining(module.model), *data

    with pytest.warns(UserWarning, match="validation_step whole.*seen"):
        module, trainer = fit(build, TRIM)
    assert module.shapes() == {"train": {8}, "val": {LENGTH}} and trainer.applied["trim_padding"]


def late(term, draws=True):
    """A tagger whose step counts its calls, draws a number, takes its batch apart and logs. `term` is added."""

    class Late(Project):
        calls = 0

        def training_step(self, batch, batch_idx):
            self.calls += 1
            loss = masked_tags(self.model, batch) * (1 + draws * random.random() + self.calls / 50)
            self.log("calls", 1.0, reduce_fx="sum", on_step=False, on_epoch=True)
            return loss + term(self, batch.pop("words"))

    def build():
        module, train, _ = tagger()
        return Late(module.model), train

    return build


def over_padding(module, words):
    return module.model.embedding(words).square().mean()


def deep_inside(module, words):
    hidden = module.model.embedding(words)
    hidden = hidden[:, :1] + (hidden.mean(1, keepdim=True) if module.global_step >= 7 else 0)
    for _ in range(30):
        hidden = 1.1 * hidden.tanh()
    return hidden.mean()


LATE_TERMS = {
    "starts": lambda m, words: over_padding(m, words) if m.global_step >= 7 else 0,
    "ramps": lambda m, words: max(0, m.global_step - 6) / 10 * over_padding(m, words),
    "ramps from tiny": lambda m, words: (1e-9 if m.global_step < 7 else 0.5) * over_padding(m, words),
    "ramps in a tensor": lambda m, words: torch.tensor(m.global_step >= 7) * over_padding(m, words),
    "comes once": lambda m, words: over_padding(m, words) if m.global_step == 7 else 0,
    "deep inside": deep_inside,
}


@pytest.mark.parametrize(
    ("name", "more"), [*((name, {}) for name in LATE_TERMS), ("ramps", {"micro_batch_size": 4})], ids=str
)
def test_a_term_that_reads_the_padding_later_ends_the_trimming_before_its_first_gradient(name, more):
    build = late(LATE_TERMS[name], draws=not more)  # each micro-batch would draw its own number
    with pytest.warns(UserWarning, match="trim_padding=true is switched off.*reads its padding"):
        module, trainer = fit(build, TRIM | more, max_epochs=4)
    plain, reference = fit(build, max_epochs=4)
    assert distance(plain, module) < 1e-5 and module.calls == plain.calls
    assert more or module.shapes()["train"] == {8, LENGTH}
    assert more or trainer.callback_metrics["calls"] == reference.callback_metrics["calls"]


def test_a_later_term_that_fails_without_the_padding_ends_the_trimming():
    build = late(lambda m, words: m.model.embedding(words)[:, LENGTH - 1].sum() if m.global_step >= 7 else 0)
    with pytest.warns(UserWarning, match="trim_padding=true is switched off.*IndexError"):
        module, _ = fit(build, TRIM, max_epochs=5)
    assert distance(fit(build, max_epochs=5)[0], module) < 1e-5


def test_a_later_term_that_ignores_the_padding_leaves_the_trimming_on():
    build = late(lambda m, words: over_padding(m, words[:, :2]) if m.global_step >= 7 else 0)
    module, trainer = fit(build, TRIM, max_epochs=5)
    assert distance(fit(build, max_epochs=5)[0], module) < 1e-5 and not trainer.notes and not trainer.no_effect


def counts_tokens(module, words):
    module.tokens = getattr(module, "tokens", 0) + words.numel()
    return 0


def remembers(module, words):
    before, module.memory = getattr(module, "memory", None), words.float()
    return 0 if before is None else before.mean() * module.model.head.bias.sum()


@pytest.mark.parametrize(
    ("term", "sign"),
    [
        (counts_tokens, "tokens, which it keeps, changes"),
        (remembers, "memory, which the next step reads, changes"),
        (lambda m, words: over_padding(m, words) if torch.rand(1) < 0.2 else 0, "the loss goes from"),
    ],
)
def test_padding_that_counts_through_state_or_by_chance_is_found_at_the_start(term, sign):
    with pytest.warns(UserWarning, match=f"switched off.*{sign}"):
        module, _ = fit(late(term), TRIM | {"guard": "strict"})
    assert distance(fit(late(term))[0], module) == 0


def test_a_timer_and_an_activation_that_is_only_kept_do_not_count():
    def keeps(module, words):
        module.hidden, module.seconds = module.model.embedding(words).detach(), random.SystemRandom().random()
        return 0

    module, trainer = fit(late(keeps), TRIM)
    assert module.shapes()["train"] == {8} and not trainer.notes


@pytest.mark.parametrize(
    ("more", "tolerance"),
    [({"micro_batch_size": 2, "checkpointing": "full"}, 1e-5), ({"precision": "bf16"}, 5e-3)],
    ids=str,
)
def test_with_other_settings(more, tolerance):
    def build():
        module, *data = causal()
        module.model.config.num_hidden_layers = 2
        return Project(type(module.model)(module.model.config)), *data

    module, trainer = fit(build, TRIM | more)
    assert not trainer.no_effect and module.shapes()["val"] == {8}
    assert distance(fit(build)[0], module) < tolerance


def test_validate_by_itself_and_the_hooks_keep_the_users_batch():
    module, _, loader = classifier()
    widths = []
    module.on_validation_batch_start = lambda batch, *_: widths.append(batch["input_ids"].shape[1])
    trainer = trainperf.attach(lightning.Trainer(accelerator="cpu", **QUIET), trainperf.Settings(**TRIM))
    (ours,) = trainer.validate(module, loader, verbose=False)
    assert module.shapes()["val"] == {8} and widths == [LENGTH] * 2
    (plain,) = lightning.Trainer(accelerator="cpu", **QUIET).validate(module, loader, verbose=False)
    assert ours == pytest.approx(plain, abs=1e-5)


def with_dropout():
    module, *data = classifier()
    for layer in module.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.2
    return module, *data


@pytest.mark.parametrize("more", [pytest.param({}, marks=pytest.mark.slow), *exhaustive({"devices": 2})], ids=str)
def test_the_equivalence_check_allows_for_other_dropout_masks(untracked, more):
    result = untracked.run(trial(f"{__file__}:with_dropout", TRIM | more, check=True, max_epochs=2), "trimmed")
    assert result.applied["trim_padding"], result.reason
    assert (result.equivalence.verdict, result.equivalence.left_out) == ("same", {})
    assert result.equivalence.gradient_error < 1e-5


@dataclasses.dataclass(frozen=True)
class Held:
    words: torch.Tensor
    keep: torch.Tensor


def test_the_share_of_padding():
    tokens, mask = padded()
    assert padding_share({"input_ids": tokens, "attention_mask": mask}) == 0.75
    assert padding_share([Held(tokens, mask.bool()), "text"]) == 0.75
    assert padding_share({"src": tokens.T, "padding_mask": mask == 0}) == 0.75
    assert padding_share({"x": tokens, "attn_mask": (1.0 - mask[:, None, None]) * -1e9}) == 0.75
    assert padding_share({"input_ids": tokens.flip(1), "attention_mask": mask.flip(1)}) == 0
    assert padding_share({"input_ids": tokens, "attention_mask": torch.ones_like(mask)}) == 0
    assert padding_share((tokens, tokens[:, 0])) is None
    assert padding_share({"image": torch.randn(4, 3, 8, 8), "mask": torch.randint(2, (4, 8, 8))}) is None
    assert padding_share(None) is None


def test_no_token_and_no_label_is_ever_cut():
    torch.manual_seed(0)
    draw = random.Random(0)

    def batch(longest):
        (tokens, mask), (targets, used) = padded(4, 64, longest), padded(4, 64, draw.randint(3, longest))
        return {"inputs": {"ids": tokens, "mask": mask}, "labels": targets.masked_fill(used == 0, -100)}

    plan = likely_plans(batch(5))[0]
    for _ in range(100):
        whole = batch(draw.randint(3, 64))
        cut = trimmed(whole, plan, kept_lengths(whole, plan, MULTIPLE))
        width = cut["labels"].shape[1]
        needed = int((whole["inputs"]["mask"].bool() | (whole["labels"] != -100)).any(0).sum())
        assert needed <= width < needed + MULTIPLE and whole["labels"].shape[1] == 64
        assert torch.equal(cut["inputs"]["ids"], whole["inputs"]["ids"][:, :width])
