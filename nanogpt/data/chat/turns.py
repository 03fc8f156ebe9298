"""What a chat template puts round an answer, read off short conversations that it renders."""

import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from nanogpt.data.chat.sandbox import TemplateRefusal
from nanogpt.data.readers.records import Message

ALIAS = "\ufdd4"  # round the id of a special token that the template wrote
SPECIAL = re.compile(f"{ALIAS}\\d+{ALIAS}")
_TEXT = "\ufdd0"  # stands for the text of a message
_UNIT = re.compile(f"{SPECIAL.pattern}|<[^<>\\s]+>|.", re.DOTALL)
_FIRST_SPECIAL = re.compile(f"[^{ALIAS}]*{SPECIAL.pattern}\\s*")
_SPECIAL_RUN = re.compile(f"[^{ALIAS}]*(?:{SPECIAL.pattern}\\s*)*")
_THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning")


@dataclass(frozen=True)
class Turns:
    takes_parts: bool  # it reads a message's content only as a list of typed parts
    thought_key: str | None  # the key of a message under which it reads a thought
    # Each of these four starts at the end of a question.
    opening: str  # through the generation prompt
    lead: str  # up to a last answer that has no thought
    thought_lead: str  # up to its thought
    header: str  # what the generation prompt and all answers have in common
    after_thought: str  # up to its answer
    endings: tuple[str, str]  # what ends the turn of an earlier answer, and of the last
    missing_end: str  # the template writes no end after the last answer, so this is added

    @classmethod
    def of(cls, render: Callable[[list[Message], bool], str], eos: str) -> Self:
        """`render` takes messages and whether to add the generation prompt, and gives special tokens as aliases."""

        def gaps(count: int, takes_parts: bool, key: str = "", *, prompts: bool = False) -> list[str]:
            """The text after each message, and after a thought under `key`. Empty if one is refused or dropped."""
            content, last = as_parts(_TEXT) if takes_parts else _TEXT, {key: _TEXT} if key else {}
            messages = [{"role": ("user", "assistant")[n % 2], "content": content} for n in range(count)]
            try:
                found = render([*messages[:-1], messages[-1] | last], prompts).split(_TEXT)[1:]
            except TemplateRefusal:
                return []
            return found if len(found) == count + len(last) else []

        takes_parts = not gaps(2, False) and bool(gaps(2, True))
        [opening] = gaps(1, takes_parts, prompts=True) or [""]
        lead, closing = gaps(2, takes_parts) or ["", ""]
        earlier_lead, between, *_ = gaps(4, takes_parts) or [lead, closing]
        thinking = ((key, found) for key in _THOUGHT_KEYS if (found := gaps(2, takes_parts, key)))
        key, (thought_lead, after_thought, _) = next(thinking, (None, [opening, "", ""]))
        header = common_start(opening, lead, earlier_lead, thought_lead)

        # Some templates go on to the next turn's header even when they are not asked to.
        last = closing if _SPECIAL_RUN.fullmatch(closing) else _through_special(closing)
        earlier = common_start(last, between)
        if not earlier.strip() or (ALIAS in last and ALIAS not in earlier):
            earlier = _through_special(between) or earlier
        missing = "" if last.strip() else earlier.removeprefix(last).rstrip() if ALIAS in earlier else eos
        return cls(
            takes_parts, key, opening, lead, thought_lead, header, after_thought, (earlier, last + missing), missing
        )

    def answer_start(self, before: str) -> int:
        """Where the model takes over, in the text between the start of a question and the first word of its answer."""
        header = self.header.lstrip()  # the template may trim the question
        if not header or (at := before.rfind(header)) < 0:
            return len(before)
        return at + len(common_start(self.opening.lstrip(), before[at:]))

    def ending_length(self, after: str, *, is_last: bool) -> int:
        """How much of the text after an answer ends its turn."""
        ending = self.endings[is_last].lstrip()
        if after.lstrip().startswith(ending):
            return len(after) - len(after.lstrip()) + len(ending)
        return len(_through_special(after))


def as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def common_start(*texts: str) -> str:
    """It never ends inside a special token or a tag."""
    columns = zip(*map(_UNIT.findall, texts), strict=False)
    return "".join(units[0] for units in itertools.takewhile(lambda units: len(set(units)) == 1, columns))


def _through_special(text: str) -> str:
    return match[0] if (match := _FIRST_SPECIAL.match(text)) else ""
