"""Finds the columns that hold a file's conversations: a list of messages, or a prompt and its response."""

import functools
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from nanogpt.data.readers.columns import (
    LOOK_AHEAD,
    ROW_NAMES,
    TOKEN_NAMES,
    ColumnNeeded,
    choose_column,
    plain_name,
    usual_name,
)
from nanogpt.data.readers.messages import MARK_NAMES, THOUGHT_NAMES, has_answer, is_messages
from nanogpt.data.readers.multiple_choice import CHOICE_NAME, CHOICES_NAME, choices_of, first_position
from nanogpt.data.readers.records import UNNAMED, ChatColumns, Layout, Located, ReadOptions, Record
from nanogpt.errors import Problem, Remedy, UserError

MESSAGES_NAMES = ("messages", "conversations", "conversation", UNNAMED)
PROMPT_NAMES = ("instruction", "prompt", "question", "questions", "query", "user")
RESPONSE_NAMES = ("completion", "response", "output", "answer", "answers", "assistant")
CONTEXT_NAMES = ("input", "context")
SYSTEM_NAMES = ("system", "system_prompt")
CHOSEN_NAMES = ("chosen", "chosen_response", "response_chosen", "chosen_answer")
# These count only where the names above do not decide, so a stored run finds the columns that it began on.
RARER_PROMPT_NAMES = (
    *("problem", "q", "human", "prompts", "instructions", "inputs"),
    *("input_text", "question_text", "user_input", "user_message", "user_prompt", "user_query"),
)
RARER_RESPONSE_NAMES = (
    *CHOSEN_NAMES,
    *("solution", "reply", "bot", "gpt", "target", "targets", "responses", "outputs", "output_text", "target_text"),
    *("answer_text", "answerkey", "answer_key", "correct_answer", "assistant_response", "assistant_message"),
)

_WHOLE_TEXT_NAMES = ("text", "content", "body")  # beside a question, a `story` or an `article` is its passage
_CRAWL_NAMES = (  # what FineWeb, C4 and Wikipedia say of a page
    *("url", "title", "date", "timestamp", "dump", "file_path"),
    *("language", "language_score", "token_count", "score", "int_score"),
)

_KINDS = {  # of the columns beside the prompt and the response, by their names
    "system": r"system(_prompt|_message|_instruction)?",
    "history": r"((chat|conversation|dialog|dialogue|message)_)?history|previous_(turns|messages)",
    "input": r"inputs?",
    "context": r"((retrieved_)?(context|passage|paragraph|document|article)s?|story|background)(_text|_?\(?\d+\)?)?",
    "text": r"text|content|body",
    "choices": f"{CHOICES_NAME.pattern}|{CHOICE_NAME.pattern}",
    "thought": "|".join(THOUGHT_NAMES),
    "mark": "|".join((*MARK_NAMES, "rejected_.*", ".*_rejected")),
    "media": r"(image|img|picture|photo|audio|video)s?(_(url|path|file|name)s?|_?\d+)?",
    "chosen": "|".join(CHOSEN_NAMES),
    "response": "|".join((*RESPONSE_NAMES, *RARER_RESPONSE_NAMES)),
    "prompt": "|".join((*PROMPT_NAMES, *RARER_PROMPT_NAMES)),
}


class ChatColumnsNeeded(ColumnNeeded):
    way_out = "Set $prompt_column and $response_column, from: $choices. To learn one as plain text, set $text_column."


@functools.lru_cache(maxsize=1024)
def kind_of(column: str) -> str | None:
    return next((kind for kind, names in _KINDS.items() if re.fullmatch(names, usual_name(column))), None)


def names_a_pair(columns: Iterable[str]) -> bool:
    names = set(map(plain_name, columns))
    return not names.isdisjoint((*PROMPT_NAMES, "input")) and not names.isdisjoint(RESPONSE_NAMES)


def is_class(label: Any) -> bool:
    """Whether it is a number that cannot mean good or bad."""
    return bool(re.fullmatch(r"([2-9]|[1-9]\d+)(\.0)?", str(label).strip()))


def show_layout(file: str, first: Sequence[Located], reading: ReadOptions) -> Layout | None:
    """Records are conversations if the user says so, or if they look like chat and no other column is the text."""
    records = [record for _, record in first]
    if not reading.may_be_chat or not any(records):
        return None
    column = None if reading.chat else _text_column(file, records, reading)
    if column in (*_WHOLE_TEXT_NAMES, *TOKEN_NAMES) and not reading.for_assistant:
        with suppress(UserError):
            if layout := find_layout(file, records, None):
                answers = " and $response_column to $answers" if layout.response else ""
                way = f"To train on it so, set $prompt_column to $asks{answers}"
                remedy = Remedy(f"{way}.", asks=repr(layout.prompt), answers=repr(layout.response))
                reading.say_once(Problem(f"{file} is read as plain text, but could be chat.", remedy), f"{layout[:2]}")
        return None
    if layout := find_layout(file, records, reading.chat):
        reading.say_once(f"{file} holds conversations: {layout}.", str(layout))
    elif reading.for_assistant and column not in TOKEN_NAMES:
        _require_documents(file, records)
    return layout


