import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nanogpt.data import shards
from nanogpt.data.corpus import Corpus, Cursor, shuffled
from nanogpt.data.readers import ReadOptions
from nanogpt.data.resolve import resolve_source
from nanogpt.data.shards import joined
from nanogpt.data.split import DatasetStats, validation_text
from nanogpt.data.stream import token_stream
from nanogpt.data.tokenizer import byte_tokenizer
from tests.runs import add_fineweb, documents, parquet, sample_text

BYTES = byte_tokenizer()
FINEWEB = "HuggingFaceFW/fineweb-edu:sample-10BT"
UNSHUFFLED = 10**9  # a row so long that no window holds a whole one


def corpus_of(name, folder):
    corpus = Corpus(resolve_source(str(name), ReadOptions(), folder / "run" / "train.parquet")[0], folder / "run")
    return corpus, DatasetStats(corpus, seed=1).hold_out(0.05)


def epoch(corpus, held_out, number=0, row=UNSHUFFLED):
    stream = token_stream(corpus, BYTES, held_out, 1, row, Cursor(epoch=number))
    return np.concatenate([tokens for _, tokens in itertools.takewhile(lambda item: item[0].epoch == number, stream)])


def texts_in(tokens):
    return [BYTES.decode(part.tolist()) for part in np.split(tokens, np.flatnonzero(tokens == 256) + 1)[:-1]]


@pytest.fixture
def many(tmp_path, monkeypatch):
    monkeypatch.setattr("nanogpt.data.corpus.BAND_SHARDS", 2)
    texts = documents(600)
    (tmp_path / "data").mkdir()
    for n in range(3):
        (tmp_path / "data" / f"{n}.parquet").write_bytes(parquet(texts[n::3]))
    return texts, *corpus_of(tmp_path / "data", tmp_path)


def test_each_document_is_in_one_split_and_once_an_epoch(many):
    texts, corpus, held_out = many
    validation = [piece.content for piece in joined(validation_text(corpus, None, held_out))]
    first, second = (texts_in(epoch(corpus, held_out, number)) for number in (0, 1))
    assert sorted(first + validation) == sorted(texts) == sorted(second + validation)
    assert first != second
    assert 0.03 < len("".join(validation)) / len("".join(texts)) < 0.07


def test_shuffling_rows_only_moves_them(many):
    _, corpus, held_out = many
    plain, mixed = (epoch(corpus, held_out, row=row) for row in (UNSHUFFLED, 33))
    rows = [[tuple(row) for row in tokens[: len(tokens) // 33 * 33].reshape(-1, 33)] for tokens in (plain, mixed)]
    assert Counter(rows[0]) == Counter(rows[1]) and rows[0] != rows[1]


def test_the_stream_goes_on_from_any_cursor(many):
    _, corpus, held_out = many

    @settings(max_examples=25)
    @given(st.integers(2, 30_000), st.floats(0.01, 0.9))
    def holds(row, share):
        whole = list(itertools.islice(token_stream(corpus, BYTES, held_out, 1, row, Cursor()), 20))
        tokens, ends = np.concatenate([t for _, t in whole]), np.cumsum([len(t) for _, t in whole])
        position = max(1, int(len(tokens) * share) // row) * row
        index = int(np.searchsorted(ends, position))
        cursor = whole[index][0]._replace(offset=int(position - ends[index] + len(whole[index][1])))
        rest = itertools.islice(token_stream(corpus, BYTES, held_out, 1, row, cursor), 20 - index)
        assert np.array_equal(np.concatenate([t for _, t in rest]), tokens[position:])

    holds()


def test_the_order_of_format_1_never_changes():
    assert shuffled(range(8), 0, 1, 2) == [2, 0, 1, 4, 6, 5, 3, 7]


def test_one_long_document_is_cut_with_no_end_of_text_inside_and_validates_on_its_tail(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "BLOCK_BYTES", 10_000)
    text = sample_text()[:200_000]
    (tmp_path / "a.txt").write_text(text)
    corpus, held_out = corpus_of(tmp_path / "a.txt", tmp_path)
    (tail,) = joined(validation_text(corpus, None, held_out))
    tokens = epoch(corpus, held_out)
    assert len(corpus.blocks(0)) >= 9 and text.endswith(tail.content) and 0.04 < len(tail.content) / len(text) < 0.06
    assert Counter(tokens.tolist()) == Counter(text.removesuffix(tail.content).encode())


def test_long_documents_are_held_out_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "BLOCK_BYTES", 5000)
    books = documents(12, words=3000)
    (tmp_path / "books").mkdir()
    for n, book in enumerate(books):
        (tmp_path / "books" / f"{n:02}.md").write_text(book)
    corpus, held_out = corpus_of(tmp_path / "books" / "*.md", tmp_path)
    validation = [piece.content for piece in joined(validation_text(corpus, None, held_out))]
    assert validation and set(validation) <= set(books)


@pytest.mark.parametrize("is_local", [True, False])
def test_an_oversized_row_group_is_read_in_bounded_blocks(tmp_path, monkeypatch, hub, is_local):
    monkeypatch.setattr("nanogpt.data.readers.parquet.MAX_BLOCK_BYTES", 20_000)
    monkeypatch.setattr(shards, "BLOCK_BYTES", 20_000)
    texts = documents(600)
    (tmp_path / "a.parquet").write_bytes(parquet(texts, group=600))
    add_fineweb(hub, texts, shards=1, group=600)
    corpus, _ = corpus_of(tmp_path / "a.parquet" if is_local else FINEWEB, tmp_path)
    assert len(corpus.blocks(0)) > 4 and sorted(texts_in(epoch(corpus, ()))) == sorted(texts)


def test_a_resume_fetches_one_window_of_the_pinned_revision(tmp_path, hub):
    repo = add_fineweb(hub, documents(12_000, words=300), shards=8, group=100)
    corpus, held_out = corpus_of(FINEWEB, tmp_path)
    source, shard = DatasetStats(corpus, seed=1).counted_source(), len(repo.files["sample/10BT/000_00000.parquet"])
    repo.commit({})
    hub.served.clear()
    next(token_stream(Corpus(source, tmp_path), BYTES, held_out, 1, 33, Cursor(window=20, offset=330)))
    files = {name for _, name, _ in hub.served}
    window, footers = 4 * shard / 15, len(files) * 2**16
    assert len(files) <= 4 and 0.8 * window < sum(size for *_, size in hub.served) - footers < 1.2 * window
    assert source.hub.licence == "odc-by"
