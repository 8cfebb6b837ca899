"""Fine-tune a Hugging Face decoder on prompts and completions, in full or by LoRA."""

import functools
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from lightning import LightningModule
from torch.distributed.fsdp import FSDPModule
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torchmetrics import MeanMetric, MetricCollection

from trainperf.errors import ConfigError
from trainperf.recipes import huggingface
from trainperf.recipes.extras import require
from trainperf.recipes.hparams import describe
from trainperf.recipes.instantiate import create_data
from trainperf.recipes.optimization import optimizer_with_schedule
from trainperf.recipes.prompts import PromptData
from trainperf.recipes.table_data import Row

PUBLISHED_MODEL = "distilbert/distilgpt2"
IGNORE_INDEX = -100
_SMALL_MODEL = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 3, "num_attention_heads": 4}


@dataclass
class PromptCollator:
    """Rows to a batch that is padded on the right. Only a completion and the end token after it have labels."""

    tokenizer: Any
    max_length: int
    max_new_tokens: int = 64  # the room that a prompt without a completion leaves
    chat: bool = False

    def __post_init__(self) -> None:
        plain, marked = self._ids("a"), self.tokenizer("a")["input_ids"]
        self._start = marked[: marked.index(plain[0])] if plain else []  # what the tokenizer puts before every text

    def __call__(self, rows: list[Row]) -> dict[str, torch.Tensor]:
        pairs = [self.truncate(*self.encode(row)) for row in rows]

        def padded(sequences: list[list[int]], value: int) -> torch.Tensor:
            return pad_sequence([torch.tensor(ids) for ids in sequences], batch_first=True, padding_value=value)

        return {
            "input_ids": padded([prompt + answer for prompt, answer in pairs], self.tokenizer.pad_token_id),
            "attention_mask": padded([[1] * (len(prompt) + len(answer)) for prompt, answer in pairs], 0),
            "labels": padded([[IGNORE_INDEX] * len(prompt) + answer for prompt, answer in pairs], IGNORE_INDEX),
        }

    def encode(self, row: Row) -> tuple[list[int], list[int]]:
        """The prompt has the tokens that it has alone, since that is how the model will be given it."""
        tokenizer, text = self.tokenizer, row["prompt"]
        if self.chat:
            turn = [{"role": "user", "content": text}]
            text = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
        prompt = self._ids(text)
        if not self.chat and prompt[: len(self._start)] != self._start:
            prompt = self._start + prompt
        # The first token of a completion is predicted from the one before it.
        prompt = prompt or [tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id]
        if "completion" not in row:
            return prompt, []
        answer = self._continuation(text, row["completion"])
        return prompt, answer if answer[-1:] == [tokenizer.eos_token_id] else [*answer, tokenizer.eos_token_id]

    def truncate(self, prompt: list[int], answer: list[int]) -> tuple[list[int], list[int]]:
        """A prompt loses its start, down to half of `max_length`. Then the completion loses its end, and end token."""
        room = max(self.max_length - (len(answer) or self.max_new_tokens), self.max_length // 2)
        if len(prompt) > room:
            start = self._start[: room - 1]
            prompt = start + prompt[len(start) - room :]
        return prompt, answer[: self.max_length - len(prompt)]

    def _continuation(self, prompt: str, completion: str) -> list[int]:
        """Alone, a completion would gain a space from some tokenizers. After the prompt, a token may span both."""
        for before in (prompt, "\n"):
            head, both = self._ids(before), self._ids(before + completion)
            if both[: len(head)] == head:
                return both[len(head) :]
        return self._ids(completion)

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


class CausalLM(LightningModule):
    """`model` is a hub name or a folder, or None for a small Llama on bytes. A checkpoint holds all that it needs."""

    def __init__(
        self,
        model: str | None = None,
        pretrained: bool = False,
        lora_rank: int = 0,
        lora_alpha: float | None = None,
        lora_targets: list[str] | None = None,
        max_length: int = 512,
        max_new_tokens: int = 64,
        chat: bool = False,
        lr: float = 5e-5,
        weight_decay: float = 0.0,
        optimizer: Any = None,
        scheduler: Any = None,
        config: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        optimizer, scheduler = describe(optimizer), describe(scheduler)
        lora_targets = [lora_targets] if isinstance(lora_targets, str) else lora_targets and list(lora_targets)
        if config is None:
            self.tokenizer = huggingface.load_tokenizer(model)
            config = _config(model, self.tokenizer, chat)
        self.save_hyperparameters(ignore=["pretrained"])
        self.model = huggingface.load_network("CausalLM", config, model if pretrained else None)
        if lora_rank:
            self.model = _with_lora(self.model, lora_rank, lora_alpha or 2 * lora_rank, lora_targets)
        means = {name: MeanMetric(nan_strategy="disable") for name in ("loss", "accuracy")}
        scores: Any = means | {"perplexity": _Perplexity(nan_strategy="disable")}
        self.val_scores = MetricCollection(scores, prefix="val/", compute_groups=False)
        self.test_scores = self.val_scores.clone(prefix="test/")

    @functools.cached_property
    def tokenizer(self) -> Any:
        return huggingface.load_tokenizer(self.hparams["model"])

    @property
    def collate(self) -> PromptCollator:
        hp, limit = self.hparams, huggingface.context_length(self.model.config, self.tokenizer)
        return PromptCollator(self.tokenizer, min(hp["max_length"], limit), hp["max_new_tokens"], hp["chat"])

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None) -> torch.Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False).logits

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        """The mean over the batch's completion tokens."""
        return functional.cross_entropy(*self._logits_and_targets(batch), ignore_index=IGNORE_INDEX)

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self._evaluate(batch, self.val_scores)

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self._evaluate(batch, self.test_scores)

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> list[str]:
        """The greedy completion of each prompt. A completion that the batch already has is not shown to the model."""
        batch, tokenizer = self._tokenized(batch), self.tokenizer
        is_prompt = batch["attention_mask"].bool()
        if "labels" in batch:
            is_prompt &= batch["labels"] == IGNORE_INDEX
        prompts = [ids[keep] for ids, keep in zip(batch["input_ids"], is_prompt, strict=True)]
        padded = functools.partial(pad_sequence, batch_first=True, padding_side="left")
        ids = padded(prompts, padding_value=tokenizer.pad_token_id)
        room = huggingface.context_length(self.model.config, tokenizer) - ids.shape[1]
        generated = self.model.generate(
            input_ids=ids,
            attention_mask=padded([torch.ones_like(prompt) for prompt in prompts]),
            max_new_tokens=min(self.hparams["max_new_tokens"], room),
            do_sample=False,
            repetition_penalty=1.0,
            use_cache=True,
            eos_token_id=tokenizer.eos_token_id,
            pad_token_id=tokenizer.eos_token_id,
            synced_gpus=isinstance(self, FSDPModule),  # a rank that has finished must still serve its shards
        )
        # Decoded after the prompt, since some tokenizers drop the space that a text begins with.
        decode = functools.partial(tokenizer.batch_decode, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return [text[len(prompt) :] for text, prompt in zip(decode(generated), decode(ids), strict=True)]

    def configure_optimizers(self) -> Any:
        hp = self.hparams
        return optimizer_with_schedule(self, hp["lr"], hp["weight_decay"], hp["optimizer"], hp["scheduler"])

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["tokenizer"] = huggingface.tokenizer_to_files(self.tokenizer)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.tokenizer = huggingface.tokenizer_from_files(checkpoint["tokenizer"])

    def _tokenized(self, batch: Any) -> Any:
        return huggingface.tokenized(batch, "prompt", lambda rows: self.collate(rows), self.device)

    def _logits_and_targets(self, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """Each position predicts the next. The labels are shifted, which spares a copy of the logits."""
        batch = self._tokenized(batch)
        targets = functional.pad(batch["labels"][:, 1:], (0, 1), value=IGNORE_INDEX)
        return self(batch["input_ids"], batch["attention_mask"]).flatten(0, 1), targets.flatten()

    def _evaluate(self, batch: Any, scores: MetricCollection) -> None:
        logits, targets = self._logits_and_targets(batch)
        logits, targets = logits[targets != IGNORE_INDEX].float(), targets[targets != IGNORE_INDEX]
        losses = functional.cross_entropy(logits, targets, reduction="none")
        scores["loss"].update(losses)
        scores["perplexity"].update(losses)
        scores["accuracy"].update((logits.argmax(1) == targets).float())
        self.log_dict(scores, batch_size=len(targets))


class _Perplexity(MeanMetric):
    """From the tokens' losses. torchmetrics' own takes a softmax, which underflows for an unlikely token."""

    def compute(self) -> torch.Tensor:
        return super().compute().exp()


def build(
    data: Any = None,
    model: str | None = None,
    pretrained: bool | None = None,
    lora_rank: int = 0,
    lora_alpha: float | None = None,
    lora_targets: list[str] | None = None,
    max_length: int = 512,
    max_new_tokens: int = 64,
    chat: bool = False,
    lr: float | None = None,
    weight_decay: float = 0.0,
    optimizer: Any = None,
    scheduler: Any = None,
) -> tuple[CausalLM, PromptData]:
    data = create_data(data, "prompts", PromptData)
    if max_length < 2:
        raise ConfigError(f"recipe.max_length={max_length} leaves no room for a prompt and a completion. Raise it.")
    rows = data.sample()
    model, pretrained = huggingface.choose_model(model, pretrained, PUBLISHED_MODEL)
    lr = (3e-3 if model is None else 5e-4 if lora_rank else 5e-5) if lr is None else lr
    lora, text = (lora_rank, lora_alpha, lora_targets), (max_length, max_new_tokens, chat)
    module = CausalLM(model, pretrained, *lora, *text, lr, weight_decay, optimizer, scheduler)
    data.collate = collate = module.collate
    data.note_model(model, [sum(map(len, collate.encode(row))) for row in rows], collate.max_length)
    return module, data


def _config(model: str | None, tokenizer: Any, chat: bool) -> dict[str, Any]:
    library = huggingface.transformers()
    if model is None:
        config = library.LlamaConfig(**_SMALL_MODEL, **huggingface.BYTE_TOKENS, tie_word_embeddings=True)
    else:
        config = huggingface.load_config(model)
    # transformers would build BERT for this task too, and each position would see the token that it is to predict.
    is_encoder = type(config) in library.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if is_encoder or config.is_encoder_decoder:
        raise ConfigError(f"recipe.model={model} is not a decoder. Name one, such as {PUBLISHED_MODEL}.")
    if tokenizer.eos_token_id is None:
        raise ConfigError(f"The tokenizer of {model} has no eos_token, so the model could not learn to stop. Set one.")
    if chat and not tokenizer.chat_template:
        raise ConfigError(f"recipe.chat=true needs a model with a chat template, and {model or 'ours'} has none.")
    return config.to_dict()


def _with_lora(network: Any, rank: int, alpha: float, targets: list[str] | None) -> Any:
    peft = require("peft", extra="text")
    config = peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=targets or "all-linear", task_type="CAUSAL_LM")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects that itself for GPT-2's layers
            return peft.get_peft_model(network, config)
    except ValueError:
        layers = {name.rpartition(".")[2] for name, layer in network.named_modules() if _is_linear(layer)}
        raise ConfigError(f"recipe.lora_targets must name linear layers: {', '.join(sorted(layers))}.") from None


def _is_linear(layer: torch.nn.Module) -> bool:
    return isinstance(layer, torch.nn.Linear | huggingface.transformers().Conv1D)
