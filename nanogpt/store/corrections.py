"""corrections.json: an assistant's corrected answers, for the next Start to learn. It is private."""

import time
import uuid
from pathlib import Path

from filelock import FileLock
from pydantic import Field

from nanogpt.data.readers.records import Message
from nanogpt.data.source import FrozenModel
from nanogpt.errors import UserError
from nanogpt.io.files import atomic_write
from nanogpt.store.live import StatusFile
from nanogpt.store.record import Record

FILE = "corrections.json"
MAX_CHARACTERS = 20_000


class Correction(FrozenModel):
    id: str = Field(default_factory=lambda: uuid.uuid4().hex[:12])
    written_at: float = Field(default_factory=time.time, allow_inf_nan=False)
    question: str
    answer: str
    system: str = ""

    @property
    def messages(self) -> list[Message]:
        turns = {"system": self.system, "user": self.question, "assistant": self.answer}
        return [{"role": role, "content": content} for role, content in turns.items() if content]


class _File(FrozenModel):
    corrections: list[Correction] = []
    removed: list[str] = []  # so that another copy of the file does not bring them back


def read(folder: Path) -> list[Correction]:
    """The oldest first."""
    return _read(folder).corrections


def unlearnt(folder: Path, record: Record) -> list[Correction]:
    return [each for each in read(folder) if each.id not in record.data.corrections]


def add(folder: Path, question: str, answer: str, system: str = "") -> None:
    texts = [text.strip().encode(errors="replace").decode() for text in (question, answer, system)]
    if not all(texts[:2]):
        raise UserError("A correction needs both a question and its right answer.")
    if max(map(len, texts)) > MAX_CHARACTERS:
        raise UserError(f"A correction's question and answer each take at most {MAX_CHARACTERS:,} characters.")
    _join(folder, _File(corrections=[Correction(question=texts[0], answer=texts[1], system=texts[2])]))


def remove(folder: Path, id: str) -> None:
    _join(folder, _File(removed=[id]))


def merge(source: Path, target: Path) -> list[str]:
    """Add what one folder's file knows to another's. Returns the file's name, if there is one."""
    if (source / FILE).exists():
        _join(target, _read(source))
    return [FILE] * (target / FILE).exists()


def _read(folder: Path) -> _File:
    return StatusFile(folder / FILE, _File).read() or _File()


def _join(folder: Path, other: _File) -> None:
    with FileLock(folder / ".corrections-lock"), atomic_write(folder / FILE) as partial:
        ours = _read(folder)
        removed = sorted({*ours.removed, *other.removed})
        known = {each.id: each for each in ours.corrections + other.corrections}
        kept = sorted((each for each in known.values() if each.id not in removed), key=lambda each: each.written_at)
        partial.write_text(_File(corrections=kept, removed=removed).model_dump_json(indent=1), encoding="utf-8")