def _text_column(file: str, records: Sequence[Record], reading: ReadOptions) -> str | None:
    try:
        return plain_name(choose_column(file, records, reading))
    except UserError:
        return None


def _require_documents(file: str, records: Sequence[Record]) -> None:
    """An assistant learns a table as plain text only if no second column could be the answer."""
    keys = {plain_name(key): key for record in records for key in record}
    facts = (*ROW_NAMES, *(_CRAWL_NAMES if {"url", "text"} <= keys.keys() else ()))
    if len(keys.keys() - facts) > 1:
        raise ChatColumnsNeeded(f"{file} does not say which column is the answer.", list(keys.values()))


def find_layout(file: str, records: Sequence[Record], asked: ChatColumns | None) -> Layout | None:
    """The columns that were asked for, and for the rest those with usual names. None if nothing looks like chat."""
    layout = _find_columns(file, records, asked)
    if not layout:
        return None
    others = [{key: value for key, value in record.items() if key not in layout} for record in records]
    labels = (value for record in others for key, value in record.items() if plain_name(key) == "label")
    layout = layout._replace(has_classes=any(map(is_class, labels)))
    with suppress(UserError):  # broken choices are reported with their line when they are read
        answers = (record.get(layout.response or "") for record in records)
        first = first_position(zip(answers, (choices_of(record, file) for record in others), strict=True))
        layout = layout._replace(first_choice=first)
    return layout


def _find_columns(file: str, records: Sequence[Record], asked: ChatColumns | None) -> Layout | None:
    keys = {plain_name(key): key for record in records for key in record}
    lists = {plain_name(key) for record in records for key, value in record.items() if is_messages(value)}
    choices, given = list(keys.values()), asked or ChatColumns()
    for name in filter(None, given if len(records) < LOOK_AHEAD else given[:2]):  # system prompts may start later
        if plain_name(name) not in keys:
            raise ChatColumnsNeeded(f"{file} has no column called {name!r}.", choices)
    prompt, response, system = (name and keys.pop(plain_name(name), name) for name in given)

    def named(names: Iterable[str]) -> list[str]:
        return [key for name in names for key in keys.values() if usual_name(key) == name]

    def only(names: Iterable[str], role: str) -> str | None:
        if len(found := named(names)) > 1:
            raise ChatColumnsNeeded(f"{file} has both {found[0]!r} and {found[1]!r} that could be the {role}.", choices)
        return keys.pop(plain_name(found[0])) if found else None

    system = system or next((keys[name] for name in SYSTEM_NAMES if name in keys), None)
    prompts: tuple[str, ...] = PROMPT_NAMES
    responses: tuple[str, ...] = RESPONSE_NAMES
    if not ((prompt or named((*prompts, "input"))) and (response or named(responses))):
        prompts += RARER_PROMPT_NAMES
        responses += RARER_RESPONSE_NAMES + ("a",) * ("q" in keys and "b" not in keys)
    if not (prompt or response):
        found = [keys[name] for name in MESSAGES_NAMES if name in lists and name in keys][:1]
        if not found and not names_a_pair(keys):
            found = list({key: None for record in records for key, value in record.items() if has_answer(value)})
        has_prompt = named((*prompts, "input"))
        if len(found) != 1 and not has_prompt:  # preferences in which each side is a whole conversation
            found = [key for key in named(CHOSEN_NAMES) if plain_name(key) in lists]
        if len(found) == 1:
            return Layout(found[0], system=system)
        if not asked and not (has_prompt and named(responses)):
            return None
    prompt = prompt or only(prompts, "prompt") or keys.pop("input", None)
    if prompt and plain_name(prompt) in lists and not response and not names_a_pair([prompt, *keys]):
        return Layout(prompt, system=system)
    response = response or only(responses, "response")
    others = [key for name, key in keys.items() if name not in ROW_NAMES and key != system]
    if given.response and not prompt and len(others) == 1:
        prompt = others[0]
    if not (prompt and response):
        raise ChatColumnsNeeded(
            f"{file} does not say which column is the {'response' if prompt else 'prompt'}.", choices
        )
    contexts = [keys[name] for name in CONTEXT_NAMES if name in keys and plain_name(prompt) in PROMPT_NAMES]
    return Layout(prompt, response, system, contexts[0] if contexts else None)
