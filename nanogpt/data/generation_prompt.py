"""Fits a model's generation prompt to its data: answers with no thought start at once, and others may think first.

The change is Jinja round the model's own template, so every tool that renders the template prompts alike.
"""

import json
import re
from collections.abc import Iterable

from nanogpt.data import thoughts
from nanogpt.data.chat_template import ChatTemplate
from nanogpt.data.readers.records import Message
from nanogpt.data.tokenizer import Tokenizer
from nanogpt.data.turns import common_start

_START = "{% set nanogpt_text %}\n"
_END = "{% endset %}{% if add_generation_prompt and nanogpt_text.endswith("
_ADDED = re.compile(f"{re.escape(_START)}|{re.escape(_END)}.*", re.DOTALL)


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
