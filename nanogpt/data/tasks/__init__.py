"""One `Task` for each kind of training."""

from nanogpt.data.source import Source
from nanogpt.data.tasks.chat import Chat
from nanogpt.data.tasks.documents import Documents
from nanogpt.data.tasks.preferences import Preferences
from nanogpt.data.tasks.task import Task
from nanogpt.data.tasks.text import Text


def task_of(source: Source) -> type[Task]:
    return {"sft": Chat, "dpo": Preferences, "documents": Documents}[source.objective] if source.chat else Text
