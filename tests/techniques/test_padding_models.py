"""`trim_padding` on the models of transformers and of torch, and on hand-written ones."""

import copy
import inspect
import pickle
import random

import pytest
import torch
from padding_helpers import PAD, WIDTH, WORDS, cheap_calls, compare, hugging_face, start, texts  # noqa: F401
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from trainperf.techniques.trim_padding import calls, groups
from trainperf.techniques.trim_padding.masks import find_padding

CLASSES, CAUSAL, TRANSLATION = "SequenceClassification", "CausalLM", "Seq2SeqLM"
GROUPED = {"num_key_value_heads": 1, "head_dim": 8}
BART = {"decoder_layers": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 24, "decoder_ffn_dim": 24}
BART |= {"decoder_start_token_id": 0}
T5 = {"d_kv": 8, "d_ff": 24, "num_decoder_layers": 2, "decoder_start_token_id": 0}
OPT = {"ffn_dim": 24, "word_embed_proj_dim": WIDTH}


def labelled(task, left=False):
    def make(step):
        batch = texts(40 + 4 * (step % 2), left=left)
        tokens, mask = batch.values()
        if task == CLASSES:
            return batch | {"labels": tokens.sum(1) % 2}
        if task == "QuestionAnswering":
            return batch | {"start_positions": tokens[:, 0] % 3, "end_positions": tokens[:, 1] % 3}
        if task == TRANSLATION:  # by chance as long as the source, in the end
            tokens, mask = texts(24 if step < 2 else tokens.shape[1]).values()
        return batch | {
            "labels": (tokens % 2 if task == "TokenClassification" else tokens).masked_fill(mask == 0, -100)
        }

    return make


def own_loss(model, batch, step):
    return model(**batch).loss


def case(kind, task, options=None, left=False, aside="", usual=False):
    marks = [] if usual else [pytest.mark.exhaustive]
    name = "-".join([kind, task, *["left"] * left, *(key for key in options or () if "output" in key or "attn" in key)])
    return pytest.param(kind, task, options or {}, left, aside, marks=marks, id=name)


@pytest.mark.parametrize(
    ("kind", "task", "options", "left", "aside"),
    [
        case("bert", CLASSES, usual=True),
        case("bert", "MaskedLM", usual=True),
        case("gpt2", CAUSAL, left=True, usual=True),
        case("t5", TRANSLATION, T5, usual=True),
        case("bert", "QuestionAnswering", aside="read by `cross_entropy`", usual=True),
        case("big_bird", CLASSES, {"block_size": 4, "num_random_blocks": 1}, aside="a call changes", usual=True),
        case("bert", "TokenClassification"),
        case("bert", CLASSES, {"output_hidden_states": True}),
        case("bert", CLASSES, {"attn_implementation": "eager", "output_attentions": True}, aside="attentions"),
        case("bert", CLASSES, left=True, aside="too little"),  # its pooler reads the first column
        *(case(kind, CLASSES) for kind in ("roberta", "mpnet", "esm", "xlm", "gpt2")),
        *(case(kind, CLASSES, {"embedding_size": WIDTH}) for kind in ("albert", "electra", "roformer")),
        case("distilbert", CLASSES, {"hidden_dim": 24}),
        case("deberta-v2", CLASSES, {"relative_attention": True, "pos_att_type": ["p2c"], "pooler_hidden_size": WIDTH}),
        case("modernbert", CLASSES, {"local_attention": 8, "cls_token_id": 0, "sep_token_id": 2}),
        case("longformer", CLASSES, {"attention_window": 4}),
        case("xlnet", CLASSES, {"d_inner": 24, "d_head": 8, "d_model": WIDTH, "n_head": 2}, left=True),
        case("fnet", CLASSES, aside="last_hidden_state changes"),
        case("convbert", CLASSES, {"embedding_size": WIDTH}, aside="last_hidden_state changes"),
        *(case(kind, CAUSAL) for kind in ("gpt2", "phi", "bloom", "gpt_neox", "falcon", "mamba")),
        *(case(kind, CAUSAL, GROUPED | {"sliding_window": 6}) for kind in ("llama", "mistral", "qwen3", "gemma2")),
        case("llama", CAUSAL, GROUPED, left=True),
        case("opt", CAUSAL, OPT, left=True),
        # The first token is predicted from padding, which here attends to every column.
        case("llama", CAUSAL, GROUPED | {"attn_implementation": "eager"}, left=True, aside="read by `cross_entropy`"),
        case("mixtral", CAUSAL, GROUPED | {"num_local_experts": 4}),
        case("mixtral", CAUSAL, GROUPED | {"num_local_experts": 4, "output_router_logits": True}, aside="router"),
        *(case(kind, TRANSLATION, BART) for kind in ("bart", "pegasus")),
        case("bart", CLASSES, BART),
        case("longt5", TRANSLATION, T5),
    ],
)
def test_a_model_of_transformers_gets_the_same_gradients(kind, task, options, left, aside):
    outcome = compare(hugging_face(kind, task, **options), own_loss, labelled(task, left))
    assert outcome.error < 1e-4 and aside in outcome.reason
    if not aside:
        assert outcome.trimmed[-1:] == [2] and not outcome.reason and not outcome.ledger.notes
        assert outcome.ledger.waste["trim_padding"].endswith("% of the tokens are padding")


