"""What differs between kinds of training: their rows, validation and samples. This needs no torch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np

from nanogpt.config.settings import Overrides, Settings
from nanogpt.data import tokenizer as tokenization
from nanogpt.data.chat.template import Segment
from nanogpt.data.corpus import Corpus, Cursor
from nanogpt.data.readers import Piece
from nanogpt.data.source import RULES, Source
from nanogpt.data.split import DatasetStats
from nanogpt.data.stream import Span
from nanogpt.data.tokenizer import FILES, GPT2_SIZE, Tokenizer, Tokens
from nanogpt.errors import Notify, Problem, Remedy, UserError

BPE_TRAINING_BYTES = 100 * 10**6

Arrays = dict[str, np.ndarray]  # the contents of a run's validation file


class Prompt(NamedTuple):
    """What a model is given to go on from."""

    ids: list[int]
    stop_ids: Container[int]
    vocabulary: int  # a model may have more outputs than its tokenizer has tokens
    decode: Callable[[Iterable[int]], Iterator[str]]  # the ids that it generates, as pieces of text
    shown: str = ""  # before those pieces, in a run's samples


@dataclass(frozen=True)
class Measure:
    """A new run's data under one tokenizer: all that its plan needs to know."""

    tokenizer_name: str
    tokenizer: Tokenizer
    tokens: Callable[[int], int]  # in an epoch, at a given context. It may be an estimate,
    counted_tokens: Callable[[int], int]  # and this is slower, but exact unless the data is large
    examples: int | None = None  # to train on. None for running text, which may be cut anywhere.
    lengths: Sequence[int] = ()  # of some of the examples, in tokens
    system_prompt: str | None = None
    has_labels: bool = False  # for answers
    computed_share: Callable[[int, int], float] = lambda context, rows: 1.0  # of a step's tokens
    passages: int = 0  # of documents, about which questions are to be written


@dataclass(frozen=True)
class Survey(ABC):
    """A new run's data, before its tokenizer is known. Each answer depends only on the data and the arguments."""

    stats: DatasetStats
    validation: Source | None
    settings: Settings  # of which only the seed and the share to hold out are final
    asked: Overrides
    parent: Settings | None  # of the run that it starts from
    notify: Notify

    has_examples: ClassVar[bool]

    @property
    def bytes(self) -> int:
        return self.stats.bytes

    @property
    @abstractmethod
    def validation_rows(self) -> tuple[Span, ...]:
        """Of the training data. There are none if the validation has a source of its own."""

    @property
    def is_small_sheet(self) -> bool:
        return False

    @property
    def bar_to_replay(self) -> str | None:
        """What nearly every answer has, and general replies would lack."""
        return None

    @property
    def held_out(self) -> tuple[Span, ...]:
        """Those of them that are not trained on."""
        return self.validation_rows

    @abstractmethod
    def measure(self, settings: Settings, tokenizer: Tokenizer | None) -> Measure:
        """Under a base model's `tokenizer`, or else the one that `settings` ask for."""

    @abstractmethod
    def notices(self, measure: Measure, settings: Settings, text: list[Piece], bytes_per_token: float) -> Iterator[str]:
        """What the user should know before time is spent. `text` is what the run validates on."""

    @abstractmethod
    def preview(self, measure: Measure) -> list[Segment]: ...

    def _new_tokenizer(self, settings: Settings) -> tuple[str, Tokenizer]:
        return choose_tokenizer(settings, self.stats, self.held_out, self.notify, is_asked="tokenizer" in self.asked)


