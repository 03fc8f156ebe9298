"""Reads a better and a worse answer to one prompt. The pair is the better conversation, and its last message holds the
worse answer under `rejected`."""

import os
import re
from collections.abc import Iterable, Iterator

from nanogpt.config.settings import Overrides
from nanogpt.data.readers.chat_rows import Row
from nanogpt.data.readers.columns import usual_name
from nanogpt.data.readers.conversations import CHOSEN_NAMES, kind_of
from nanogpt.data.readers.messages import spelled_messages
from nanogpt.data.readers.records import Layout, Located, Message, Record, Rules

_REJECTED_NAMES = tuple(name.replace("chosen", "rejected") for name in CHOSEN_NAMES)
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")  # as in Anthropic's HH-RLHF
_PROMPT_ENDS = (r"(?s).*(\n|[.!?:]\s)", r"(?s).*\s")  # the last sentence that two texts share, or else the last word


def pair_columns(columns: Iterable[str]) -> tuple[str, str] | None:
    """Those of the chosen and the rejected answer."""
    names = {usual_name(key): key for key in columns}
    pairs = zip(CHOSEN_NAMES, _REJECTED_NAMES, strict=True)
    return next(((names[better], names[worse]) for better, worse in pairs if {better, worse} <= names.keys()), None)


def takes_pairs(asked: Overrides) -> bool:
    """Unless the user has said that the chosen answers alone are to be learnt."""
    is_sft = asked.get("objective") == "sft" or usual_name(asked.get("response_column") or "") in CHOSEN_NAMES
    return asked.get("objective") == "dpo" or not is_sft


def holds_pairs(records: Iterable[Record]) -> bool:
    """Columns of true and false mark a row, and hold no answer."""
    sides = (record[key] for record in records for key in pair_columns(record) or ())
    return any(isinstance(side, str | list | dict) and side for side in sides)


def with_prompts_apart(records: Iterable[Located]) -> Iterator[Located]:
    """Where two texts are all there is, each holds the prompt. They become conversations."""
    for place, record in records:
        keys = pair_columns(record) or ()
        texts = [text for key in keys if isinstance(text := record[key], str) and not spelled_messages(text)]
        has_prompt = any(kind_of(key) in ("prompt", "input") or spelled_messages(x) for key, x in record.items())
        if len(texts) == 2 and not has_prompt:
            shared = os.path.commonprefix(texts)  # noqa: RUF071
            end = next((found.end() for each in _PROMPT_ENDS if (found := re.match(each, shared))), 0)
            record = record | {key: _turns(text, end) for key, text in zip(keys, texts, strict=True)}
        yield place, record


def _turns(text: str, prompt_end: int) -> list[Message]:
    before, *spoken = _SPEAKER.split(text)
    if before:
        spoken = ["user", text[:prompt_end], "assistant", text[prompt_end:]]
    return [{"role": role, "content": said.strip()} for role, said in zip(spoken[::2], spoken[1::2], strict=True)]


class PairRow(Row):
    """Each side is read as a row of its own would be."""

    def __init__(self, record: Record, layout: Layout, where: str) -> None:
        self._worse = None
        if keys := pair_columns(record):
            record = dict(record)
            rejected = record.pop(keys[1])
            self._worse = Row(record | {keys[0]: rejected}, layout, where)
        super().__init__(record, layout, where)

    def messages(self, rules: Rules) -> list[Message]:
        better, worse = super().messages(rules), self._worse.messages(rules) if self._worse else []
        if not better:
            return []
        if not worse:
            self.fault = "with no rejected answer"
        elif better[:-1] != worse[:-1]:
            self.fault = "whose two conversations differ before the last answer"
        elif _said(better[-1]) == _said(worse[-1]):
            self.fault = "whose two answers are equal"
        else:
            return [*better[:-1], better[-1] | {"rejected": worse[-1]}]
        return []


def _said(answer: Message) -> tuple[str, str]:
    return answer["content"].strip(), answer.get("reasoning_content", "").strip()