@pytest.mark.parametrize("reentrant", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_under_peft_and_the_models_own_checkpointing(reentrant):
    peft = pytest.importorskip("peft")
    model = hugging_face("llama", CAUSAL, **GROUPED)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))

    def loss(model, batch, step):
        if not step:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
            model.enable_input_require_grads()
        return model(**batch).loss

    outcome = compare(model, loss, labelled(CAUSAL))
    assert outcome.error < 1e-4 and outcome.trimmed == [1, 2]


def test_a_large_embedding_gets_one_dense_gradient(monkeypatch):
    monkeypatch.setattr(calls, "_LARGE_TABLE", 0)
    outcome = compare(hugging_face("gpt2", CAUSAL), own_loss, labelled(CAUSAL))
    assert (
        outcome.error < 1e-4 and outcome.trimmed == [1, 2] and not outcome.model.transformer.wte.weight.grad.is_sparse
    )


@pytest.mark.parametrize("is_half", [False, True], ids=["autocast", "weights"])
@pytest.mark.parametrize("kind", ["bert", "convbert"])
def test_rounding_to_bf16_neither_hides_a_difference_nor_counts_as_one(kind, is_half):
    def loss(model, batch, step):
        with torch.autocast("cpu", enabled=not is_half):
            return model(**batch).loss

    model = hugging_face(kind, CLASSES, embedding_size=WIDTH, initializer_range=0.05)
    outcome = compare(model.bfloat16() if is_half else model, loss, labelled(CLASSES), rate=0)
    assert outcome.trimmed == ([1, 2] if kind == "bert" else []) and outcome.error < 0.05, outcome.reason


def test_generation_and_a_cache_that_is_used_later():
    model, batch = hugging_face("gpt2", CAUSAL).eval(), texts(left=True)
    more = {
        "input_ids": batch["input_ids"][:, -1:],
        "attention_mask": functional.pad(batch["attention_mask"], (0, 1), value=1),
    }

    @torch.no_grad()
    def results():
        cache, copied = model(**batch).past_key_values, copy.deepcopy(model(**batch).past_key_values)
        following = [model(**more, past_key_values=each).logits for each in (cache, copied)]
        return following, model.generate(**batch, max_new_tokens=3), type(cache)

    *right, kind = results()
    with start(model).undo:
        *found, found_kind = results()
    torch.testing.assert_close(found, right)
    assert found_kind is kind


def test_the_model_can_be_inspected_copied_and_pickled():
    model = hugging_face()
    signature = inspect.signature(model.forward)
    with start(model).undo:
        model(**texts())
        assert inspect.signature(model.forward) == signature and b"trainperf" not in pickle.dumps(model)
        twin = copy.deepcopy(model)
        assert all(type(twin(**texts())[0]) is torch.Tensor for _ in range(2))
    assert not any("forward" in vars(layer) for layer in model.modules())


def test_a_hook_on_an_inner_layer_sees_the_whole_batch_from_when_it_is_added():
    seen = []

    def loss(model, batch, step):
        if step == 2:
            model.bert.encoder.layer[0].output.register_forward_hook(lambda *call: seen.append(call[2]))
        return model(**batch).loss + (seen[-1].square().mean() if seen else 0) * (step >= 2)

    outcome = compare(hugging_face(task=CLASSES), loss, labelled(CLASSES), steps=4)
    assert outcome.error < 1e-4 and outcome.trimmed == [1] and len(seen) == 4 and "hook" in outcome.reason


