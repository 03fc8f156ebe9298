"""The file of a run's validation tokens, and the check that a run's data is what it began on."""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import xxhash
from safetensors.numpy import load_file, save, save_file

from nanogpt.data.chat.packing import Fitter, pack
from nanogpt.data.corpus import Corpus
from nanogpt.data.readers import Piece
from nanogpt.data.readers.records import Message, conversations_in
from nanogpt.data.restore import has_intact_copy, other_text, restore
from nanogpt.data.selection import find_splits
from nanogpt.data.source import digest
from nanogpt.data.split import MAX_VALIDATION_TOKENS, DatasetStats, validation_text, validation_tokens
from nanogpt.data.tokenizer import Tokenizer
from nanogpt.errors import UserError
from nanogpt.io.files import atomic_write
from nanogpt.io.text_files import Notify
from nanogpt.store import named_data
from nanogpt.store.checkpoint import Checkpoint
from nanogpt.store.prompting import chat_template_for
from nanogpt.store.record import VALIDATION_FILE, Data, Record
from nanogpt.store.run import RunFolder


def write_validation(pieces: Iterable[Piece], tokenizer: Tokenizer, folder: Path) -> float:
    """Returns the text's bytes per token."""
    tokens, bytes_per_token = validation_tokens(pieces, tokenizer)
    folder.mkdir(parents=True, exist_ok=True)
    save_file({"tokens": tokens}, folder / VALIDATION_FILE)
    return bytes_per_token


def write_chat_validation(pieces: Iterable[Piece], fitter: Fitter, folder: Path) -> float:
    """Returns the bytes per token of the assistant's text."""
    tensors, bytes_per_token = _chat_tensors(pieces, fitter)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / VALIDATION_FILE)
    return bytes_per_token


def validation_conversations(run: RunFolder) -> list[list[Message]]:
    return list(json.loads(load_file(run.data / VALIDATION_FILE)["conversations"].tobytes()))


def _chat_tensors(pieces: Iterable[Piece], fitter: Fitter) -> tuple[dict[str, np.ndarray], float]:
    """Packed rows, and the conversations in them as JSON: samples and other models' scores need the text."""
    kept, rendered, tokens = [], [], 0
    for messages in conversations_in(pieces):
        for each in fitter.fit([messages]):
            kept.append(messages)
            rendered.append(each)
            tokens += len(each.ids)
        if tokens >= MAX_VALIDATION_TOKENS:
            break
    if not (labels := sum(int(each.is_label.sum()) for each in rendered)):
        raise UserError(
            f"No conversation to validate on fits the context of {fitter.row - 1:,} tokens. "
            "Raise context or val_share, or give val_data."
        )
    text = np.frombuffer(json.dumps(kept, ensure_ascii=False).encode(), np.uint8)
    size = sum(each.label_bytes for each in rendered)
    return {"rows": pack(rendered, fitter.row), "conversations": text}, size / labels


def check_validation(run: RunFolder, current: Checkpoint, notify: Notify = lambda _: None) -> Data:
    """Write the file again if it is missing or damaged. Returns the run's data, with any source pinned anew."""
    data, path = current.record.data, run.data / VALIDATION_FILE
    if path.exists() and digest(path) == data.validation_digest:
        return data
    named_data.require_for_validation(run, current.record)
    source = restore(data.validation or data.train, run.data, lambda corpus: _verify(corpus, current, notify))
    if not _remake_validation(Corpus(source, run.data), current, path):
        raise other_text(source)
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
    record = record.replace(data=data.model_copy(update={"train": train}))
    return record.replace(data=check_validation(run, replace(current, record=record), notify))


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
        is_counted = bool(source.chat) or data.tokens in counts
        is_same = is_counted and (bool(data.validation) or _remake_validation(corpus, current, None))
    except IndexError:  # a block that was held out is not there
        is_same = False
    if not is_same:
        raise other_text(source)
    notify(
        f"{source.name} was read anew. Its token count{'' if data.validation else ' and its validation text'} "
        "agreed with this run's record. The run has no digest of its text, so the rest could not be checked."
    )


def _remake_validation(corpus: Corpus, current: Checkpoint, path: Path | None) -> bool:
    """Whether `corpus` gives the validation tokens that the run began with. If so they are saved at `path`."""
    data = current.record.data
    pieces = validation_text(corpus, data.validation and corpus.source, data.validation_rows)
    tokenizer = Tokenizer.load(current.folder)
    if current.record.is_chat:
        fitter = Fitter(chat_template_for(current.record, tokenizer), current.record.settings.context + 1)
        content = save(_chat_tensors(pieces, fitter)[0])
    else:
        content = save({"tokens": validation_tokens(pieces, tokenizer)[0]})
    is_same = xxhash.xxh3_128_hexdigest(content) == data.validation_digest
    if is_same and path:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as partial:
            partial.write_bytes(content)
    return is_same
