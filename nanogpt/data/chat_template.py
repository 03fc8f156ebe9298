"""Renders a conversation with the model's own chat template, and finds the assistant's tokens in it.

Most templates do not mark those tokens. So each message is wrapped in marker characters before rendering, and the
markers' places in the result say where the messages went.
"""

import functools
import itertools
import json
import re
from bisect import bisect_left
from collections.abc import Sequence
from datetime import date
from typing import NamedTuple

import numpy as np
import tokenizers

from nanogpt.data.readers.records import Message as Message
from nanogpt.data.sandbox import Template
from nanogpt.data.tokenizer import Tokenizer, Tokens
from nanogpt.errors import UserError

TURN_TOKENS = ("<|im_start|>", "<|im_end|>")
PLAIN_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TEMPLATE_DATE = date(2025, 1, 1)  # some templates print today's date, and a run's tokens must not change overnight

# Unicode sets these noncharacters aside for a program's own use.
_OTHER_START, _ANSWER_START, _ANSWER_END, _ESCAPE, _ALIAS = _MARKERS = "\ufdd0\ufdd1\ufdd2\ufdd3\ufdd4"
_MARKER = re.compile(f"[{_MARKERS}]")
_DROPPED = re.compile(f"[{_OTHER_START}-{_ESCAPE}]")
_STRIPPED = re.compile(r"(\s*)(.*\S|)(\s*)", re.DOTALL)


class Rendered(NamedTuple):
    ids: Tokens
    is_label: np.ndarray  # for each id, whether the model is trained to predict it
    label_bytes: int  # of the assistant's text