class Task(ABC):
    """A kind of training, for a model with this tokenizer and context."""

    survey: ClassVar[type[Survey]]
    takes_messages: ClassVar[bool]  # the trained model is chatted with, and not given text to continue
    is_packed: ClassVar[bool]  # its rows are laid out as in data/chat/packing.py

    def __init__(
        self,
        tokenizer: Tokenizer,
        context: int,
        system_prompt: str | None = None,
        rules: int = RULES,
        replay: float = 0,
    ) -> None:
        self.tokenizer, self.context, self.system_prompt, self.rules = tokenizer, context, system_prompt, rules
        self.replay_share = replay

    @classmethod
    def fitted(cls, tokenizer: Tokenizer) -> Tokenizer:
        """`tokenizer`, with any tokens and template that the task needs and it lacks."""
        return tokenizer

    @classmethod
    def stop_ids(cls, tokenizer: Tokenizer) -> set[int]:
        """Those that end what the model writes, besides any that it knew before."""
        return set()

    @property
    def token_bytes(self) -> int:
        return 4 if self.is_packed else np.dtype(self.tokenizer.dtype).itemsize

    @abstractmethod
    def stream(
        self, corpus: Corpus, held_out: Sequence[Span], seed: int, start: Cursor
    ) -> Generator[tuple[Cursor, Tokens], None, None]:
        """The endless rows of context + 1 tokens, in an order that depends on these arguments alone."""

    @abstractmethod
    def validation(self, text: Iterable[Piece], notify: Notify = ...) -> tuple[Arrays, float]:
        """What to keep in the validation file, and the bytes of text in each of its labels."""

    @abstractmethod
    def validation_rows(self, arrays: Arrays) -> np.ndarray: ...

    @abstractmethod
    def validation_text(self, arrays: Arrays) -> Iterable[Piece]: ...

    @abstractmethod
    def rows_to_score(self, text: Iterable[Piece], multiple: int, notify: Notify) -> Iterator[tuple[np.ndarray, float]]:
        """All of `text` in groups of rows, best a `multiple` of them, each with the bytes of text in its labels."""

    @abstractmethod
    def sample_prompt(self, asked: str | None, arrays: Arrays) -> Prompt:
        """For the samples that show how the model learns."""


def choose_tokenizer(
    settings: Settings, stats: DatasetStats, held_out: Sequence[Span], notify: Notify, *, is_asked: bool
) -> tuple[str, Tokenizer]:
    """The tokenizer's name, and the tokenizer.

    Unless the user chose it (`is_asked`), token files bring their own, and GPT-2's falls back to bytes offline.
    """
    name, size = settings.tokenizer, settings.vocab_size
    if stats.has_tokens and name == "bpe":
        raise UserError("A BPE cannot be trained on token ids.", Remedy("Set $tokenizer to the one that made them."))
    if stats.has_tokens and not is_asked:
        return _tokenizer_of_ids(stats, notify)
    if name == "bytes":
        return name, tokenization.byte_tokenizer()
    if name == "bpe":
        return name, tokenization.trained_tokenizer(stats.training_texts(held_out, BPE_TRAINING_BYTES), size)
    if name != "gpt2":
        return name, tokenization.hf_tokenizer(name)
    try:
        return name, tokenization.gpt2_tokenizer(size)
    except UserError as error:
        if is_asked:
            raise
        notify(error.problem.after("This run reads plain bytes, and so learns more slowly."))
        return "bytes", tokenization.byte_tokenizer()


def _tokenizer_of_ids(stats: DatasetStats, notify: Notify) -> tuple[str, Tokenizer]:
    source = stats.corpus.source
    if not (source.hub or source.kept):
        folder = Path(source.files[0].path).parent
        if all((folder / name).exists() for name in FILES):
            return str(folder), Tokenizer.load(folder)
        if (folder / "meta.pkl").exists():
            raise UserError(
                f"The ids in {source.name} belong to the vocabulary in meta.pkl, and pickles are never loaded.",
                Remedy("Train on the text itself, and set $tokenizer to bytes."),
            )
    notify(Problem("The data is token ids, taken to be GPT-2's.", Remedy("If they are not, set $tokenizer.")))
    return "gpt2", tokenization.gpt2_tokenizer(GPT2_SIZE)
