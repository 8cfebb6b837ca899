import gzip
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import fit, trial

from trainperf import ConfigError
from trainperf.recipes import convnet, gpt, images, resnet, text, vit
from trainperf.recipes.corpus import read_corpus
from trainperf.worker import recorder

FASHION = "/usr/share/datasets/fashion-mnist"
needs_fashion = pytest.mark.skipif(not Path(FASHION).is_dir(), reason="needs Debian's dataset-fashion-mnist")


@pytest.mark.parametrize(
    ("build", "epochs", "least"),
    [
        (convnet.build, 2, 0.95),
        pytest.param(resnet.build, 4, 0.9, marks=pytest.mark.exhaustive),
        pytest.param(vit.build, 6, 0.8, marks=pytest.mark.exhaustive),
    ],
)
def test_image_recipes_learn_digits(build, epochs, least):
    _, trainer = fit(build, {}, max_epochs=epochs)
    assert trainer.callback_metrics["val/accuracy"] >= least and trainer.metrics["val/samples"] == 360


def test_gpt_learns_real_text(work):
    found = work(
        trial(
            "trainperf.recipes.gpt:build",
            args={"data": {"size": 16}},
            max_steps=40,
            recipe={"trainer": {"limit_val_batches": 5}},
        )
    ).metrics
    assert found["val/perplexity"] == pytest.approx(np.exp(found["val/loss"]), rel=1e-4)
    assert found["val/perplexity"] < 40 and found["val/accuracy"] > 0.1
    assert found["speed/tokens_per_s"] == pytest.approx(16 * found["speed/samples_per_s"], rel=0.01)


@pytest.mark.parametrize(("build", "saving"), [(vit.build, 2), (gpt.build, 3)])
def test_checkpointing_cuts_activations(build, saving):
    def activations(mode):
        data = {"name": "synthetic", "size": 32, "samples": 64}
        _, trainer = fit(
            lambda: build(data), {"checkpointing": mode, "batch_size": 4}, max_steps=1, limit_val_batches=0
        )
        return trainer.metrics["memory/activations_mb"]

    none, selective, full = map(activations, ("none", "selective", "full"))
    assert none > selective > full and none / full >= saving


def test_synthetic_data_is_marked_and_has_no_accuracy(work):
    result = work(
        trial("trainperf.recipes.convnet:build", args={"data": {"name": "synthetic", "size": 8}}, max_steps=3)
    )
    assert result.status == "ok" and "val/accuracy" not in result.metrics
    assert any("Synthetic" in note for note in result.notes)


@pytest.mark.parametrize("name", ["squeezenet1_1", "timm/resnet10t", "vit_tiny_patch16_224"])
def test_models_by_name(name):
    module, _ = resnet.build({"size": 32}, model=name)
    assert module.eval()(torch.zeros(2, 3, 32, 32)).shape == (2, 10)


@needs_fashion
def test_fashion_mnist_from_debians_folder():
    train, test = images.fashion_mnist(FASHION).sources()
    assert train.images.shape == (60_000, 28, 28, 3) and np.bincount(test.labels).tolist() == [1000] * 10


@needs_fashion
@pytest.mark.exhaustive
def test_convnet_learns_fashion_mnist_under_both_loaders(work):
    def accuracy(loader):
        args, settings = {"data": {"name": "fashion_mnist", "root": FASHION}}, {"loader": loader, "channels_last": True}
        found = work(trial("trainperf.recipes.convnet:build", settings, args, max_steps=200)).metrics
        assert found["val/samples"] == 10_000
        return found["val/accuracy"]

    assert 0.85 < accuracy("torch") == pytest.approx(accuracy("dali"), abs=0.01)


def test_cifar10_from_a_folder(monkeypatch):
    (folder := Path("cifar-10-batches-py")).mkdir()
    with pytest.raises(ConfigError, match=r"data\.root"):
        images.cifar10(str(folder.resolve()))
    planes = np.repeat(np.uint8([10, 20, 30]), 1024)
    for name in ["test_batch", *(f"data_batch_{i}" for i in range(1, 6))]:
        (folder / name).write_bytes(pickle.dumps({"data": np.stack([planes] * 2), "labels": [3, 7]}))
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": list("abcdefghij")}))
    # These files are in the real layout, but cannot have the real checksums.
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda *_: True)
    data = images.cifar10(str(folder.resolve()))
    assert data.sources()[0].images[9, 0, 0].tolist() == [10, 20, 30]
    assert next(iter(data.train_dataloader()))[0].shape == (10, 3, 32, 32)


def read_text(root, encoding=None):
    return read_corpus(root, encoding)[0]


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("encoding", "line"),
    [
        *((name, "Où est le café? 猫がいる。") for name in ("utf-8", "utf-8-sig", "utf-16", "utf-32")),
        ("utf-8", "\x1b[32mok\x1b[0m\x1f3"),
        ("utf-16-le", "It is over there."),
        ("cp1252", "Où est le café? It\u2019s over there, in the “old” town."),
        ("shift_jis", "吾輩は猫である。名前はまだ無い。どこで生れたかとんと見当がつかぬ。"),
        ("cp1251", "Все счастливые семьи похожи друг на друга, каждая несчастливая семья несчастлива по-своему."),  # noqa: RUF001
    ],
)
def test_text_is_utf8_unless_its_encoding_is_named(encoding, line, ending):
    Path("a.txt").write_bytes(((line + ending) * 20).encode(encoding))
    assert bytes(read_text(Path("a.txt"), encoding)).decode() == (line + "\n") * 20
    if encoding.startswith("utf-8"):
        assert bytes(read_text(Path("a.txt"))).decode() == (line + "\n") * 20
    else:
        with pytest.raises(ConfigError, match=r"a\.txt: .* data\.encoding="):
            read_text(Path("a.txt"))


