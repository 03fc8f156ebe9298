"""Adds rows and corrections to an assistant. Old and new rows become one file, on which a new phase trains."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from nanogpt.data.answers import Example
from nanogpt.data.chat.packing import Fitter
from nanogpt.data.corpus import Corpus, Cursor, shuffled
from nanogpt.data.examples import read_examples, trained_on
from nanogpt.data.readers.records import Conversation, Message, Piece, conversations_in
from nanogpt.data.resolve import keep_source
from nanogpt.data.split import MOST_ROWS, ChatStats, DatasetStats, validation_text
from nanogpt.data.stream import Span
from nanogpt.data.tasks.chat import Chat
from nanogpt.errors import Notify, Problem, Remedy, UserError
from nanogpt.plan.phases import passes_for_new_rows, with_new_rows
from nanogpt.store import corrections
from nanogpt.store.checkpoint import Checkpoint
from nanogpt.store.record import Data, Record
from nanogpt.store.run import RunFolder
from nanogpt.store.validation import read_validation, write_validation

Rows = list[list[Message]]


def with_additions(run: RunFolder, current: Checkpoint, files: Sequence[Path], notify: Notify) -> Record:
    """The record with the rows of `files` and the corrections that it lacks. Adding a file again changes nothing."""
    record, task = current.record, current.task()
    if not isinstance(task, Chat):
        remedy = Remedy("For more text, start a new run from this one with $init_from.")
        raise UserError(f"{run.name} continues text, and only an assistant can be given more rows.", remedy)
    data, settings, corrected = record.data, record.settings, corrections.unlearnt(run.folder, record)

    def question(messages: list[Message]) -> tuple[str, ...]:
        return Example.of(messages).key(record.system_prompt)

    def without(rows: Rows, replacements: Rows) -> Rows:
        replaced = set(map(question, replacements))
        return [messages for messages in rows if question(messages) not in replaced]

    given = _distinct(read_examples(files, settings, notify))
    old = _distinct(trained_on(Corpus(data.train, run.data), data.held_out, settings.seed))
    known = set(map(Conversation.of, old))
    new = [messages for messages in given if Conversation.of(messages) not in known]
    for correction in corrected:
        new = [*without(new, [correction.messages]), correction.messages]
    fitter = Fitter(task.template, settings.context + 1)
    new = [messages for messages in new if list(fitter.fit([messages]))]
    for notice in fitter.notices("new rows"):
        notify(Problem(notice).text)  # without its remedy, since the context cannot be changed now
    learnt = (*data.corrections, *(each.id for each in corrected))
    if not new:
        notify("There is no new row to learn.")
        return record.replace(data=data.model_copy(update={"corrections": learnt}))

    # A row that the file repeats as it was stays, even beside another answer to its question.
    repeated = [messages for messages in given if Conversation.of(messages) in known]
    kept = _distinct(without(old, new) + without(repeated, [each.messages for each in corrected]))
    earlier = list(conversations_in(task.validation_text(read_validation(run)))) if data.held_out else []
    held_out = without(earlier, new)
    epochs, repeats = passes_for_new_rows(len(kept), len(new))
    first = held_out or shuffled(new, settings.seed) + shuffled(kept, settings.seed)[:MOST_ROWS]
    rest = _distinct(first + new + kept)[len(first) :] + new * (repeats - 1)
    rows = first + shuffled(rest, settings.seed)

    copy = run.data / f"train-{record.step}-{len(record.lineage)}.parquet"
    source = keep_source(data.train.name, (Piece(Conversation.of(messages), True) for messages in rows), copy)
    corpus = Corpus(source, run.data)
    spans = (
        () if data.validation else tuple(_first_rows(corpus, len(first) if held_out else min(len(first), MOST_ROWS)))
    )
    spared = spans if held_out else ()
    arrays, bytes_per_token = task.validation(validation_text(corpus, data.validation, spans))
    packed_rows, *_ = ChatStats(DatasetStats(corpus, settings.seed), spared, task.template).fit(
        settings.context, task.replay
    )
    data = Data(
        train=source,
        validation=data.validation,
        held_out=spared,
        trained_rows=() if held_out else spans,
        validation_digest=write_validation(run.data, arrays),
        bytes_per_token=bytes_per_token,
        tokens=packed_rows * (settings.context + 1),
        replay_digest=data.replay_digest,
        corrections=learnt,
    )
    replaced = f", in place of {len(old) - len(kept):,} old" * (len(kept) < len(old))
    notify(f"It learns {len(new):,} new row{'s' * (len(new) > 1)}{replaced}, together with the other {len(kept):,}.")
    return with_new_rows(record.replace(data=data, cursor=Cursor(epoch=record.cursor.epoch + 1)), epochs)


def _distinct(rows: Rows) -> Rows:
    return list({Conversation.of(messages): messages for messages in rows}.values())


def _first_rows(corpus: Corpus, count: int) -> Iterator[Span]:
    for block, rows in zip(corpus.blocks(0), corpus.shard(0).rows, strict=True):
        if count > 0:
            yield Span(block, 0, min(count, rows))
        count -= rows
