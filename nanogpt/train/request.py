"""What goes into a chunk and what comes out: paths and plain values, since both cross a fork."""

from dataclasses import dataclass
from pathlib import Path

from nanogpt.data.corpus import Cursor
from nanogpt.store.run import RunFolder


@dataclass(frozen=True)
class Window:
    """A file of prepared tokens."""

    path: Path
    cursor: Cursor  # of its first token
    start: int  # that token's position in the run's whole stream
    length: int

    @property
    def end(self) -> int:
        return self.start + self.length

    def cursor_at(self, position: int) -> Cursor:
        return self.cursor._replace(offset=self.cursor.offset + position - self.start)


@dataclass(frozen=True)
class ChunkRequest:
    id: str
    run: RunFolder
    start_id: str  # of the Start that holds the run's lock; once that is gone, the chunk may write nothing
    checkpoint: Path
    windows: tuple[Window, ...]
    token_bytes: int
    steps: int  # at most
    seconds: float  # at most, from the moment the device is granted
    later_steps: int | None  # in each later chunk, for planning a budget; None fills CHUNK_SECONDS
    held_seconds: float  # by the run so far, counting chunks that saved nothing
    eager: bool = False  # compiling has failed in this Start, so this chunk does not try it
