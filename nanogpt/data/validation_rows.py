"""Which of a new run's conversations it validates on."""

import bisect
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nanogpt.data.split import DatasetStats
from nanogpt.data.stream import Span
from nanogpt.errors import Problem, Remedy

ROWS_TO_SPARE = 1000  # with fewer conversations each may be a fact to learn, so none is held out
MOST_ROWS = 200  # enough for a steady loss
_MOST_BLOCKS = 64  # that are read for them


class ValidationRows(NamedTuple):
    rows: tuple[Span, ...]
    are_held_out: bool
    total: int  # conversations in the data; an estimate for a dataset that is read in place

    @property
    def notice(self) -> Problem:
        if not self.are_held_out:
            return Problem(
                f"All {self.total:,} conversations are trained on. None is held out, so the validation loss shows how "
                "well they are learnt, and not how new questions go.",
                Remedy("For that, give $val_data or $val_share."),
            )
        return Problem(
            f"{len(self.rows):,} of {self.total:,} conversations, drawn from all through the data, are held out to "
            "validate on, and are never trained on.",
            Remedy("To train on them all, give $val_data."),
        )


def validation_rows(stats: DatasetStats, share: float, seed: int, *, is_asked: bool) -> ValidationRows:
    """One row from each of equal stretches of the data, so that a sorted sheet is sampled evenly.

    A share that the user has asked for is held out of any number of conversations.
    """
    corpus = stats.corpus
    blocks = sorted(stats.blocks[:_MOST_BLOCKS] if corpus.copy else stats.sample)
    ends = list(itertools.accumulate(corpus.shard(block.shard).rows[block.number] for block in blocks))
    total = round(stats.scale * len(stats.pieces))
    are_held_out = is_asked or total >= ROWS_TO_SPARE
    wanted = min(
        max(1, round(share * total)) if are_held_out else total, MOST_ROWS, ends[-1] // (1 + are_held_out) or 1
    )

    def drawn() -> Iterator[Span]:
        edges = np.arange(wanted + 1) * ends[-1] // wanted
        for row in np.random.default_rng(seed).integers(edges[:-1], edges[1:]).tolist():
            index = bisect.bisect_right(ends, row)
            first = row - (ends[index - 1] if index else 0)
            yield Span(blocks[index], first, first + 1)

    return ValidationRows(tuple(drawn()), are_held_out, total)
