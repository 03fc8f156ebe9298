"""Reads records as conversations: a list of messages, or a prompt and its response."""

import ast
import json
import re
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from nanogpt.data.readers.columns import UNNAMED, ColumnNeeded, check_text, plain_name
from nanogpt.data.readers.records import (
    LONG_CONVERSATION,
    ChatColumns,
    Conversation,
    Located,
    Message,
    Piece,
    ReadOptions,
    Record,
)
from nanogpt.errors import UserError

MESSAGES_NAMES = ("messages", "conversations", "conversation", UNNAMED)
PROMPT_NAMES = ("instruction", "prompt", "question", "questions", "query", "user")
RESPONSE_NAMES = ("completion", "response", "output", "answer", "answers", "assistant")
CONTEXT_NAMES = ("input", "context")  # Alpaca's and Dolly's; it follows the prompt, after a blank line
SYSTEM_NAMES = ("system", "system_prompt")
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
}


class ChatColumnsNeeded(ColumnNeeded):
    way_out = "Set prompt_column and response_column, from: {}."


class Layout(NamedTuple):
    """The columns that a file's conversations are read from."""

    prompt: str  # or all the messages, if there is no response
    response: str | None = None
    system: str | None = None
    context: str | None = None

    def __str__(self) -> str:
        if not self.response:
            parts = ["each list of messages" if self.prompt == UNNAMED else f"the messages under {self.prompt!r}"]
        else:
            context = f" with {self.context!r}" if self.context else ""
            parts = [f"the prompt under {self.prompt!r}{context}", f"the response under {self.response!r}"]
        return ", ".join(parts + [f"the system prompt under {self.system!r}"] * bool(self.system))


def is_messages(value: Any) -> bool:
    if isinstance(value, str):  # as in a spreadsheet's cell
        return value.lstrip().startswith("[") and bool(re.search("[\"'](role|from)[\"']", value))
    return isinstance(value, list) and any(
        isinstance(item, dict) and not {"role", "from"}.isdisjoint(map(plain_name, item)) for item in value[:1]
    )


def has_answer(value: Any) -> bool:
    """Whether it is messages beyond doubt. Lists of staff or of letters have a `role` or a `from` too."""
    items = value if isinstance(value, list) and is_messages(value) else []
    roles = (item.get("role") or item.get("from") for item in items if isinstance(item, dict))
    return any(ROLES.get(plain_name(str(role))) == "assistant" for role in roles)


def names_a_pair(columns: Iterable[str]) -> bool:
    names = set(map(plain_name, columns))
    return not names.isdisjoint((*PROMPT_NAMES, "input")) and not names.isdisjoint(RESPONSE_NAMES)


def find_layout(file: str, records: Sequence[Record], asked: ChatColumns | None) -> Layout | None:
    """The columns that were asked for, and for the rest those with usual names. None if nothing looks like chat."""
    keys = {plain_name(key): key for record in records for key in record}
    lists = {plain_name(key) for record in records for key, value in record.items() if is_messages(value)}
    choices, given = list(keys.values()), asked or ChatColumns()
    for name in filter(None, given):
        if plain_name(name) not in keys:
            raise ChatColumnsNeeded(f"{file} has no column called {name!r}.", choices)
    prompt, response, system = (name and keys.pop(plain_name(name), name) for name in given)

    def usual(names: Iterable[str], role: str) -> str | None:
        found = [keys.pop(name) for name in names if name in keys]
        if len(found) > 1:
            raise ChatColumnsNeeded(f"{file} has both {found[0]!r} and {found[1]!r} that could be the {role}.", choices)
        return found[0] if found else None

    system = system or next((keys[name] for name in SYSTEM_NAMES if name in keys), None)
    if not (prompt or response):
        found = [keys[name] for name in MESSAGES_NAMES if name in lists and name in keys][:1]
        if not found and not names_a_pair(keys):
            found = list({key: None for record in records for key, value in record.items() if has_answer(value)})
        if len(found) == 1:
            return Layout(found[0], system=system)
        if not asked and not names_a_pair(keys):
            return None
    prompt = prompt or usual(PROMPT_NAMES, "prompt") or keys.pop("input", None)
    if prompt and plain_name(prompt) in lists and not response and not names_a_pair([prompt, *keys]):
        return Layout(prompt, system=system)
    response = response or usual(RESPONSE_NAMES, "response")
    if not (prompt and response):
        raise ChatColumnsNeeded(
            f"{file} does not say which column is the {'response' if prompt else 'prompt'}.", choices
        )
    contexts = [keys[name] for name in CONTEXT_NAMES if name in keys and plain_name(prompt) in PROMPT_NAMES]
    return Layout(prompt, response, system, contexts[0] if contexts else None)


