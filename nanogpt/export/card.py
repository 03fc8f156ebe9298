"""The model card, its loss curve, and results.json."""

import json
import re
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData
from pydantic import BaseModel, ValidationError

from nanogpt import units
from nanogpt.config.settings import REPO_ID
from nanogpt.data.source import Source
from nanogpt.export.card_edits import ROW, Parts, merge_metadata, merge_text, render, split_front_matter
from nanogpt.export.chart import line_chart
from nanogpt.model.adapter import Base, read_adapter
from nanogpt.model.spec import Shape, needs_merging, spec_for
from nanogpt.store import checkpoint, report, scores, stages
from nanogpt.store.metrics import History
from nanogpt.store.record import PRIVATE, Record, bits_per_byte, perplexity
from nanogpt.store.report import Figures
from nanogpt.store.run import RunFolder
from nanogpt.store.scores import Scores

Samples = list[tuple[int, str]]

RUN_TAG = "nanogpt-run"  # a restarted Space finds its owner's runs by it
INPUTS = ("README.md", "results.json", scores.FILE)  # a repo's next card is made from these files of its last
_PROMPT, _QUESTION = "Once upon a time", "Hello! What can you do?"
_SYSTEM_PROMPT_NOTE = (
    "It was trained with a system prompt, and answers best with that as the first message. The template in this repo "
    "leaves it out; the one that `nanogpt export` writes has it."
)
_TURN_TOKENS = 24  # the most that the plain template puts round a question


class _Sample(BaseModel):
    step: int
    text: str


class _Results(BaseModel):
    samples: list[_Sample]
    tasks: Scores = {}
    report: Figures | None = None


def write(folder: Path, name: str, record: Record, published: Record | None = None) -> list[str]:
    """Writes the three files beside the metrics in `folder`, and returns their names.

    A card that is there already, written for the record `published`, keeps its owner's edits.
    """
    history, card = History(RunFolder(folder).metrics).refresh(), folder / "README.md"
    front_matter, text = split_front_matter(card.read_bytes().decode(errors="replace") if card.exists() else "")
    frozen = Base.of(folder) if read_adapter(folder) else None
    defaults = {} if published and front_matter else _metadata(record, frozen)
    tasks, figures = scores.read(folder, record), (found := report.read(folder, record)) and found.figures()
    is_unwrapped = needs_merging(json.loads((folder / "config.json").read_bytes()))
    parts_of = partial(_parts, name, frozen=frozen, is_unwrapped=is_unwrapped)
    parts = parts_of(record, history.samples, tasks, figures)
    if published and text.strip():
        text = merge_text(text, parts_of(published, *_published(folder, published, history)), parts)
    else:
        text = "\n" + render(parts)
    files = {
        card.name: f"---\n{merge_metadata(front_matter, defaults, RUN_TAG)}---\n{text}",
        "loss.svg": line_chart("Loss", history.curves, record.growth_marks, on_white=True),
        "results.json": results(record, history, tasks, figures),
    }
    for file, content in files.items():
        (folder / file).write_text(content, encoding="utf-8")
    return list(files)


def _published(folder: Path, published: Record, history: History) -> tuple[Samples, Scores, Figures | None]:
    try:
        old = _Results.model_validate_json((folder / "results.json").read_bytes())
    except (FileNotFoundError, ValidationError):
        return [(step, text) for step, text in history.samples if step <= published.step], {}, None
    return [(sample.step, sample.text) for sample in old.samples], old.tasks, old.report


def results(record: Record, history: History, tasks: Scores | None = None, figures: Figures | None = None) -> str:
    fields = {"step", "finished", "parameters", "loss", "val_loss", "best", "execution", "settings"}
    summary: dict[str, Any] = {
        **record.model_dump(include=fields | {"held_seconds", "step_seconds", "peak_memory"}),
        "total_steps": record.total_steps,
        "tokens": record.tokens,
        "val_bits_per_byte": record.val_bits_per_byte,
        "history": history.curves,
        "samples": [{"step": step, "text": text} for step, text in history.samples],
        **({"tasks": {task: score.model_dump() for task, score in tasks.items()}} if tasks else {}),
        **({"report": figures.model_dump()} if figures else {}),
    }
    return json.dumps(summary)


def _metadata(record: Record, frozen: Base | None) -> dict[str, Any]:
    source, base = record.data.train, frozen.name if frozen else record.settings.init_from
    return ModelCardData(
        library_name="peft" if frozen else "transformers",
        pipeline_tag="text-generation",
        tags=["nanogpt", RUN_TAG, *["lora"] * bool(frozen), *["conversational"] * record.task.takes_messages],
        datasets=[source.hub.repo] if source.hub else None,
        base_model=base if base and re.fullmatch(r"[\w-][\w.-]*/[\w.-]+", base) else None,
    ).to_dict()


