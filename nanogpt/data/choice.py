"""Which tokenizer a new run gets."""

from collections.abc import Sequence
from pathlib import Path

from nanogpt.config.settings import Settings
from nanogpt.data.split import DatasetStats
from nanogpt.data.stream import Span
from nanogpt.data.tokenizer import (
    FILES,
    GPT2_SIZE,
    Tokenizer,
    byte_tokenizer,
    gpt2_tokenizer,
    hf_tokenizer,
    trained_tokenizer,
)
from nanogpt.errors import Notify, Problem, Remedy, UserError

BPE_TRAINING_BYTES = 100 * 10**6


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
        return name, byte_tokenizer()
    if name == "bpe":
        return name, trained_tokenizer(stats.training_texts(held_out, BPE_TRAINING_BYTES), size)
    if name != "gpt2":
        return name, hf_tokenizer(name)
    try:
        return name, gpt2_tokenizer(size)
    except UserError as error:
        if is_asked:
            raise
        notify(error.problem.after("This run reads plain bytes, and so learns more slowly."))
        return "bytes", byte_tokenizer()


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
    return "gpt2", gpt2_tokenizer(GPT2_SIZE)
