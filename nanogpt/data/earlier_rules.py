"""Reads and renders a stored run's data by the rules that it began under, so that it goes on with the same tokens.

Versions 0.1 and 0.2 had rules 2. Never change what those give.
"""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from nanogpt.data.chat.template import ANSWER_END, ANSWER_START, OTHER_START, ChatTemplate, is_target
from nanogpt.data.chat.turns import ALIAS, SPECIAL
from nanogpt.data.readers.columns import check_text, plain_name
from nanogpt.data.readers.messages import ROLES, is_messages
from nanogpt.data.readers.records import Layout, Message, ReadOptions, Record, Rules
from nanogpt.data.source import Source
from nanogpt.data.tokenizer import Tokenizer
from nanogpt.errors import UserError


def stored_reading(source: Source) -> ReadOptions:
    rules, encoding = Rules(), source.encoding
    if source.rules < 3:
        rules = Rules._make([False] * len(rules))._replace(read_messages=_read_messages)
        encoding = encoding or "cp1252"  # it was read once, so that is what a file that is not Unicode is in
    masked = source.masked or bool(source.text_digest)  # version 0.1 had neither
    named = {key: getattr(source, key) for key in ("column", "chat", "sheet")}
    named |= {"takes_pairs": source.objective == "dpo", "passages": set() if source.objective == "documents" else None}
    return ReadOptions(**named, encoding=encoding, masked=masked, rules=rules, may_ask=False)


def stored_template(tokenizer: Tokenizer, rules: int) -> ChatTemplate:
    return _Template2(tokenizer) if rules < 3 else ChatTemplate(tokenizer)


class _Template2(ChatTemplate):
    """A thought is part of its answer's text. An answer is trained on through the next special token."""

    keeps_unlabelled = True

    def _marked(self, message: Message) -> Message:
        marks = (ANSWER_START, ANSWER_END) if is_target(message) else (OTHER_START,)
        return message | {"content": self._marked_text(message["content"], *marks)}

    def _with_whole_answer(self, marked: str, prompt: str, answer: Message) -> str:
        return marked

    def _answer_spans(self, marked: str) -> Iterator[tuple[int, int]]:
        end_of_turn = f"[^{OTHER_START}{ANSWER_START}{ALIAS}]*(?:{SPECIAL.pattern}\\s*)?"
        answer = f"{ANSWER_START}[^{ANSWER_START}{ANSWER_END}]*{ANSWER_END}"
        return (match.span() for match in re.finditer(answer + end_of_turn, marked))

    def _label_bytes(self, answers: Sequence[Message], trained: str) -> int:
        return sum(len(answer["content"].encode()) for answer in answers)


def _read_messages(record: Record, layout: Layout, where: str) -> list[Message]:
    fields = {plain_name(key): value for key, value in record.items()}
    prompt, response, system, context = (fields.get(plain_name(name)) if name else None for name in layout[:4])
    try:
        turns = _turns(prompt, "user") + _turns(response, "assistant") if layout.response else _messages(prompt)
        if turns and (more := _text(context)).strip():
            for asked in [turn for turn in turns if turn["role"] == "user"][-1:]:
                asked["content"] = f"{asked['content']}\n\n{more}".lstrip("\n")
        if turns and turns[0]["role"] != "system":
            turns.insert(0, {"role": "system", "content": _text(system)})
    except (ValueError, TypeError, LookupError, AttributeError, SyntaxError, MemoryError, RecursionError):
        raise UserError(f"{where}: this record is not a conversation.") from None
    turns = [turn for turn in turns if turn["role"] != "system" or turn["content"].strip()]
    end = next((index for index, turn in enumerate(turns) if not turn["content"].strip()), len(turns))
    while end and turns[end - 1]["role"] != "assistant":
        end -= 1
    check_text("".join(turn["content"] for turn in turns[:end]), where)
    return turns[:end] if any(turn["role"] != "assistant" for turn in turns[:end]) else []


def _turns(value: Any, role: str) -> list[Message]:
    is_list = isinstance(value, list) and is_messages(value)
    return _messages(value) if is_list else [{"role": role, "content": _text(value)}]


def _messages(value: Any) -> list[Message]:
    items = _parsed(value.strip() or "[]") if isinstance(value, str) else value
    if not isinstance(items, list | None):
        raise TypeError
    return [_message({plain_name(key): each for key, each in item.items()}) for item in items or []]


def _parsed(cell: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(cell, strict=False)
    return ast.literal_eval(cell)


def _message(fields: Record) -> Message:
    contents = [fields[key] for key in ("content", "value", "text") if key in fields]
    if not contents or fields.get("tool_calls") or fields.get("function_call"):
        raise ValueError
    content = next((content for content in contents if content is not None), None)
    return {"role": ROLES[plain_name(fields.get("role") or fields["from"])], "content": _text(content)}


def _text(value: Any) -> str:
    if isinstance(value, list):
        return "".join(part["text"] for part in value)
    if not isinstance(value, str | int | float | None):
        raise TypeError
    return "" if value is None or value != value else str(value)
