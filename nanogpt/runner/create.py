"""Makes a new run: reads its data, has it planned, and saves step 0."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nanogpt.backends.local import Backend
from nanogpt.config.settings import COLUMNS, FINEWEB_EDU, HUB_PREFIX, Overrides, Settings, typed
from nanogpt.data.chat.template import Segment
from nanogpt.data.corpus import Corpus
from nanogpt.data.readers import ReadOptions
from nanogpt.data.readers.pairs import takes_pairs
from nanogpt.data.resolve import resolve_source, resolve_uploads, resolve_validation
from nanogpt.data.source import Source
from nanogpt.data.split import DatasetStats, validation_text
from nanogpt.data.tasks import task_of
from nanogpt.data.tasks.task import Measure, Survey
from nanogpt.errors import Notify, Remedy, UserError
from nanogpt.hub.pretrained import Pretrained, load_pretrained
from nanogpt.model.folder import config_for, new_model, write_config
from nanogpt.plan.estimate import Estimate
from nanogpt.plan.phases import first_phase
from nanogpt.plan.plan import Plan, advice_on, plan
from nanogpt.store import checkpoint
from nanogpt.store.checkpoint import Checkpoint
from nanogpt.store.record import PRIVATE, Data, Record
from nanogpt.store.run import RunFolder
from nanogpt.store.validation import write_validation


class NoDefaultData(UserError):
    def __init__(self, reason: str) -> None:
        self.reason = reason
        remedy = Remedy("The built-in text needs no download: set $data to sample.")
        super().__init__(f"FineWeb-Edu cannot be read from here. {reason}", remedy)


@dataclass(frozen=True)
class Draft:
    """A run that lacks only its weights."""

    record: Record
    estimate: Estimate
    survey: Survey
    measure: Measure
    pretrained: Pretrained | None
    preview: list[Segment]  # of its data, whose files a plan does not keep. Plain text is one segment.


def plan_without_data(
    overrides: Overrides, backend: Backend, home: Path | None = None
) -> tuple[Plan, Pretrained | None]:
    asked = typed(overrides)
    pretrained = (
        load_pretrained(origin, asked.get("dropout", 0.0), home) if (origin := asked.get("init_from")) else None
    )
    return plan(asked, backend.machine(asked.get("device", "auto")), pretrained), pretrained


def draft(
    overrides: Overrides,
    backend: Backend,
    folder: Path,
    notify: Notify,
    uploads: Sequence[Path] = (),
    home: Path | None = None,
    *,
    for_assistant: bool = False,
) -> Draft:
    """`folder` gets the files of the run's data. A model that chats already is `for_assistant` unasked."""
    asked = typed(overrides)
    rough, pretrained = plan_without_data(asked, backend, home)  # what cannot work is refused before any data is read
    parent = pretrained.source.settings() if pretrained else None
    if parent and parent.system_prompt == PRIVATE:
        parent = parent.changed(system_prompt=None)
    for_assistant |= (chats := bool(pretrained and pretrained.chats))
    if asked.get("objective") in ("dpo", "documents") and not chats:
        remedy = Remedy("Give one as $init_from, such as HuggingFaceTB/SmolLM2-360M-Instruct.")
        raise UserError(f"The objective {asked['objective']} needs a model that chats already.", remedy)
    kinds = {"for_assistant": for_assistant, "takes_pairs": chats and takes_pairs(asked)}
    train, validation, columns = _sources(rough.settings, parent, folder, notify, uploads, kinds)
    if asked.get("objective") not in (None, train.objective):
        wanted = "pairs, in the columns prompt, chosen and rejected" if asked["objective"] == "dpo" else "documents"
        raise UserError(f"{train.name} holds no {wanted}.", Remedy("Give other $data, or leave out $objective."))
    columns |= {"objective": train.objective} if train.objective != "sft" else {}

    task, stats = task_of(train), DatasetStats(Corpus(train, folder), rough.settings.seed)
    survey = task.survey(stats, validation, rough.settings, asked, parent, notify)
    pretrained = pretrained and pretrained.for_task(task)
    planned = plan(asked | columns, backend.machine(rough.settings.device), pretrained, survey)
    s, measure, tokens = planned.settings, planned.measure, planned.data_tokens
    assert measure is not None and tokens is not None

    rows, held_out = survey.validation_rows, survey.held_out
    text, tell = validation_text(stats.corpus, validation, rows), notify if rows == held_out else lambda _: None
    arrays, bytes_per_token = task(measure.tokenizer, s.context, measure.system_prompt).validation(text, tell)
    for notice in (*survey.notices(measure, s, text, bytes_per_token), *advice_on(planned, asked, train)):
        notify(notice)
    record = Record(
        id=uuid.uuid4().hex,
        settings=s.changed(data=train.name, val_data=validation.name if validation and s.val_data else None),
        asked=asked,
        parameters=planned.estimate.parameters,
        phases=(first_phase(s, planned.estimate.total_steps, tokens, is_unmetered=not backend.is_metered),),
        data=Data(
            train=stats.counted_source(),
            validation=validation,
            held_out=held_out,
            trained_rows=() if held_out else rows,
            validation_digest=write_validation(folder, arrays),
            bytes_per_token=bytes_per_token,
            tokens=tokens,
            pairs=stats.rows * (s.objective == "dpo"),
            unwritten=measure.passages,
        ),
    )
    return Draft(record, planned.estimate, survey, measure, pretrained, survey.preview(measure))


