"""Which files count, and what is held out."""

import json
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nanogpt.backends.local import Backend
from nanogpt.data.corpus import Corpus
from nanogpt.data.readers import ReadOptions
from nanogpt.data.resolve import local_files
from nanogpt.data.selection import SPLIT_WORDS, find_splits, split_by_name
from nanogpt.data.shards import joined
from nanogpt.data.split import validation_text
from nanogpt.data.stream import training_pieces
from nanogpt.errors import UserError
from nanogpt.runner.create import draft
from tests.runs import MICRO, documents, latest, parquet, sample_text, train, trained


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def lines(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


def drafted(tmp_path, uploads=(), **given):
    """The documents that a new run would train on and validate on, and its notices."""
    said, folder = [], tmp_path / ".draft"
    given = {key: str(value) if key.endswith("data") else value for key, value in given.items()}
    data = draft(MICRO | {"steps": 1} | given, Backend(), folder, said.append, uploads).record.data
    corpus = Corpus(data.train, folder)
    training = (piece for block in corpus.blocks(0) for piece in training_pieces(corpus, block, data.held_out))
    both = training, validation_text(corpus, data.validation, data.held_out)
    return *([piece.content for piece in joined(pieces)] for pieces in both), " ".join(said)


TRAIN, VALID, TEST = (documents(count, seed=count) for count in (40, 4, 5))


@pytest.fixture
def splits(tmp_path, hub):
    return write(
        tmp_path / "d", {"train.jsonl": lines(TRAIN), "validation.jsonl": lines(VALID), "test.jsonl": lines(TEST)}
    )


@pytest.mark.parametrize("how", ["folder", "glob", "upload", "val_data", "val_data is the folder"])
def test_validation_and_test_files_are_never_trained_on(how, splits, tmp_path):
    given = {
        "folder": {"data": splits},
        "glob": {"data": splits / "*.jsonl"},
        "upload": {"uploads": sorted(splits.iterdir())},
        "val_data": {"data": splits, "val_data": splits / "validation.jsonl"},
        "val_data is the folder": {"data": splits, "val_data": splits},
    }
    training, validation, said = drafted(tmp_path, **given[how])
    assert (training, validation) == (TRAIN, VALID)
    assert "left alone: test.jsonl" in said


def test_a_val_data_file_of_any_name_is_left_out_of_the_training_folder(tmp_path, hub):
    folder = write(tmp_path / "d", {"a.jsonl": lines(TRAIN), "b.jsonl": lines(VALID)})
    assert drafted(tmp_path, data=folder, val_data=folder / ".." / "d" / "b.jsonl")[:2] == (TRAIN, VALID)


def test_documents_in_both_splits_are_counted(splits, tmp_path):
    assert "training data too" not in drafted(tmp_path, data=splits)[2]
    write(splits, {"validation.jsonl": lines(VALID + TRAIN[:3])})
    assert "3 of 7 validation documents" in drafted(tmp_path, data=splits)[2]


def test_a_lone_file_called_test_is_used(splits, tmp_path):
    training, validation, _ = drafted(tmp_path, uploads=[splits / "test.jsonl"])
    assert set(training + validation) == set(TEST)


@pytest.mark.parametrize(
    ("names", "held_out"),
    [
        (["blood test faq.csv", "prices.csv"], []),
        (["blood test faq.csv", "train.csv"], []),
        (["blood test.csv", "dog training.csv", "dev_notes.md"], []),
        (["test.csv", "validation.csv"], []),
        (["eye test/a.txt", "staff/a.txt"], []),
        (["bus/train.csv", "lab/test.csv"], []),
        (["faq-train.csv", "faq-test.csv", "eye-test.csv"], ["faq-test.csv"]),
        (["My FAQ train.csv", "My FAQ test.csv"], ["My FAQ test.csv"]),
        (["train.csv", "faq_test.csv", "Test Data 2.csv"], ["faq_test.csv", "Test Data 2.csv"]),
        (["train-00000-of-00002-ab1f.parquet", "dev-00000-of-00001-9cde.parquet"], ["dev-00000-of-00001-9cde.parquet"]),
        (["train/blood test.txt", "test/a.txt"], ["test/a.txt"]),
        (["eye test/train.csv", "eye test/val.csv"], ["eye test/val.csv"]),
    ],
)
def test_a_file_is_held_out_only_beside_its_training_sibling(names, held_out):
    assert split_by_name({name: name.split("/") for name in names}).train == [n for n in names if n not in held_out]


def test_a_hub_dataset_with_no_training_split_loses_none_of_its_files(hub, tmp_path):
    hub.add(
        "owner/faq", {"blood test faq.jsonl": lines(TEST).encode(), "prices.jsonl": lines(TRAIN).encode()}, "dataset"
    )
    training, validation, _ = drafted(tmp_path, data="owner/faq")
    assert set(training + validation) == {*TEST, *TRAIN}


def test_a_folder_to_validate_on_gives_its_validation_file(splits, tmp_path):
    train_file = (splits / "train.jsonl").rename(tmp_path / "a.jsonl")
    assert drafted(tmp_path, data=train_file, val_data=splits)[:2] == (TRAIN, VALID)


@settings(max_examples=25)
@given(
    st.sampled_from(["", "my_", "2", "con", "x/"]),
    st.sampled_from([word for words in SPLIT_WORDS.values() for word in words]),
    st.sampled_from([".txt", "-001.txt", "s.txt", "/a.txt", "_x/a.txt"]),
)
def test_split_names_are_those_of_datasets(tmp_path_factory, before, word, after):
    from datasets.data_files import get_data_patterns

    name = before + word + after
    (theirs,) = get_data_patterns(str(write(tmp_path_factory.mktemp("d"), {name: "text"})))
    listing = {each: each.split("/") for each in (name, f"{before}train{after}")}
    assert name in getattr(split_by_name(listing), str(theirs))


def test_source_code_is_read_from_a_folder_without_data_files_or_by_a_glob(tmp_path):
    def names(source):
        return [path.name for path in local_files(str(source), ReadOptions(notify=said.append))]

    said = []
    write(tmp_path, {"README.md": "# Add", "add.py": "x = 1", "add.c": "int x;", "a.png": b"\x89\0", "b.png": b"\0"})
    assert names(tmp_path) == ["add.c", "add.py"]
    assert "3 files: 2 .png (a.png, …), 1 .md (README.md)" in said[0]
    write(tmp_path, {"rows.jsonl": lines(VALID)})
    assert names(tmp_path) == ["rows.jsonl"]
    assert names(tmp_path / "*") == ["add.c", "add.py", "rows.jsonl"]


@pytest.mark.parametrize("name", ["a\nb.txt", "[a]*?.txt", "[x]/a.txt"])
def test_an_odd_file_name_just_works(name, tmp_path, hub):
    path = write(tmp_path / "d", {name: sample_text()[:3000]}) / name
    assert drafted(tmp_path, data=path)[:2] == drafted(tmp_path, data=path.parent)[:2]


def test_a_name_that_is_not_utf8_or_not_possible_gets_a_message(tmp_path, hub):
    folder = write(tmp_path / "d", {os.fsdecode(b"caf\xe9.txt"): "text"})
    assert r"caf\xe9.txt is not UTF-8" in train(data=str(folder))[0].message
    for name in ("x" * 5000, "~no-such-user/a.txt", "a\0b"):
        with pytest.raises(UserError, match="There is no file"):
            find_splits(name, print)


@pytest.mark.parametrize("name", [".", "**/*"])
def test_the_working_folder_is_read_without_the_runs_in_it(name, tmp_path, hub, monkeypatch):
    monkeypatch.chdir(write(tmp_path / "d", {"a.txt": sample_text()[:3000]}))
    monkeypatch.setenv("NANOGPT_HOME", "checkpoints")
    trained("first", data=name, steps=1)
    assert [file.path for file in trained(data=name, steps=1).record.data.train.files] == [str(tmp_path / "d/a.txt")]


@pytest.mark.parametrize(("dtype", "ids"), [("<u4", [11, 12, 13]), ("<u4", [11, 128_000, 900]), ("<i8", [11, 12, 13])])
def test_wide_token_ids_are_refused_with_their_width(dtype, ids, tmp_path):
    np.array(ids * 200, dtype).tofile(tmp_path / "train.bin")
    with pytest.raises(UserError, match=f"{8 * int(dtype[-1])}-bit token ids"):
        local_files(str(tmp_path), ReadOptions())


def test_16_bit_ids_of_a_tiny_vocabulary_are_not_taken_for_wide_ones(tmp_path):
    np.random.default_rng(0).integers(0, 4, 5000).astype("<u2").tofile(tmp_path / "train.bin")
    assert local_files(str(tmp_path), ReadOptions()) == [tmp_path / "train.bin"]


@pytest.mark.parametrize("rows", [60, 200])
@pytest.mark.parametrize("is_local", [True, False])
def test_padding_is_left_out(rows, is_local, tmp_path, hub):
    table = pa.table({"input_ids": [[0, 5, 6, 7, 0]] * rows, "attention_mask": [[0, 1, 1, 1, 0]] * rows})
    pq.write_table(table, tmp_path / "a.parquet")
    hub.add("owner/ids", {"train.parquet": (tmp_path / "a.parquet").read_bytes()}, "dataset")
    training, _, _ = drafted(tmp_path, data=tmp_path / "a.parquet" if is_local else "owner/ids", tokenizer="bytes")
    assert {tuple(ids) for ids in training} == {(5, 6, 7)}


@pytest.mark.parametrize("size", [700, 1000, 1500, 5000])
def test_a_small_file_gives_validation_only_its_share(size, tmp_path, hub):
    text = sample_text()[:size]
    (training,), (validation,), _ = drafted(tmp_path, data=write(tmp_path, {"a.txt": text}) / "a.txt")
    assert training + validation == text
    assert 0.04 < len(validation) / size < 0.11


def test_a_default_tokenizer_that_suits_the_text_badly_is_named(tmp_path, hub):
    english = sample_text()[:40_000]
    write(tmp_path, {"en.txt": english, "ru.txt": english.translate({c: c + 975 for c in range(97, 123)})})
    assert "BPE" in drafted(tmp_path, data=tmp_path / "ru.txt")[2]
    assert "BPE" not in drafted(tmp_path, data=tmp_path / "ru.txt", tokenizer="gpt2")[2]
    assert "BPE" not in drafted(tmp_path, data=tmp_path / "en.txt")[2]


def test_spelled_out_end_markers_are_named(tmp_path, hub):
    write(tmp_path, {"a.txt": "<|endoftext|>".join(TRAIN)})
    assert "spells out <|endoftext|> (39 seen)" in drafted(tmp_path, data=tmp_path / "a.txt")[2]


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "hub parquet", "hub jsonl"])
def test_the_column_is_shown_with_a_preview_and_stored(kind, tmp_path, hub):
    texts = ["Once upon a time", *documents(150)]
    content = (
        parquet(texts, column="story") if "parquet" in kind else lines(texts).replace('{"text"', '{"story"').encode()
    )
    name = f"train.{kind.split()[-1]}"
    hub.add("owner/stories", {name: content}, "dataset")
    _, said = train(data="owner/stories" if "hub" in kind else str(write(tmp_path, {name: content}) / name), until=0)
    source = latest().record.data.train
    assert "'story'" in said and "'Once upon a time'" in said
    assert (source.column or source.files[0].column) == "story"
