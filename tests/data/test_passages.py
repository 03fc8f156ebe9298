import random

import pytest

from nanogpt.data import questions
from nanogpt.data.answers import holds
from nanogpt.data.readers import ReadOptions, read
from nanogpt.data.readers.passages import LONGEST, ROWS_PER_PASSAGE, drafts, passages_of
from nanogpt.data.readers.records import conversations_in
from nanogpt.errors import UserError
from tests.runs import sample_text

FERRY, CAFE = "The ferry leaves Pier 4 at nine each morning.", "The café sells soup and bread until three."


def texts(document):
    return [text for text, *_ in passages_of(document)]


def rows_of(*sentences):
    return list(conversations_in(drafts(" ".join(sentences), "a.txt", set())))


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        (f"{FERRY} {CAFE}", [FERRY, CAFE]),
        (f"# Visits\n\n{FERRY}", [f"# Visits\n{FERRY}"]),
        (
            "The ferry leaves Pier 4 at nine for\nHolm Island, each morning.",
            ["The ferry leaves Pier 4 at nine for Holm Island, each morning."],
        ),
        (f"- {FERRY[:-1]}\n- {CAFE[:-1]}", [f"- {FERRY[:-1]}", f"- {CAFE[:-1]}"]),
        ("The first director of the mill was Dr. J. Smith of the U.S. Navy.", None),
        (
            "渡船每天早上九点从四号码头出发，开往对岸的小岛，全程大约四十分钟。" * 2,
            ["渡船每天早上九点从四号码头出发，开往对岸的小岛，全程大约四十分钟。"] * 2,
        ),
    ],
)
def test_a_passage_is_a_whole_sentence(document, expected):
    assert texts(document) == (expected or [document])


@pytest.mark.parametrize("seed", range(8))
def test_no_text_is_lost_and_no_passage_is_long(seed):
    start = random.Random(seed).randrange(len(sample_text()) - 9000)
    document = sample_text()[start : start + 9000] + "x" * 1000 * (seed % 2)
    found = texts(document)
    assert "".join("".join(found).split()) == "".join(document.split())
    assert max(map(len, found)) < 2 * LONGEST


def test_the_rarest_shared_word_finds_the_passage():
    index = questions.Index(rows_of(FERRY, CAFE, shop := "The shop sells maps of the whole island."))
    assert index.best("Who sells soup?", 2) == [CAFE, shop]
    assert index.best("Why?", 2) == []


def test_an_answer_is_held_as_whole_words():
    assert holds("It has 68,511 homes.", "68,511") and holds("Pier 4.", "pier 4")
    assert not holds("Southwest of here", "west")


def test_only_questions_that_lead_back_to_their_passage_are_kept():
    rows = rows_of(FERRY, CAFE, FERRY)
    replies = ["Who steers the ferry? Ann", "What does the café sell? soup", "Why? Because", "The ferry leaves."]
    replies += [
        "When does the ferry leave? at nine",
        "Where does the ferry leave from? Pier 4",
        "who steers the ferry?",
    ]
    [test], filled = questions.with_questions(rows[-1:], rows[:-1], {FERRY: replies})
    assert len(filled) == 2 * ROWS_PER_PASSAGE
    assert (test[0]["content"], test[1]["short"]) == ("When does the ferry leave?", "at nine")
    written = {new[0]["content"].lower() for old, new in zip(rows, filled, strict=True) if old[0] != new[0]}
    assert written == {"who steers the ferry?", "where does the ferry leave from?"}
    assert [row[1]["content"] for row in filled] == [row[1]["content"] for row in rows]
    assert list(questions.unwritten(filled)) == [CAFE]


@pytest.mark.parametrize(("count", "cause"), [(4100, "over 4,000"), (200_000, "too long")])
def test_too_much_text_is_refused(tmp_path, count, cause):
    (tmp_path / "a.txt").write_text("".join(f"{FERRY[:-1]} {n:03}.\n\n" for n in range(count)))
    with pytest.raises(UserError, match=cause):
        list(read(tmp_path / "a.txt", ReadOptions(passages=set())))
