"""A run's system prompt: found in its conversations, and made its chat template's default."""

import json
from collections.abc import Iterable

from nanogpt.data.readers.records import Message
from nanogpt.data.tokenizer import Tokenizer

CONFIG = "tokenizer_config.json"


def shared_system_prompt(conversations: Iterable[list[Message]]) -> str | None:
    """The one that they all begin with, if there is one."""
    prompts = {messages[0]["content"] if messages[0]["role"] == "system" else None for messages in conversations}
    return prompts.pop() if len(prompts) == 1 else None


def with_system_prompt(tokenizer: Tokenizer, prompt: str | None) -> Tokenizer:
    """Every tool that renders its template then sends `prompt`, unless a conversation has a system prompt of its own."""
    if not (prompt and tokenizer.chat_template):
        return tokenizer
    message = json.dumps({"role": "system", "content": prompt}, ensure_ascii=False)  # JSON's escapes are Jinja's too
    default = f"{{% if messages[0]['role'] != 'system' %}}{{% set messages = [{message}] + messages %}}{{% endif %}}"
    config = json.loads(tokenizer.files[CONFIG]) | {"chat_template": default + tokenizer.chat_template}
    return Tokenizer(tokenizer.files | {CONFIG: json.dumps(config, indent=2).encode()}, tokenizer.stop_ids)
