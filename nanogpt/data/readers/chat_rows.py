"""Reads each record as a conversation, with all that its answer depends on, and says what is left out."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from nanogpt.data.readers.columns import ROW_NAMES, check_text, is_blank, listed, plain_name, usual_name
from nanogpt.data.readers.conversations import ChatColumnsNeeded, is_class, kind_of
from nanogpt.data.readers.messages import marks_as_bad, messages_in, parsed, spelled_messages, text_of, turns_of
from nanogpt.data.readers.multiple_choice import add_choices
from nanogpt.data.readers.records import (
    LONG_CONVERSATION,
    Conversation,
    Layout,
    Located,
    Message,
    Piece,
    ReadOptions,
    Record,
    Rules,
)
from nanogpt.errors import Remedy, UserError

_BAD, _EMPTY = "whose answer is marked as bad", "with no prompt or no response"


def conversations_of(
    records: Iterable[Located], layout: Layout, file: str, reading: ReadOptions, kind: "type[Row] | None" = None
) -> Iterator[Piece]:
    """One piece for each conversation."""
    passed_over: dict[str, list[str]] = defaultdict(list)  # places, by the reason
    is_read: dict[str, bool] = {}  # for each column, in any record
    long = []
    for place, record in records:
        row = (kind or Row)(record, layout, f"{file}, {place}")
        messages = row.messages(reading.rules)
        is_read |= {key: key not in row.left or is_read.get(key, False) for key in record}
        if messages:
            conversation = Conversation.of(messages)
            long += [place] * (len(conversation) > LONG_CONVERSATION)
            yield Piece(conversation, True)
        else:
            passed_over[row.fault].append(place)
    if layout.system and usual_name(layout.system) not in map(usual_name, is_read):
        raise ChatColumnsNeeded(f"{file} has no column called {layout.system!r}.", list(is_read))
    own = {usual_name(name) for name in layout[:3] if name}
    if more := [key for key, read in is_read.items() if read and usual_name(key) not in own]:
        reading.say_once(f"{file}: also read {listed(more)}.", f"read {more}")
    if left := [key for key, read in is_read.items() if not read and key.strip()]:
        may_matter = any(not kind_of(key) and plain_name(key) not in ROW_NAMES for key in left)
        way = " If the answers depend on a column, name it `context`." * may_matter
        reading.say_once(f"{file}: left out {listed(left)}.{way}", f"left {left}")
    for why, (first, *later) in passed_over.items():
        then = f" Also at {', '.join(later[:4])}{' and more' * (len(later) > 4)}." * bool(later)
        rows = f"{len(later) + 1:,} row{'s' * bool(later)}"
        reading.say_once(f"{file}: passed over {rows} {why}, first at {first}.{then}")
    if long:
        reading.say_once(
            f"{file}: {len(long):,} {'conversation is' if len(long) == 1 else 'conversations are'} over "
            f"{LONG_CONVERSATION:,} characters long, at {', '.join(long[:5])}{' and more' * (len(long) > 5)}. "
            "What does not fit the context is left out. Split or shorten it to train on all of it."
        )


class Row:
    """One record. Each column that is read is taken out of `left`."""

    def __init__(self, record: Record, layout: Layout, where: str) -> None:
        self.left, self.fault = dict(record), _EMPTY  # why it gives no messages, if it does not
        self._layout, self._where = layout, where

    def messages(self, rules: Rules) -> list[Message]:
        """Up to the last answer that is a target. Empty if there is none that follows a prompt."""
        layout, columns = self._layout, set(self.left)
        if rules.read_messages:
            return rules.read_messages(self.left, layout, self._where)
        if not self.left:
            return []
        if "rejected" in usual_name(answers := layout.response or layout.prompt):
            raise UserError(
                f"{self._where}: {answers!r} holds bad answers.", Remedy("Set $response_column to the good ones.")
            )
        prompt, response = self._named(layout.prompt), self._named(layout.response)
        system = self._named(layout.system, required=False)
        self._refuse_media()
        turns = self._pair(prompt, response) if layout.response else self._listed(prompt)
        if any(turn["role"] == "user" for turn in turns):
            self._add_context(turns, is_list=not layout.response or len(turns) > 2 or bool(spelled_messages(prompt)))
            add_choices(turns, self.left, layout.first_choice, self._where)
        self._add_system(turns, system)
        if turns and turns[-1]["role"] == "assistant" and "reasoning_content" not in turns[-1]:
            thoughts = self._take("thought", lambda value: isinstance(value, str))
            turns[-1] |= {"reasoning_content": "\n\n".join(thoughts)} if thoughts else {}
        is_chosen = any(kind_of(key) == "chosen" for key in columns - self.left.keys())
        is_marked = bool(turns) and self._is_marked(turns[-1]["content"], is_chosen=is_chosen)
        self.fault = _BAD if is_marked or any("weight" in turn for turn in turns) else _EMPTY
        return [] if is_marked else _to_last_target(turns, self._where)

    def _named(self, name: str | None, *, required: bool = True) -> Any:
        if not name:
            return None
        keys = [key for key in self.left if usual_name(key) == usual_name(name)]
        if required and not keys:
            raise UserError(f"{self._where}: this record has no {name!r}. Add it, or remove the record.")
        values = [value for key in keys if not is_blank(value := self.left.pop(key))]
        if any(value != values[0] for value in values[1:]):
            raise UserError(f"{self._where}: both {keys[0]!r} and {keys[1]!r} are filled in. Remove one of them.")
        return values[0] if values else None

    def _take(self, kind: str, fits: Callable[[Any], bool] = lambda _: True) -> list[Any]:
        keys = [key for key, value in self.left.items() if kind_of(key) == kind and (is_blank(value) or fits(value))]
        return [value for key in keys if not is_blank(value := self.left.pop(key))]

    def _refuse_media(self) -> None:
        for key, value in self.left.items():
            if kind_of(key) == "media" and not is_blank(parsed(value)) and value is not False:
                raise UserError(
                    f"{self._where}: {key!r} holds images or sound, and only text can be trained on. "
                    "Remove such records, or the column if no answer depends on it."
                )

    def _pair(self, prompt: Any, response: Any) -> list[Message]:
        answers = turns_of(_one_answer(response, self._layout.response or ""), "assistant", self._where)
        return _joined(turns_of(prompt, "user", self._where), answers)

    def _listed(self, value: Any) -> list[Message]:
        """A list of messages, whose last answer or first question may stand in a column of its own."""
        turns = messages_in(value, self._where)
        if turns and (chosen := self._take("chosen", lambda value: not isinstance(value, bool | int))):
            asked = turns[:-1] if turns[-1]["role"] == "assistant" else turns
            return _joined(asked, turns_of(chosen[0], "assistant", self._where))
        if turns and turns[-1]["role"] == "user" and (responses := self._take("response")):
            if any(other != responses[0] for other in responses):
                raise UserError(
                    f"{self._where}: several columns could hold the last answer.", Remedy("Set $response_column.")
                )
            return _joined(turns, turns_of(responses[0], "assistant", self._where))
        if turns and all(turn["role"] == "assistant" for turn in turns):
            return [turn for prompt in self._take("prompt") for turn in turns_of(prompt, "user", self._where)] + turns
        return turns

    def _add_context(self, turns: list[Message], *, is_list: bool) -> None:
        """Earlier turns go before the prompt, and other text after it, unless the messages already hold them."""
        asked, own = [turn for turn in turns if turn["role"] == "user"], [turn["content"] for turn in turns]
        values = self._take("history") + self._take("context", lambda value: bool(spelled_messages(value)))
        earlier = [_earlier_turns(value, self._where) for value in values]
        texts = [value for value, found in zip(values, earlier, strict=True) if found is None]  # a patient's history
        texts += self._take("input") + self._take("context")
        if not is_list:  # beside a pair, `text` is either its passage or the pair written out
            texts += self._take("text", lambda text: own[0].strip() not in str(text) and text != own[-1])
        said = "\n".join(turn["content"] for turn in turns if turn["role"] != "assistant") if is_list else own[:1]
        texts = [text for text in dict.fromkeys(map(_passage, texts)) if text.strip() and text not in said]
        prompt = asked[-1 if self._layout.response else 0]  # in a whole conversation, every answer may need them
        prompt["content"] = "\n\n".join(filter(None, [prompt["content"], *texts]))
        for found in filter(None, earlier):
            if [turn["content"] for turn in found] != own[: len(found)]:
                start = int(turns[0]["role"] == "system")
                turns[start:start] = found

    def _add_system(self, turns: list[Message], named: Any) -> None:
        turns[:] = [turn for turn in turns if turn["role"] != "system" or turn["content"].strip()]
        if turns and turns[0]["role"] != "system":
            texts = [text_of(value, self._where) for value in (self._take("system") if named is None else [named])]
            turns[:0] = [{"role": "system", "content": "\n\n".join(dict.fromkeys(texts))}] * bool(texts)

    def _is_marked(self, answer: str, *, is_chosen: bool) -> bool:
        for key, value in list(self.left.items()):
            name = usual_name(key)
            if kind_of(key) not in ("mark", "chosen") or (name == "label" and self._layout.has_classes):
                continue
            if name == "label" and is_class(value):
                raise UserError(
                    f"{self._where}: {key!r} is {value}, and above it read as 1 for a good answer and 0 for "
                    "a bad one. If it holds classes, rename the column."
                )
            if "rejected" in name and is_chosen:  # then it is the other answer, even if that is "Yes"
                continue
            if marks_as_bad(name, value) or ("rejected" in name and value == answer):
                del self.left[key]
                return True
        return False


def _one_answer(value: Any, column: str) -> Any:
    """The first of several that are all right, as SQuAD and its like list them."""
    is_plural = usual_name(column) in ("answers", "targets")
    found = parsed(value) if is_plural or "answer_start" in str(value)[:10_000] else value
    if isinstance(found, dict) and isinstance(found.get("text"), list):
        return next(iter(found["text"]), None)
    if isinstance(found, dict) and "answer_start" in found:
        return found.get("text")
    if isinstance(found, list) and not spelled_messages(found):
        if all(isinstance(item, dict) and "text" in item and "type" not in item for item in found):
            return found[0]["text"] if found else None
        if is_plural and not isinstance(found[0], dict):
            return found[0]
    return value


def _joined(asked: list[Message], answered: list[Message]) -> list[Message]:
    """In preference data, the response is often the whole conversation, with the prompt again."""
    questions = [turn["content"] for turn in asked if turn["role"] == "user"]
    if not any(turn["role"] == "user" and turn["content"] in questions[-1:] for turn in answered):
        return asked + answered
    start = next(index for index, turn in enumerate(answered) if turn["role"] == "user")
    if answered[start]["content"] == questions[-1] and len(questions) > 1:  # only the last question is repeated
        return asked[:-1] + answered[start:]
    return [turn for turn in asked[:1] if turn["role"] == "system" and not start] + answered


def _earlier_turns(value: Any, where: str) -> list[Message] | None:
    """Messages, pairs of a question and its answer, or texts that take turns. None if it is one text."""
    items = parsed(value)
    if spelled := spelled_messages(items):
        return messages_in(spelled, where)
    if not isinstance(items, list):
        return None
    sides = (("prompt", "input"), ("response", "chosen"))
    pairs = [
        [text for kinds in sides for key, text in item.items() if kind_of(key) in kinds]
        if isinstance(item, dict)
        else item
        for item in items
        if not (isinstance(item, list | tuple) and all(map(is_blank, item)))
    ]
    texts = [text for pair in pairs for text in (pair if isinstance(pair, list | tuple) else [pair])]
    if len(texts) % 2 or any(isinstance(pair, list | tuple) and len(pair) != 2 for pair in pairs):
        raise UserError(f"{where}: the history must be messages, or pairs of a question and its answer. Mend it.")
    return [{"role": ("user", "assistant")[n % 2], "content": text_of(text, where)} for n, text in enumerate(texts)]


def _passage(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n\n".join(value)
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value)


def _to_last_target(turns: list[Message], where: str) -> list[Message]:
    # Training on a blank answer would teach silence, so a conversation ends before its first blank message.
    end = next((index for index, turn in enumerate(turns) if not turn["content"].strip()), len(turns))
    while end and (turns[end - 1]["role"] != "assistant" or "weight" in turns[end - 1]):
        end -= 1
    check_text("".join(turn["content"] + turn.get("reasoning_content", "") for turn in turns[:end]), where)
    return turns[:end] if any(turn["role"] != "assistant" for turn in turns[:end]) else []
