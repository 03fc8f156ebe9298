"""Makes a new run: pins its data, chooses its tokenizer and its size, and saves step 0."""

import math
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from nanogpt import units
from nanogpt.backends.local import Backend
from nanogpt.config.presets import LENGTHS
from nanogpt.config.settings import Overrides, Settings, typed
from nanogpt.data import advice
from nanogpt.data.chat.packing import Fitter
from nanogpt.data.chat.prompts import shared_system_prompt, with_fitting_prompt, with_plain_template, with_system_prompt
from nanogpt.data.chat.template import ChatTemplate, Segment
from nanogpt.data.choice import choose_tokenizer
from nanogpt.data.corpus import Corpus
from nanogpt.data.description import chat_preview, preview
from nanogpt.data.readers.records import conversations_in
from nanogpt.data.shards import BYTES_PER_TOKEN
from nanogpt.data.source import Source, digest
from nanogpt.data.split import ChatStats, DatasetStats, validation_rows, validation_text
from nanogpt.data.stream import Span
from nanogpt.data.tokenizer import GPT2_SIZE, Tokenizer
from nanogpt.errors import UserError
from nanogpt.hub.pretrained import Pretrained, load_pretrained
from nanogpt.io.text_files import Notify
from nanogpt.model.folder import config_for, new_model, write_config
from nanogpt.model.spec import spec_for
from nanogpt.plan.phases import first_phase
from nanogpt.plan.plan import MEMORISING, Plan, check_memory, sized_settings
from nanogpt.runner import data_defaults
from nanogpt.runner.data_defaults import DataDefaults
from nanogpt.runner.sources import read_sources
from nanogpt.store import checkpoint
from nanogpt.store.checkpoint import Checkpoint
from nanogpt.store.record import PRIVATE, VALIDATION_FILE, Data, Record
from nanogpt.store.run import RunFolder
from nanogpt.store.validation import write_chat_validation, write_validation
from nanogpt.train import estimates

LITTLE_DATA = 10**6  # tokens


@dataclass(frozen=True)
class Draft:
    """A run that lacks only its weights."""

    record: Record
    plan: Plan
    tokenizer: Tokenizer
    pretrained: Pretrained | None
    stats: DatasetStats
    preview: list[Segment]  # of plain text, one segment that is trained on
    conversations: int | None = None  # to train on; an estimate if they are many


def resolve_settings(
    overrides: Overrides, backend: Backend, home: Path | None = None
) -> tuple[Settings, Pretrained | None]:
    overrides = typed(overrides)
    origin = overrides.get("init_from")
    pretrained = load_pretrained(origin, overrides.get("dropout", 0.0), home) if origin else None
    return _settings(overrides, backend, pretrained), pretrained


def _settings(
    overrides: Overrides, backend: Backend, pretrained: Pretrained | None, data_bytes: float = math.inf
) -> Settings:
    device = overrides.get("device", "auto")
    kind, memory = backend.kind(device), backend.memory(device)
    tokens = data_bytes / BYTES_PER_TOKEN
    base = pretrained.base_settings(overrides, kind, memory, tokens) if pretrained else None
    settings = sized_settings(overrides, kind, base, default_budget=backend.default_budget, data_tokens=tokens)
    check_memory(settings, parameters_of(settings, pretrained), memory, kind)
    return settings.changed(init_from=pretrained.name) if pretrained else settings


