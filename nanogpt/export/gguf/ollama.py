"""The Modelfile that goes beside a GGUF file, and the commands that run it."""

import re
import shlex
from dataclasses import astuple
from pathlib import Path

from nanogpt.data.chat.thoughts import CLOSE, OPEN
from nanogpt.errors import UserError
from nanogpt.export.gguf.prompting import ChatLayout, Prompting

MODELFILE = "Modelfile"
_TEXT_TOKENS = 256


def ollama_commands(name: str, modelfile: str | Path = MODELFILE) -> str:
    """Two lines for a shell. The model is called `name`, as nearly as Ollama allows."""
    model = re.sub("[^a-z0-9_.-]+", "-", name.lower()).strip("_.-")[:80] or "model"
    return f"ollama create {model} -f {shlex.quote(str(modelfile))}\nollama run {model}"


def modelfile_of(file: Path) -> Path:
    """Where an export put the Modelfile of `file`."""
    return own if (own := _own_name(file)).exists() else file.with_name(MODELFILE)


def modelfile_path(file: Path, text: str) -> Path:
    """Where to write it: under the usual name, or if another has that, under the name of the GGUF file."""
    usual = modelfile_of(file)
    return usual if can_hold(usual, text) else _own_name(file)


def can_hold(path: Path, text: str) -> bool:
    """Whether writing `text` there would lose nothing."""
    return not path.exists() or (path.is_file() and path.read_bytes() == text.encode())


def modelfile_text(file: Path, prompting: Prompting, context: int) -> str:
    if not file.name.isprintable() or '"' in file.name:  # a Modelfile has no way to escape these
        raise UserError(f"A Modelfile cannot name {file.name!r}. Leave out quotation marks and control characters.")
    template = _go_template(prompting.layout, prompting.thinks) if prompting.layout else "{{ .Prompt }}"
    lines = [
        f'FROM "./{file.name}"',
        f'TEMPLATE """{template}"""',
        *(f'PARAMETER stop "{stop}"' for stop in prompting.stops.values() if stop.isprintable() and '"' not in stop),
        "PARAMETER repeat_penalty 1",  # Ollama's default would change even a greedy reply
    ]
    if not prompting.layout:  # a model that continues text may never stop, and Ollama sets no useful limit
        lines.append(f"PARAMETER num_predict {min(context // 2, _TEXT_TOKENS)}")
    return "\n".join(lines) + "\n"


def _own_name(file: Path) -> Path:
    return file.with_name(f"{file.name}.{MODELFILE}")


def _go_template(layout: ChatLayout, thinks: bool) -> str:
    text = ChatLayout(*map(_literal, astuple(layout)))
    # Never printed. Ollama looks for the tags round `.Thinking`, and then keeps thoughts apart from replies.
    tags = "{{ if false }}" + OPEN + "{{ .Thinking }}" + CLOSE + "{{ end }}" if thinks else ""
    return (
        "{{ if .System }}" + text.before_system + "{{ .System }}" + text.after_system
        + "{{ else }}" + text.start + "{{ end }}"
        + '{{ range .Messages }}{{ if eq .Role "user" }}{{ .Content }}'
        + '{{ else if eq .Role "assistant" }}' + text.before_answer + tags + "{{ .Content }}" + text.after_answer
        + "{{ end }}{{ end }}" + text.end
    )  # fmt: skip


def _literal(text: str) -> str:
    """Escapes whatever a Modelfile or a Go template would not take as text."""
    return "".join(
        c if c == "\n" or (c.isprintable() and c not in '"{') else f'{{{{ "\\U{ord(c):08x}" }}}}' for c in text
    )