def with_weights_checked(new: Draft, notify: Notify) -> Draft:
    """Reads any base model, and refuses one that cannot be trained."""
    pretrained, is_adapter = new.pretrained, new.record.settings.lora_rank > 0
    if pretrained is None:
        return new
    pretrained.load(frozen=is_adapter)
    for notice in pretrained.lora_notices() if is_adapter else ():
        notify(notice)
    licence = pretrained.source.licence() if is_adapter or new.record.task.takes_messages else None
    return replace(new, record=new.record.replace(base_licence=licence))


def create(run: RunFolder, new: Draft, start_id: str) -> Checkpoint:
    """The weights are drawn here on the CPU, so they are the same whatever device trains them."""
    settings, tokenizer = new.record.settings, new.measure.tokenizer
    if new.pretrained:
        model, config, generation = new.pretrained.start(run, settings)
    else:
        generation = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), tokenizer.end_of_text)
        config = config_for(settings) | generation
        if stop_ids := new.record.task.stop_ids(tokenizer):
            generation |= {"eos_token_id": sorted(stop_ids)}
        model = new_model(config, settings.seed)
    with checkpoint.scratch(run, "save") as staging:
        model.save_weights(staging / model.weights_file)
        write_config(staging, config, generation, model.adapter)
        tokenizer.save(staging)
        return checkpoint.commit(run, staging, new.record.saved_by(start_id))


def _sources(
    settings: Settings,
    parent: Settings | None,
    folder: Path,
    notify: Notify,
    uploads: Sequence[Path],
    kinds: Overrides,
) -> tuple[Source, Source | None, dict[str, Any]]:
    """The data to train on, any to validate on, and the settings that were taken from `parent` to read them."""
    for inherited in _parents_columns(settings, parent) if parent else ():
        said: list[str] = []
        with suppress(UserError):  # this data has other columns
            found = _read(settings.changed(**inherited), folder, said.append, uploads, kinds)
            for notice in said:
                notify(notice)
            return *found, inherited
    return *_read(settings, folder, notify, uploads, kinds), {}


def _parents_columns(settings: Settings, parent: Settings) -> Iterator[dict[str, Any]]:
    """Unless the user has named any; first with its sheet, and then without."""
    own, theirs = (each.model_dump(include={*COLUMNS}, exclude_none=True) for each in (settings, parent))
    sheet = theirs.pop("sheet", None)
    columns = {} if own.keys() - {"sheet"} else theirs
    if sheet and "sheet" not in own:
        yield columns | {"sheet": sheet}
    if columns:
        yield columns


def _read(
    settings: Settings, folder: Path, notify: Notify, uploads: Sequence[Path], kinds: Overrides
) -> tuple[Source, Source | None]:
    reading, copy = ReadOptions.from_settings(settings.model_dump(), notify), folder / "train.parquet"
    reading = reading if settings.text_column else replace(reading, **kinds)
    given = resolve_validation(settings.val_data, reading, copy.with_stem("validation")) if settings.val_data else None
    reading = replace(reading, passages=set() if settings.objective == "documents" else None)
    try:
        if uploads:
            train, validation = resolve_uploads(uploads, reading, copy, given)
        else:
            train, validation = resolve_source(settings.data, reading, copy, settings.split, given)
    except UserError as error:
        is_default = not uploads and settings.data.removeprefix(HUB_PREFIX) == FINEWEB_EDU
        raise (NoDefaultData(error.problem.text) if is_default else error) from None
    if given and not uploads and (given.files, given.hub) == (train.files, train.hub):
        raise UserError(
            "The validation data is the training data itself.", Remedy("Leave out $val_data, and a share is set aside.")
        )
    if validation and (validation.objective == "dpo") != (train.objective == "dpo"):
        raise UserError(f"Only one of {train.name} and {validation.name} holds pairs. Give one kind.")
    if validation and bool(validation.chat) != bool(train.chat):
        chat, text = sorted((train, validation), key=lambda source: not task_of(source).takes_messages)
        raise UserError(f"{chat.name} holds conversations, but {text.name} reads as text. Give one kind.")
    return train, validation
