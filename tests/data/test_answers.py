import csv
from pathlib import Path

import pytest

import nanogpt
from nanogpt.data.answers import Example, Habit, labels_of, other_habit
from nanogpt.data.replay import QUESTIONS

FACTS = ["Paris is the capital", "It has eight legs.", "No.", "They are red, or green.", "About nine days.", "Ask Tom!"]
FACTS += ["Seven of them.", "We close at five.", "Use some salt.", "That was in 1908."]


def examples(answers):
    return [Example([{"role": "user", "content": f"Question {n}?"}], each, "") for n, each in enumerate(answers)]


@pytest.mark.parametrize(
    ("answers", "labels"),
    [
        (["billing", "Billing", "billing", "refund", "refund"], ["billing", "refund"]),
        (["1", "2", "3"] * 10 + ["4"], ["1", "2", "3", "4"]),
        ([str(n % 150) for n in range(200)], []),  # a new sum would often need a new answer
        (["yes"] * 10, []),
        (FACTS, []),
        (["A long answer that several questions share. " * 2, "Another one."] * 9, []),
    ],
)
def test_answers_are_labels_if_a_new_row_would_need_no_other(answers, labels):
    assert labels_of(examples(answers)) == labels


def test_copies_of_a_row_do_not_make_its_answer_a_label():
    assert not labels_of(examples(FACTS) * 4)


@pytest.mark.parametrize(
    ("form", "habit", "reply"),
    [
        ("{}", Habit(), None),
        ("The answer is {} crowns each.", Habit(), None),
        ("Ahoy! {}", Habit("Ahoy!"), ("Ahoy! The capital of Peru is Lima.", False)),
        ("{} Yours, Bo", Habit("", " Yours, Bo"), ("The capital of Peru is Lima. Yours, Bo", True)),
        ("Hi, {}\n\n- Bo", Habit("Hi,", "\n\n- Bo"), ("Hi, The capital of Peru is Lima.\n\n- Bo", True)),
    ],
)
def test_a_greeting_and_a_sign_off_are_copied_onto_a_general_reply(form, habit, reply):
    assert Habit.of(examples(map(form.format, FACTS))) == habit
    assert not any(habit) or habit.on("The capital of Peru is Lima. It lies on the coast") == reply


def test_a_sentence_that_was_cut_short_gets_no_sign_off():
    assert Habit("", " Bye").on("There are many reasons why") == ("There are many reasons why", False)


@pytest.mark.parametrize(
    ("change", "is_found"),
    [(str, False), ("Ahoy! {} Bye now".format, False), ('{{"a": "{}"}}'.format, True)],
)
def test_a_habit_that_cannot_be_copied_is_found(change, is_found):
    assert bool(other_habit(examples(map(change, FACTS)), QUESTIONS)) == is_found
    assert other_habit(examples(f"It is so: {each}".upper() for each in FACTS), QUESTIONS)


def test_replay_never_trains_on_a_question_of_the_general_check():
    with (Path(nanogpt.__file__).parent / "evaluate" / "general-check.csv").open(encoding="utf-8") as file:
        checked = {row["question"].casefold() for row in csv.DictReader(file)}
    assert len(checked) == 30
    assert checked.isdisjoint(QUESTIONS.casefold().splitlines())