def _parts(
    name: str,
    record: Record,
    samples: Samples,
    tasks: Scores,
    replies: Figures | None,
    *,
    frozen: Base | None,
    is_unwrapped: bool,
) -> Parts:
    """A card on the Hub is matched against these texts, so a part whose wording changes here counts as edited."""
    settings, source = record.settings, record.data.train
    base = settings.init_from
    figures = {
        **base_figures(record, frozen),
        "Parameters": units.count(record.parameters),
        "Steps": f"{record.step:,}" + ("" if record.phase.end is None else f" of {record.phase.end:,}"),
        "Tokens seen": units.count(record.tokens),
        "Device time": units.duration(record.held_seconds),
    }
    if record.growths:
        figures["Layers × width"] = f"{Shape.of(settings)}, grown from {record.shape_at(0)}"
    if record.phase.is_averaged and record.step > record.phase.start:
        figures["Weights"] = "averaged over the latest steps"
    if record.execution:
        figures["Device"] = f"{record.execution.processes} × {code(record.execution.device)}"
    if record.val_loss is not None:
        if record.data.trained_rows:
            figures["Validated on"] = "rows that it was trained on"
        figures["Validation bits per byte"] = f"{record.val_bits_per_byte:.3f}"
        figures["Validation loss"] = f"{record.val_loss:.3f} (perplexity {perplexity(record.val_loss):.1f})"
    paths = {"data", "val_data", "init_from", "tokenizer"}
    # An older run is given `grow` as it is read. With it, this part would not match its old card, and would stay there.
    shown = settings.model_dump(exclude_none=True, exclude_unset=True, exclude=paths | {"grow"})
    does = "answers in a chat" if record.task.takes_messages else "continues text"
    return {
        "title": f"# {code(name)}",
        "summary": f"A causal language model {'fine-tuned' if base else 'trained from scratch'} with nanogpt on "
        f"{credit(source)}. It {does}; it was not taught to be truthful or safe.",
        "table": "| | |\n| --- | --- |",
        **{ROW + key: f"| {key} | {value} |" for key, value in figures.items()},
        "chart": "![Training and validation loss by step](loss.svg)",
        **report_parts(replies),
        **_score_parts(tasks),
        "load heading": "## Load it",
        "needs": spec_for(settings).transformers_note,
        "load": block(_loading_lines(name, record, frozen, is_unwrapped) + generating_lines(record), "python"),
        "load note": _load_note(name, record, frozen),
        **({"system prompt": _SYSTEM_PROMPT_NOTE} if settings.system_prompt else {}),
        **_stage_parts(name, record),
        "resume heading": "## Resume it",
        "resume": block(f"nanogpt train {name}" + (f" --hub {settings.hub}" if settings.hub else ""), "sh"),
        **({"more": "It has finished. Add `--more 5m` to train it further."} if record.finished else {}),
        **({"samples heading": "## Samples"} if samples else {}),
        **{f"sample {step}": f"Step {step:,}:\n\n{block(text, 'text')}" for step, text in samples},
        "settings heading": "## Settings",
        "settings": block(json.dumps(shown, indent=2), "json"),
    }


def report_parts(figures: Figures | None) -> Parts:
    if figures is None:
        return {}
    lines = ["| | Questions | This model | The model before it | The base model |", "| --- " * 5 + "|"]
    for title, results in ((report.METRICS[figures.metric], figures), ("General knowledge", figures.general)):
        shares = ("" if share is None else f"{share:.1%}" for share in (results.model, results.before, results.base))
        lines += [f"| {title} | {results.items:,} | {' | '.join(shares)} |"] * bool(results.items)
    note = f"Greedy replies at step {figures.step:,}. {figures.caveats[0]}"
    return {"report heading": "## Its replies", "report": "\n".join(lines), "report note": note}


def _score_parts(tasks: Scores) -> Parts:
    if not tasks:
        return {}
    header, *rows = scores.rows(tasks)
    table = "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))
    sources = ", ".join(code(score.source) for score in tasks.values())
    note = f"{scores.HOW_TO_READ} Zero-shot, with lm-eval's prompts, on items from {sources}."
    return {"scores heading": "## Scores", "scores": table, "scores note": note}


