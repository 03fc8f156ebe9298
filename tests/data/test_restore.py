"""A stored run keeps the text that it began on."""

import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nanogpt.data import resolve
from nanogpt.data.corpus import Corpus
from nanogpt.data.readers import Piece, ReadOptions
from nanogpt.data.resolve import resolve_source
from nanogpt.data.source import DataChanged, Source
from tests.released import sources
from tests.released.test_released import released
from tests.runs import documents, parquet, train, trained, weights

TEXTS = documents(150, words=20)


def damage(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 4] ^= 0xFF
    path.write_bytes(content)


def misread(monkeypatch):
    """As a later version's readers might."""
    read = resolve.read
    monkeypatch.setattr(resolve, "read", lambda *given: (Piece(text.upper(), ends) for text, ends in read(*given)))


@pytest.fixture
def folder(tmp_path, hub):
    (tmp_path / "d").mkdir()
    (tmp_path / "d" / "a.txt").write_text("\n".join(TEXTS))
    return tmp_path / "d"


def test_a_damaged_copy_is_made_again(folder, home):
    trained("whole", data=str(folder), steps=4)
    trained(data=str(folder), steps=4, until=2)
    damage(home / "run" / "data" / "train.parquet")
    trained()
    assert weights() == weights("whole")


def test_a_copy_that_comes_out_differently_is_refused_every_time(folder, home, monkeypatch):
    trained(data=str(folder), steps=4, until=2)
    (home / "run" / "data" / "train.parquet").unlink()
    misread(monkeypatch)
    assert [type(train()[0].error) for _ in range(2)] == [DataChanged] * 2


def test_validation_tokens_that_come_out_differently_are_refused(folder, home, monkeypatch):
    trained(data=str(folder), steps=4, until=2)
    (home / "run" / "data" / "validation.safetensors").unlink()
    monkeypatch.setattr("nanogpt.data.split.MAX_VALIDATION_TOKENS", 10)
    assert isinstance(train()[0].error, DataChanged)


def test_a_run_keeps_to_its_files_when_its_folder_gains_one_or_moves(folder, home, tmp_path):
    (folder / "a.txt").rename(folder / "train.txt")
    (folder / "val.txt").write_text(TEXTS[0])
    trained(data=str(folder), steps=4, until=1)
    (folder / "b.txt").write_text("more")
    assert "b.txt" in train(until=2)[1]
    shutil.rmtree(home / "run" / "data")
    assert trained(data=str(folder.rename(tmp_path / "moved"))).record.step == 4


@pytest.fixture
def released_csv(home, tmp_path):
    released("converted-csv", home)
    damage(home / "run" / "data" / "train.parquet")
    (tmp_path / "d").mkdir()
    (tmp_path / "d" / "test.csv").write_bytes(sources.reviews_csv())
    (tmp_path / "d" / "train.txt").write_text("Today's rules would pick only this.")
    return str(tmp_path / "d")


def test_a_released_run_converts_its_own_files_again_and_says_what_is_unchecked(released_csv):
    ending, notices = train(data=released_csv)
    assert ending.state == "finished"
    assert "the rest could not be checked" in notices


def test_a_released_run_never_gets_other_text(released_csv, monkeypatch):
    misread(monkeypatch)
    assert isinstance(train(data=released_csv)[0].error, DataChanged)


def test_a_source_stored_without_masked_keeps_its_padding(tmp_path):
    pq.write_table(pa.table({"input_ids": [[5, 0]] * 200, "attention_mask": [[1, 0]] * 200}), tmp_path / "a.parquet")
    source, _ = resolve_source(str(tmp_path / "a.parquet"), ReadOptions(), tmp_path / "train.parquet")
    old = Source(name=source.name, files=[file.model_dump(exclude={"column"}) for file in source.files])
    assert [next(Corpus(one, tmp_path).pieces()).content.tolist() for one in (source, old)] == [[5], [5, 0]]


def squash(repo, changes=None):
    files, repo.commits = repo.files | (changes or {}), {}
    repo.commit(files)


def test_a_dataset_whose_revision_is_gone_goes_on_only_with_the_same_files(hub):
    content = parquet(TEXTS)
    repo = hub.add("owner/texts", {"train.parquet": content}, "dataset")
    trained(data="owner/texts", steps=4, until=2)
    squash(repo, {"train.parquet": content[:100] + b"X" + content[101:]})
    error = train()[0].error
    assert isinstance(error, DataChanged) and "train.parquet" in error.problem
    squash(repo, {"train.parquet": content})
    assert trained().record.data.train.hub.revision == repo.head


def test_a_released_run_whose_revision_is_gone_goes_on_and_says_what_is_unchecked(hub, home):
    sources.add_many_shards(hub)
    released("many-shards", home)
    squash(hub.repos["dataset", "owner/shards"])
    ending, notices = train()
    assert ending.state == "finished"
    assert "the rest could not be checked" in notices