class Translator(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.transformer = nn.Transformer(WIDTH, 2, 1, 1, 24, 0.0, batch_first=batch_first)

    def forward(self, source, target, additive):
        def mask(tokens):
            return torch.zeros(tokens.shape).masked_fill(tokens == PAD, -torch.inf) if additive else tokens == PAD

        def embed(tokens):
            return self.embedding(tokens if self.transformer.batch_first else tokens.T)

        causal = self.transformer.generate_square_subsequent_mask(target.shape[1])
        hidden = self.transformer(
            embed(source),
            embed(target),
            tgt_mask=causal if additive else causal < 0,
            src_key_padding_mask=mask(source),
            tgt_key_padding_mask=mask(target),
            memory_key_padding_mask=mask(source),
        )
        return self.head(hidden) if self.transformer.batch_first else self.head(hidden).transpose(0, 1)


@pytest.mark.parametrize(("batch_first", "additive"), [(True, False), (False, True)])
@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_torchs_own_transformer(batch_first, additive):
    def loss(model, batch, step):
        logits = model(*batch, additive)
        return functional.cross_entropy(logits.transpose(1, 2), batch[1], ignore_index=PAD)

    def make(step):  # the batch size, the width and the lengths meet by chance
        return [texts(n, 8)["input_ids"] for n in [(40, 24), (40, 24), (WIDTH, 24), (24, 24), (40, 8), (8, 30)][step]]

    outcome = compare(Translator(batch_first), loss, make, steps=6)
    assert outcome.error < 1e-4 and outcome.trimmed[:3] == [1, 2, 3] and not outcome.reason


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.inputs, self.norm = nn.Linear(WIDTH, 3 * WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x, mask):
        query, key, value = self.inputs(self.norm(x)).chunk(3, -1)
        return x + (query @ key.mT).masked_fill(mask[:, None] == 0, -1e9).softmax(-1) @ value


class Written(nn.Module):
    """`extra(self, hidden, mask)` is added to the features of each sample."""

    def __init__(self, extra=None):
        super().__init__()
        self.embedding, self.head, self.extra = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, 2), extra
        self.blocks, self.norm = nn.ModuleList([Attention(), Attention()]), nn.BatchNorm1d(WIDTH)
        self.gate, self.schedule = nn.Parameter(torch.zeros(())), {"step": 0}

    def forward(self, tokens, keep, labels=None):
        hidden = self.embedding(tokens)
        for block in self.blocks:
            hidden = block(hidden, keep)
        logits = self.head(hidden[:, 0] + (self.extra(self, hidden, keep) if self.extra else 0))
        return logits if labels is None else functional.cross_entropy(logits, labels)


def classify(model, batch, step):
    model.schedule["step"] = step
    random.seed(step), torch.manual_seed(step + 1)
    return functional.cross_entropy(model(*batch.values()), batch["input_ids"][:, 0] % 2)


def keep_hidden(model, hidden, mask):
    model.kept = hidden.detach().mean()
    return model.kept


SEEN = []
EXTRAS = {
    "nothing": None,
    "unmasked mean": lambda model, hidden, mask: hidden.mean(1),
    "length": lambda model, hidden, mask: hidden[:, 0] / hidden.shape[1],
    "other samples": lambda model, hidden, mask: hidden[:, 0].mean(0),
    "batch norm": lambda model, hidden, mask: model.norm(hidden[:, 0]),
    "gate at zero": lambda model, hidden, mask: model.gate * hidden.mean(1),
    "attribute": keep_hidden,
    "global": lambda model, hidden, mask: SEEN.append(len(hidden)) or 0,
    "starts": lambda model, hidden, mask: hidden.mean(1) if model.schedule["step"] > 2 else 0,
    "ramps": lambda model, hidden, mask: max(0, model.schedule["step"] - 2) / 10 * hidden.mean(1),
    "torch's chance": lambda model, hidden, mask: hidden.mean(1) if torch.rand(()) < 0.3 else 0,
    "Python's chance": lambda model, hidden, mask: hidden.mean(1) if random.random() < 0.3 else 0,
    "a few samples": lambda model, hidden, mask: hidden.mean(1) * (mask.sum(1) > 12)[:, None],
    "long batches": lambda model, hidden, mask: hidden[:, 0] * (hidden.shape[1] > 44),
}


