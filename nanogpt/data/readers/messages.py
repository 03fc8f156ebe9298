"""Reads one value of a record as text or as messages, in the forms that tools write them."""

import ast
import json
import re
import reprlib
from contextlib import suppress
from typing import Any

from nanogpt.data.readers.columns import is_blank, plain_name, usual_name
from nanogpt.data.readers.records import Message
from nanogpt.errors import UserError

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
}
THOUGHT_NAMES = ("reasoning_content", "reasoning", "thinking", "thought", "chain_of_thought")
_BAD_NAMES = ("bad", "is_bad", "incorrect", "is_incorrect")
_VERDICT_NAMES = ("rating", "feedback", "quality", "status", "verdict")  # in these, a 0 or a "no" may mean anything
MARK_NAMES = (
    *_BAD_NAMES,
    *_VERDICT_NAMES,
    *("label", "kto_tag", "weight", "train", "loss", "loss_mask", "rejected", "is_rejected"),
    *("correct", "is_correct", "good", "is_good", "approved", "accepted", "desirable"),
)
_BAD = re.compile(r"bad|wrong|incorrect|rejected|undesirable|thumbs.down|👎")
_NO = re.compile(rf"{_BAD.pattern}|false|falsch|faux|falso|no|-1(\.0)?|0(\.0+)?")
_YES = re.compile(r"true|wahr|vrai|verdadero|yes|x|1(\.0)?")
_TEXT_TYPES = (None, "text", "input_text", "output_text")
_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_NUMPY = re.compile(rf"({_STRING}|\}}|\]|\d)(\s+(?=['\"{{\[\d]))?|array\(|(,\s*dtype=[^)]*)?\)")


def marks_as_bad(name: str, value: Any) -> bool:
    """For a field with one of `MARK_NAMES`."""
    words = _YES if "rejected" in name or name in _BAD_NAMES else _BAD if name in _VERDICT_NAMES else _NO
    return bool(words.fullmatch(plain_name(str(value))))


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


def parsed(value: Any) -> Any:
    """The list or the object that a table's cell spells out, as JSON, Python or NumPy does. Or else the value."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value, strict=False)
    with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        # NumPy prints no commas, and Python would join ['a' 'b'] into one string.
        return ast.literal_eval(_NUMPY.sub(lambda found: (found[1] or "") + "," * bool(found[2]), value.strip()))
    return value


def spelled_messages(value: Any) -> list[Any] | None:
    """The messages that a value holds, if it is one or several. An answer in JSON may have a `role` of its own."""
    value = parsed(value) if isinstance(value, str) and re.search("[\"'](role|from)[\"']", value[:10_000]) else value
    items = value if isinstance(value, list) else [value]
    first = _fields(items[0]) if items else {}
    has_role = plain_name(str(first.get("role") or first.get("from"))) in ROLES
    return items if has_role and not first.keys().isdisjoint(("content", "value", "text", "parts")) else None


def turns_of(value: Any, role: str, where: str) -> list[Message]:
    """Its messages, or its text as one message of `role`."""
    if items := spelled_messages(value) or (value if isinstance(value, list) and is_messages(value) else None):
        return messages_in(items, where)
    return [_message({"role": role, "content": value}, where)]


def messages_in(value: Any, where: str) -> list[Message]:
    items = [] if is_blank(value) else parsed(value)
    if isinstance(items, str):
        raise UserError(f"{where}: the messages are not valid JSON. Mend or remove that record.")
    if not isinstance(items, list):
        raise UserError(f"{where}: {reprlib.repr(value)} is not a list of messages. Mend or remove that record.")
    return [_message(item, f"{where}, message {number}") for number, item in enumerate(items, 1)]


def _fields(item: Any) -> dict[str, Any]:
    return {usual_name(str(key)): value for key, value in item.items()} if isinstance(item, dict) else {}


def _message(item: Any, where: str) -> Message:
    fields = _fields(item)
    role = fields.get("role") or fields.get("from")
    contents = [fields[key] for key in ("content", "value", "text", "parts") if key in fields]
    if fields.get("tool_calls") or fields.get("function_call"):
        raise UserError(f"{where}: tool calls cannot be trained on. Write the call as text, or remove the record.")
    if any(fields.get(key) for key in ("image", "images", "audio", "video")):
        raise UserError(f"{where}: images and sound cannot be trained on. Remove the record.")
    if not isinstance(role, str) or not contents:
        raise UserError(f"{where}: a message needs a 'role' and a 'content'. Mend or remove that record.")
    if plain_name(role) not in ROLES:
        raise UserError(f"{where}: the role {reprlib.repr(role)} is unknown. Use system, user or assistant.")
    content = next((content for content in contents if content is not None), None)
    if ROLES[plain_name(role)] != "assistant":
        return {"role": ROLES[plain_name(role)], "content": text_of(content, where)}
    thoughts = [fields.get(name) for name in THOUGHT_NAMES]
    if isinstance(content, list):
        thoughts.append("".join(_part_text(part) or "" for part in content if _is_thought(part)))
        content = [part for part in content if not _is_thought(part)]
    answer: Message = {"role": "assistant", "content": text_of(content, where)}
    if thought := next((each for each in thoughts if isinstance(each, str) and each.strip()), None):
        answer["reasoning_content"] = thought
    if any(marks_as_bad(name, value) for name, value in fields.items() if name in MARK_NAMES):
        answer["weight"] = 0
    return answer


def _is_thought(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in THOUGHT_NAMES


def _part_text(part: dict[str, Any]) -> str | None:
    texts = (part.get(key) for key in ("text", "value", "content", *THOUGHT_NAMES))
    return next((text for text in texts if isinstance(text, str)), None)


def text_of(value: Any, where: str) -> str:
    """Text, a number, a date, or a list of parts that are all text."""
    if not isinstance(value, list | dict | bytes):
        return "" if value is None or value != value else str(value)
    if isinstance(value, list) and len(value) == 1 and not isinstance(value[0], list | dict):
        return text_of(value[0], where)
    parts = value if isinstance(value, list) else [value]
    is_parts = isinstance(value, list) or (isinstance(value, dict) and "type" in value)
    texts = [_part_text(part) if isinstance(part, dict) and part.get("type") in _TEXT_TYPES else None for part in parts]
    if not is_parts or None in texts:
        raise UserError(f"{where}: {reprlib.repr(value)} is not text. Write it as one text, or remove that record.")
    return "".join(filter(None, texts))
