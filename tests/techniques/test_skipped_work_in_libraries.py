"""`cache_frozen` and `lazy_logits` on models of transformers, timm, torchvision and peft, with random weights."""

import pytest
import torch
from side_by_side import compare
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from trainperf.techniques.cache_frozen import chains, store
from trainperf.techniques.lazy_logits import loss as losses

transformers, timm = pytest.importorskip("transformers"), pytest.importorskip("timm")

SIZES = {"vocab_size": 1003, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "pad_token_id": 0}
MLP, GROUPED = {"intermediate_size": 48}, {"intermediate_size": 48, "num_key_value_heads": 1, "head_dim": 16}
BOTH = {"decoder_layers": 1, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "decoder_attention_heads": 2}
TEXT = {
    "bert": ("MaskedLM", MLP),
    "roberta": ("MaskedLM", MLP),
    "distilbert": ("MaskedLM", {"hidden_dim": 48}),
    "albert": ("MaskedLM", MLP),
    "deberta-v2": ("MaskedLM", MLP | {"relative_attention": True, "legacy": True}),
    "modernbert": ("MaskedLM", MLP | {"local_attention": 8}),
    "esm": ("MaskedLM", MLP | {"mask_token_id": 1}),
    "gpt2": ("CausalLM", {}),
    "llama": ("CausalLM", GROUPED),
    "gemma2": ("CausalLM", GROUPED),
    "cohere": ("CausalLM", MLP),
    "mixtral": ("CausalLM", GROUPED | {"num_local_experts": 3}),
    "bloom": ("CausalLM", {}),
    "mamba": ("CausalLM", {"state_size": 4}),
    "t5": ("Seq2SeqLM", {"d_ff": 48, "d_kv": 16, "num_decoder_layers": 1, "decoder_start_token_id": 0}),
    "bart": ("Seq2SeqLM", BOTH),
}
VISION = {
    "test_resnet": {},
    "test_vit": {"img_size": 32},
    "test_convnext": {},
    "test_efficientnet": {},
    "test_nfnet": {},
    "test_mambaout": {},
    "swin_tiny_patch4_window7_224": {"img_size": 32, "embed_dim": 12, "depths": (2, 2), "num_heads": (1, 2)},
}
IN_EVERY_RUN, IN_CI = {"bert", "test_resnet"}, {"gemma2", "t5", "llama", "test_vit"}


def marked(names):
    marks = {name: pytest.mark.slow if name in IN_CI else pytest.mark.exhaustive for name in names}
    return [name if name in IN_EVERY_RUN else pytest.param(name, marks=marks[name]) for name in names]


@pytest.fixture
def kept(monkeypatch):
    """The rows that go into the cache."""
    rows, put = [], store.Store.put
    monkeypatch.setattr(chains, "FLOPS_FOR_A_BYTE", 1)
    monkeypatch.setattr(store.Store, "put", lambda *args: (rows.extend(args[4] * args[1].is_training), put(*args)))
    return rows


def language_model(name, task=None, **more):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SIZES | TEXT[name][1] | more)
    return getattr(transformers, f"AutoModelFor{task or TEXT[name][0]}").from_config(config).train()


def texts():
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(5, 1000, (length,), generator=generator) for length in (*range(5, 14), 17, 20, 23)]


def padded(samples):
    tokens = pad_sequence(samples, batch_first=True)
    labels = tokens.where((tokens % 3 == 0) & (tokens > 0), -100)
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": labels}


def own_loss(model, batch):
    return model(**batch).loss


@pytest.mark.parametrize("name", marked(TEXT))
def test_lazy_logits(name, monkeypatch):
    monkeypatch.setattr(losses, "_CHUNK_ON_CPU", (0, 4))
    ledger = compare(language_model(name), own_loss, texts(), {"lazy_logits": True}, epochs=1, collate=padded).ledger
    assert "have no label" in ledger.waste.get("lazy_logits", ""), ledger.no_effect


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"modules_to_save": ["lm_head"]}])
def test_under_peft(options):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(language_model("llama"), peft.LoraConfig(init_lora_weights=False, **options))
    settings = {"lazy_logits": True, "cache_frozen": True}
    assert list(compare(model, own_loss, texts(), settings, collate=padded).ledger.waste) == ["lazy_logits"]


@pytest.mark.parametrize("name", marked(TEXT))
def test_a_probe_on_a_text_model(name, kept):
    model = language_model(name, use_cache=name != "gemma2")  # its cache counts the padding
    encoder = model.get_encoder() if model.config.is_encoder_decoder else model.base_model

    def loss(model, batch):
        mask = batch["attention_mask"]
        hidden = model.encoder(batch["input_ids"], attention_mask=mask).last_hidden_state
        return functional.cross_entropy(model.head((hidden * mask[..., None]).sum(1)), mask.sum(1) % 3)

    probe = nn.ModuleDict({"encoder": encoder.requires_grad_(False).eval(), "head": nn.Linear(32, 3)})
    ledger = compare(probe, loss, texts(), {"cache_frozen": True}, collate=padded).ledger
    assert not ledger.no_effect and len(kept) < 2 * len(texts())


@pytest.mark.slow
def test_of_all_hidden_states_only_those_in_use_are_kept(kept):
    def loss(model, batch):
        states = model.encoder(batch["input_ids"], batch["attention_mask"], output_hidden_states=True).hidden_states
        return model.head(states[-2][:, 0]).square().mean()

    encoder = language_model("bert").base_model.requires_grad_(False).eval()
    probe = nn.ModuleDict({"encoder": encoder, "head": nn.Linear(32, 3)})
    assert not compare(probe, loss, texts(), {"cache_frozen": True}, collate=padded).ledger.no_effect
    assert len(texts()) <= len(kept) < 3 * len(texts())


@pytest.mark.parametrize("name", marked(TEXT))
def test_the_top_layer_of_a_text_model(name, kept):
    model = language_model(name, use_cache=False, tie_word_embeddings=False).eval().requires_grad_(False)
    stack = max((layer for layer in model.modules() if isinstance(layer, nn.ModuleList)), key=len)
    stack[-1].requires_grad_()
    ledger = compare(model, own_loss, texts(), {"cache_frozen": True, "lazy_logits": True}, collate=padded).ledger
    # BLOOM's layers are given a tensor with a row for each head of each sample.
    assert list(ledger.no_effect) == (["cache_frozen"] if name == "bloom" else [])
    assert len(kept) < 2 * len(texts()) or name in ("albert", "deberta-v2", "t5", "bart")  # these need several outputs


@pytest.mark.parametrize("name", marked(VISION))
@pytest.mark.parametrize("share_that_trains", [0, 0.3])
def test_an_image_model(name, share_that_trains, kept):
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=3, **VISION[name]).eval().requires_grad_(False)
    weights = list(model.parameters())
    for weight in weights[-2 - round(share_that_trains * len(weights)) :]:
        weight.requires_grad_()
    images = list(zip(torch.randn(12, 3, 32, 32), torch.arange(12) % 3, strict=True))
    settings = {"cache_frozen": True, "channels_last": bool(share_that_trains)}
    ledger = compare(model, lambda m, b: functional.cross_entropy(m(b[0]), b[1]), images, settings).ledger
    assert not ledger.no_effect and len(kept) < 3 * len(images)
