"""A text file is one document."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from nanogpt.data.readers.records import PIECE_LENGTH, Piece, ReadOptions
from nanogpt.data.tokenizer import cut
from nanogpt.io.text_files import read_text


def read_plain(path: Path, reading: ReadOptions) -> Iterator[Piece]:
    blocks = read_text(path, reading.encoding, reading.notify)
    rest = next(blocks, "") + next(blocks, "")
    if not rest.strip() and len(rest) < 2**20:
        reading.notify(f"{path.name} has no text in it.")
        return
    for text in itertools.chain([""], blocks):
        *whole, rest = cut(rest + text, PIECE_LENGTH)
        yield from (Piece(piece, False) for piece in whole)
    yield Piece(rest.removesuffix("\x1a"), True)  # DOS's end-of-file mark
