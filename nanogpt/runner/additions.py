"""Adds rows, corrections, pairs or documents to an assistant. Old and new become one file, for a new phase."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from nanogpt.config.settings import Objective
from nanogpt.data import questions
from nanogpt.data.answers import Example
from nanogpt.data.corpus import Corpus, Cursor, shuffled
from nanogpt.data.examples import read_examples, trained_on
from nanogpt.data.readers.pairs import takes_pairs
from nanogpt.data.readers.records import Conversation, Message, Piece, Rows, conversations_in
from nanogpt.data.resolve import keep_source
from nanogpt.data.source import Source
from nanogpt.data.split import MOST_ROWS, ChatStats, DatasetStats, validation_text
from nanogpt.data.stream import Span
from nanogpt.data.tasks.chat import TEST_SHARE, Chat
from nanogpt.errors import Notify, Problem, Remedy, UserError
from nanogpt.plan.phases import with_new_rows, with_objective
from nanogpt.plan.plan import passes_for_new_rows
from nanogpt.store import corrections
from nanogpt.store.checkpoint import Checkpoint
from nanogpt.store.record import Record
from nanogpt.store.run import RunFolder
from nanogpt.store.validation import read_validation, write_validation

_TEST = {"role": "test"}  # ends a resting row that is held out


def with_additions(run: RunFolder, current: Checkpoint, files: Sequence[Path], notify: Notify) -> Record:
    """The record with the rows of `files` and the corrections that it lacks. Adding a file again changes nothing."""
    was = current.record
    if not was.task.takes_messages:
        remedy = Remedy("For more text, start a new run from this one with $init_from.")
        raise UserError(f"{run.name} continues text, and only an assistant can be given more rows.", remedy)
    earlier, old = read_rows(run, current)
    rested = list(conversations_in(Corpus(was.data.resting, run.data).pieces())) if was.data.resting else []
    passages = set(questions.Index(old + rested).passages) if was.settings.init_from else None  # it has a writer
    given = read_examples(files, was.settings, notify, takes_pairs=takes_pairs(was.asked), passages=passages)
    has_pairs, had_pairs = any("rejected" in row[-1] for row in given), was.settings.objective == "dpo"
    if has_pairs and not all("rejected" in row[-1] for row in given):
        raise UserError("These files mix pairs with other examples. Add one kind, train, and then add the other.")
    if has_pairs != had_pairs and not was.finished and was.phase.end is not None:
        if not files:
            return was  # corrections wait until the pairs are learnt
        raise UserError(f"{run.name} is still learning other examples. Train it to its end, and then add these.")

    resting = was.data.resting
    if has_pairs != had_pairs:
        resting = _kept(run, was, "resting", [[*row, _TEST] for row in earlier] + old)
        earlier, old = [row[:-1] for row in rested if row[-1] == _TEST], [row for row in rested if row[-1] != _TEST]
    objective: Objective = "dpo" if has_pairs else "documents" if passages else "sft"
    record = with_objective(was.with_data(resting=resting), objective)
    current, settings, old = replace(current, record=record), record.settings, _distinct(old)

    def question(messages: list[Message]) -> tuple[str, ...]:
        return Example.of(messages).key(record.system_prompt)

    def without(rows: Rows, replacements: Rows) -> Rows:
        replaced = set(map(question, replacements))
        return [messages for messages in rows if question(messages) not in replaced]

    known = set(map(_identity, old + earlier * has_pairs))
    corrected = [] if has_pairs else corrections.unlearnt(run.folder, was)
    new = [messages for messages in _distinct(given) if _identity(messages) not in known]
    for correction in corrected:
        new = [*without(new, [correction.messages]), correction.messages]
    fitter = (task := _task(current)).survey.fitter(task.template, settings.context + 1)
    new = [messages for messages in new if list(fitter.fit([messages]))]
    for notice in fitter.notices("new rows"):
        notify(Problem(notice).text)  # without its remedy, since the context cannot be changed now
    learnt = (*was.data.corrections, *(each.id for each in corrected))
    if not new:
        notify("There is no new row to learn.")
        return was.with_data(corrections=learnt)

    # A row that the file repeats as it was stays, even beside another answer to its question.
    repeated = set(map(_identity, without(given, [each.messages for each in corrected])))
    kept = _distinct(without(old, new) + [messages for messages in old if _identity(messages) in repeated])
    held_out = without(earlier, new)
    if has_pairs and len(new) > 1 and not record.data.validation:
        new, count = shuffled(new, settings.seed), min(MOST_ROWS, max(1, round(TEST_SHARE * len(new))))
        held_out, new = new[:count] + held_out, new[count:]
    kind = objective if has_pairs or questions.unwritten(new) else "sft"
    epochs, repeats = passes_for_new_rows(len(kept), len(new), kind, settings.tokens_per_step)
    rows = [row for part in (new, kept, new * (repeats - 1)) for row in shuffled(part, settings.seed)]
    record = with_rows(run, current, held_out, rows)

    what = f"{len(new):,} new {'pair' if has_pairs else 'row'}{'s' * (len(new) > 1)}"
    replaced = f", in place of {len(old) - len(kept):,} old" * (len(kept) < len(old))
    notify(f"It learns {what}{replaced}" + f", together with the other {len(kept):,}" * bool(kept) + ".")
    record = record.with_data(corrections=learnt).replace(cursor=Cursor(epoch=was.cursor.epoch + 1))
    return with_new_rows(record, epochs, has_other_loss=has_pairs != had_pairs)


def read_rows(run: RunFolder, current: Checkpoint) -> tuple[Rows, Rows]:
    """Those that the run only tests on, and those that it trains on."""
    data, seed = current.record.data, current.record.settings.seed
    tests = _task(current).validation_text(read_validation(run)) if data.held_out or data.validation else []
    return list(conversations_in(tests)), trained_on(Corpus(data.train, run.data), data.held_out, seed)


def with_rows(run: RunFolder, current: Checkpoint, held_out: Rows, rows: Rows) -> Record:
    """The record with these as its data. With none `held_out`, it validates on the first of the `rows`."""
    record, task = current.record, _task(current)
    settings, validation = record.settings, record.data.validation
    held_out = [] if validation else held_out
    source = _kept(run, record, "train", held_out + rows).model_copy(update={"objective": settings.objective or "sft"})
    corpus = Corpus(source, run.data)
    spans = () if validation else tuple(_first_rows(corpus, len(held_out) or len(_distinct(rows[:MOST_ROWS]))))
    spared = spans if held_out else ()
    arrays, bytes_per_token = task.validation(validation_text(corpus, validation, spans))
    stats = ChatStats(DatasetStats(corpus, settings.seed), spared, task.template, task.survey.fitter)
    return record.with_data(
        train=source,
        held_out=spared,
        trained_rows=() if held_out else spans,
        validation_digest=write_validation(run.data, arrays),
        bytes_per_token=bytes_per_token,
        tokens=stats.fit(settings.context, task.replay)[0] * (settings.context + 1),
        pairs=len(held_out + rows) * (settings.objective == "dpo"),
        unwritten=len(questions.unwritten(held_out + rows)),
    )


def _first_rows(corpus: Corpus, count: int) -> Iterator[Span]:
    for block, rows in zip(corpus.blocks(0), corpus.shard(0).rows, strict=True):
        if count > 0:
            yield Span(block, 0, min(count, rows))
        count -= rows


def _task(current: Checkpoint) -> Chat:
    task = current.task()
    assert isinstance(task, Chat)
    return task


def _kept(run: RunFolder, record: Record, role: str, rows: Rows) -> Source:
    """A resting source is not redacted, so it has no name of the user's."""
    copy = run.data / f"{role}-{record.step}-{sum(record.lineage.values())}.parquet"
    name = record.data.train.name if role == "train" else "earlier examples"
    return keep_source(name, (Piece(Conversation.of(messages), True) for messages in rows), copy)


def _identity(messages: list[Message]) -> Conversation:
    """A row about a document is the same when it comes back in a table, which does not keep its source."""
    answer = {key: value for key, value in messages[-1].items() if key not in ("source", "short")}
    return Conversation.of([*messages[:-1], answer])


def _distinct(rows: Rows) -> Rows:
    return list({_identity(messages): messages for messages in rows}.values())
