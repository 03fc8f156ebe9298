"""What a user should know about a new run's text before time is spent on it."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from nanogpt.data.readers import Piece
from nanogpt.data.shards import joined, size_of
from nanogpt.data.split import DatasetStats, up_to
from nanogpt.data.stream import Span
from nanogpt.data.tokenizer import trained_tokenizer
from nanogpt.errors import Problem, Remedy

_END_MARKERS = re.compile(r"<\|(?:endoftext|end_of_text|im_end|eot_id)\|>|</s>|<eos>")
_COMPARED_BYTES = 100 * 10**6  # of training text on this disk
_COMPARED_LENGTH = 4096  # of a document, so that one which spans blocks is known by its start
_FAIR_BYTES_PER_TOKEN = 2.5  # below this, a BPE is tried
_TRIAL_BYTES = 300_000


def overlap(stats: DatasetStats, held_out: Sequence[Span], validation: Iterable[Piece]) -> Iterator[str]:
    documents = list(_starts(validation))
    unseen, is_streamed = set(documents), stats.corpus.source.hub and not stats.corpus.copy
    blocks = stats.training_blocks(held_out, _COMPARED_BYTES)
    for pieces in itertools.islice(blocks, len(stats.sample) if is_streamed else None):
        unseen.difference_update(_starts(pieces))
    if shared := sum(document not in unseen for document in documents):
        yield (
            f"At least {shared:,} of {len(documents):,} validation documents are in the training data too, "
            "so the validation loss will look better than it is. Remove the duplicates."
        )


def _starts(pieces: Iterable[Piece]) -> Iterator[str | bytes]:
    for content, _ in joined(pieces):
        start = content[:_COMPARED_LENGTH]
        yield start if isinstance(start, str) else start.astype("<u4").tobytes()


def end_markers(stats: DatasetStats) -> Iterator[str]:
    texts = (content for content, _ in joined(stats.pieces) if isinstance(content, str))
    for marker, count in Counter(marker for text in texts for marker in _END_MARKERS.findall(text)).most_common(1):
        yield (
            f"The text spells out {marker} ({count:,} seen). That is learnt as ordinary characters, and ends no "
            "document. If it separates documents, give each its own row or file."
        )


def tokenizer_fit(
    stats: DatasetStats, held_out: Sequence[Span], validation: Iterable[Piece], bytes_per_token: float, size: int
) -> Iterator[str]:
    """Compares the default tokenizer with a BPE of the same size that is trained on a little of the text."""
    if bytes_per_token >= _FAIR_BYTES_PER_TOKEN or stats.has_tokens or stats.corpus.source.is_sample:
        return
    trial = trained_tokenizer(up_to(_TRIAL_BYTES, stats.training_texts(held_out, _TRIAL_BYTES), size_of), size)
    texts = list(up_to(_TRIAL_BYTES, (text for text, _ in joined(validation) if isinstance(text, str)), size_of))
    tokens = sum(len(trial.encode(text)) + 1 for text in texts)
    if tokens and (better := sum(map(size_of, texts)) / tokens) >= 1.5 * bytes_per_token:
        yield Problem(
            f"GPT-2's tokenizer suits this text badly: {bytes_per_token:.1f} bytes a token, against about "
            f"{better:.1f} with a BPE that is trained on it.",
            Remedy("Set $tokenizer to bpe to cover that much more text in the same time."),
        )
