"""The recipes for segmentation, text classification and prompts, against the same jobs written by hand."""

import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from trainperf import load_recipe
from trainperf.config.compose import Composer
from trainperf.errors import ConfigError
from trainperf.recipes import causal_lm, segmentation, text_classifier
from trainperf.recipes.causal_lm import CausalLM, PromptCollator
from trainperf.recipes.masks import MaskData
from trainperf.recipes.prompts import PromptData
from trainperf.recipes.text_table import TextTableData
from trainperf.techniques.blocks import find_blocks

STEPS = 20
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
pytestmark = pytest.mark.filterwarnings("ignore:.*does not have many workers")


def trainer(**arguments):
    return lightning.Trainer(accelerator="cpu", num_sanity_val_steps=0, **QUIET | arguments)


def make_tokenizer(kind):
    """Like GPT-2's: no start or padding token. Or like Llama's: a start token, and a space before every text."""
    import tokenizers
    import transformers

    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    if kind == "gpt2":
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = tokenizers.decoders.ByteLevel()
    else:
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    texts = [row["prompt"] + row["completion"] for row in PromptData().built_in_rows()[::9]]
    texts += [row["text"] for row in TextTableData().built_in_rows()] + ["Say\n yes\n"] * 99
    options = {"vocab_size": 160, "special_tokens": ["</s>", "<s>"], "show_progress": False}
    tokenizer.train_from_iterator(texts, tokenizers.trainers.BpeTrainer(**options))
    start = {"bos_token": "<s>"} if kind == "llama" else {}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>", **start)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Folders of tiny models, as `save_pretrained` leaves them. The decoder is saved in bf16, as most are."""
    import timm
    import transformers

    root = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    decoder = transformers.GPT2Config(vocab_size=160, n_positions=32, n_embd=16, n_layer=2, n_head=2)
    decoder.bos_token_id = decoder.eos_token_id = 0
    transformers.GPT2LMHeadModel(decoder).bfloat16().save_pretrained(root / "decoder")
    encoder = transformers.BertConfig(
        vocab_size=160, hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=32
    )
    transformers.BertModel(encoder).save_pretrained(root / "encoder")
    make_tokenizer("gpt2").save_pretrained(root / "decoder")
    make_tokenizer("llama").save_pretrained(root / "encoder")
    timm.models.save_for_hf(timm.create_model("test_resnet"), root / "images", safe_serialization=True)
    return root


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize(
    ("prompt", "completion"),
    [("Say", " yes"), ("Say ", "yes"), ("Say y", "es"), ("Say\n", "yes"), ("Say", " yes</s>"), ("Say</s>", " yes")],
)
def test_the_labels_are_the_completion_and_one_end_token(kind, prompt, completion):
    tokenizer = make_tokenizer(kind)
    tokenizer.pad_token = tokenizer.eos_token
    rows = [{"prompt": prompt, "completion": completion}, {"prompt": "", "completion": " yes" * 9}]
    batch = PromptCollator(tokenizer, 32)(rows)
    alone = tokenizer(prompt)["input_ids"]
    length = int(batch["attention_mask"][0].sum())
    ids, labels = batch["input_ids"][0].tolist(), batch["labels"][0].tolist()
    assert ids[: len(alone)] == alone and length < len(ids)
    assert labels == [-100] * len(alone) + ids[len(alone) : length] + [-100] * (len(ids) - length)
    assert tokenizer.decode(ids[:length]) == tokenizer.decode(alone) + completion.removesuffix("</s>") + "</s>"
    assert batch["labels"][1].tolist() == [-100, *batch["input_ids"][1, 1:].tolist()]


def test_a_long_row_keeps_the_end_of_its_prompt_and_the_start_of_its_completion():
    collate = PromptCollator(make_tokenizer("llama"), 8, max_new_tokens=2)
    prompt, answer = [1, *range(10, 30)], [*range(40, 60), 0]
    assert collate.truncate(prompt, [40, 0]) == ([1, 25, 26, 27, 28, 29], [40, 0])
    assert collate.truncate(prompt, answer) == ([1, 27, 28, 29], [40, 41, 42, 43])
    assert collate.truncate(prompt[:2], answer) == ([1, 10], answer[:6])
    assert collate.truncate(prompt, []) == ([1, 25, 26, 27, 28, 29], [])