def test_a_folder_of_text():
    Path("notes/more").mkdir(parents=True)
    for name, content in {
        "a.txt": b"one",
        "more/b.md": b"two\n",
        ".hidden": b"x",
        "c.png": b"\x89PNG\0\0\1\xff\xfe\xd8",
    }.items():
        Path("notes", name).write_bytes(content)
    corpus = read_text(Path("notes"))
    assert isinstance(corpus, np.memmap) and bytes(corpus) == b"one\ntwo\n"
    Path("notes/a.txt").write_text("three")
    assert bytes(read_text(Path("notes"))) == b"three\ntwo\n"


def test_a_stray_byte_in_utf8_is_named_with_its_offset():
    english = "It\u2019s a café.\n" + "It was the best of times, it was the worst of times.\n" * 50
    for sound in (english, "Все счастливые семьи похожи друг на друга.\n" * 30_000, "吾輩は猫である。\n" * 3):  # noqa: RUF001
        Path("a.txt").write_bytes(sound.encode() + b"\xe9 and on\n")
        for encoding in (None, "utf-8"):
            with pytest.raises(ConfigError, match=rf"a\.txt: byte 0xe9 at offset {len(sound.encode())} "):
                read_text(Path("a.txt"), encoding)


def test_every_file_of_a_folder_is_read_or_named():
    for folder in ("notes", "elsewhere"):
        Path(folder).mkdir()
    line = "It was the best of times, it was the worst of times.\n" * 4
    files = {
        "notes/a.txt.gz": gzip.compress(b"packed\n"),
        "notes/b.txt": line.encode(),
        "notes/c.png": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
        "notes/d.txt": "Größe und Maß für die Straße.\n".encode(),
        "notes/empty.txt": b"",
        "elsewhere/e.txt": b"a +AOk- b",
    }
    for name, content in files.items():
        Path(name).write_bytes(content)
    for name, target in {"linked": "../elsewhere", "loop": ".", "gone.txt": "nowhere"}.items():
        Path("notes", name).symlink_to(target)
    for _ in ("converted", "from the cache"):
        (read,) = text.text_data(root="notes").data_notes
        assert "left out: 2" in read and "c.png" in read and "gone.txt" in read
    expected = f"packed\n{line}Größe und Maß für die Straße.\na +AOk- b\n"
    assert bytes(read_text(Path("notes"))).decode() == expected
    Path("notes/a.txt.gz").write_bytes(files["notes/a.txt.gz"][:-9])
    with pytest.raises(ConfigError, match=r"a\.txt\.gz"):
        read_text(Path("notes"))
    with pytest.raises(ConfigError, match="is not an encoding"):
        read_text(Path("notes/b.txt"), "utf-9")


@pytest.mark.parametrize("start", ["plain text", "猫猫猫猫"])
def test_text_that_is_longer_than_a_chunk(start, monkeypatch):
    monkeypatch.setattr("trainperf.recipes.corpus._CHUNK", 7)
    Path("a.txt").write_text(content := start * 20 + "猫\n")
    assert bytes(read_text(Path("a.txt"))).decode() == content


def test_validation_on_a_large_text_is_capped_and_says_so():
    gigabyte = np.broadcast_to(np.uint8(0), 10**9)
    data = text.TextData(gigabyte)
    assert len(data.val_dataloader()) == 123 and "capped at 250,112 bytes" in data.data_notes[0]
    assert data.val.indices[-1] > 0.999 * len(data.val.dataset)
    assert len(text.TextData(gigabyte, val_bytes=10**9).val_dataloader()) == 48_829


def test_the_cap_can_be_set_and_is_among_the_notes(work):
    Path("a.txt").write_text("It was the best of times.\n" * 40_000)
    data = {"root": str(Path("a.txt").resolve()), "size": 8, "val_bytes": 1600}
    result = work(trial("trainperf.recipes.gpt:build", {"batch_size": 1}, {"data": data}, max_steps=1))
    assert result.metrics["val/samples"] == 200 and any("capped at 1,600 bytes" in note for note in result.notes)


def test_the_progress_of_a_validation_is_reported(monkeypatch):
    monkeypatch.setattr(recorder, "_PROGRESS_SECONDS", -1)
    recorder.Recorder(recorder.EventLog(Path("events"))).report_validating(7, 1200)
    assert "validating, batch 7 of 1,200" in Path("events").read_text()


@pytest.mark.parametrize("length", [2, 8, 9, 10, 17])
def test_windows_predict_every_byte_once(length):
    windows = text.Windows(np.arange(length, dtype=np.uint8), 8)
    labels = torch.cat([windows[i]["labels"] for i in range(len(windows))])
    assert labels[labels != text.IGNORE_INDEX].tolist() == list(range(1, length))


@pytest.mark.slow
def test_the_command_line_knows_the_models_that_the_libraries_list():
    import timm
    import torchvision

    from trainperf.config.model_names import model_names

    assert set(model_names("torchvision")) == set(torchvision.models.list_models(torchvision.models))
    assert set(timm.list_models()) <= set(model_names("timm"))
    assert all(map(timm.is_model, model_names("timm")))
