"""Puts conversations to a run's models as `Questions` for the job that replies, and reads the replies back as text."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from nanogpt.config.settings import DeviceKind
from nanogpt.data.answers import Example, Habit, are_short, labels_of
from nanogpt.data.chat.template import Rendered, within_reach
from nanogpt.data.chat.thoughts import split_thought, without_empty_thought
from nanogpt.data.corpus import Corpus
from nanogpt.data.examples import trained_on
from nanogpt.data.readers.records import Message, conversations_in
from nanogpt.data.replay import REPLY_TOKENS
from nanogpt.data.tasks.chat import Chat
from nanogpt.errors import Remedy, UserError
from nanogpt.model.decoding import Ids
from nanogpt.model.folder import read_config
from nanogpt.model.spec import context_of
from nanogpt.store import report
from nanogpt.store.checkpoint import Checkpoint
from nanogpt.store.run import RunFolder
from nanogpt.store.validation import read_validation, readable_data
from nanogpt.train import estimates
from nanogpt.train.replies import Distributions, General, Likelihoods, Questions, Speaker

MAX_REPLY_TOKENS = 512
CPU_BATCH_TOKENS = 8192  # so that Stop waits for seconds at most
STEP_TOKENS = {"cpu": 25, "gpu": 1000}  # a model reads about as many in the time of one more step
_STREAMED_BYTES = 4 * 10**6  # that are read of a dataset on the Hub
_MEASURED_ANSWERS = 2000
LATEST = Speaker()


class Asker:
    """For a device of this `kind` and `memory`. It reads no weights."""

    def __init__(self, run: RunFolder, current: Checkpoint, kind: DeviceKind, memory: int) -> None:
        task, self.record = current.task(), current.record
        if not isinstance(task, Chat):
            raise UserError(f"{run.name} continues text, and gives no replies.", Remedy("Train it on conversations."))
        self.run, self.task, self.template, self.kind = run, task, task.template, kind
        self.context = context_of(read_config(current.folder)) or self.record.settings.context
        in_memory = memory // 4 // estimates.reply_token_bytes(self.record.settings)
        self._batch_tokens = min(in_memory, CPU_BATCH_TOKENS) if kind == "cpu" else in_memory
        rows = self._trained_on(current)
        self.knows_its_data = rows is not None  # or else the rows that it validates on stand for it
        self.rows = rows or self.validation()
        self.examples = list(map(Example.of, self.rows))

    def _trained_on(self, current: Checkpoint) -> list[list[Message]] | None:
        """None if the data is on another machine."""
        with suppress(UserError):
            data = readable_data(self.run, current, lambda _: None).data
            limit = {} if data.train.copy_name else {"max_bytes": _STREAMED_BYTES}
            return trained_on(Corpus(data.train, self.run.data), data.held_out, self.record.settings.seed, **limit)
        return None

    def validation(self) -> list[list[Message]]:
        try:
            return list(conversations_in(self.task.validation_text(read_validation(self.run))))
        except FileNotFoundError:
            raise UserError("This run's examples are private, and only its owner's token can fetch them.") from None

    @functools.cached_property
    def labels(self) -> list[str]:
        if self.record.settings.objective == "documents":
            return []  # a passage is the answer again and again, too
        earlier = None if self.knows_its_data else report.read(self.run.folder, self.record)
        return [each.label for each in earlier.labels] if earlier else labels_of(self.examples)

    @property
    def metric(self) -> report.Metric:
        return "accuracy" if self.labels else "exact_match" if are_short(self.examples) else "chrf"

    @functools.cached_property
    def max_tokens(self) -> int:
        """Half as many again as all but the longest of its own answers take."""
        encode, some = self.task.tokenizer.encode, self.examples[:_MEASURED_ANSWERS]
        longest = np.quantile([len(encode(each.thought + each.answer)) for each in some], 0.99, method="higher")
        return min(MAX_REPLY_TOKENS, int(1.5 * longest) + 16)

    def prompt(self, messages: Sequence[Message]) -> Ids:
        """Empty if it is plainly too long."""
        return self.template.prompt(messages) if within_reach(messages, self.context) == messages else []

    def like_its_own(self, speaker: Speaker, prompts: Sequence[Ids], max_tokens: int = MAX_REPLY_TOKENS) -> Questions:
        """The reply to each is one of the labels, if the run has any."""
        choices = [self.template.answer(label) for label in self.labels]
        return self.questions(
            speaker, prompts, max(map(len, choices), default=min(max_tokens, self.max_tokens)), choices
        )

    def replay(self) -> General:
        base = Speaker("base", without_adapter=self.record.settings.lora_rank > 0)
        habit = Habit() if self.labels else Habit.of(self.examples)
        questions = self.questions(base, self.task.replay.prompts, REPLY_TOKENS)
        return General(Distributions(**vars(questions)), habit)

    def questions(
        self, speaker: Speaker, prompts: Sequence[Ids], max_tokens: int, choices: Sequence[Ids] = (), variants: int = 1
    ) -> Questions:
        """A prompt that is empty, or that leaves no room for a reply, is not asked."""
        room = self.context - (max_tokens if choices else min(1, max_tokens))
        lengths = {index: len(prompt) for index, prompt in enumerate(prompts) if 0 < len(prompt) <= room}
        batches = list(self._batches(lengths, min(max_tokens, 2) if choices else max(1, max_tokens), variants))
        limits = max_tokens, self.context, frozenset(self.template.stop_ids()), self.task.tokenizer.size
        return Questions(speaker, prompts, batches, *limits, choices, variants=variants)

    def likelihoods(self, speaker: Speaker, conversations: Sequence[Rendered]) -> Likelihoods:
        asked = self.questions(speaker, [each.ids.tolist() for each in conversations], max_tokens=0)
        return Likelihoods(**vars(asked), labels=[each.is_label for each in conversations])

    def _batches(self, lengths: dict[int, int], steps: int, variants: int) -> Iterator[list[int]]:
        """From the shortest prompts on. A batch ends where more padding would cost more than a new batch's steps."""
        batch: list[int] = []
        for index in sorted(lengths, key=lengths.__getitem__):
            padding, rows = sum(lengths[index] - lengths[other] for other in batch), (len(batch) + 1) * variants
            is_full = rows * (lengths[index] + steps) > self._batch_tokens or rows > estimates.BATCH_REPLIES[self.kind]
            if batch and (is_full or padding > steps * STEP_TOKENS[self.kind]):
                yield batch
                batch = []
            batch.append(index)
        yield from [batch] * bool(batch)

    def texts(self, questions: Questions, current: Checkpoint) -> list[str]:
        """The replies, without their thoughts."""
        labels = {tuple(ids[:-1]): label for ids, label in zip(questions.choices, self.labels, strict=False)}

        def text(prompt: Ids, reply: Ids) -> str:
            pieces = self.task.tokenizer.continuation(prompt[-8:], reply)
            return split_thought("".join(without_empty_thought(pieces, is_open=self.template.is_open)))[1].strip()

        pairs = zip(questions.prompts, questions.replies(current), strict=True)
        return [labels.get(tuple(reply)) or text(prompt, reply) if reply else "" for prompt, reply in pairs]
