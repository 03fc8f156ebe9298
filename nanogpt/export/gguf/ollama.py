"""The Modelfile that goes beside a GGUF file, and the commands that run it."""

import json
import re
import shlex
from pathlib import Path
from typing import Any

from nanogpt.data.chat.sandbox import TemplateRefusal
from nanogpt.data.chat.thoughts import CLOSE, OPEN
from nanogpt.errors import UserError
from nanogpt.export.gguf.architectures import require
from nanogpt.export.gguf.tokenizer import Prompting

MODELFILE = "Modelfile"
_TEXT_TOKENS = 256
_MESSAGE = "\ufdd0"  # a noncharacter, which stands for the content of a message


def ollama_commands(name: str, modelfile: str | Path = MODELFILE) -> str:
    """Two lines for a shell. The model is called `name`, as nearly as Ollama allows."""
    model = re.sub("[^a-z0-9_.-]+", "-", name.lower()).strip("_.-")[:80] or "model"
    return f"ollama create {model} -f {shlex.quote(str(modelfile))}\nollama run {model}"


def modelfile_of(file: Path) -> Path:
    """Where an export put the Modelfile of `file`."""
    return own if (own := _own_name(file)).exists() else file.with_name(MODELFILE)


def modelfile_path(file: Path, text: str) -> Path:
    """Where to write it: under the usual name, or if another has that, under the name of the GGUF file."""
    for path in (modelfile_of(file), _own_name(file)):
        if path != file and (not path.exists() or (path.is_file() and path.read_bytes() == text.encode())):
            return path
    raise UserError(f"{path} already exists, and was left alone. Name a new file.")


def modelfile_text(file: Path, prompting: Prompting, context: int) -> str:
    if not file.name.isprintable() or '"' in file.name:  # a Modelfile has no way to escape these
        raise UserError(f"A Modelfile cannot name {file.name!r}. Leave out quotation marks and control characters.")
    lines = [f'FROM "./{file.name}"', f'TEMPLATE """{_template(prompting)}"""']
    parameters = _parameters(prompting, context)
    lines += [f'PARAMETER stop "{stop}"' for stop in parameters.pop("stop")]
    lines += [f"PARAMETER {name} {value}" for name, value in parameters.items()]
    return "\n".join(lines) + "\n"


def hub_files(prompting: Prompting, context: int) -> dict[str, str]:
    """The same, as `ollama run hf.co/…` takes it from a repo."""
    return {"template": _template(prompting), "params": json.dumps(_parameters(prompting, context), indent=1)}


def _template(prompting: Prompting) -> str:
    return _go_template(prompting) if prompting.template else "{{ .Prompt }}"


def _parameters(prompting: Prompting, context: int) -> dict[str, Any]:
    return {
        "stop": [stop for stop in prompting.stops.values() if stop.isprintable() and '"' not in stop],
        "repeat_penalty": 1,  # Ollama's default would change even a greedy reply
        # A model that continues text may never stop, and Ollama sets no useful limit.
        **({} if prompting.template else {"num_predict": min(context // 2, _TEXT_TOKENS)}),
    }


def _own_name(file: Path) -> Path:
    return file.with_name(f"{file.name}.{MODELFILE}")


def _go_template(prompting: Prompting) -> str:
    """Ollama cannot run Jinja, so the text round the messages is read off short conversations, and checked on more."""

    def between(*roles: str) -> list[str]:
        parts = prompting.render([{"role": role, "content": _MESSAGE} for role in roles]).split(_MESSAGE)
        require(len(parts) == len(roles) + 1, "its chat template drops or repeats messages")
        return [_literal(part) for part in parts]

    turn = ("user", "assistant")
    start, before_answer, after_answer, end = between(*turn, "user")  # `start` has any default system prompt
    later_turns = [before_answer, after_answer] * 2 + [end]
    is_regular = between("user") == [start, end] and between(*turn, *turn, "user") == [start, *later_turns]
    try:
        before_system, after_system, *rest = between("system", *turn, *turn, "user")
    except TemplateRefusal:  # it takes no system prompt, so one given to Ollama leads the first question
        before_system, after_system, rest = start, "\n\n", later_turns
    require(is_regular and rest == later_turns, "its chat template lays out some turns unlike the others")
    thinks = CLOSE in str(prompting.template) and CLOSE not in end  # a reply may begin with a thought
    # Never printed. Ollama looks for the tags round `.Thinking`, and then keeps thoughts apart from replies.
    tags = "{{ if false }}" + OPEN + "{{ .Thinking }}" + CLOSE + "{{ end }}" if thinks else ""
    return (
        "{{ if .System }}" + before_system + "{{ .System }}" + after_system + "{{ else }}" + start + "{{ end }}"
        + '{{ range .Messages }}{{ if eq .Role "user" }}{{ .Content }}'
        + '{{ else if eq .Role "assistant" }}' + before_answer + tags + "{{ .Content }}" + after_answer
        + "{{ end }}{{ end }}" + end
    )  # fmt: skip


def _literal(text: str) -> str:
    """Escapes whatever a Modelfile or a Go template would not take as text."""
    return "".join(
        c if c == "\n" or (c.isprintable() and c not in '"{') else f'{{{{ "\\U{ord(c):08x}" }}}}' for c in text
    )
