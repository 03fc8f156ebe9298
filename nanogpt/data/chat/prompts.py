"""Fits a tokenizer's chat template to a run: a plain one if it has none, its system prompt, its generation prompt.

Each change is Jinja round the model's own template, so every tool that renders the template prompts alike.
"""

import json
import re
from collections.abc import Iterable

import tokenizers

from nanogpt.config.settings import MAX_SYSTEM_PROMPT
from nanogpt.data.chat import thoughts
from nanogpt.data.chat.template import ChatTemplate
from nanogpt.data.chat.turns import common_start
from nanogpt.data.readers.records import Message
from nanogpt.data.tokenizer import CONFIG, VOCABULARY, Tokenizer

_START = "{% set nanogpt_text %}\n"
_END = "{% endset %}{% if add_generation_prompt and nanogpt_text.endswith("
_ADDED = re.compile(f"{re.escape(_START)}|{re.escape(_END)}.*", re.DOTALL)

TURN_TOKENS = ("<|im_start|>", "<|im_end|>")
PLAIN_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def with_plain_template(tokenizer: Tokenizer) -> Tokenizer:
    """For a model that has no template. It gains the turn tokens that it lacks, and stops at the end of a turn."""
    encoder = tokenizers.Tokenizer.from_buffer(tokenizer.files[VOCABULARY])
    encoder.add_special_tokens(list(TURN_TOKENS))
    bos = "{{ bos_token }}" if tokenizer.adds_bos else ""
    config = tokenizer.config | {"chat_template": bos + PLAIN_TEMPLATE, "split_special_tokens": False}
    files = {VOCABULARY: encoder.to_str().encode(), CONFIG: json.dumps(config, indent=2).encode()}
    return Tokenizer(files, tokenizer.stop_ids | {encoder.get_vocab()[TURN_TOKENS[1]]})


def shared_system_prompt(conversations: Iterable[list[Message]], inherited: str | None) -> str | None:
    """The one that they all begin with, or `inherited` if none has any. It reads no further than it must."""
    prompts = (messages[0]["content"] if messages[0]["role"] == "system" else None for messages in conversations)
    first = next(prompts, None)
    shared = first or inherited
    return shared if shared and len(shared) <= MAX_SYSTEM_PROMPT and all(each == first for each in prompts) else None


def with_system_prompt(tokenizer: Tokenizer, prompt: str | None) -> Tokenizer:
    """Whatever renders its template then sends `prompt`, unless a conversation has a system prompt of its own."""
    if not (prompt and tokenizer.chat_template):
        return tokenizer
    message = json.dumps({"role": "system", "content": prompt}, ensure_ascii=False)  # JSON's escapes are Jinja's too
    default = f"{{% if messages[0]['role'] != 'system' %}}{{% set messages = [{message}] + messages %}}{{% endif %}}"
    return tokenizer.with_chat_template(default + tokenizer.chat_template)


def with_fitting_prompt(tokenizer: Tokenizer, conversations: Iterable[list[Message]]) -> Tokenizer:
    """It replaces the fit to an earlier run's data."""
    source = tokenizer.chat_template or ""
    if _END in source:
        tokenizer = tokenizer.with_chat_template(source := _ADDED.sub("", source))
    template = ChatTemplate(tokenizer)
    thinks = any(thoughts.thought_of(message) for messages in conversations for message in messages)
    old, new = template.spelled(template.turns.opening), _opening(template, thinks)
    if not old or old.rstrip() == new.rstrip():
        return tokenizer
    old_text, new_text = (json.dumps(text, ensure_ascii=False) for text in (old, new))
    kept = f"(nanogpt_text | length) - ({old_text} | length)"  # llama.cpp's Jinja cannot negate an expression
    changed = f"{{{{ nanogpt_text[:{kept}] + {new_text} }}}}"
    end = f"{_END}{old_text}) %}}{changed}{{% else %}}{{{{ nanogpt_text }}}}{{% endif %}}"
    return tokenizer.with_chat_template(_START + source.removesuffix("\n") + end)


def _opening(template: ChatTemplate, thinks: bool) -> str:
    """What should follow a question."""
    turns = template.turns
    opening, lead, thought_lead = map(template.spelled, (turns.opening, turns.lead, turns.thought_lead))
    if thinks:
        if not turns.thought_key:
            return opening.removesuffix(thoughts.CLOSE)
        return common_start(opening, thought_lead) if thoughts.CLOSE in opening else opening
    return opening if opening.startswith(lead) and not template.is_open else lead
