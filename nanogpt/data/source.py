"""A source of data, pinned so that a run sees the same text whenever and wherever it resumes."""

import hashlib
import operator
from pathlib import Path

import xxhash
from pydantic import BaseModel, ConfigDict, Field

from nanogpt.config.settings import SAMPLE, Objective
from nanogpt.data.readers.records import ChatColumns, Layout
from nanogpt.errors import Remedy, UserError

RULES = 3  # stamped on each new source. Raise it when any input comes to give other tokens: see `earlier_rules`.


class DataChanged(UserError):
    def __init__(self, problem: str) -> None:
        remedy = Remedy("Restore the data, or start a new run from this one with $init_from.")
        super().__init__(f"{problem} The run is untouched.", remedy)


class FrozenModel(BaseModel):
    """Immutable, and stored as JSON."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class File(FrozenModel):
    path: str
    size: int
    digest: str = ""  # of a local file's content, or the Hub's hash of a file of its own
    modified: int = 0  # ns; while this and the size are unchanged, the file is not hashed again
    blocks: int | None = None  # if known, a resume need not fetch this file's footer to know the order
    column: str | None = Field(None, exclude_if=operator.not_)  # the text's, in parquet that is read in place

    @classmethod
    def local(cls, path: Path) -> "File":
        status = path.stat()
        return cls(path=str(path), size=status.st_size, digest=digest(path), modified=status.st_mtime_ns)


class HubSplit(FrozenModel):
    repo: str
    config: str  # empty if the files were chosen here, and not by `datasets`
    split: str
    revision: str
    licence: str | None = None


class Source(FrozenModel):
    name: str
    files: tuple[File, ...]
    hub: HubSplit | None = None
    column: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    rules: int = Field(RULES, le=RULES)
    # The run's converted copy of a source that cannot be read in place. A record may come from the Hub, so
    # only these names are allowed.
    copy_name: str | None = Field(None, pattern=r"^(train|validation|resting)(-[0-9]{1,19}){0,2}\.parquet$")
    kept: bool = False  # there is no original, as with an upload, so `files` describes the copy
    copy_digest: str = Field("", exclude_if=operator.not_)  # of the copy's bytes, if the run recorded it
    text_digest: str = Field("", exclude_if=operator.not_)  # of its pieces, however they are stored; likewise
    masked: bool = Field(False, exclude_if=operator.not_)  # token ids whose attention_mask is 0 are left out
    chat: ChatColumns | None = Field(None, exclude_if=operator.not_)  # set if it holds conversations
    objective: Objective = Field("sft", exclude_if=lambda name: name == "sft")  # what its rows are for
    layout: Layout | None = Field(None, exclude_if=operator.not_)  # of conversations that are read in place

    @property
    def is_sample(self) -> bool:
        return self.kept and self.name == SAMPLE

    @property
    def is_upload(self) -> bool:
        return self.kept and not self.is_sample


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
