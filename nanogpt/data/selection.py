"""Which of a folder's, a glob's or an upload's files are data, and which split each belongs to."""

import codecs
import glob
import itertools
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from nanogpt.data.readers import DOCUMENT_FORMATS, FORMATS, RECORD_FORMATS, UNREAD_FORMATS, format_of
from nanogpt.data.readers.records import TODAYS_RULES, Rules
from nanogpt.data.tokenizer import FILES as TOKENIZER_FILES
from nanogpt.errors import Notify, Problem, Remedy, UserError

SPLIT_WORDS = {  # those of `datasets`
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_WORD_BREAK = re.compile(r"[-._ 0-9]")
_ENDING = re.compile(r"-\d+-of-\d+.*|\.[a-z]+(\.gz|\.zst)?$")  # a shard's number and hash, or the format
_FILLERS = ("", "data", "dataset", "set", "split", "part")
_RUN_MARKS = {".holder.json", ".activity.json"}  # a run has these before it has a checkpoint
_PAGE_PARTS = (".css", ".js", ".map", ".svg", ".xml", ".download", ".webmanifest")  # saved with a web page

Listing = Mapping[Path, Sequence[str]]  # each file, and the parts of its path below what the user named


class Splits(NamedTuple):
    train: list[Path]
    validation: list[Path]
    test: list[Path]


def list_files(name: str) -> Listing:
    """All that a path or a glob stands for, in a fixed order, less hidden files and runs' folders."""
    path = Path(os.path.expanduser(name)).absolute()  # noqa: PTH111, unlike Path's, these calls never raise
    if os.path.isfile(path):  # noqa: PTH113
        return {path: ()}
    if os.path.isdir(path):  # noqa: PTH112
        root, found = path, list(_walk(path))
    else:
        pattern = Path(os.path.expanduser(name))  # noqa: PTH111
        root = Path(*itertools.takewhile(lambda part: not glob.has_magic(part), pattern.parts)).absolute()
        found = [Path(file).absolute() for file in glob.glob(str(pattern), recursive=True)]  # noqa: PTH207
        folders = {parent for folder in {file.parent for file in found} for parent in (folder, *folder.parents)}
        runs = {folder for folder in folders if root in folder.parents and _is_run(folder)}
        found = [file for file in found if not runs or runs.isdisjoint(file.parents)]
    return {file: file.parts[len(root.parts) :] for file in sorted(found) if os.path.isfile(file)}  # noqa: PTH113


def _walk(root: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(root):
        folder = Path(parent)
        folders[:] = [name for name in folders if not _is_hidden(name) and not _is_run(folder / name)]
        yield from (folder / name for name in names if not _is_hidden(name))


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "~$", "__MACOSX"))


def _is_run(folder: Path) -> bool:
    return any(os.path.exists(folder / mark) for mark in _RUN_MARKS) or any(folder.glob("checkpoint-*/run.json"))  # noqa: PTH110


def find_splits(
    name: str, notify: Notify, leave_out: Collection[Path] = (), rules: Rules = TODAYS_RULES, shown: str = ""
) -> Splits:
    """The data that a path or a glob stands for, without the files in `leave_out`."""
    listing = list_files(name)
    if not listing and not os.path.isdir(name):  # noqa: PTH112
        raise UserError(
            f"There is no file or folder {printable(name)}. A source is a path, OWNER/NAME on the Hub, or `sample`."
        )
    if list(listing.values()) == [()]:  # a file that is named is read, whatever it is called
        (path,) = _checked(list(listing))
        validation = path.with_name("val.bin")
        return Splits([path], [validation] if path.name == "train.bin" and validation.exists() else [], [])
    if leave_out:
        identities = {_identity(path) for path in leave_out}
        listing = {path: parts for path, parts in listing.items() if _identity(path) not in identities}
        if not listing:
            raise UserError(
                "The validation data is the training data itself.",
                Remedy("Leave out $val_data, and a share is set aside."),
            )
    is_glob = not os.path.isdir(os.path.expanduser(name))  # noqa: PTH111, PTH112
    name, data = printable(shown or name), _checked(_data_files(list(listing), rules, is_glob=is_glob))
    if not data:
        raise UserError(f"{name} holds no data. The formats are plain text, {', '.join(FORMATS)} and .bin.")
    if skipped := sorted(listing.keys() - set(data)):
        notify(f"{name}: passed over {_by_kind(skipped)}. To read other text files, name them with a glob.")
    return split_by_name({path: listing[path] for path in data}, rules)


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _data_files(files: Sequence[Path], rules: Rules, *, is_glob: bool) -> list[Path]:
    """The first that there is of: train.bin, data formats, token files, zips, other text, workbooks, a README.

    Documents go with text files, but not with tables or records, which they are more likely to describe. If there are
    only formats that are not read, those are returned, to be refused by name.
    """
    files = [file for file in files if file.name not in TOKENIZER_FILES]
    if any(file.name == "train.bin" for file in files):
        return [file for file in files if file.name in ("train.bin", "val.bin")]
    content = [file for file in files if file.stem.upper() not in ("README", "LICENSE")]
    documents = {file for file in content if format_of(file) in DOCUMENT_FORMATS and rules.knows_documents}
    unread = {file for file in content if format_of(file) in UNREAD_FORMATS and rules.knows_documents}
    formats = {*FORMATS} - {".xlsx", *DOCUMENT_FORMATS}

    def is_text(file: Path) -> bool:
        is_page_part = bool(documents) and not is_glob and format_of(file) in _PAGE_PARTS
        return file in documents or (file not in unread and not is_page_part and _is_text(file))

    usual = {file for file in content if format_of(file) in formats or (is_glob and is_text(file))}
    if usual and not any(format_of(file) in RECORD_FORMATS for file in usual):
        usual |= documents
    return (
        [file for file in content if file in usual]
        or [file for file in content if file.suffix == ".bin"]
        or [file for file in content if file.suffix.lower() == ".zip"]
        or [file for file in content if is_text(file)]
        or [file for file in content if format_of(file) == ".xlsx"]
        or [file for file in files if format_of(file) in (FORMATS if rules.knows_documents else {*formats, ".xlsx"})]
        or sorted(unread)
    )