def test_a_chat_prompt_is_a_users_turn():
    tokenizer = make_tokenizer("llama")
    tokenizer.chat_template = "<s>{{ messages[0].content }}</s>{% if add_generation_prompt %}Say{% endif %}"
    prompt, answer = PromptCollator(tokenizer, 32, chat=True).encode({"prompt": "one", "completion": " yes"})
    assert tokenizer.decode(prompt + answer).replace(" ", "") == "<s>one</s>Sayyes</s>" and "Say" in tokenizer.decode(
        prompt
    )


@pytest.mark.parametrize(("recipe", "kind"), [(text_classifier, TextTableData), (causal_lm, PromptData)])
def test_the_share_of_rows_that_are_cut_is_told(recipe, kind):
    Path("a.csv").write_text("text,label,prompt,completion\n" + "a,0,a,b\n" * 3 + "abcde,1,abc,d\n")
    _, data = recipe.build(kind("a.csv", val_fraction=0), max_length=5)
    assert "About 25% of the rows are cut to 5 tokens" in data.data_notes[-1]


class Losses(lightning.Callback):
    def __init__(self):
        self.values = []

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.values.append(float(outputs["loss"]))


def assert_same_training(module, data, network, batches, loss_of):
    """Twenty steps of the recipe, and of a plain loop with AdamW, a warm-up and a cosine decay."""
    losses, hp = Losses(), module.hparams
    torch.manual_seed(1)
    trainer(max_steps=STEPS, limit_val_batches=0, callbacks=[losses]).fit(module, datamodule=data)

    trained = [param for param in network.train().parameters() if param.requires_grad]
    start = [param.detach().clone() for param in trained]
    groups = [{"params": [p for p in trained if p.dim() > 1]}, {"params": [p for p in trained if p.dim() < 2]}]
    groups[1]["weight_decay"] = 0
    optimizer, expected = torch.optim.AdamW(groups, weight_decay=hp.weight_decay), []
    torch.manual_seed(1)
    for step, batch in zip(range(STEPS), batches, strict=False):
        for group in optimizer.param_groups:
            group["lr"] = hp.lr * ((step + 1) / 2 if step < 2 else (1 + math.cos(math.pi * (step - 2) / 18)) / 2)
        optimizer.zero_grad()
        (loss := loss_of(batch)).backward()
        optimizer.step()
        expected.append(loss.item())
    assert len(expected) == STEPS and losses.values == pytest.approx(expected, rel=1e-5)
    ours = [param for param in module.model.parameters() if param.requires_grad]
    assert apart(ours, trained) < 1e-3 * apart(start, trained)
    torch.testing.assert_close(list(module.model.buffers()), list(network.buffers()), rtol=1e-4, atol=1e-4)


@torch.no_grad()
def apart(first, second):
    return math.hypot(*(float((a - b).norm()) for a, b in zip(first, second, strict=True)))


def classify_by_hand(name, *overrides):
    import transformers

    recipe = load_recipe("text_classifier", f"recipe.model={name}", "data.batch_size=8", *overrides)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    network = transformers.AutoModelForSequenceClassification.from_pretrained(name, pad_token_id=tokenizer.pad_token_id)
    new = {key: value for key, value in recipe.module.model.state_dict().items() if "classifier." in key}
    network.load_state_dict(new, strict=False)

    def loss_of(rows):
        labels = torch.tensor([label == "positive" for label in rows["label"]]).long()
        return network(**tokenizer(rows["text"], padding=True, return_tensors="pt"), labels=labels).loss

    batches = DataLoader(recipe.datamodule.splits[0], 8, shuffle=True)
    assert_same_training(recipe.module, recipe.datamodule, network, batches, loss_of)
    return recipe