def conversations_of(records: Iterable[Located], layout: Layout, file: str, reading: ReadOptions) -> Iterator[Piece]:
    """One piece for each conversation."""
    passed_over, first, long = 0, None, []
    for place, record in records:
        if messages := messages_of(record, layout, f"{file}, {place}"):
            conversation = Conversation.of(messages)
            long += [place] * (len(conversation) > LONG_CONVERSATION)
            yield Piece(conversation, True)
        else:
            passed_over, first = passed_over + 1, first or place
    if passed_over:
        rows = "1 row" if passed_over == 1 else f"{passed_over:,} rows"
        reading.notify(f"{file}: passed over {rows} with no prompt or no response, first at {first}.")
    if long:
        reading.notify(
            f"{file}: {len(long):,} {'conversation is' if len(long) == 1 else 'conversations are'} over "
            f"{LONG_CONVERSATION:,} characters long, at {', '.join(long[:5])}{' and more' * (len(long) > 5)}. "
            "What does not fit the context is left out. Split or shorten it to train on all of it."
        )


def messages_of(record: Record, layout: Layout, where: str) -> list[Message]:
    """Up to the last answer. Empty if there is no answer that follows a prompt."""
    fields = {plain_name(key): value for key, value in record.items()}
    for name in filter(None, (layout.prompt, layout.response)):
        if record and plain_name(name) not in fields:
            raise UserError(f"{where}: this record has no {name!r}. Add it, or remove the record.")
    prompt, response, system, context = (fields.get(plain_name(name)) if name else None for name in layout)
    if layout.response:
        messages = _turns(prompt, "user", where) + _turns(response, "assistant", where)
    else:
        messages = _messages(prompt, where)
    if messages and (more := _text(context, where)).strip():
        asked = next((message for message in reversed(messages) if message["role"] == "user"), None)
        if asked:
            asked["content"] = f"{asked['content']}\n\n{more}".lstrip("\n")
    if messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _text(system, where)})
    messages = [message for message in messages if message["role"] != "system" or message["content"].strip()]
    # Training on a blank answer would teach silence, so a conversation ends before its first blank message.
    end = next((index for index, message in enumerate(messages) if not message["content"].strip()), len(messages))
    while end and messages[end - 1]["role"] != "assistant":
        end -= 1
    check_text("".join(message["content"] for message in messages[:end]), where)
    return messages[:end] if any(message["role"] != "assistant" for message in messages[:end]) else []


def _turns(value: Any, role: str, where: str) -> list[Message]:
    if isinstance(value, list) and is_messages(value):
        return _messages(value, where)
    return [{"role": role, "content": _text(value, where)}]


def _messages(value: Any, where: str) -> list[Message]:
    if isinstance(value, str):
        value = _parsed(value.strip() or "[]", where)
    if not isinstance(value, list | None):
        raise UserError(f"{where}: {reprlib.repr(value)} is not a list of messages. Mend or remove that record.")
    return [_message(item, f"{where}, message {number}") for number, item in enumerate(value or [], 1)]


def _parsed(cell: str, where: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(cell, strict=False)
    try:
        return ast.literal_eval(cell)  # pandas writes a list as Python prints it
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        raise UserError(f"{where}: the messages are not valid JSON. Mend or remove that record.") from None


def _message(item: Any, where: str) -> Message:
    fields = {plain_name(key): value for key, value in item.items()} if isinstance(item, dict) else {}
    role = fields.get("role") or fields.get("from")
    contents = [fields[key] for key in ("content", "value", "text") if key in fields]
    if fields.get("tool_calls") or fields.get("function_call"):
        raise UserError(f"{where}: tool calls cannot be trained on. Write the call as text, or remove the record.")
    if not isinstance(role, str) or not contents:
        raise UserError(f"{where}: a message needs a 'role' and a 'content'. Mend or remove that record.")
    if plain_name(role) not in ROLES:
        raise UserError(f"{where}: the role {reprlib.repr(role)} is unknown. Use system, user or assistant.")
    content = next((content for content in contents if content is not None), None)
    return {"role": ROLES[plain_name(role)], "content": _text(content, where)}


def _text(value: Any, where: str) -> str:
    if value is None or value != value:  # NaN is how pandas writes a missing value
        return ""
    if isinstance(value, str | int | float):
        return str(value)
    if isinstance(value, list) and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in value):
        return "".join(part["text"] for part in value)  # the content parts of OpenAI's format
    raise UserError(f"{where}: {reprlib.repr(value)} is not text. Mend or remove that record.")
