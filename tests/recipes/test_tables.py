"""Tables of text, as people save them."""

import csv
import gzip
import io
import json
import random
from pathlib import Path

import pandas as pd
import pytest

from trainperf.errors import ConfigError
from trainperf.recipes.prompts import PromptData
from trainperf.recipes.tables import read_table
from trainperf.recipes.text_table import TextTableData

COLUMNS = {"text": "text", "label": "label"}
TEXTS = ["NA", "007", "null", "1e3", "True", 'a "quote", a comma; and\na new line', "café\u2028au lait", "# no comment"]
ROWS = [{"text": text, "label": str(1 + i % 2)} for i, text in enumerate(TEXTS)]


def as_csv(rows=ROWS, header=("text", "label"), **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows([header, *(row.values() for row in rows)])
    return out.getvalue()


def as_jsonl(rows=ROWS):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def saved(name, content):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(name)


FILES = {
    "plain.csv": as_csv(),
    "excel.CSV": "\ufeff" + as_csv(delimiter=";").replace("and\n", "and\r\n"),
    "hint.csv": "sep=;\r\n" + as_csv(delimiter=";"),
    "tabs.txt": as_csv(delimiter="\t"),
    "title.csv": "Reviews, with their label\n\n" + as_csv(header=(" Text", "LABEL "), quoting=csv.QUOTE_ALL),
    "joined.csv": "\ufeff" + as_csv(ROWS[:3]) + "\n\ufeff" + as_csv(ROWS[3:]),
    "pandas.csv": pd.DataFrame(ROWS).to_csv(),
    "zipped.csv.gz": gzip.compress(as_csv().encode()),
    "lines.jsonl": "\ufeff" + as_jsonl([{"id": 10**30, **row, "label": int(row["label"])} for row in ROWS]) + "\n",
    "array.json": json.dumps(ROWS, indent=2),
    "columns.parquet": pd.DataFrame(ROWS).astype({"label": int}).to_parquet(),
    "categories.parquet": pd.DataFrame(ROWS).astype({"label": "category"}).to_parquet(),
}


@pytest.mark.parametrize("name", FILES)
def test_every_cell_is_read_as_it_was_saved(name):
    assert read_table(saved(name, FILES[name]), COLUMNS) == ROWS


def test_a_tsv_may_hold_bare_quotes():
    path = saved("a.tsv", 'text\tlabel\n"Hi" she said\t1\n"open\t2\nshut"\t1\n')
    assert [row["text"] for row in read_table(path, COLUMNS)] == ['"Hi" she said', '"open', 'shut"']


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_is_refused_until_it_is_named(encoding):
    path = saved("a.csv", "text,label\ncafé,1\n".encode(encoding))
    with pytest.raises(ConfigError, match=r"data\.encoding"):
        read_table(path, COLUMNS)
    assert read_table(path, COLUMNS, encoding) == [{"text": "café", "label": "1"}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", as_csv(header=("review", "label")), r"no column text.*data\.text_column.*review, label"),
        (
            "a.parquet",
            pd.DataFrame({"text": ["a"], "labels": [1]}).to_parquet(),
            "no column label.*Did you mean labels",
        ),
        ("a.jsonl", '{"text": "a"}', "no column label"),
        ("a.csv", "text,label\nfine,1\nwell, no,2\n", "Expected 2 fields in line 3"),
        ("a.csv", 'text,label\n"never closed,1\nfine,2\n', "in quotes"),
        ("a.csv", "text,label,label\na,1,2\n", "2 columns named label"),
        ("a.jsonl", as_jsonl() + '{"text": "cut', "line 9"),
        ("a.jsonl", '{"text": "a", "label": [1, 2]}', "label holds a list"),
        ("a.csv", "", "is empty"),
        ("a.csv", "text,label\n", "no row with both"),
        ("a.csv", "text,label\na,1\nb,1\n", "two labels or more"),
        ("a.parquet", "text,label\n", "as Parquet"),
        ("a.xlsx", "PK", "Save it as CSV"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_fault_is_named(name, content, message):
    with pytest.raises(ConfigError, match=message):
        _ = TextTableData(saved(name, content)).classes


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["10", "2", "1.0", "1", "-1"], ["-1", "1", "2", "10"]),
        (["spam", "Spam", " spam ", "ham", "None", "NA"], ["ham", "NA", "None", "spam"]),
        (["007", "7", "a", "A"], ["007", "7", "A", "a"]),
    ],
)
def test_labels_become_classes(labels, classes):
    path = saved("a.csv", as_csv([{"text": f"text {i}", "label": label} for i, label in enumerate(labels)]))
    assert TextTableData(path, val_fraction=0).classes == classes


def test_rows_with_an_empty_cell_are_left_out_of_training_and_kept_for_prediction():
    data = TextTableData(saved("a.csv", "text,label\na,1\n,2\nb,\n,\nc,2\nd\n"), val_fraction=0)
    assert [row["text"] for row in data.splits[0]] == ["a", "c"] and "empty cell: 3" in data.data_notes[0]
    assert [row["text"] for row in data.predict_rows] == ["a", "", "b", "", "c", "d"]


def test_the_split_keeps_copies_together_and_each_class_in_both_sides_whatever_the_order():
    rows = [{"text": f"{word} {i}", "label": str(min(i, 2) // 2)} for i in range(50) for word in ("text", "Text ")]
    train, val = TextTableData(saved("a.csv", as_csv(rows))).splits
    numbers = [{row["text"].split()[1] for row in side} for side in (train, val)]
    assert len(val) == 12 and not numbers[0] & numbers[1]
    assert {row["label"] for row in train} == {row["label"] for row in val} == {"0", "1"}
    random.Random(0).shuffle(rows)
    assert {row["text"].split()[1] for row in TextTableData(saved("b.csv", as_csv(rows))).splits[1]} == numbers[1]


def test_a_folder_holds_the_splits():
    def prompts(*names):
        return as_jsonl([{"question": name, "answer": " yes"} for name in names])

    for name, content in {"train-0": prompts("a"), "train-1": prompts("b"), "dev": prompts("b", "c")}.items():
        saved(f"d/{name}.jsonl", content)
    saved("d/test.csv", "question\nd\n")
    data = PromptData("d", prompt_column="question", completion_column="answer")
    assert [[row["prompt"] for row in side] for side in data.splits] == [["a", "b"], ["b", "c"]]
    assert "1 are in the training rows too" in data.data_notes[0]
    assert list(data.predict_dataloader()) == [{"prompt": ["d"]}]
