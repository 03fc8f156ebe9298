"""A model held in memory, which continues text and answers conversations."""

import bisect
import itertools
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from nanogpt.config.settings import HUB_PREFIX, REPO_ID, Sampling
from nanogpt.data.chat.template import ChatTemplate, most_characters, within_reach
from nanogpt.data.readers.records import Message
from nanogpt.data.tasks.chat import Chat, chat_prompt
from nanogpt.data.tasks.text import text_prompt
from nanogpt.data.tokenizer import Tokenizer
from nanogpt.errors import Remedy, UserError, require
from nanogpt.hub.catalog import is_run
from nanogpt.hub.pretrained import load_pretrained
from nanogpt.model.folder import load_model, read_config
from nanogpt.model.interface import LanguageModel
from nanogpt.model.spec import LARGE, context_of
from nanogpt.store.checkpoint import Checkpoint
from nanogpt.store.record import Record
from nanogpt.store.run import RunFolder
from nanogpt.train.evaluation import written
from nanogpt.train.hardware import pick

_ROLES = ("system", "user", "assistant")
_EXAMPLE = '{"role": "user", "content": "Hello"}'


@dataclass(frozen=True)
class Model:
    name: str
    network: LanguageModel
    tokenizer: Tokenizer
    context: int  # the model's own
    text_context: int  # for continuing text; a run's is the one that it was trained at
    without_adapter: bool = False

    @classmethod
    def from_checkpoint(cls, name: str, checkpoint: Checkpoint, *, best: bool) -> Self:
        network, tokenizer = load_model(checkpoint.model_folder(best=best)), Tokenizer.load(checkpoint.folder)
        trained_at = checkpoint.record.settings.context
        return cls(name, network, tokenizer, context_of(read_config(checkpoint.folder)) or trained_at, trained_at)

    @classmethod
    def from_pretrained(cls, name: str, home: Path | None = None, *, for_chat: bool = False) -> Self:
        """With `for_chat`, a model without a template gets the one that a fine-tune would give it."""
        pretrained = load_pretrained(name, home=home)
        pretrained = pretrained.for_task(Chat) if for_chat else pretrained
        network, _, generation = pretrained.load(frozen=pretrained.parameters > LARGE)
        stop = generation.get("eos_token_id")
        stop_ids = pretrained.tokenizer.stop_ids | set([stop] if isinstance(stop, int) else stop or [])
        context = pretrained.max_context
        return cls(pretrained.name, network, Tokenizer(pretrained.tokenizer.files, stop_ids), context, context)

    def to(self, device: str | None) -> Self:
        """By default, this machine's best."""
        self.network.to(pick(device or "auto").torch)
        return self

    @cached_property
    def template(self) -> ChatTemplate:
        if self.tokenizer.chat_template is None:
            problem = f"{self.name} has no chat template, so it only continues text."
            raise UserError(problem, Remedy("Train it on conversations."))
        return ChatTemplate(self.tokenizer)

    def generate(self, prompt: str, sampling: Sampling, on_text: Callable[[str], object] | None = None) -> str:
        """The prompt and its continuation."""
        require(isinstance(prompt, str), "The prompt must be one string.")
        prompt = prompt.encode(errors="replace").decode()  # a shell can pass bytes that are not UTF-8
        seen = prompt[-most_characters(self.text_context) :]  # the model sees only its end
        pieces = written(self.network, text_prompt(self.tokenizer, seen), sampling, self.text_context, "fp32")
        return _joined(itertools.chain([prompt], pieces), on_text)

    def chat(self, messages: object, sampling: Sampling, on_text: Callable[[str], object] | None = None) -> str:
        checked = _checked_messages(messages)
        kept = newest_turns(self.template, checked, self.context, sampling.max_tokens)
        with self.network.base() if self.without_adapter else nullcontext():
            return _joined(
                written(self.network, chat_prompt(self.template, kept), sampling, self.context, "fp32"), on_text
            )


def base_of(run: RunFolder, record: Record | None) -> Model:
    """The model that a run without an adapter began from."""
    home = run.folder.parent
    if not (origin := record and record.settings.init_from):
        raise UserError(f"{run.name} was trained from scratch, so it has no base model.")
    if not ((is_ours := is_run(origin, home)) or re.fullmatch(REPO_ID, origin)):
        raise UserError(f"{run.name} began from {origin}, which is neither a run here nor a model on the Hub.")
    name = origin if is_ours else HUB_PREFIX + origin  # never a folder: the run may have come from elsewhere
    return Model.from_pretrained(name, home, for_chat=True)


def _joined(pieces: Iterable[str], on_text: Callable[[str], object] | None) -> str:
    text = ""
    for piece in pieces:
        if on_text:
            on_text(piece)
        text += piece
    return text


def _checked_messages(messages: object) -> list[Message]:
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
            f"model's context is {context:,}.",
            Remedy("Shorten it."),
        )
    room = context - min(max_tokens, context // 4)
    first = bisect.bisect_left(starts, True, hi=len(starts) - 1, key=lambda start: length(start) <= room)
    return [*system, *messages[starts[first] :]]
