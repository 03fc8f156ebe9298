"""A run's system prompt: found in its conversations, and made its chat template's default."""

import json
from collections.abc import Iterable

from nanogpt.config.settings import MAX_SYSTEM_PROMPT
from nanogpt.data.readers.records import Message
from nanogpt.data.tokenizer import Tokenizer

CONFIG = "tokenizer_config.json"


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
