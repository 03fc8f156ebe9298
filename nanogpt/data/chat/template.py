"""Renders a conversation with the model's own chat template, and finds the assistant's tokens in it.

Most templates do not mark those tokens. So each message is wrapped in marker characters before rendering, and the
markers' places in the result say where the messages went.
"""

import functools
import itertools
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from datetime import date
from typing import NamedTuple

import numpy as np
import tokenizers

from nanogpt.data.chat import thoughts
from nanogpt.data.chat.sandbox import Template
from nanogpt.data.chat.turns import ALIAS, SPECIAL, Turns, as_parts
from nanogpt.data.readers.records import Message
from nanogpt.data.tokenizer import Tokenizer, Tokens
from nanogpt.errors import UserError

TEMPLATE_DATE = date(2025, 1, 1)  # some templates print today's date, and a run's tokens must not change overnight

# Unicode sets these noncharacters aside for a program's own use.
OTHER_START, ANSWER_START, ANSWER_END, _ESCAPE, _THOUGHT = _MARKERS = "\ufdd0\ufdd1\ufdd2\ufdd3\ufdd5"
_DROPPED = re.compile(f"[{_MARKERS}]")
_RESERVED = re.compile(f"[{_MARKERS}{ALIAS}]")
_NOT_A_START = f"[^{OTHER_START}{_THOUGHT}{ANSWER_START}{ANSWER_END}]*"
_ANSWER = re.compile(  # with the text since the last message began or ended, and up to the next
    f"(?:^|(?<=[{OTHER_START}{_THOUGHT}{ANSWER_END}]))(?P<before>{_NOT_A_START})(?P<thought>{_THOUGHT}{_NOT_A_START})?"
    f"(?P<answer>{ANSWER_START}{_NOT_A_START}{ANSWER_END})(?=(?P<after>{_NOT_A_START}))"
)
_STRIPPED = re.compile(r"(\s*)(.*\S|)(\s*)", re.DOTALL)


class Rendered(NamedTuple):
    ids: Tokens
    is_label: np.ndarray  # for each id, whether the model is trained to predict it
    label_bytes: int  # of the assistant's text


class Segment(NamedTuple):
    text: str
    is_trained: bool