def parameters_of(settings: Settings, pretrained: Pretrained | None) -> int:
    return pretrained.parameters if pretrained else estimates.count_parameters(settings)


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
    settings, pretrained = resolve_settings(asked, backend, home)
    kind, memory = backend.kind(settings.device), backend.memory(settings.device)
    parent = pretrained.source.settings() if pretrained else None
    for_assistant |= bool(pretrained and pretrained.tokenizer.chat_template)
    train, validation, columns = read_sources(settings, parent, folder, notify, uploads, for_assistant=for_assistant)
    given = asked | columns
    if validation and bool(validation.chat) != bool(train.chat):
        chat_source, other = (train, validation) if train.chat else (validation, train)
        raise UserError(f"{chat_source.name} holds conversations, but {other.name} reads as text. Give one kind.")
    stats = DatasetStats(Corpus(train, folder), settings.seed)
    sampled = None
    if train.chat and not validation:
        sampled = validation_rows(stats, settings.val_share, settings.seed, is_asked="val_share" in asked)
    rows = sampled.rows if sampled else () if validation else stats.hold_out(settings.val_share)
    held_out = () if sampled and not sampled.are_held_out else rows
    if pretrained and train.chat:
        pretrained = pretrained.for_chat()
    settings = _settings(given, backend, pretrained, stats.bytes)
    if pretrained:
        tokenizer = pretrained.tokenizer
    else:
        settings, tokenizer = _with_tokenizer(settings, asked, stats, held_out, notify)

    held_out_text = validation_text(stats.corpus, validation, rows)
    notices = [] if rows != held_out else list(advice.overlap(stats, held_out, held_out_text))
    if train.chat:
        tokenizer = with_fitting_prompt(tokenizer, conversations_in(stats.pieces))
        given.setdefault("system_prompt", _system_prompt(stats, parent))
        chat = ChatStats(stats, held_out, ChatTemplate(with_system_prompt(tokenizer, given["system_prompt"])))
        settings, tokens, fitting = _fitted_to_chat(settings, given, backend, pretrained, chat, stats.bytes)
        fitter = Fitter(chat.template, settings.context + 1)
        bytes_per_token = write_chat_validation(held_out_text, fitter, folder)
        notices += fitting + (list(fitter.notices("conversations to validate on")) if rows == held_out else [])
        notices += [sampled.notice] if sampled else []
        shown, conversations = chat_preview(stats.pieces, chat.template), chat.total
    else:
        if settings.system_prompt:
            raise UserError(f"system_prompt is for conversations, and {train.name} reads as text. Leave it out.")
        tokens = stats.training_tokens(tokenizer, held_out, exact=settings.epochs is not None)
        settings = DataDefaults(asked, parameters_of(settings, pretrained), kind, tokens).for_text(settings)
        _check_enough(settings, tokens, stats.bytes)
        bytes_per_token = write_validation(held_out_text, tokenizer, folder)
        notices += advice.end_markers(stats)
        if not pretrained and "tokenizer" not in asked and settings.tokenizer == "gpt2":
            notices += advice.tokenizer_fit(stats, held_out, held_out_text, bytes_per_token, tokenizer.size)
        shown, conversations = [Segment(preview(stats.pieces), is_trained=True)], None
    if pretrained:
        pretrained.load(frozen=settings.lora_rank > 0)  # one that cannot be trained is refused now
        notices += pretrained.lora_notices() if settings.lora_rank else ()
    settings = settings.changed(data=train.name, val_data=validation.name if validation and settings.val_data else None)
    plan = Plan.of(settings, parameters_of(settings, pretrained), kind, tokens, memory)
    notices += [*_plan_notices(plan, settings, asked, train, tokens), *_table_notices(plan, settings, asked)]
    for notice in notices:
        notify(notice)
    record = Record(
        id=uuid.uuid4().hex,
        settings=settings,
        asked=asked,
        parameters=plan.parameters,
        base_licence=pretrained.source.licence() if pretrained and (settings.lora_rank or train.chat) else None,
        phases=(first_phase(settings, plan.total_steps, tokens),),
        data=Data(
            train=stats.counted_source(),
            validation=validation,
            held_out=held_out,
            trained_rows=() if held_out else rows,
            validation_digest=digest(folder / VALIDATION_FILE),
            bytes_per_token=bytes_per_token,
            tokens=tokens,
        ),
    )
    return Draft(record, plan, tokenizer, pretrained, stats, shown, conversations)


def _with_tokenizer(
    settings: Settings, asked: Overrides, stats: DatasetStats, held_out: Sequence[Span], notify: Notify
) -> tuple[Settings, Tokenizer]:
    name, tokenizer = choose_tokenizer(settings, stats, held_out, notify, is_asked="tokenizer" in asked)
    is_padded = tokenizer.size == GPT2_SIZE <= settings.vocab_size
    if "vocab_size" in asked and not is_padded and tokenizer.size != settings.vocab_size:
        notify(f"The tokenizer has {tokenizer.size:,} tokens, so that is the vocabulary's size.")
    if name not in ("gpt2", "bpe", "bytes") and Path(name).is_dir():
        name = str(Path(name).absolute())  # a relative one could pass for a Hub model's
    if stats.corpus.source.chat and not tokenizer.chat_template:
        tokenizer = with_plain_template(tokenizer)
    return settings.changed(tokenizer=name, vocab_size=max(is_padded * settings.vocab_size, tokenizer.size)), tokenizer