def _is_text(path: Path) -> bool:
    """Whether a file of no known format starts as UTF-8 text."""
    try:
        with path.open("rb") as file:
            return path.suffix != ".bin" and "\0" not in codecs.getincrementaldecoder("utf-8")().decode(file.read(8192))
    except (OSError, UnicodeDecodeError):
        return False


def _checked(paths: list[Path]) -> list[Path]:
    for path in paths:
        if printable(str(path)) != str(path):
            raise UserError(f"The name {printable(str(path))} is not UTF-8, so a run cannot record it. Rename it.")
        if not os.access(path, os.R_OK):
            raise UserError(f"{path} cannot be read: permission denied.")
    return paths


def printable(name: str) -> str:
    return os.fsencode(name).decode(errors="backslashreplace")


def _by_kind(files: Sequence[Path]) -> str:
    kinds = Counter(file.suffix.lower() or "with no suffix" for file in files)
    example = {file.suffix.lower() or "with no suffix": file.name for file in reversed(files)}
    counts = [f"{count:,} {kind} ({example[kind]}{', …' * (count > 1)})" for kind, count in kinds.most_common(8)]
    total = f"{len(files):,} {'file' if len(files) == 1 else 'files'}"
    return printable(f"{total}: {', '.join(counts)}{' and other kinds' * (len(kinds) > len(counts))}")


def split_by_name(listing: Listing, rules: Rules = TODAYS_RULES) -> Splits:
    """A file is held out if it, or a folder that it is in, is named for a split beside one named for training."""
    names = {path: [_Name.of(parts[:end]) for end in range(1, len(parts) + 1)] for path, parts in listing.items()}
    training = {name for each in names.values() for name in each if name.split == "train"}
    splits = Splits([], [], [])
    for path, each in names.items():
        held_out = (n.split for n in each if n.split and (n.has_sibling(training) or not rules.pairs_splits))
        getattr(splits, next(held_out, "train")).append(path)
    return splits if splits.train else Splits(list(listing), [], [])


class _Name(NamedTuple):
    """Of a file or a folder."""

    parent: tuple[str, ...]
    split: str  # the one that it has a word for, if any
    subject: frozenset[str]  # its other words
    is_phrase: bool

    @classmethod
    def of(cls, parts: Sequence[str]) -> "_Name":
        words = set(_WORD_BREAK.split(parts[-1].lower()))
        split = next((split for split, names in SPLIT_WORDS.items() if not words.isdisjoint(names)), "")
        subject = set(_WORD_BREAK.split(_ENDING.sub("", parts[-1].lower()))) - {*SPLIT_WORDS.get(split, ()), *_FILLERS}
        return cls(tuple(parts[:-1]), split, frozenset(subject), " " in parts[-1])

    def has_sibling(self, training: Collection["_Name"]) -> bool:
        """`faq_test` goes with `faq_train` or `train`, and `test` with either. `blood test` goes with neither."""
        is_short = len(self.subject) == 1 and not self.is_phrase
        return self.split != "train" and any(
            self.subject in (other.subject, frozenset()) or (is_short and not other.subject)
            for other in training
            if other.parent == self.parent
        )


def for_training(splits: Splits, notify: Notify, *, has_validation: bool = False) -> tuple[list[Path], list[Path]]:
    """The files to train on, and those to validate on unless the user `has_validation` of their own."""
    train, validation, test = splits
    if len(train) > 1 and (unpaired := [path for path in train if _Name.of([path.name]).split not in ("", "train")]):
        notice = f"Trained on, as no training file is named to match: {some(unpaired)}."
        notify(Problem(notice, Remedy("To hold one out, use $val_data.")))
    if has_validation:
        validation, test = [], validation + test
    if validation:
        notify(f"Held out by name, to validate on: {some(validation)}.")
    if test:
        notify(f"Held out by name, and left alone: {some(test)}.")
    return train, validation


def for_validation(splits: Splits) -> list[Path]:
    """Of a source that is named to validate on: its validation files, if it has some."""
    names = {path: _Name.of([path.name]) for path in splits.train}
    named = [path for path, name in names.items() if name.split == "validation" and not name.subject]
    return splits.validation or named or splits.train


def some(paths: Sequence[Path]) -> str:
    return ", ".join(path.name for path in paths[:3]) + (f" and {len(paths) - 3:,} more" if len(paths) > 3 else "")