class ChatTemplate:
    keeps_unlabelled = False  # whether a conversation is rendered for training even if it has no label

    def __init__(self, tokenizer: Tokenizer) -> None:
        if tokenizer.chat_template is None:
            raise UserError("This model has no chat template, so it only continues text. Train it on conversations.")
        self.tokenizer, config = tokenizer, tokenizer.config
        tokens = {key: value for key, value in config.items() if key.endswith("_token") and value}
        self._template = Template(tokenizer.chat_template, tokens | {"strftime_now": strftime_now})

        # The encoder reads special tokens as plain text. Those that the template wrote are first replaced by aliases.
        self._encoder = tokenizer.new_encoder()
        special = {id: token for id, token in self._encoder.get_added_tokens_decoder().items() if token.special}
        self._aliases = {token.content: f"{ALIAS}{id}{ALIAS}" for id, token in special.items()}
        self._encoder.add_tokens(
            [
                tokenizers.AddedToken(self._aliases[t.content], lstrip=t.lstrip, rstrip=t.rstrip, normalized=False)
                for t in special.values()
            ]
        )
        self._real_ids = {self._encoder.token_to_id(self._aliases[t.content]): id for id, t in special.items()}
        self._special = re.compile("|".join(map(re.escape, sorted(self._aliases, key=len, reverse=True))))
        self.special_ids = set(special)
        self._tokens = {alias: token for token, alias in self._aliases.items()}
        self._close = self._with_aliases(thoughts.CLOSE)
        self._eos = self._aliases.get(config["eos_token"], config["eos_token"])

    @functools.cached_property
    def turns(self) -> Turns:
        return Turns.of(self._aliased, self._eos)

    @functools.cached_property
    def _doubles_thoughts(self) -> bool:
        """Whether the template would put an empty thought of its own before one that is typed in think tags."""
        if not (self.turns.thought_key and self._close in self.turns.lead):
            return False
        messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": thoughts.inline("?", "!")}]
        return self._aliased(messages, False).rpartition(self.turns.header)[2].count(self._close) > 1

    @property
    def is_open(self) -> bool:
        """Whether the generation prompt ends inside a thought."""
        return thoughts.opens_thought(self.spelled(self.turns.opening))

    def render(self, messages: Sequence[Message]) -> Rendered:
        """The assistant's tokens run from the end of the generation prompt through the end of its turn."""
        text, spans = self._text_and_spans(messages)
        encoding = self._encoder.encode(text, add_special_tokens=False)
        starts = np.array([start for start, _ in encoding.offsets])
        ends = np.maximum([end for _, end in encoding.offsets], starts + 1)  # offsets may be trimmed of spaces
        is_label = np.zeros(len(starts), bool)
        for start, end in spans:
            is_label |= (ends > start) & (starts < end)
        is_label[:1] = False  # nothing predicts the first token
        size = self._label_bytes(list(filter(is_target, messages)), "".join(text[start:end] for start, end in spans))
        return Rendered(np.array(self._ids(encoding), np.uint32), is_label, size)

    def _label_bytes(self, answers: Sequence[Message], trained: str) -> int:
        """With the thoughts that the template kept, and no others."""
        texts = ((thoughts.thought_of(each), thoughts.split_thought(each["content"])[1]) for each in answers)
        return sum(len((thought * (thought in trained) + answer).encode()) for thought, answer in texts)

    def segments(self, messages: Sequence[Message]) -> list[Segment]:
        """The rendered text, in the parts that are trained on and those between them."""
        text, spans = self._text_and_spans(messages)
        edges = [0, *itertools.chain.from_iterable(spans), len(text)]
        parts = (self.spelled(text[start:end]) for start, end in itertools.pairwise(edges))
        return [Segment(part, index % 2 == 1) for index, part in enumerate(parts) if part]

    def render_within(self, messages: Sequence[Message], max_tokens: int) -> tuple[Rendered | None, bool]:
        """The most turns that end with an answer and fit, and whether answers were lost for lack of room.

        There is no rendering if no answer fits, or if no token would be trained on.
        """
        ends = _answer_ends(within_reach(messages, max_tokens))
        if not ends:
            return None, bool(_answer_ends(messages))
        first = functools.cache(lambda answers: self.render(messages[: ends[answers - 1]]))

        def fits(answers: int) -> bool:
            return answers <= len(ends) and len(first(answers).ids) <= max_tokens

        # The labels of a part that is too long show where to cut. They do not if the template drops earlier
        # thoughts: then a longer part can have fewer tokens, so the whole is tried, and then each length in turn.
        count = 0
        for tried in (*(2**n for n in range(5, (len(ends) - 1).bit_length())), len(ends)):
            stops = np.flatnonzero(np.diff(first(tried).is_label.astype(np.int8), append=0) < 0)
            if len(stops) == tried and not fits(tried):
                count = int(np.sum(stops < max_tokens))
                break
        else:
            count = len(ends) if fits(len(ends)) else 0
        while count and not fits(count):
            count -= 1
        while fits(count + 1):
            count += 1
        is_kept = count and (self.keeps_unlabelled or first(count).is_label.any())
        return first(count) if is_kept else None, count < len(_answer_ends(messages))

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """The ids that the assistant's next answer follows."""
        text = _plain(self._text(messages, add_generation_prompt=True))
        return self._ids(self._encoder.encode(text, add_special_tokens=False))

    def answer(self, text: str) -> list[int]:
        """The ids that the assistant writes for `text`. The last is the one that ends its turn."""
        ids, is_label, _ = self.render([{"role": "user", "content": "?"}, {"role": "assistant", "content": text}])
        written, stop_ids = ids[is_label].tolist(), self.stop_ids()
        end = next((n for n, token in enumerate(written) if token in stop_ids), None)
        return [*written, min(stop_ids)] if end is None else written[: end + 1]

    def stop_ids(self) -> set[int]:
        """The tokenizer's own, and the special tokens that end an answer but not a thought."""
        ends = {alias for ending in self.turns.endings for alias in SPECIAL.findall(ending)[-1:]}
        ends -= set(SPECIAL.findall(self.turns.after_thought))
        return self.tokenizer.stop_ids | {int(alias.strip(ALIAS)) for alias in ends}

    def spelled(self, text: str) -> str:
        """With special tokens in place of their aliases."""
        return SPECIAL.sub(lambda match: self._tokens[match[0]], text)

    def _text_and_spans(self, messages: Sequence[Message]) -> tuple[str, list[tuple[int, int]]]:
        """The text without its markers, and the parts of it that are trained on."""
        marked, prompt = self._text(messages, add_generation_prompt=False), ""
        if len(messages) > 1 and is_target(messages[-1]):
            prompt = self._text(messages[:-1], add_generation_prompt=True)
            marked = self._with_whole_answer(marked, prompt, messages[-1])
        markers = [match.start() for match in _DROPPED.finditer(marked)]
        spans = [(a - bisect_left(markers, a), b - bisect_left(markers, b)) for a, b in self._answer_spans(marked)]
        text, prompt = _plain(marked), _plain(prompt)
        if spans and prompt and text.startswith(prompt) and (self.keeps_unlabelled or spans[-1][1] > len(prompt)):
            spans[-1] = (len(prompt), spans[-1][1])  # exact, even if the generation prompt depends on the messages
        return text, spans

    def _answer_spans(self, marked: str) -> Iterator[tuple[int, int]]:
        for match in _ANSWER.finditer(marked):
            ending = self.turns.ending_length(match["after"], is_last=match.end("after") == len(marked))
            yield match.start() + self.turns.answer_start(match["before"]), match.end() + ending

    def _with_whole_answer(self, marked: str, prompt: str, answer: Message) -> str:
        """The last answer as the model is to write it. A template shows it as history, which may have less."""
        if (start := marked.rfind(ANSWER_START)) < 0:
            return marked
        before, thought = marked[:start], self._marked_text(thoughts.thought_of(answer), _THOUGHT)
        opening, lead = self.turns.opening, self.turns.lead
        if thought and before.rfind(_THOUGHT) <= before.rfind(OTHER_START):  # the template dropped it
            tags = thoughts.inline(thought, "").removeprefix(f"{thoughts.OPEN}\n" * self.is_open)
            before = prompt.removesuffix(self._close) + self._with_aliases(tags)
        elif opening.startswith(lead) and not self.is_open and not before.startswith(prompt):
            head = prompt.removesuffix(opening.removeprefix(lead))  # only the generation prompt has an empty thought
            if before.startswith(head) and not (self.turns.thought_key and answer.get("reasoning_content")):
                before = prompt + before.removeprefix(head)
        return before + marked[start:] + self.turns.missing_end

    def _text(self, messages: Sequence[Message], *, add_generation_prompt: bool) -> str:
        return self._aliased(list(map(self._marked, messages)), add_generation_prompt)

    def _aliased(self, messages: Sequence[Message], add_generation_prompt: bool) -> str:
        return self._with_aliases(self._template.render(messages, add_generation_prompt=add_generation_prompt))

    def _with_aliases(self, text: str) -> str:
        return self._special.sub(lambda match: self._aliases[match[0]], text)

    def _marked(self, message: Message) -> Message:
        """As the template is to read it: a thought goes under the template's own key, or else in think tags."""
        role, content = message["role"], message["content"]
        typed, answer = thoughts.split_thought(content) if role == "assistant" else ("", content)
        mark, *marks = (_THOUGHT, ANSWER_START, ANSWER_END) if is_target(message) else (OTHER_START, OTHER_START)
        thought, text = self._marked_text(thoughts.thought_of(message), mark), self._marked_text(answer, *marks)
        fields = {}
        if thought and not (message.get("reasoning_content") or self._doubles_thoughts):  # it stays as it was typed
            head, _, tail = content.removesuffix(answer).partition(f"{thoughts.OPEN}{typed}{thoughts.CLOSE}")
            text = f"{head}{thoughts.OPEN}{self._marked_text(typed, mark)}{thoughts.CLOSE}{tail}{text}"
        elif thought and self.turns.thought_key:
            fields[self.turns.thought_key] = thought
        elif thought:
            text = thoughts.inline(thought, text)
        return {"role": role, "content": as_parts(text) if self.turns.takes_parts else text, **fields}

    def _marked_text(self, content: str, start: str, end: str = "") -> str:
        """The markers go inside any white space, which the template may trim."""
        content = self._special.sub(lambda match: _ESCAPE.join(match[0]), _RESERVED.sub("", content))
        before, text, after = _STRIPPED.fullmatch(content).groups()  # type: ignore[union-attr]
        return f"{before}{start}{text}{end}{after}" if text or end else content

    def _ids(self, encoding: tokenizers.Encoding) -> list[int]:
        return [self._real_ids.get(id, id) for id in encoding.ids]


def strftime_now(format: str) -> str:
    return TEMPLATE_DATE.strftime(format)


def most_characters(max_tokens: int) -> int:
    """Far more than so many tokens hold, with room for thoughts that a template drops."""
    return 2**18 + 32 * max_tokens


def within_reach(messages: Sequence[Message], max_tokens: int) -> Sequence[Message]:
    """The first messages, less those that plainly cannot fit, and so need not be tokenized to tell."""
    first = messages[: max_tokens // 2]  # each takes a token for its text, and one for its role or its end
    sizes = itertools.accumulate(len(each["content"]) + len(each.get("reasoning_content") or "") for each in first)
    return first[: bisect_left(list(sizes), most_characters(max_tokens))]


def is_target(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def _answer_ends(messages: Sequence[Message]) -> list[int]:
    return [end for end, message in enumerate(messages, 1) if is_target(message)]


def _plain(marked: str) -> str:
    """Without the markers, but with the aliases."""
    return _DROPPED.sub("", marked)
