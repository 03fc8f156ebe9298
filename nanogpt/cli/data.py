"""`data` and `prepare`."""

import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

from typer import Argument

from nanogpt import units
from nanogpt.cli import options as o
from nanogpt.errors import UserError
from nanogpt.io.terminal import ProgressLine, say, show, suggest


def data(source: o.SourceName, pairs: o.Pairs = None, as_json: o.AsJson = False) -> None:
    """Show what a source reads as. --set takes the columns, encoding, and init_from for its chat template."""
    from nanogpt.data.description import describe
    from nanogpt.data.readers import ReadOptions

    overrides = o.gather(None, pairs)
    reading, model = ReadOptions.from_settings(overrides, say), overrides.get("init_from")
    with ProgressLine(f"Reading {source}"):
        if model:
            from nanogpt.data.tasks.chat import Chat
            from nanogpt.hub.pretrained import load_pretrained

            base = load_pretrained(model)
            reading = replace(reading, for_assistant=bool(base.tokenizer.chat_template) and not reading.column)
            found = describe(source, reading, lambda: Chat.fitted(base.tokenizer))
        else:
            found = describe(source, reading)
    facts = {key: value for key, value in asdict(found).items() if value or key in ("documents", "bytes", "preview")}
    if facts.pop("segments", None) and as_json:
        facts["segments"] = [segment._asdict() for segment in found.segments or ()]
    elif found.segments:
        del facts["documents"]
        facts["trained on"] = "the parts in ⟦ ⟧"
    show(facts, as_json=as_json)
    if not as_json:
        start = "HuggingFaceTB/SmolLM2-135M-Instruct" if found.segments and not model else None
        suggest({"train on it": o.train_command(None, pairs, data=source, init_from=start)})


def prepare(
    source: o.SourceName,
    out: Annotated[Path, Argument(help="A new folder, to give to --data later.")],
    preset: o.Preset = None,
    config: o.ConfigFile = None,
    pairs: o.Pairs = None,
) -> None:
    """Tokenise a source once, with the tokenizer that a run of these settings would have."""
    with ProgressLine("Loading PyTorch"):
        from nanogpt.data.corpus import Corpus
        from nanogpt.data.readers import ReadOptions
        from nanogpt.data.resolve import resolve_source
        from nanogpt.data.split import DatasetStats
        from nanogpt.data.stream import write_tokens
        from nanogpt.data.tasks.task import choose_tokenizer
        from nanogpt.export.folder import new_folder
        from nanogpt.plan.plan import new_settings

    overrides = o.gather(config, pairs, preset=preset)
    settings = new_settings(overrides)
    line = ProgressLine(f"Reading {source}")
    with new_folder(out) as folder, tempfile.TemporaryDirectory(dir=folder) as scratch, line:
        reading = ReadOptions.from_settings(settings.model_dump(), say)
        resolved, _ = resolve_source(source, reading, Path(scratch) / "train.parquet", settings.split)
        if resolved.chat:
            raise UserError(f"{source} holds conversations, which each run renders for its model. Give it to --data.")
        corpus = Corpus(resolved, Path(scratch))
        _, tokenizer = choose_tokenizer(
            settings, DatasetStats(corpus, settings.seed), (), say, is_asked="tokenizer" in overrides
        )
        line.show("Tokenising")
        tokens = write_tokens(corpus, tokenizer, folder)
    say(f"Wrote {units.count(tokens)} tokens of a vocabulary of {tokenizer.size:,} to {out}.")
    suggest({"train on it": o.train_command(None, None, data=out)})
