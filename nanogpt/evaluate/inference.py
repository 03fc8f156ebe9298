"""A model held in memory, which continues text and answers conversations."""

import bisect
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from nanogpt.data.chat_template import ChatTemplate, Message, most_characters, within_reach
from nanogpt.data.tokenizer import Tokenizer
from nanogpt.errors import UserError
from nanogpt.hub.pretrained import load_pretrained
from nanogpt.model.folder import load_model, read_config
from nanogpt.model.interface import LanguageModel
from nanogpt.model.sampling import Sampling
from nanogpt.model.spec import Config
from nanogpt.store.checkpoint import Checkpoint
from nanogpt.train.evaluation import continuation, reply

_ROLES = ("system", "user", "assistant")
_EXAMPLE = '{"role": "user", "content": "Hello"}'


@dataclass(frozen=True)
class LoadedModel:
    name: str
    model: LanguageModel
    tokenizer: Tokenizer
    context: int  # the model's own
    text_context: int  # for continuing text; a run's is the one that it was trained at
    without_adapter: bool = False

    @classmethod
    def from_checkpoint(cls, name: str, checkpoint: Checkpoint, *, best: bool) -> Self:
        model, tokenizer = load_model(checkpoint.model_folder(best=best)), Tokenizer.load(checkpoint.folder)
        trained_at = checkpoint.record.settings.context
        return cls(name, model, tokenizer, _context_of(read_config(checkpoint.folder)) or trained_at, trained_at)

    @classmethod
    def from_pretrained(cls, name: str, home: Path | None = None, *, for_chat: bool = False) -> Self:
        """With `for_chat`, a model without a template gets the one that a fine-tune would give it."""
        pretrained = load_pretrained(name, home=home)
        pretrained = pretrained.for_chat() if for_chat else pretrained
        model, config, generation = pretrained.load()
        stop = generation.get("eos_token_id")
        stop_ids = pretrained.tokenizer.stop_ids | set([stop] if isinstance(stop, int) else stop or [])
        context = _context_of(config) or 2048
        return cls(pretrained.name, model, Tokenizer(pretrained.tokenizer.files, stop_ids), context, context)

    @cached_property
    def template(self) -> ChatTemplate:
        if self.tokenizer.chat_template is None:
            raise UserError(f"{self.name} has no chat template, so it only continues text. Train it on conversations.")
        return ChatTemplate(self.tokenizer)

    def continuation(self, prompt: str, sampling: Sampling) -> Iterator[str]:
        prompt = prompt[-most_characters(self.text_context) :]  # the model sees only its end
        return continuation(self.model, self.tokenizer, prompt, sampling, self.text_context, "fp32")

    def reply(self, messages: Sequence[Message], sampling: Sampling) -> Iterator[str]:
        kept = newest_turns(self.template, messages, self.context, sampling.max_tokens)
        with self.model.base() if self.without_adapter else nullcontext():
            yield from reply(self.model, self.template, kept, sampling, self.context, "fp32")


def checked_messages(messages: object) -> list[Message]:
    """A conversation that waits for the assistant's answer, with nothing but each message's role and content."""
    if not isinstance(messages, list | tuple) or not messages:
        raise UserError(f"messages must be a list of one or more, such as [{_EXAMPLE}].")
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or not isinstance(message.get("content"), str):
            raise UserError(f"Message {number} must have a role and text, as in {_EXAMPLE}: {reprlib.repr(message)}.")
        if (role := message.get("role")) not in _ROLES:
            raise UserError(f"Message {number} has the role {reprlib.repr(role)}. The roles are: {', '.join(_ROLES)}.")
    if messages[-1]["role"] != "user":
        raise UserError("The last message must be the user's, for the assistant to answer.")
    return [{"role": m["role"], "content": m["content"].encode(errors="replace").decode()} for m in messages]


def newest_turns(template: ChatTemplate, messages: Sequence[Message], context: int, max_tokens: int) -> list[Message]:
    """The system prompt, and the latest turns that leave the answer `max_tokens` or a quarter of the context."""
    system = list(messages[:1]) if messages[0]["role"] == "system" else []
    starts = [len(system)] + [n for n in range(len(system) + 1, len(messages)) if messages[n]["role"] == "user"]

    def length(start: int) -> int:
        kept = [*system, *messages[start:]]
        return len(template.prompt(kept)) if within_reach(kept, context) == kept else context

    if (shortest := length(starts[-1])) >= context:
        raise UserError(
            f"The last message takes at least {shortest:,} tokens with the template and any system prompt, and this "
            f"model's context is {context:,}. Shorten it."
        )
    room = context - min(max_tokens, context // 4)
    first = bisect.bisect_left(starts, True, hi=len(starts) - 1, key=lambda start: length(start) <= room)
    return [*system, *messages[starts[first] :]]


def _context_of(config: Config) -> int | None:
    config = config.get("text_config") or config
    return config.get("max_position_embeddings") or config.get("n_positions")
