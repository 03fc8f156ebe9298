"""The choices of a question: how they are shown in its prompt, and which one a number stands for."""

import re
from collections.abc import Iterable
from typing import Any

from nanogpt.data.readers.columns import is_blank, usual_name
from nanogpt.data.readers.messages import parsed, text_of
from nanogpt.data.readers.records import Message, Record
from nanogpt.errors import UserError

CHOICES_NAME = re.compile(r"(answer_)?(choices|options)|candidates|endings")
CHOICE_NAME = re.compile(r"(?:(?:option|choice)_?(?=.$)|(?:op|answer_)?(?=[a-e]$))([a-j\d])")  # a column for each

Choices = dict[str, str]  # by their letters or numbers


def _choice_columns(record: Record) -> list[str]:
    """Those that hold its choices as a list, or one each."""
    lists = [key for key in record if CHOICES_NAME.fullmatch(usual_name(key))]
    single = [key for key in record if CHOICE_NAME.fullmatch(usual_name(key))]
    return lists[:1] or (single if len(single) > 1 else [])


def choices_of(record: Record, where: str) -> Choices:
    """Choices that were typed as one text have no label."""
    columns = _choice_columns(record)
    by_letter = {usual_name(key)[-1].upper(): record[key] for key in columns}
    value = parsed(record[columns[0]]) if len(columns) == 1 else by_letter
    if isinstance(value, dict) and isinstance(texts := value.get("text"), list):  # as in ARC
        value = dict(zip(labels, texts, strict=False)) if (labels := value.get("label")) else texts
    elif isinstance(value, list) and all(isinstance(item, dict) and "text" in item for item in value):
        value = {item.get("label") or _letter(index): item["text"] for index, item in enumerate(value)}
    if isinstance(value, list):
        value = {_letter(index): item for index, item in enumerate(value)}
    labelled = value if isinstance(value, dict) else {"": value}
    return {str(label): text_of(item, where) for label, item in labelled.items() if not is_blank(item)}


def _letter(index: int) -> str:
    return (_letter(index // 26 - 1) if index >= 26 else "") + chr(ord("A") + index % 26)


def add_choices(turns: list[Message], record: Record, first: int | None, where: str) -> None:
    """Takes them out of `record`, and lists them in the last prompt unless it does so already."""
    choices = choices_of({key: record.pop(key) for key in _choice_columns(record)}, where)
    prompt = next(turn for turn in reversed(turns) if turn["role"] == "user")
    if not choices or not prompt["content"].strip() or turns[-1]["role"] != "assistant":
        return
    escaped = [(re.escape(label), text) for label, text in choices.items()]
    if not all(re.search(rf"\b{label}[.):]+ *{re.escape(text)}", prompt["content"]) for label, text in escaped):
        has_labels = all(not label or re.match(rf"\(?{label}[.):]", text, re.I) for label, text in escaped)
        lines = (text if has_labels else f"{label}. {text}" for label, text in choices.items())
        prompt["content"] += "\n\n" + "\n".join(lines)
    turns[-1]["content"] = _labelled_answer(turns[-1]["content"], choices, first, where)


def _number(answer: Any) -> int | None:
    found = re.fullmatch(r"(\d{1,3})(\.0)?", str(answer).strip())
    return int(found[1]) if found else None


def _is_position(answer: Any, choices: Choices) -> bool:
    number = _number(answer)
    if number is None or number > len(choices) or len(choices) < 2:
        return False
    return {str(answer), str(number)}.isdisjoint([*choices, *choices.values()])


def first_position(questions: Iterable[tuple[Any, Choices]]) -> int | None:
    """0 or 1, if the answers are positions among their choices, and show where counting starts."""
    numbered = [(answer, choices) for answer, choices in questions if len(choices) > 1 and _number(answer) is not None]
    if not any(_is_position(*each) for each in numbered):
        return None
    from_0 = any(_number(answer) == 0 for answer, _ in numbered)
    from_1 = any(_number(answer) == len(choices) for answer, choices in numbered)
    return None if from_0 == from_1 else int(from_1)


def _labelled_answer(answer: str, choices: Choices, first: int | None, where: str) -> str:
    """A position becomes the label that the prompt shows."""
    if first is not None and (number := _number(answer)) is not None and 0 <= number - first < len(choices):
        return list(choices)[number - first] or answer
    if _is_position(answer, choices):
        raise UserError(
            f"{where}: it is not clear which choice the answer {answer} is, as they may count from 0 or from 1. "
            "Give each answer as its choice's letter or text."
        )
    return answer
