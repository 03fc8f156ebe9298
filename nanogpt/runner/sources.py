"""Reads a new run's data, by the columns that the user named or that its parent run read."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from nanogpt.config.settings import COLUMNS, FINEWEB_EDU, Settings
from nanogpt.data.readers import ReadOptions
from nanogpt.data.resolve import resolve_source, resolve_uploads, resolve_validation
from nanogpt.data.source import HUB_PREFIX, Source
from nanogpt.errors import UserError
from nanogpt.io.text_files import Notify


class NoDefaultData(UserError):
    def __init__(self, reason: str) -> None:
        self.reason = reason
        super().__init__(
            f"FineWeb-Edu cannot be read from here. {reason} "
            "The built-in text needs no download: use --data sample, or NANOGPT_DATA=sample for the page."
        )


def read_sources(
    settings: Settings,
    parent: Settings | None,
    folder: Path,
    notify: Notify,
    uploads: Sequence[Path],
    *,
    for_assistant: bool,
) -> tuple[Source, Source | None, dict[str, Any]]:
    """The data to train on, any to validate on, and the settings that were taken from `parent` to read them."""
    own, theirs = (
        each.model_dump(include={*COLUMNS}, exclude_none=True) if each else {} for each in (settings, parent)
    )
    for inherited in _guesses(own, theirs):
        said: list[str] = []
        with suppress(UserError):  # this data has other columns
            found = _read(settings.changed(**inherited), folder, said.append, uploads, for_assistant)
            for notice in said:
                notify(notice)
            return *found, inherited
    return *_read(settings, folder, notify, uploads, for_assistant), {}


def _guesses(own: dict[str, Any], theirs: dict[str, Any]) -> list[dict[str, Any]]:
    """The parent's columns, unless the user has named any; first with its sheet, and then without."""
    columns = {} if own.keys() - {"sheet"} else {key: value for key, value in theirs.items() if key != "sheet"}
    with_sheet = [columns | {"sheet": theirs["sheet"]}] if "sheet" in theirs.keys() - own.keys() else []
    return with_sheet + [columns] * bool(columns)


def _read(
    settings: Settings, folder: Path, notify: Notify, uploads: Sequence[Path], for_assistant: bool
) -> tuple[Source, Source | None]:
    reading, copy = ReadOptions.from_settings(settings.model_dump(), notify), folder / "train.parquet"
    reading = replace(reading, for_assistant=for_assistant and not settings.text_column)
    given = resolve_validation(settings.val_data, reading, copy.with_stem("validation")) if settings.val_data else None
    if uploads:
        return resolve_uploads(uploads, reading, copy, given)
    try:
        train, validation = resolve_source(settings.data, reading, copy, settings.split, given)
    except UserError as error:
        raise (NoDefaultData(str(error)) if settings.data.removeprefix(HUB_PREFIX) == FINEWEB_EDU else error) from None
    if given and given.files == train.files and given.hub == train.hub:
        raise UserError("val_data is the training data itself. Leave it out, and a share is set aside.")
    return train, validation