def complete_by_hand(name, rank, *overrides):
    import peft
    import transformers

    recipe = load_recipe(
        "causal_lm", f"recipe.model={name}", f"recipe.lora_rank={rank}", "data.batch_size=4", *overrides
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    network = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    if rank:
        config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", fan_in_fan_out=True)
        network = peft.get_peft_model(network, config)
        network.load_state_dict(
            {k: v for k, v in recipe.module.model.state_dict().items() if "lora_A" in k}, strict=False
        )

    def loss_of(rows):
        whole = [tokenizer(a + b + tokenizer.eos_token)["input_ids"] for a, b in zip(*rows.values(), strict=True)]
        ids = torch.full((len(whole), max(map(len, whole))), tokenizer.eos_token_id)
        mask, labels = torch.zeros_like(ids), torch.full_like(ids, -100)
        for i, (prompt, tokens) in enumerate(zip(tokenizer(rows["prompt"])["input_ids"], whole, strict=True)):
            ids[i, : len(tokens)], mask[i, : len(tokens)] = torch.tensor(tokens), 1
            labels[i, len(prompt) : len(tokens)] = ids[i, len(prompt) : len(tokens)]
        return network(input_ids=ids, attention_mask=mask, labels=labels).loss

    batches = DataLoader(recipe.datamodule.splits[0], 4, shuffle=True)
    assert_same_training(recipe.module, recipe.datamodule, network, batches, loss_of)
    return recipe


def segment_by_hand(name, timm_name, *overrides):
    """Images have the model's size and are not augmented, so that Pillow and NumPy are all that the loop needs."""
    import segmentation_models_pytorch as smp

    whole = ["data.min_area=1", "data.flip=false", "recipe.pretrained=true", "data.batch_size=4"]
    recipe = load_recipe("segmentation", f"recipe.model={name}", *whole, *overrides)
    network = smp.create_model(recipe.module.hparams.architecture, f"tu-{timm_name}", True, classes=4)
    new = {key: value for key, value in recipe.module.model.state_dict().items() if not key.startswith("encoder.")}
    network.load_state_dict(new, strict=False)
    index = recipe.datamodule.sources()[0].index
    mean, std = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1), torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)

    def loss_of(batch):
        positions, (given, _) = batch
        paths = [Path(index.path(i)) for i in positions]
        images = torch.tensor(np.array([Image.open(path) for path in paths])).permute(0, 3, 1, 2) / 255
        masks = np.array([Image.open(path.parent.parent / "masks" / f"{path.stem}.png") for path in paths])
        # Adam makes a full step of a gradient that is only rounding, so both get the input that is rounded alike.
        torch.testing.assert_close(given, (images - mean) / std)
        return torch.nn.functional.cross_entropy(network(given), torch.tensor(masks).long())

    loader = recipe.datamodule.train_dataloader()
    assert_same_training(
        recipe.module, recipe.datamodule, network, zip(loader.batch_sampler, loader, strict=True), loss_of
    )
    return recipe


def test_text_classifier_trains_as_a_plain_loop_does(models):
    classify_by_hand(models / "encoder", "recipe.lr=1e-3")


@pytest.mark.parametrize("rank", [0, 2])
def test_causal_lm_trains_as_a_plain_loop_does(models, rank):
    module = complete_by_hand(models / "decoder", rank, "recipe.lr=1e-3").module
    assert {"lora_" in name for name, param in module.named_parameters() if param.requires_grad} == {bool(rank)}
    assert [type(block).__name__ for block in find_blocks(module)] == ["GPT2Block"] * 2


def test_segmentation_trains_as_a_plain_loop_does(models):
    segment_by_hand(models / "images", f"local-dir:{models / 'images'}", "recipe.architecture=linknet")


def score(recipe, metric):
    return trainer().test(recipe.module, datamodule=recipe.datamodule, verbose=False)[0][f"test/{metric}"]


@pytest.mark.slow
def test_a_published_encoder_learns_to_classify():
    recipe = classify_by_hand("sentence-transformers/all-MiniLM-L6-v2", "recipe.lr=2e-4")
    trainer(max_steps=40, limit_val_batches=0).fit(recipe.module, datamodule=recipe.datamodule)
    assert score(recipe, "accuracy") > 0.9


@pytest.mark.exhaustive
@pytest.mark.parametrize("rank", [0, 8])
def test_a_published_decoder_learns_to_complete(rank):
    recipe = complete_by_hand(
        "distilbert/distilgpt2", rank, "data.val_fraction=0.02", f"recipe.lr={2e-3 if rank else 2e-4}"
    )
    assert score(recipe, "loss") < 2.5  # it starts at 7.8