@pytest.mark.parametrize("name", EXTRAS)
def test_a_hand_written_model_is_right_whatever_it_reads(name):
    SEEN.clear()
    outcome = compare(Written(EXTRAS[name]), classify, lambda step: texts(48 if step == 4 else 40), steps=6)
    assert outcome.error < 1e-4 and set(SEEN) <= {6} and len(SEEN) in (0, 12)
    assert name != "nothing" or outcome.trimmed == list(range(6))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head, self.loss = hugging_face(), nn.Linear(WIDTH, WIDTH), Recurrence()


class Recurrence(nn.Module):
    """As a CRF does, it goes through the positions in a loop, in a way that no rule for an operator can follow."""

    def __init__(self):
        super().__init__()
        self.transitions = nn.Parameter(torch.randn(WIDTH, WIDTH))

    def forward(self, emissions, mask):
        score = emissions[:, 0]
        for at in range(1, mask.shape[1]):
            following = (score[..., None] + self.transitions + emissions[:, at, None]).logsumexp(1)
            score = torch.where(mask[:, at, None], following, score)
        return score.logsumexp(1).mean()


def test_a_module_of_the_projects_takes_an_encoders_output_with_its_mask():
    def loss(model, batch, step):
        return model.loss(model.head(model.encoder(**batch)[0]), batch["attention_mask"].bool())

    outcome = compare(Tagger(), loss, steps=4)
    assert outcome.error < 1e-4 and outcome.trimmed[-2:] == [2, 3] and not outcome.reason and not outcome.ledger.notes


def test_a_model_that_returns_its_loss_is_cut_as_one_group():
    def make(step):
        return [functional.pad(tensor, (0, 40)) for tensor in texts(16).values()]

    outcome = compare(Written(), lambda model, batch, step: model(*batch, batch[0][:, 0] % 2), make)
    assert outcome.error < 1e-4 and outcome.trimmed == [0, 1, 2]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_module_inside_a_checkpoint_is_left_whole(reentrant):
    def loss(model, batch, step):
        hidden = model.embeddings(batch["input_ids"])
        run = lambda x: model(inputs_embeds=x, attention_mask=batch["attention_mask"])[0]  # noqa: E731
        return checkpoint(run, hidden, use_reentrant=reentrant)[:, 0].tanh().sum()

    outcome = compare(hugging_face(), loss)
    assert outcome.error < 1e-4 and not outcome.trimmed


def test_a_tiny_model_with_little_padding_is_left_alone(monkeypatch):
    monkeypatch.undo()
    batch = texts() | {"attention_mask": (torch.arange(40) < torch.randint(30, 41, (6, 1))).long()}
    outcome = compare(hugging_face(), lambda model, batch, step: model(**batch)[1].sum(), lambda step: batch)
    assert not outcome.trimmed and "too little padding" in outcome.reason


def test_the_groups_hold_every_token_in_few_shapes():
    costs, sizes = groups.Costs(Written(), torch.device("cpu")), set()
    for length in range(8, 520, 7):
        arguments = calls.Arguments(texts(length, 12, left=length % 2))
        padding = find_padding(arguments, [])
        found = groups.choose_groups(padding, costs, may_split=True)
        assert sorted(row for group in found for row in group.rows) == list(range(12))
        for rows, [(first, end)] in found:
            mask = arguments.node["attention_mask"][rows]
            assert mask[:, first:end].sum() == mask.sum()
            sizes |= {end - first} - {length}
    assert len(sizes) <= 40


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "task", "options"), [("bert", CLASSES, {}), ("gpt2", CAUSAL, {}), ("t5", TRANSLATION, T5)]
)
def test_on_a_gpu(kind, task, options):
    def make(step):
        return {name: tensor.cuda() for name, tensor in labelled(task, left=kind == "gpt2")(step).items()}

    outcome = compare(hugging_face(kind, task, **options).cuda(), own_loss, make)
    assert outcome.error < 1e-3 and outcome.trimmed == [1, 2]
