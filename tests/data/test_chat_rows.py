"""A record is learnt with all that its answer depends on, and a bad answer never is."""

import datetime
import json
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nanogpt.data.readers.conversations import ChatColumnsNeeded
from nanogpt.data.readers.records import conversations_in
from nanogpt.errors import UserError
from tests.data.test_conversations import chat, conversations, resolved, saved

ASK, PAIR = {"question": "Why?", "answer": "So."}, chat("Why?", "So.")
PICK, LETTERED = "Which flies?", "Which flies?\n\nA. owl\nB. eel"
FORMS = [".jsonl", ".json", ".parquet", ".csv", "hub"]


def answer(text, **fields):
    return {"role": "assistant", "content": text} | fields


@pytest.fixture(params=FORMS)
def read_as(request, tmp_path, hub):
    """Reads records from a file of each form. A table's cell spells out a list as Python prints it."""

    def read(records, **options):
        if request.param != "hub":
            return conversations(saved(tmp_path, request.param, records), **options)
        hub.add("owner/talk", {"train.parquet": saved(tmp_path, ".parquet", records * 100).read_bytes()}, "dataset")
        corpus = resolved("owner/talk", tmp_path, **options)
        assert corpus.copy is None
        found = list(conversations_in(corpus.pieces()))
        return found[: len(found) // 100]

    return read


WHOLE = {
    "history of pairs": (
        ASK | {"history": [["Hi.", "Yes?"]], "system": "s"},
        chat("Hi.", "Yes?", "Why?", "So.", system="s"),
    ),
    "history of messages": (ASK | {"Chat history": chat("Hi.", "Yes?")}, chat("Hi.", "Yes?") + PAIR),
    "history of objects": (ASK | {"history": [{"bot": "Yes?", "user": "Hi."}]}, chat("Hi.", "Yes?") + PAIR),
    "history as prose": (ASK | {"history": "A cough."}, chat("Why?\n\nA cough.", "So.")),
    "passages": ({"context 1": "c", "passage": "p", "input": "i"} | ASK, chat("Why?\n\ni\n\nc\n\np", "So.")),
    "a long article": ({"article": "Word. " * 50} | ASK, chat("Why?\n\n" + "Word. " * 50, "So.")),
    "a passage twice": (ASK | {"context": "c", "passage": "c", "input": "Why?"}, chat("Why?\n\nc", "So.")),
    "a passage beside messages": ({"messages": PAIR, "context": "c", "input": "Why?"}, chat("Why?\n\nc", "So.")),
    "choices": ({"question": PICK, "options": ["owl", "eel"], "answer": "owl"}, chat(LETTERED, "owl")),
    "choices in the prompt": ({"question": LETTERED, "options": ["owl", "eel"], "answer": "A"}, chat(LETTERED, "A")),
    "choices in columns": ({"question": PICK, "A": "owl", "B": "eel", "answer": "A"}, chat(LETTERED, "A")),
    "choices with labels": (
        {"question": PICK, "choices": {"text": ["owl", "eel"], "label": ["A", "B"]}, "answerKey": "A"},
        chat(LETTERED, "A"),
    ),
    "choices from 0": ({"question": PICK, "choices": ["owl", "eel"], "answer": 0}, chat(LETTERED, "A")),
    "choices from 1": ({"question": PICK, "choices": ["owl", "eel"], "answer": 2}, chat(LETTERED, "B")),
    "a number": ({"question": "None?", "answer": 0}, chat("None?", "0")),
    "a fraction": ({"problem": "Half?", "solution": -0.5}, chat("Half?", "-0.5")),
    "spans": ({"question": "Why?", "answers": {"text": ["So.", "Thus."], "answer_start": [0, 4]}}, PAIR),
    "listed spans": ({"question": "Why?", "answers": [{"text": "So."}, {"text": "Thus."}]}, PAIR),
    "typed parts": ({"messages": chat(*[[{"type": "text", "value": text}] for text in ("Why?", "So.")])}, PAIR),
    "a thought": (ASK | {"reasoning": "Hm."}, [PAIR[0], answer("So.", reasoning_content="Hm.")]),
    "a message's thought": (
        {"messages": [PAIR[0] | {"thinking": None}, answer("So.", thinking="Hm.")]},
        [PAIR[0], answer("So.", reasoning_content="Hm.")],
    ),
    "a last answer apart": ({"messages": chat("Hi.", "Yes?", "Why?"), "response": "So."}, chat("Hi.", "Yes?") + PAIR),
    "chosen": ({"prompt": "Why?", "chosen": "So.", "rejected": "Yes"}, PAIR),
    "chosen message": ({"messages": PAIR[:1], "chosen": PAIR[1], "rejected": answer("No.")}, PAIR),
    "chosen conversation": ({"prompt": "Why?", "chosen": PAIR, "rejected": chat("Why?", "No.")}, PAIR),
    "chosen alone": ({"chosen": PAIR, "rejected": chat("Why?", "No.")}, PAIR),
    "chosen after turns": (
        {"prompt": chat("Hi.", "Yes?", "Why?"), "chosen": PAIR[1:], "rejected": [answer("No.")]},
        chat("Hi.", "Yes?") + PAIR,
    ),
}


@pytest.mark.parametrize("kind", WHOLE)
def test_a_record_is_read_whole(read_as, kind):
    record, expected = WHOLE[kind]
    assert read_as([record] * 2, for_assistant=True) == [expected] * 2


@pytest.mark.parametrize(
    ("column", "good", "bad"),
    [
        ("label", True, False),
        ("Label", 1, 0),
        ("correct", "yes", "No"),
        ("weight", 0.5, 0.0),
        ("rejected", False, True),
        ("rating", "0", "Bad"),
    ],
)
def test_a_row_that_is_marked_bad_is_passed_over_and_counted(read_as, column, good, bad):
    said = []
    assert read_as([ASK | {"answer": "No.", column: bad}, ASK | {column: good}], notify=said.append) == [PAIR]
    assert sum("marked as bad" in notice for notice in said) == 1


@given(st.lists(st.sampled_from([0, 1, None, 0.0, False]), min_size=1, max_size=5))
def test_a_conversation_keeps_its_bad_answers_as_context_and_ends_on_a_good_one(tmp_path, weights):
    turns = [turn for weight in weights for turn in (PAIR[0], answer("So.", weight=weight))]
    _, *found = conversations(saved(tmp_path, ".jsonl", [{"messages": PAIR}, {"messages": turns}]))
    marks = "".join("0" if weight == 0 else "1" for weight in weights).rstrip("0")
    assert ["".join(str(turn.get("weight", 1)) for turn in each[1::2]) for each in found] == [marks] * bool(marks)


def test_a_label_of_0_is_a_class_if_there_are_more_than_two(tmp_path):
    assert conversations(saved(tmp_path, ".csv", [ASK | {"label": n} for n in range(3)])) == [PAIR] * 3
    with pytest.raises(UserError, match="line 202"):
        conversations(saved(tmp_path, ".csv", [ASK | {"label": n // 100} for n in range(300)]))


@pytest.mark.parametrize(
    "record",
    [
        {"messages": PAIR, "images": ["kite.jpg"]},
        {"question": PICK, "choices": ["owl", "eel"], "answer": 1},
        {"question": "Why?", "rejected": chat("Why?", "No.")},
        ASK | {"history": [["Hi.", "Yes?", "More."]]},
    ],
)
def test_what_cannot_be_read_rightly_is_refused(read_as, record):
    with pytest.raises(UserError):
        read_as([record] * 2, for_assistant=True)


def test_images_that_a_parquet_file_holds_are_refused_unless_there_are_none(tmp_path):
    def with_image(image):
        images = pa.array([image], pa.struct([("bytes", pa.binary()), ("path", pa.string())]))
        pq.write_table(pa.Table.from_pylist([ASK]).append_column("image", images), tmp_path / "a.parquet")
        return conversations(tmp_path / "a.parquet")

    assert with_image(None) == [PAIR]
    with pytest.raises(UserError, match="'image'"):
        with_image({"bytes": b"\x89PNG"})


@pytest.mark.parametrize(
    ("values", "text"),
    [(pa.array([0.1], pa.float32()), "0.1"), ([Decimal("1.50")], "1.50"), ([datetime.date(2024, 2, 1)], "2024-02-01")],
)
def test_an_answer_may_be_of_any_of_parquets_plain_types(tmp_path, values, text):
    pq.write_table(pa.table({"question": ["What?"], "answer": values}), tmp_path / "a.parquet")
    assert conversations(tmp_path / "a.parquet") == [chat("What?", text)]


@pytest.mark.parametrize("cell", ["['owl' 'eel']", "{'text': array(['owl', 'eel'], dtype=object)}", '["owl", "eel"]'])
def test_a_cell_holds_choices_as_numpy_or_json_writes_them(tmp_path, cell):
    path = saved(tmp_path, ".csv", [{"question": PICK, "choices": cell, "answer": "A"}])
    assert conversations(path) == [chat(LETTERED, "A")]


@pytest.mark.parametrize(
    ("whole", "expected"),
    [
        ({"question": PICK, "choices": ["owl", "eel"], "answer": "A"}, [chat(LETTERED, "A")]),
        ({"question": ["One?", "Two?"], "answer": [1, 2]}, [chat("One?", "1"), chat("Two?", "2")]),
    ],
)
def test_the_lists_in_a_json_file_of_pairs_are_not_taken_for_its_records(tmp_path, whole, expected):
    (tmp_path / "a.json").write_text(json.dumps(whole))
    assert conversations(tmp_path / "a.json") == expected


def test_a_column_that_is_left_out_is_named(read_as):
    said = []
    assert read_as([ASK | {"topic": "sun", "stars": 5}] * 2, notify=said.append) == [PAIR] * 2
    assert sum("left out" in notice and "'topic', 'stars'" in notice for notice in said) == 1


LATE = ASK | {"input": "i", "system": "s", "topic": "sun"}


@pytest.mark.parametrize("row", [99, 100, 250])
def test_columns_are_read_or_named_wherever_they_first_appear(tmp_path, row):
    path, said = saved(tmp_path, ".jsonl", [ASK] * row + [LATE, ASK | {"label": False}]), []
    assert conversations(path, notify=said.append) == [PAIR] * row + [chat("Why?\n\ni", "So.", system="s")]
    assert any("'topic'" in notice for notice in said)
    assert conversations(path, system_column="topic")[-1][0]["content"] == "sun"
    with pytest.raises(ChatColumnsNeeded):
        conversations(path, system_column="typo")


def test_columns_that_only_a_later_file_of_a_hub_dataset_has_are_read(hub, tmp_path):
    parts = ([ASK] * 100, [LATE | {"label": label} for label in (True, False)])
    files = {f"train-{n}.parquet": saved(tmp_path, ".parquet", part).read_bytes() for n, part in enumerate(parts)}
    hub.add("owner/talk", files, "dataset")
    found = list(conversations_in(resolved("owner/talk", tmp_path).pieces()))
    assert found == [PAIR] * 100 + [chat("Why?\n\ni", "So.", system="s")]


@pytest.mark.parametrize("second", ["billing", 3])
def test_an_assistant_asks_which_column_is_the_answer(read_as, second):
    records = [{"id": "a1", "text": "I paid twice.", "kind": second}] * 2
    with pytest.raises(ChatColumnsNeeded) as asked:
        read_as(records, for_assistant=True)
    assert asked.value.choices == ["id", "text", "kind"]
    assert read_as(records, response_column="kind") == [chat("I paid twice.", str(second))] * 2


@pytest.mark.parametrize("more", [{}, {"id": "a1"}, {"url": "https://example.org", "language": "en"}])
def test_an_assistant_may_still_learn_documents(tmp_path, more):
    corpus = resolved(
        saved(tmp_path, ".jsonl", [{"text": "The ferry leaves at nine."} | more]), tmp_path, for_assistant=True
    )
    assert [piece.content for piece in corpus.pieces()] == ["The ferry leaves at nine."]


@pytest.mark.parametrize(("text", "prompt"), [("Q: Why? A: So.", "Why?"), ("It is so.", "Why?\n\nIt is so.")])
def test_an_assistant_reads_the_pair_beside_a_column_of_text(read_as, text, prompt):
    assert read_as([ASK | {"text": text}] * 2, for_assistant=True) == [chat(prompt, "So.")] * 2