@pytest.mark.exhaustive
def test_a_published_encoder_learns_to_segment():
    recipe = segment_by_hand("timm/resnet18.a1_in1k", "resnet18.a1_in1k", "recipe.lr=5e-3")
    assert score(recipe, "miou") > 0.3  # a model that sees only background has 0.2


def reloaded(module, data, folder):
    """After one step, from a checkpoint alone."""
    fitted = trainer(max_steps=1, limit_val_batches=0)
    fitted.fit(module, datamodule=data)
    fitted.save_checkpoint("last.ckpt")
    shutil.rmtree(folder)
    return type(module).load_from_checkpoint("last.ckpt", weights_only=True).eval()


def test_a_classifier_tests_and_predicts_on_other_files_with_its_own_classes(models):
    Path("train.csv").write_text("text,label\n" + "".join(f"Say {i},{'abc'[i % 3]}\n" for i in range(12)))
    Path("more.csv").write_text("text,label\nyes,c\nThe film was not good.,b\n" + "yes " * 600 + ",c\n")
    Path("new.jsonl").write_text('{"text": "yes"}\n{"text": "The film was not good."}\n')
    # A decoder serves too, although it has no padding token.
    module, data = text_classifier.build(TextTableData("train.csv"), shutil.copytree(models / "decoder", "model"))
    again = reloaded(module, data, "model")
    texts = ["yes", "The film was not good.", "yes " * 600]
    expected = torch.cat([module.eval().predict_step([text]) for text in texts])
    assert again.classes == ["a", "b", "c"]
    torch.testing.assert_close(trainer().predict(again, datamodule=TextTableData("new.jsonl"))[0], expected[:2])
    torch.testing.assert_close(trainer().predict(again, DataLoader(texts, 3))[0], expected)
    (scores,) = trainer().test(again, datamodule=TextTableData("more.csv", 2, val_fraction=1), verbose=False)
    assert scores["test/loss"] == pytest.approx(-expected[range(3), [2, 1, 2]].log().mean().item())


def test_a_language_model_scores_each_token_once_and_completes_prompts_without_their_answers(models):
    rows = [{"prompt": "Spell 1:", "completion": " one" * 9}, {"prompt": "Say", "completion": " yes"}]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    module, data = causal_lm.build(None, shutil.copytree(models / "decoder", "model"), lora_rank=2, max_new_tokens=3)
    again = reloaded(module, data, "model")
    (scores,) = trainer().test(again, datamodule=PromptData("rows.jsonl", 1, val_fraction=1), verbose=False)
    loss = module.eval().model(**module.collate(rows)).loss.item()
    assert [scores["test/loss"], scores["test/perplexity"]] == pytest.approx([loss, math.exp(loss)], rel=1e-5)
    expected = []
    for row in rows:
        ids = module.tokenizer(row["prompt"])["input_ids"]
        for _ in range(3):
            ids.append(int(module(torch.tensor([ids]))[0, -1].argmax()))
        expected.append(module.tokenizer.decode(ids[-3:]).partition("</s>")[0])
    assert trainer().predict(again, datamodule=PromptData("rows.jsonl")) == [expected]
    assert again.predict_step(again.collate(rows)) == again.predict_step(["Spell 1:", "Say"]) == expected


