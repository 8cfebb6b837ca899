"""Load Hugging Face models and tokenizers, and keep a tokenizer in a checkpoint."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from trainperf.errors import ConfigError
from trainperf.recipes.extras import downloading, require

# The ids in the tokenizer of the small built-in models, which has one token for each byte after them.
BYTE_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "vocab_size": 259}


def transformers() -> Any:
    return require("transformers", extra="text")


def choose_model(model: str | None, pretrained: bool | None, published: str) -> tuple[str | None, bool]:
    """A named model is pretrained unless that is refused, and `pretrained` alone means the `published` one."""
    if model is None:
        return (published, True) if pretrained else (None, False)
    folder = os.path.expanduser(model)
    return os.path.abspath(folder) if os.path.isdir(folder) else model, pretrained is not False


def load_config(model: str) -> Any:
    with downloading(model):
        return transformers().AutoConfig.from_pretrained(model)


def load_network(task: str, config: dict[str, Any], weights: str | None) -> Any:
    """A model of the class `AutoModelFor<task>`, in training mode. `weights` is a hub name or a folder."""
    library = transformers()
    kind = getattr(library, f"AutoModelFor{task}")
    options = library.CONFIG_MAPPING[config["model_type"]].from_dict(dict(config))
    if type(options) not in getattr(library, _MAPPINGS[task]):
        raise ConfigError(f"recipe.model is a {config['model_type']} model, which transformers has no {task} for.")
    # Weights that were published in bf16 would lose most small updates. Mixed precision starts from fp32 too.
    if weights is None:
        return kind.from_config(options, dtype=torch.float32).train()
    with downloading(weights):
        return kind.from_pretrained(weights, config=options, dtype=torch.float32, ignore_mismatched_sizes=True).train()


_MAPPINGS = {
    "CausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "SequenceClassification": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
}


def load_tokenizer(model: str | None) -> Any:
    if model is None:
        return _byte_tokenizer()
    with downloading(model):
        tokenizer = transformers().AutoTokenizer.from_pretrained(model)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes an empty one where files are missing
        raise ConfigError(f"recipe.model={model} has no tokenizer. Save one beside it with `save_pretrained`.")
    if tokenizer.pad_token is None:  # padding is told by its position, so any token serves
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token or tokenizer.convert_ids_to_tokens(0)
    return tokenizer


def context_length(config: Any, tokenizer: Any) -> int:
    """The most tokens that the model can take."""
    positions = getattr(config.get_text_config(), "max_position_embeddings", None) or -1
    if positions > 0 and "roberta" in config.model_type:  # its positions start after the padding's
        positions -= config.pad_token_id + 1
    return int(min(tokenizer.model_max_length, positions if positions > 0 else 2**31))


def tokenizer_to_files(tokenizer: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def tokenizer_from_files(files: dict[str, bytes]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, Path(name).name).write_bytes(content)
        return transformers().AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def tokenized(batch: Any, column: str, collate: Any, device: torch.device) -> Mapping[str, torch.Tensor]:
    """A step also takes text: a list of strings for `column`, or rows as a DataLoader collates them by default."""
    if isinstance(batch, Mapping) and "input_ids" in batch:
        return batch
    columns = batch if isinstance(batch, Mapping) else {column: batch}
    columns = {name: [cells] if isinstance(cells, str) else cells for name, cells in columns.items()}
    rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
    return {name: tensor.to(device) for name, tensor in collate(rows).items()}


def _byte_tokenizer() -> Any:
    tokenizers = require("tokenizers", extra="text")
    tokens = ["<pad>", "<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return transformers().PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        model_input_names=["input_ids", "attention_mask"],
    )
