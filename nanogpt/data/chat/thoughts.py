"""The thought before an answer: in a message of the data, and at the start of a reply."""

import re
from collections.abc import Iterable, Iterator

from nanogpt.data.readers.records import Message

OPEN, CLOSE = "<think>", "</think>"
_INLINE = re.compile(rf"\s*{OPEN}(.*?){CLOSE}\s*", re.DOTALL)
_EMPTY = re.compile(rf"\A\s*(?:{OPEN}\s*\Z|(?:{OPEN}\s*)?{CLOSE}\s*)")


def split_thought(content: str) -> tuple[str, str]:
    """The text between leading think tags, and the answer after them."""
    match = _INLINE.match(content)
    return (match[1], content[match.end() :]) if match else ("", content)


def thought_of(message: Message) -> str:
    if message["role"] != "assistant":
        return ""
    parts = (message.get("reasoning_content") or "", split_thought(message["content"])[0])
    return "\n\n".join(filter(None, map(str.strip, parts)))


def inline(thought: str, answer: str) -> str:
    return f"{OPEN}\n{thought}\n{CLOSE}\n\n{answer}"


def opens_thought(prompt: str) -> bool:
    return prompt.rstrip().endswith(OPEN)


def without_empty_thought(pieces: Iterable[str], *, is_open: bool) -> Iterator[str]:
    """A reply as it streams. If its prompt `is_open` with a think tag, a thought is given that tag back."""
    held, remaining = f"{OPEN}\n" * is_open, iter(pieces)
    for piece in remaining:
        held += piece
        if not any(tags.startswith("".join(held.split())) for tags in (OPEN + CLOSE, CLOSE)):
            break
    if start := _EMPTY.sub("", held):
        yield start
    yield from remaining