def test_a_segmenter_scores_other_folders_by_its_own_classes_and_predicts_at_each_files_size(models):
    folder = shutil.copytree(models / "images", "model")
    module, data = segmentation.build(MaskData(size=32), folder, "linknet", pretrained=True)
    again = reloaded(module, data, folder)
    mask = np.kron(np.uint8([[0, 3], [255, 3]]), np.ones((20, 30), np.uint8))
    for name, pixels in {
        "images": np.random.default_rng(0).integers(0, 255, (40, 60, 3), np.uint8),
        "masks": mask,
    }.items():
        Path("d", name).mkdir(parents=True)
        Image.fromarray(pixels).save(f"d/{name}/a.png")
    (predicted,) = trainer().predict(again, datamodule=MaskData("d/images", 32))
    assert predicted["masks"][0].shape == (40, 60) and predicted["paths"] == [str(Path("d/images/a.png").resolve())]

    other = MaskData("d", 32, val_fraction=1)
    (scores,) = trainer().test(again, datamodule=other, verbose=False)
    ((images, truth),) = other.test_dataloader()
    guess, truth = module.eval()(images).argmax(1)[truth >= 0], truth[truth >= 0]
    ious = [((guess == c) & (truth == c)).sum() / ((guess == c) | (truth == c)).sum() for c in range(4)]
    assert truth.unique().tolist() == [0, 3] and scores["test/miou"] == pytest.approx(np.nanmean(ious))
    assert again.training_step((images, torch.full((1, 32, 32), -100)), 0) == 0


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda models: CausalLM(str(models / "encoder")), "is not a decoder"),
        (lambda models: CausalLM(lora_rank=2, lora_targets=["query"]), "must name linear layers: .*q_proj"),
        (lambda models: CausalLM(chat=True), "chat template"),
        (lambda models: CausalLM(shutil.copytree(models / "decoder", "m", ignore=shutil.ignore_patterns("tok*"))), "no tokenizer|could not be loaded"),
        (lambda models: segmentation.build(model="resnet81"), "Did you mean resnet"),
        (lambda models: segmentation.build(model=str(models / "encoder")), "not saved by timm"),
        (lambda models: segmentation.build(model="test_vit"), "architecture=dpt"),
        (lambda models: segmentation.build(architecture="vnet"), "not one of unet"),
        (lambda models: segmentation.build(MaskData(size=40), "test_resnet", "linknet"), "multiple of 32"),
    ],
)  # fmt: skip
def test_a_model_that_does_not_suit_the_job_is_refused(models, build, message):
    with pytest.raises(ConfigError, match=message):
        build(models)


def trial_of(*words):
    (job,) = Composer(None, None).sweep([*words, "accelerator=cpu", "max_steps=4", "batch_size=8"], multirun=False)
    return job.trial


@pytest.mark.exhaustive
@pytest.mark.parametrize("split", ["devices=2 strategy=fsdp checkpointing=full", "devices=2", "checkpointing=full"])
def test_lora_on_tied_weights_trains_alike_however_the_batch_is_split(work, split):
    words = ["recipe=causal_lm", "recipe.lora_rank=2", "optimizer=sgd", "recipe.lr=0.5"]
    plain, result = work(trial_of(*words)), work(trial_of(*words, "micro_batch_size=2", *split.split()))
    assert result.status == "ok" and result.equivalence.verdict == "same" and not result.no_effect, result.reason
    expected, weights = (CausalLM.load_from_checkpoint(each.checkpoint).state_dict() for each in (plain, result))
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-5)
    assert result.quality == pytest.approx(plain.quality, rel=1e-4)


@pytest.mark.exhaustive
def test_the_miou_of_two_devices_is_that_of_their_checkpoint(work):
    words = ["recipe.model=test_resnet", "recipe.architecture=linknet", "data.size=32", "data.val_fraction=0.052"]
    result = work(trial_of("recipe=segmentation", *words, "devices=2"))
    module = segmentation.Segmenter.load_from_checkpoint(result.checkpoint)
    (scores,) = trainer().validate(module, MaskData(size=32, val_fraction=0.052), verbose=False)
    assert {name: result.metrics[name] for name in scores} == pytest.approx(scores, rel=1e-3)


SHARDED_SCRIPT = f"""
import trainperf
words = ["devices=2", "strategy=fsdp", "recipe.lora_rank=2", "recipe.max_new_tokens=4", "data.val_fraction=0.011"]
recipe = trainperf.load_recipe("causal_lm", *words, "accelerator=cpu")
module, data, trainer = recipe.module, recipe.datamodule, recipe.trainer(max_steps=2, **{QUIET})
trainer.fit(module, data)
trainer.test(module, data)
predicted = trainer.predict(module, data)
assert predicted == [module.eval().predict_step(batch) for batch in data.predict_dataloader()], predicted
"""


@pytest.mark.exhaustive
def test_a_sharded_language_model_trains_tests_and_completes_in_one_script():
    Path("train.py").write_text(SHARDED_SCRIPT)
    subprocess.run([sys.executable, "train.py"], check=True, timeout=600)
