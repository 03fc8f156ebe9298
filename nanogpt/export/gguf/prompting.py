"""How llama.cpp and Ollama are to start a prompt, lay out a conversation, and stop."""

import json
import re
from dataclasses import dataclass

import gguf

from nanogpt.data.chat import thoughts
from nanogpt.data.chat.sandbox import Template, TemplateRefusal
from nanogpt.data.chat.template import ChatTemplate, strftime_now
from nanogpt.data.tokenizer import Tokenizer
from nanogpt.export.gguf.refusal import require
from nanogpt.export.gguf.vocabulary import Vocabulary

_MESSAGE = "\ufdd0"  # a noncharacter, which stands for the content of a message
_TODAY = re.compile(r"""strftime_now\((["'])(.*?)\1\)""")


@dataclass(frozen=True)
class ChatLayout:
    """The text that a chat template puts round the messages."""

    start: str  # up to the first question, with the template's default system prompt
    before_system: str
    after_system: str  # up to the first question
    before_answer: str
    after_answer: str  # up to the next question
    end: str  # after the last question


@dataclass(frozen=True)
class Prompting:
    bos_id: int
    adds_bos: bool
    adds_space: bool  # before the text, and after each special token
    stops: dict[int, str]
    template: str | None = None
    layout: ChatLayout | None = None  # less the BOS
    thinks: bool = False  # a reply may begin with a thought, which may be empty

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        writer.add_bos_token_id(self.bos_id)
        writer.add_add_bos_token(self.adds_bos)
        writer.add_add_eos_token(False)
        writer.add_add_space_prefix(self.adds_space)
        stop_keys = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
        require(len(self.stops) <= len(stop_keys), f"it has {len(self.stops)} stop tokens, and GGUF holds three")
        for add, id in zip(stop_keys, self.stops, strict=False):
            add(id)
        writer.add_array("tokenizer.ggml.eos_token_ids", list(self.stops))  # where Ollama's own engine looks
        if self.template:
            writer.add_chat_template(self.template)


def prompting_of(tokenizer: Tokenizer, vocabulary: Vocabulary) -> Prompting:
    """A chat model starts as its template does, which may differ from how its tokenizer starts plain text."""
    config = json.loads(tokenizer.files["tokenizer_config.json"])
    tokens = {key: value for key, value in config.items() if key.endswith("_token") and value}
    bos = tokens.get("bos_token")
    bos_id = next((id for id, piece in vocabulary.pieces.items() if piece == bos), tokenizer.end_of_text)

    def stops(ids: set[int]) -> dict[int, str]:
        """The tokenizer's own is first, since templates print it as `eos_token`."""
        return {id: vocabulary.pieces[id] for id in (tokenizer.end_of_text, *sorted(ids)) if id in vocabulary.pieces}

    if tokenizer.chat_template is None:
        return Prompting(bos_id, tokenizer.adds_bos, vocabulary.space_prefix != "never", stops(tokenizer.stop_ids))

    chat = ChatTemplate(tokenizer)
    template = _TODAY.sub(lambda call: json.dumps(strftime_now(call[2])), tokenizer.chat_template)
    first = chat.prompt([{"role": "user", "content": "?"}])[0]
    if vocabulary.space_prefix == "first" and vocabulary.pieces[first].startswith("\u2581"):
        template = "{{ ' ' }}" + template  # llama.cpp cannot add a space at the start alone
    adds_bos = tokenizer.adds_bos and first == bos_id
    layout = _layout(Template(template, tokens | {"strftime_now": strftime_now}), bos if adds_bos and bos else "")
    thinks = thoughts.CLOSE in template and thoughts.CLOSE not in layout.end
    adds_space = vocabulary.space_prefix == "always"
    return Prompting(bos_id, adds_bos, adds_space, stops(chat.stop_ids()), template, layout, thinks)


def _layout(template: Template, added_bos: str) -> ChatLayout:
    """Ollama cannot run Jinja, so the layout is read off short conversations and checked on a longer one."""

    def between(*roles: str) -> list[str]:
        messages = [{"role": role, "content": _MESSAGE} for role in roles]
        parts = template.render(messages, add_generation_prompt=True).removeprefix(added_bos).split(_MESSAGE)
        require(len(parts) == len(roles) + 1, "its chat template drops or repeats messages")
        return parts

    turn = ("user", "assistant")
    start, before_answer, after_answer, end = between(*turn, "user")
    later_turns = [before_answer, after_answer] * 2 + [end]
    is_regular = between("user") == [start, end] and between(*turn, *turn, "user") == [start, *later_turns]
    try:
        before_system, after_system, *rest = between("system", *turn, *turn, "user")
    except TemplateRefusal:  # it takes no system prompt, so one given to Ollama leads the first question
        before_system, after_system, rest = start, "\n\n", later_turns
    require(is_regular and rest == later_turns, "its chat template lays out some turns unlike the others")
    return ChatLayout(start, before_system, after_system, before_answer, after_answer, end)