class Segment(NamedTuple):
    text: str
    is_trained: bool


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        if tokenizer.chat_template is None:
            raise UserError("This model has no chat template. Train it on conversations first, or use `sample`.")
        self.tokenizer = tokenizer
        config = json.loads(tokenizer.files["tokenizer_config.json"])
        tokens = {key: value for key, value in config.items() if key.endswith("_token") and value}
        self._template = Template(tokenizer.chat_template, tokens | {"strftime_now": TEMPLATE_DATE.strftime})

        # The encoder reads special tokens as plain text. Those that the template wrote are first replaced by aliases.
        self._encoder = tokenizers.Tokenizer.from_buffer(tokenizer.files["tokenizer.json"])
        self._encoder.no_truncation()
        self._encoder.no_padding()
        self._encoder.encode_special_tokens = True
        special = {id: token for id, token in self._encoder.get_added_tokens_decoder().items() if token.special}
        self._aliases = {token.content: f"{_ALIAS}{id}{_ALIAS}" for id, token in special.items()}
        self._encoder.add_tokens(
            [
                tokenizers.AddedToken(self._aliases[t.content], lstrip=t.lstrip, rstrip=t.rstrip, normalized=False)
                for t in special.values()
            ]
        )
        self._real_ids = {self._encoder.token_to_id(self._aliases[t.content]): id for id, t in special.items()}
        self._special = re.compile("|".join(map(re.escape, sorted(self._aliases, key=len, reverse=True))))
        self._end_of_turn = re.compile(f"[^{_OTHER_START}{_ANSWER_START}{_ALIAS}]*(?:{_ALIAS}\\d+{_ALIAS}\\s*)?")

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
        size = sum(len(message["content"].encode()) for message in messages if message["role"] == "assistant")
        return Rendered(np.array(self._ids(encoding), np.uint32), is_label, size)

    def segments(self, messages: Sequence[Message]) -> list[Segment]:
        """The rendered text, in the parts that are trained on and those between them."""
        text, spans = self._text_and_spans(messages)
        tokens = {alias: token for token, alias in self._aliases.items()}
        edges = [0, *itertools.chain.from_iterable(spans), len(text)]
        parts = (
            re.sub(f"{_ALIAS}\\d+{_ALIAS}", lambda m: tokens[m[0]], text[a:b]) for a, b in itertools.pairwise(edges)
        )
        return [Segment(part, index % 2 == 1) for index, part in enumerate(parts) if part]

    def render_within(self, messages: Sequence[Message], max_tokens: int) -> tuple[Rendered | None, bool]:
        """The most turns that end with an answer and fit, if any do, and whether answers were lost."""
        ends = _answer_ends(within_reach(messages, max_tokens))
        if not ends:
            return None, True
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
        return first(count) if count else None, count < len(_answer_ends(messages))

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """The ids that the assistant's next answer follows."""
        text = _plain(self._text(messages, add_generation_prompt=True))
        return self._ids(self._encoder.encode(text, add_special_tokens=False))

    def stop_ids(self) -> set[int]:
        """The tokenizer's own, and the special token that ends an answer."""
        ids, is_label, _ = self.render([{"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}])
        ends = [int(id) for id in ids[is_label] if id in self._real_ids.values()]
        return self.tokenizer.stop_ids | set(ends[-1:])

    def _text_and_spans(self, messages: Sequence[Message]) -> tuple[str, list[tuple[int, int]]]:
        marked = self._text(messages, add_generation_prompt=False)
        text, spans = _plain(marked), self._answer_spans(marked)
        if spans and messages[-1]["role"] == "assistant" and len(messages) > 1:
            prompt = _plain(self._text(messages[:-1], add_generation_prompt=True))
            if text.startswith(prompt):  # a template may put more before the answer, such as an empty thought
                spans[-1] = (len(prompt), spans[-1][1])
        return text, spans

    def _text(self, messages: Sequence[Message], *, add_generation_prompt: bool) -> str:
        text = self._template.render(list(map(self._marked, messages)), add_generation_prompt=add_generation_prompt)
        return self._special.sub(lambda match: self._aliases[match[0]], text)

    def _marked(self, message: Message) -> Message:
        """The markers go inside any white space, which the template may trim."""
        content = self._special.sub(lambda match: _ESCAPE.join(match[0]), _MARKER.sub("", message["content"]))
        before, text, after = _STRIPPED.fullmatch(content).groups()  # type: ignore[union-attr]
        if message["role"] == "assistant":
            return message | {"content": f"{before}{_ANSWER_START}{text}{_ANSWER_END}{after}"}
        return message | {"content": f"{before}{_OTHER_START * bool(text)}{text}{after}"}

    def _answer_spans(self, marked: str) -> list[tuple[int, int]]:
        """In the text without its markers. An answer whose start the template dropped is not trained on."""
        spans, markers = [], [match.start() for match in _DROPPED.finditer(marked)]
        for answer in re.finditer(f"{_ANSWER_START}[^{_ANSWER_START}{_ANSWER_END}]*{_ANSWER_END}", marked):
            end = self._end_of_turn.match(marked, answer.end()).end()  # type: ignore[union-attr]
            spans.append((answer.start() - bisect_left(markers, answer.start()), end - bisect_left(markers, end)))
        return spans

    def _ids(self, encoding: tokenizers.Encoding) -> list[int]:
        return [self._real_ids.get(id, id) for id in encoding.ids]


def most_characters(max_tokens: int) -> int:
    """Far more than so many tokens hold, with room for thoughts that a template drops."""
    return 2**18 + 32 * max_tokens


def within_reach(messages: Sequence[Message], max_tokens: int) -> Sequence[Message]:
    """The first messages, less those that plainly cannot fit, and so need not be tokenized to tell."""
    first = messages[: max_tokens // 2]  # each takes a token for its text, and one for its role or its end
    sizes = list(itertools.accumulate(len(message["content"]) for message in first))
    return first[: bisect_left(sizes, most_characters(max_tokens))]


def _answer_ends(messages: Sequence[Message]) -> list[int]:
    return [end for end, message in enumerate(messages, 1) if message["role"] == "assistant"]


def with_plain_template(tokenizer: Tokenizer) -> Tokenizer:
    """For a model that has no template. It gains the turn tokens that it lacks, and stops at the end of a turn."""
    encoder = tokenizers.Tokenizer.from_buffer(tokenizer.files["tokenizer.json"])
    encoder.add_special_tokens(list(TURN_TOKENS))
    bos = "{{ bos_token }}" if tokenizer.adds_bos else ""
    config = json.loads(tokenizer.files["tokenizer_config.json"])
    config |= {"chat_template": bos + PLAIN_TEMPLATE, "split_special_tokens": False}
    files = {
        "tokenizer.json": encoder.to_str().encode(),
        "tokenizer_config.json": json.dumps(config, indent=2).encode(),
    }
    return Tokenizer(files, tokenizer.stop_ids | {encoder.get_vocab()[TURN_TOKENS[1]]})


def _plain(marked: str) -> str:
    """Without the markers, but with the aliases."""
    return _DROPPED.sub("", marked)