def _system_prompt(stats: DatasetStats, parent: Settings | None) -> str | None:
    inherited = parent.system_prompt if parent and parent.system_prompt != PRIVATE else None
    pieces = stats.corpus.pieces() if stats.corpus.copy else stats.pieces
    return shared_system_prompt(conversations_in(pieces), inherited)


def _plan_notices(plan: Plan, settings: Settings, asked: Overrides, train: Source, tokens: int) -> Iterator[str]:
    is_by_design = train.chat and not asked.keys() & LENGTHS  # a sheet is meant to be learnt by heart
    if plan.warning and not is_by_design:
        yield plan.warning
    if settings.budget and settings.epochs:
        yield (
            f"The run should end after {settings.epochs:g} passes over the data, with some of its budget unspent, "
            "because more would teach it little. It can be trained more afterwards."
        )
    if not (settings.init_from or train.is_sample) and tokens < LITTLE_DATA:
        example = "HuggingFaceTB/SmolLM2-135M" + ("-Instruct" if train.chat else "")
        yield (
            f"{units.count(tokens)} tokens are few for a model from scratch: it will learn how the text looks, not "
            f"what it means. Fine-tuning a pretrained model, such as {example}, does far better."
        )


def _table_notices(plan: Plan, settings: Settings, asked: Overrides) -> Iterator[str]:
    if (plan.passes or 0) > 1 and spec_for(settings).for_repeated_data(settings):
        yield MEMORISING
    elif settings.ngram_lr == 0 and asked.get("ngram_lr") is None:
        yield "The n-gram tables are not trained, because this run may repeat its data and they would memorise it."
    elif settings.ngram_rows == 0 and asked.get("ngram_rows") is None and not settings.init_from:
        yield (
            "This model has no n-gram tables, because the run may repeat its data and they would memorise it. "
            "It still copies from its context."
        )


def _fitted_to_chat(
    first: Settings, asked: Overrides, backend: Backend, pretrained: Pretrained | None, chat: ChatStats, size: int
) -> tuple[Settings, int, list[str]]:
    """The settings made anew with the data's own defaults, the tokens in an epoch, and notices."""
    kind, limit = backend.kind(first.device), pretrained.max_context if pretrained else None
    context = asked.get("context") or data_defaults.context_for(chat.lengths(), kind, limit)
    rows, notices = chat.fit(context)
    multiple = data_defaults.batch_multiple(first)
    sizes = {"context": context, "batch_size": data_defaults.batch_size_for(rows, context, kind, multiple)}
    settings = _settings(sizes | dict(asked), backend, pretrained, size)
    if not pretrained:
        settings = settings.changed(tokenizer=first.tokenizer, vocab_size=first.vocab_size)
    tokens = rows * (context + 1)
    defaults = DataDefaults(asked, parameters_of(settings, pretrained), kind, tokens)
    return defaults.for_chat(settings, chat.total), tokens, notices


def create(run: RunFolder, new: Draft, start_id: str) -> Checkpoint:
    """The weights are drawn here on the CPU, so they are the same whatever device trains them."""
    settings = new.record.settings
    if new.pretrained:
        model, config, generation = new.pretrained.start(run, settings)
    else:
        generation = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), new.tokenizer.end_of_text)
        config = config_for(settings) | generation
        if new.record.is_chat:
            generation |= {"eos_token_id": sorted(ChatTemplate(new.tokenizer).stop_ids())}
        model = new_model(config, settings.seed)
    with checkpoint.scratch(run, "save") as staging:
        model.save_weights(staging / model.weights_file)
        write_config(staging, config, generation, model.adapter)
        new.tokenizer.save(staging)
        return checkpoint.commit(run, staging, new.record.saved_by(start_id))


def _check_enough(settings: Settings, tokens: int, size: int) -> None:
    needed = settings.batch_size * (settings.context + 1)
    if tokens < needed:
        bytes_per_token = min(5, size / tokens) if tokens else 4
        raise UserError(
            f"There is too little text: {tokens:,} tokens after validation is set aside, and one step takes "
            f"{needed:,}. Give at least {units.size(1.1 * needed * bytes_per_token + 1000)}, "
            "or lower batch_size or context."
        )