def _stage_parts(name: str, record: Record) -> Parts:
    """An adapter is exported, because PEFT would look for `subfolder` in the base model too."""
    lines = []
    for stage in record.finished_models:
        bits = None if stage.val_loss is None else bits_per_byte(stage.val_loss, record.data.bytes_per_token)
        export = f"nanogpt export {name} FOLDER --stage {stage.step}"
        way = export if record.settings.lora_rank else f'subfolder="{stages.folder_of(stage)}"'
        lines.append(f"- `{way}`" + (f": {bits:.3f} bits per byte" if bits else ""))
    return {"stages": "\n".join(["The models that were finished before it trained more:", "", *lines])} if lines else {}


def base_figures(record: Record, frozen: Base | None) -> dict[str, str]:
    base = record.settings.init_from
    if not base:
        return {}
    shown = "a private model" if base == PRIVATE else code(base if re.fullmatch(REPO_ID, base) else Path(base).name)
    figures = {"Base model": f"{shown} at `{frozen.revision[:7]}`" if frozen and not frozen.is_kept else shown}
    figures["Base model's licence"] = code(record.base_licence) if record.base_licence else "see that model"
    return figures | ({"Adapter": f"LoRA of rank {record.settings.lora_rank}"} if frozen else {})


def _loading_lines(name: str, record: Record, frozen: Base | None, is_unwrapped: bool) -> str:
    """Python that makes the pipeline `generate`."""
    repo = json.dumps(record.settings.hub or f"{name}/{checkpoint.name_of(0)}")  # as a download of the run unzips
    if frozen is None:
        return f"from transformers import pipeline\n\n{pipeline_line(record, repo)}"
    if frozen.is_kept or record.base_digest or is_unwrapped:
        return f"""import nanogpt
from transformers import pipeline

folder = nanogpt.Run({json.dumps(name)}).export({json.dumps(f"{name}-merged")})
generate = pipeline("text-generation", model=str(folder))
"""
    # Unlike AutoModelForCausalLM, this class keeps to the base's revision, and makes room for new tokens.
    # Merging in a base's own bf16 would round away part of the adapter.
    return f"""from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer, GenerationConfig, pipeline

repo = {repo}
model = AutoPeftModelForCausalLM.from_pretrained(repo, dtype="float32").merge_and_unload()
model.generation_config = GenerationConfig.from_pretrained(repo)
generate = pipeline("text-generation", model=model, tokenizer=AutoTokenizer.from_pretrained(repo))
"""


def pipeline_line(record: Record, model: str) -> str:
    """`model` is a Python string, with its quotes."""
    trust = ", trust_remote_code=True" if spec_for(record.settings).code else ""
    return f'generate = pipeline("text-generation", model={model}{trust})\n'


def generating_lines(record: Record) -> str:
    """Python that calls the pipeline `generate`, within the context even if each byte of the prompt is a token."""
    room = record.settings.context - (len(_QUESTION) + _TURN_TOKENS if record.task.takes_messages else len(_PROMPT) + 1)
    limit = f"max_new_tokens={max(1, min(room, 200 if record.task.takes_messages else 50))}"
    if not record.task.takes_messages:
        return f'print(generate("{_PROMPT}", {limit})[0]["generated_text"])'
    return f"""messages = [{{"role": "user", "content": "{_QUESTION}"}}]
print(generate(messages, {limit})[0]["generated_text"][-1]["content"])"""


def _load_note(name: str, record: Record, frozen: Base | None) -> str:
    if frozen is None:
        return (
            "`AutoModelForCausalLM.from_pretrained` and `AutoTokenizer.from_pretrained` load it too. "
            'Add `subfolder="best"` for the weights with the lowest validation loss.'
        )
    if record.base_digest:
        return "This is only the adapter. Its base is kept privately with the run, so these lines are for its owner."
    if frozen.is_kept:
        return "This is only the adapter. Its base is a local model, so these lines need the folder of the run."
    return f"This is only the adapter; PEFT fetches the base. `nanogpt export {name} FOLDER` merges the two."


def credit(source: Source) -> str:
    if source.hub:
        return code(source.name) + (f" (licence: {code(source.hub.licence)})" if source.hub.licence else "")
    if source.name == PRIVATE:
        return "private data"
    return "Python's documentation (licence: PSF-2.0)" if source.is_sample else code(Path(source.name).name)


def _fence(text: str, shortest: int) -> str:
    """More backticks than `text` has in a row, so that nothing in it can end the code and become markup."""
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])


def code(text: str) -> str:
    fence, pad = _fence(text, 1), " " if "`" in text else ""
    return f"{fence}{pad}{' '.join(text.split())}{pad}{fence}"


def block(text: str, language: str) -> str:
    return f"{_fence(text, 3)}{language}\n{text}\n{_fence(text, 3)}"
