"""The file of a run's validation tokens, and the check that a run's data is what it began on."""

from dataclasses import replace
from pathlib import Path

import xxhash
from safetensors.numpy import load_file, save

from nanogpt.data.corpus import Corpus
from nanogpt.data.restore import has_intact_copy, other_text, restore
from nanogpt.data.selection import find_splits
from nanogpt.data.source import digest
from nanogpt.data.split import DatasetStats, validation_text
from nanogpt.data.tasks.task import Arrays
from nanogpt.data.tokenizer import Tokenizer
from nanogpt.errors import Notify, UserError
from nanogpt.io.files import atomic_write
from nanogpt.store import named_data
from nanogpt.store.checkpoint import Checkpoint
from nanogpt.store.record import VALIDATION_FILE, Data, Record
from nanogpt.store.run import RunFolder


def write_validation(folder: Path, arrays: Arrays) -> str:
    """Returns the file's digest."""
    folder.mkdir(parents=True, exist_ok=True)
    with atomic_write(folder / VALIDATION_FILE) as partial:
        partial.write_bytes(save(arrays))
    return digest(folder / VALIDATION_FILE)


def read_validation(run: RunFolder) -> Arrays:
    return load_file(run.data / VALIDATION_FILE)


def check_validation(run: RunFolder, current: Checkpoint, notify: Notify = lambda _: None) -> Data:
    """Write the file again if it is missing or damaged. Returns the run's data, with any source pinned anew."""
    data, path = current.record.data, run.data / VALIDATION_FILE
    if path.exists() and digest(path) == data.validation_digest:
        return data
    named_data.require_for_validation(run, current.record)
    source = restore(data.validation or data.train, run.data, lambda corpus: _verify(corpus, current, notify))
    if (arrays := _same_validation(Corpus(source, run.data), current)) is None:
        raise other_text(source)
    write_validation(run.data, arrays)
    return data.model_copy(update={"validation" if data.validation else "train": source})


def check_data(run: RunFolder, current: Checkpoint, notify: Notify) -> Record:
    """Make sure that the run goes on with the text that it began on. Returns its record, which may need saving."""
    record, data = current.record, current.record.data
    train = data.train
    if named_data.may_read(run, train):
        train = restore(train, run.data, lambda corpus: _verify(corpus, current, notify))
        if train.name == record.settings.data and (added := _added_files(data)):
            notify(f"This run keeps to the files it began on, and does not read {added[0].name} ({len(added):,} new).")
    elif not has_intact_copy(train, run.data):  # with its own copy of the text, it need not touch the source
        raise named_data.refusal(train, "data")
    if train.hub and train.hub != data.train.hub:
        notify(f"The revision of {train.name} that this run began on is gone. It goes on at {train.hub.revision[:7]}.")
    record = record.with_data(train=train)
    return record.replace(data=check_validation(run, replace(current, record=record), notify))


def readable_data(run: RunFolder, current: Checkpoint, notify: Notify) -> Record:
    """As `check_data`, but a run's own copy will do, even if the file that it was made from has been edited."""
    record = current.record
    if has_intact_copy(record.data.train, run.data):
        return record.replace(data=check_validation(run, current, notify))
    return check_data(run, current, notify)


def _added_files(data: Data) -> list[Path]:
    if data.train.hub or data.train.kept:
        return []
    known = {file.path for source in (data.train, data.validation) if source for file in source.files}
    try:
        return [path for path in find_splits(data.train.name, lambda _: None).train if str(path) not in known]
    except UserError:
        return []


def _verify(corpus: Corpus, current: Checkpoint, notify: Notify) -> None:
    """Compare text of which the run has no digest with what it does have: validation tokens and a token count."""
    data, source = current.record.data, corpus.source
    if data.validation and source.files == data.validation.files:
        return  # only its tokens matter, and `check_validation` compares those
    stats, tokenizer = DatasetStats(corpus, current.record.settings.seed), Tokenizer.load(current.folder)
    try:
        counts = (stats.training_tokens(tokenizer, data.held_out, exact=exact) for exact in (False, True))
        is_counted = current.record.task.is_packed or data.tokens in counts
        is_same = is_counted and (bool(data.validation) or _same_validation(corpus, current) is not None)
    except IndexError:  # a block that was held out is not there
        is_same = False
    if not is_same:
        raise other_text(source)
    notify(
        f"{source.name} was read anew. Its token count{'' if data.validation else ' and its validation text'} "
        "agreed with this run's record. The run has no digest of its text, so the rest could not be checked."
    )


def _same_validation(corpus: Corpus, current: Checkpoint) -> Arrays | None:
    """The contents of the validation file, if `corpus` gives those that the run began with."""
    data = current.record.data
    text = validation_text(corpus, data.validation and corpus.source, data.validation_rows)
    arrays, _ = current.task().validation(text)
    return arrays if xxhash.xxh3_128_hexdigest(save(arrays)) == data.validation_digest else None
