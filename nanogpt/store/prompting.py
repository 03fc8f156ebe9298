"""How a run prompts its model. Its system prompt is the user's text, so it is in the record and not in the model."""

from nanogpt.data.chat.prompts import CONFIG, with_system_prompt
from nanogpt.data.chat.template import ChatTemplate
from nanogpt.data.tokenizer import Tokenizer
from nanogpt.io.files import atomic_write
from nanogpt.store.checkpoint import Checkpoint
from nanogpt.store.record import PRIVATE, Record


def chat_template_for(record: Record, tokenizer: Tokenizer) -> ChatTemplate:
    """The one that renders the run's conversations for training."""
    return ChatTemplate(with_system_prompt(tokenizer, system_prompt_of(record)), record.data.train.rules)


def system_prompt_of(record: Record) -> str | None:
    """None also for someone else's run, whose own is private."""
    prompt = record.settings.system_prompt
    return None if prompt == PRIVATE else prompt


def add_system_prompt(snapshot: Checkpoint) -> None:
    """Write it into a snapshot's chat template, for whatever chats with the model or exports it."""
    if prompt := system_prompt_of(snapshot.record):
        config = with_system_prompt(Tokenizer.load(snapshot.folder), prompt).files[CONFIG]
        for best in (False, True):
            with atomic_write(snapshot.model_folder(best=best) / CONFIG) as partial:  # the old file is a hard link
                partial.write_bytes(config)
