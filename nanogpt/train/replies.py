"""The job that answers questions. It saves each batch of replies as it goes, so that a later job writes the rest."""

import itertools
import json
import shutil
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from nanogpt.data.answers import Habit
from nanogpt.data.replay import LIKELIEST
from nanogpt.errors import UserError
from nanogpt.io.files import atomic_write
from nanogpt.model.decoding import Ids, greedy, likeliest, log_probabilities
from nanogpt.model.folder import load_model
from nanogpt.model.interface import LanguageModel
from nanogpt.store import checkpoint
from nanogpt.store.checkpoint import Checkpoint
from nanogpt.store.live import Report
from nanogpt.train import estimates, hardware
from nanogpt.train.compiler import Stopped
from nanogpt.train.job import Job, Stopwatch

FOLDER = ".replies"  # in the run's folder
SPARE_SECONDS = 1.5  # before the deadline


@dataclass(frozen=True)
class Speaker:
    """Which of a run's models replies. By default it is the latest, whichever that is when the job runs."""

    digest: str | None = None  # tells its replies from those of other weights
    folder: Path | None = None
    without_adapter: bool = False


@dataclass(frozen=True)
class Questions:
    speaker: Speaker
    prompts: Sequence[Ids]
    batches: Sequence[Sequence[int]]  # of indices. They are fixed, so that a reply does not depend on where jobs end.
    max_tokens: int
    context: int
    stop_ids: frozenset[int]
    vocabulary: int
    choices: Sequence[Ids] = ()
    variants: int = 1  # replies to each prompt. Several need not equal a chat's, so a GPU writes them in 16 bits.

    @cached_property
    def _digest(self) -> str:
        asked = [self.prompts, self.batches, self.max_tokens, self.choices, self.variants, type(self).__name__]
        return xxhash.xxh3_64_hexdigest(json.dumps(asked).encode())

    def folder(self, current: Checkpoint) -> Path:
        weights = self.speaker.digest or current.digests[current.weights_file]
        return current.folder.parent / FOLDER / f"{weights}-{self._digest}"

    def unanswered(self, current: Checkpoint) -> list[int]:
        """The numbers of those batches."""
        return [n for n in range(len(self.batches)) if not (self.folder(current) / f"{n}.json").exists()]

    def replies(self, current: Checkpoint) -> list[Any]:
        """In the order of the prompts. A prompt that is in no batch has an empty one."""
        found: dict[int, Ids] = {}
        for n, batch in enumerate(self.batches):
            places = (index * self.variants + variant for index in batch for variant in range(self.variants))
            found |= zip(places, json.loads((self.folder(current) / f"{n}.json").read_bytes()), strict=True)
        return [found.get(place, []) for place in range(len(self.prompts) * self.variants)]

    def ask(self, model: LanguageModel, batch: Sequence[int], check: Callable[[], None]) -> list[Any]:
        prompts = [self.prompts[index] for index in batch]
        return greedy(
            model,
            prompts,
            max_tokens=min(self.max_tokens, self.context - max(map(len, prompts))),
            stop_ids=self.stop_ids,
            vocabulary=self.vocabulary,
            choices=self.choices,
            variants=self.variants,
            before_step=check,
        )

    def forget(self, current: Checkpoint) -> None:
        shutil.rmtree(self.folder(current), ignore_errors=True)


@dataclass(frozen=True)
class Likelihoods(Questions):
    """Each prompt ends with an answer, and the reply is that answer's log-probability."""

    labels: Sequence[np.ndarray] = ()  # for each token of each prompt, whether it is the answer's

    def ask(self, model: LanguageModel, batch: Sequence[int], check: Callable[[], None]) -> list[Any]:
        check()
        return log_probabilities(model, [(self.prompts[n], self.labels[n]) for n in batch])


class Distributions(Questions):
    """Each reply comes with the speaker's likeliest tokens at each of its places, and their probabilities."""

    def ask(self, model: LanguageModel, batch: Sequence[int], check: Callable[[], None]) -> list[Any]:
        replies = super().ask(model, batch, check)
        found = likeliest(model, [self.prompts[index] for index in batch], replies, LIKELIEST)
        probabilities, tokens = ([part.tolist() for part in x.split([*map(len, replies)])] for x in found)
        return list(zip(replies, tokens, probabilities, strict=True))


class General(NamedTuple):
    """The questions of replay."""

    questions: Questions
    habit: Habit  # to put on the replies


@dataclass(frozen=True, kw_only=True)
class Replies(Job):
    asked: Sequence[Questions]

    title = "Writing replies"

    def execute(self, forked_at: float | None = None) -> Report:
        watch = Stopwatch(self, forked_at)
        with watch.running():
            answer(self.asked, watch)
        return watch.report


def answer(asked: Sequence[Questions], watch: Stopwatch) -> bool:
    """Returns whether all are answered. It ends sooner at Stop, and at the deadline of the watch's job."""
    job, current = watch.job, checkpoint.latest(watch.job.run)
    assert current is not None
    total = sum(len(questions.batches) for questions in asked)
    todo = [(questions, n) for questions in asked for n in questions.unanswered(current)]
    todo.sort(key=lambda each: (str(each[0].speaker.folder), not each[0].speaker.without_adapter))
    done = total - len(todo)

    def check() -> None:
        if watch.elapsed + SPARE_SECONDS > job.seconds or job.run.live.stop_requested():
            raise Stopped

    with suppress(Stopped):
        models = itertools.groupby(todo, lambda each: (each[0].speaker.folder, each[0].variants > 1))
        for (folder, is_rough), group in models:
            check()
            watch.enter("reply")
            model = _load(folder or current.folder, current, is_rough=is_rough)
            for questions, n in group:
                is_base = questions.speaker.without_adapter
                model = model if is_base else model.merged()  # the base model's questions have come first
                watch.update(done=done / total)
                (saved := questions.folder(current)).mkdir(parents=True, exist_ok=True)
                with model.base() if is_base else nullcontext():
                    replies = _replies(model, questions, questions.batches[n], check)
                with atomic_write(saved / f"{n}.json") as partial:
                    partial.write_text(json.dumps(replies))
                done += 1
            del model  # before the next is loaded
    return done == total


def _load(folder: Path, current: Checkpoint, *, is_rough: bool) -> LanguageModel:
    """In fp32, as a chat with it is, unless that would take most of a GPU's memory."""
    record = current.record
    device = hardware.pick(record.settings.device)
    hardware.set_up(device, record.settings)
    is_exact = not is_rough and estimates.replies_in_fp32(record.parameters, device.memory)
    precision = "fp32" if is_exact else device.precision
    dtype = hardware.DTYPES[precision] if device.kind == "gpu" else None
    return load_model(folder, device.torch, dtype, offline=True).to(device.torch).eval()


def _replies(model: LanguageModel, questions: Questions, batch: Sequence[int], check: Callable[[], None]) -> list[Ids]:
    """Out of memory, it takes half the batch at a time."""
    try:
        return questions.ask(model, batch, check)
    except (RuntimeError, MemoryError) as error:
        if not hardware.is_out_of_memory(error):
            raise
        if len(batch) == 1:
            raise UserError(
                "Out of memory with one question at a time. The run is safe. Use a larger device."
            ) from None
    halves = batch[: len(batch) // 2], batch[len(batch) // 2 :]
    return [reply for half in halves for reply in _replies(model, questions, half, check)]
