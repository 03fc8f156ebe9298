"""Takes the user's text and paths out of a run's record and results, and puts them back."""

import re
from collections.abc import Mapping
from typing import Any

from nanogpt.config.settings import COLUMNS, FINEWEB_EDU, HUB_PREFIX, REPO_ID, Settings
from nanogpt.data.readers.records import ChatColumns
from nanogpt.data.source import FrozenModel, Source
from nanogpt.store import checkpoint, corrections, metrics, report, scores
from nanogpt.store.checkpoint import Checkpoint
from nanogpt.store.inventory import Files, named
from nanogpt.store.record import PRIVATE, Record

WITHHELD = "withheld.json"
SAMPLES = "samples.jsonl"
SCORES = "scores-with-files.json"
REPORT = "report-with-rows.json"

_PUBLIC_NAME = rf"({HUB_PREFIX})?{REPO_ID}|gpt2|bpe|bytes"  # of a model or a tokenizer; a folder's is absolute


class Withheld(FrozenModel):
    """The values that `redact` took out of a record."""

    settings: dict[str, Any]
    asked: dict[str, Any]
    sources: dict[str, Source]  # by their field of `Data`


def redact(record: Record) -> tuple[Record, Withheld | None]:
    """The record as anyone may read it. Sizes and digests stay, so whoever has the data can go on with it."""
    if record.settings.share_data:
        return record, None
    data, stand_ins = record.data, _stand_ins(record)
    sources = {role: each for role in ("train", "validation") if (each := getattr(data, role)) and _is_private(each)}
    withheld = Withheld(
        settings={
            key: value for key, stand_in in stand_ins.items() if (value := getattr(record.settings, key)) != stand_in
        },
        asked={key: value for key, value in record.asked.items() if key in stand_ins},
        sources=sources,
    )
    if not (withheld.settings or withheld.asked or sources):
        return record, None
    public = record.replace(
        settings=record.settings.model_copy(update=stand_ins),
        asked={key: value for key, value in record.asked.items() if key not in stand_ins},
        data=data.model_copy(update={role: _redacted(source) for role, source in sources.items()}),
        is_redacted=True,
    )
    return public, withheld


def restore(public: Record, withheld: Withheld) -> Record:
    """Raises `ValueError` if the two do not make a record."""
    values = public.model_dump()
    values["settings"] |= withheld.settings
    values["asked"] |= withheld.asked
    values["data"] |= withheld.sources
    return Record.model_validate(values | {"is_redacted": False})


def divide(snapshot: Checkpoint) -> tuple[Checkpoint, Files]:
    """Make a snapshot with its results fit to publish. Returns it, and the files that hold what was taken out."""
    folder, (public, withheld) = snapshot.folder, redact(snapshot.record)
    taken = []
    if withheld:
        (folder / WITHHELD).write_text(withheld.model_dump_json(indent=1), encoding="utf-8")
        taken.append(WITHHELD)
    if not public.settings.share_data:
        taken += [SCORES] * scores.hide_files(folder, PRIVATE, folder / SCORES)
        taken += [SAMPLES] * metrics.take_samples(folder / metrics.FILE, folder / SAMPLES)
    if whole := report.file_in(folder).read():
        (folder / report.FILE).replace(folder / REPORT)
        (folder / report.FILE).write_text(whole.figures().model_dump_json(indent=1), encoding="utf-8")
        taken += [REPORT] * bool(whole.rows)
    taken += [corrections.FILE] * (folder / corrections.FILE).exists()
    checkpoint.rewrite(snapshot, public)
    return Checkpoint.read(folder), named(folder, taken)


def has_public_samples(record: Record) -> bool:
    """A sample can quote the data, the base's data and its prompt. Only ours are known to be public."""
    settings = record.settings
    is_ours = record.data.train.is_sample or record.data.train.name == FINEWEB_EDU
    return is_ours and not settings.init_from and settings.sample_prompt == _default("sample_prompt")


def _stand_ins(record: Record) -> Mapping[str, Any]:
    """What takes the place of each private setting."""
    settings, data = record.settings, record.data
    is_private = {
        "data": _is_private(data.train),
        "val_data": settings.val_data and data.validation and _is_private(data.validation),
        "init_from": settings.init_from and not re.fullmatch(_PUBLIC_NAME, settings.init_from),
        "tokenizer": not re.fullmatch(_PUBLIC_NAME, settings.tokenizer),
        "system_prompt": settings.system_prompt,
    }
    texts = ("sample_prompt", *(COLUMNS if any(map(_is_private, data.sources)) else ()))
    return {key: PRIVATE for key in is_private if is_private[key]} | {key: _default(key) for key in texts}


def _default(key: str) -> Any:
    return Settings.model_fields[key].default


def _is_private(source: Source) -> bool:
    return not (source.hub or source.is_sample)


def _redacted(source: Source) -> Source:
    blank = {"path": source.copy_name if source.kept else PRIVATE, "modified": 0, "column": None}
    files = tuple(file.model_copy(update=blank) for file in source.files)
    columns = {"column": None, "sheet": None, "layout": None, "chat": source.chat and ChatColumns()}
    return source.model_copy(update={"name": PRIVATE, "files": files} | columns)
