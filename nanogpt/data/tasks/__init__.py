"""One `Task` for each kind of training."""

from nanogpt.data.source import Source
from nanogpt.data.tasks.chat import Chat
from nanogpt.data.tasks.task import Task
from nanogpt.data.tasks.text import Text


def task_of(source: Source) -> type[Task]:
    return Chat if source.chat else Text
