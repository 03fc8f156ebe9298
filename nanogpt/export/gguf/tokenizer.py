"""A `tokenizer.json` as one of the tokenizers that llama.cpp has built in, and how it starts and stops a reply."""

import json
import re
from typing import Any

import gguf

from nanogpt.data.chat.sandbox import Template
from nanogpt.data.chat.template import ChatTemplate, strftime_now
from nanogpt.data.tokenizer import Tokenizer
from nanogpt.export.gguf.architectures import require

Json = dict[str, Any]

SENTENCEPIECE = "sentencepiece"
_SPACE = "\u2581"  # as SentencePiece spells it
_BYTE = re.compile("<0x[0-9A-F]{2}>")
_TODAY = re.compile(r"""strftime_now\((["'])(.*?)\1\)""")
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# A step of normalizing or pre-tokenizing, by the fields that decide what it does.
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}
_GPT2_WORDS = _BYTES | {"use_regex": True}
_SPELL_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
_METASPACE = {"type": "Metaspace", "replacement": _SPACE, "split": False}


def _split(digits: str) -> Json:
    pattern = {"Regex": _WORDS.replace("DIGITS", digits)}
    return {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}


# llama.cpp's name for the kind, where a space is put before text (in the terms of `Metaspace`), and the steps.
_KINDS: list[tuple[str, str, list[Json]]] = [
    ("gpt-2", "never", [_GPT2_WORDS]),
    ("smollm", "never", [{"type": "Digits", "individual_digits": True}, _GPT2_WORDS]),
    ("llama-bpe", "never", [_split(r"\p{N}{1,3}"), _BYTES]),
    ("qwen2", "never", [{"type": "NFC"}, _split(r"\p{N}"), _BYTES]),
    (SENTENCEPIECE, "always", [{"type": "Prepend", "prepend": _SPACE}, _SPELL_SPACES]),
    (SENTENCEPIECE, "never", [_SPELL_SPACES]),
    (SENTENCEPIECE, "never", [_SPELL_SPACES, {"type": "Split", "pattern": {"String": " "}}]),  # no space is left
    *((SENTENCEPIECE, where, [_METASPACE | {"prepend_scheme": where}]) for where in ("always", "first", "never")),
]


class Vocabulary:
    def __init__(self, tokenizer: Json) -> None:
        self._model, self._added = tokenizer["model"], tokenizer["added_tokens"]
        require(self._model["type"] == "BPE", f"its tokenizer is {self._model['type']}, not BPE")
        steps = _steps(tokenizer["normalizer"]) + _steps(tokenizer["pre_tokenizer"])
        known = [(kind, where) for kind, where, expected in _KINDS if _matches(steps, expected)]
        require(known, "its tokenizer splits text unlike those of GPT-2, SmolLM, Llama, Qwen and Gemma")
        self.kind, self.space_prefix = known[0]
        require(self.kind != SENTENCEPIECE or self._model.get("byte_fallback"), "its tokenizer has no byte fallback")
        takes_whole_words = bool(self._model.get("ignore_merges"))
        require(takes_whole_words == (self.kind == "llama-bpe"), "its tokenizer merges unlike others of its kind")
        self.pieces: dict[int, str] = {id: piece for piece, id in self._model["vocab"].items()}
        self.pieces |= {token["id"]: token["content"] for token in self._added}

    def add_to(self, writer: gguf.GGUFWriter, size: int) -> None:
        """`size` counts the rows of the embedding, which may be more than there are tokens."""
        pieces = [self.pieces.get(id, f"[PAD{id}]") for id in range(size)]
        merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in self._model["merges"]]
        types = self._types()
        writer.add_token_list(pieces)
        writer.add_token_types([types.get(id, gguf.TokenType.UNUSED) for id in range(size)])
        if self.kind == SENTENCEPIECE:  # it makes the piece of the highest score first
            ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
            writer.add_tokenizer_model("llama")
            writer.add_token_scores([-float(ranks.get(piece, len(merges))) for piece in pieces])
        else:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(self.kind)
            writer.add_token_merges([" ".join(merge) for merge in merges] or ["[NO] [MERGE]"])  # it cannot be empty

    def _types(self) -> dict[int, gguf.TokenType]:
        """llama.cpp prints every type but CONTROL and UNUSED, and a USER_DEFINED token just as it is spelled."""
        types = dict.fromkeys(self.pieces, gguf.TokenType.NORMAL)
        for token in self._added:
            if token["special"]:
                types[token["id"]] = gguf.TokenType.CONTROL
            elif self.kind != SENTENCEPIECE or _SPACE not in token["content"]:
                types[token["id"]] = gguf.TokenType.USER_DEFINED
        if self.kind == SENTENCEPIECE:
            types |= {id: gguf.TokenType.BYTE for id, piece in self.pieces.items() if _BYTE.fullmatch(piece)}
        return types


class Prompting:
    """A chat model starts as its template does, which may differ from how its tokenizer starts plain text."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: Vocabulary) -> None:
        config, pieces = json.loads(tokenizer.files["tokenizer_config.json"]), vocabulary.pieces
        self._tokens = {key: value for key, value in config.items() if key.endswith("_token") and value}
        self._bos = self._tokens.get("bos_token")
        self.bos_id = next((id for id, piece in pieces.items() if piece == self._bos), tokenizer.end_of_text)
        self.adds_bos, self.template, stop_ids = tokenizer.adds_bos, tokenizer.chat_template, tokenizer.stop_ids
        self.adds_space = vocabulary.space_prefix != "never"  # before the text, and after each special token
        if self.template is not None:
            chat = ChatTemplate(tokenizer)
            first, stop_ids = chat.prompt([{"role": "user", "content": "?"}])[0], chat.stop_ids()
            self.template = _TODAY.sub(lambda call: json.dumps(strftime_now(call[2])), self.template)
            if vocabulary.space_prefix == "first" and pieces[first].startswith(_SPACE):
                self.template = "{{ ' ' }}" + self.template  # llama.cpp cannot add a space at the start alone
            self.adds_bos, self.adds_space = self.adds_bos and first == self.bos_id, vocabulary.space_prefix == "always"
        # The tokenizer's own is first, since templates print it as `eos_token`.
        self.stops = {id: pieces[id] for id in (tokenizer.end_of_text, *sorted(stop_ids)) if id in pieces}

    def render(self, messages: list[dict[str, str]]) -> str:
        """The prompt, less any BOS that the engine adds."""
        template = Template(self.template or "", self._tokens | {"strftime_now": strftime_now})
        added = self._bos if self.adds_bos and self._bos else ""
        return template.render(messages, add_generation_prompt=True).removeprefix(added)

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        writer.add_bos_token_id(self.bos_id)
        writer.add_add_bos_token(self.adds_bos)
        writer.add_add_eos_token(False)
        writer.add_add_space_prefix(self.adds_space)
        stop_keys = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
        require(len(self.stops) <= len(stop_keys), f"it has {len(self.stops)} stop tokens, and GGUF holds three")
        for add, id in zip(stop_keys, self.stops, strict=False):
            add(id)
        writer.add_array("tokenizer.ggml.eos_token_ids", list(self.stops))  # where Ollama's own engine looks
        if self.template:
            writer.add_chat_template(self.template)


def _steps(part: Json | None) -> list[Json]:
    if part and part["type"] == "Sequence":
        return [step for inner in part.get("normalizers") or part.get("pretokenizers") or [] for step in _steps(inner)]
    return [part] if part else []


def _matches(steps: list[Json], expected: list[Json]) -> bool:
    return len(steps) == len(expected) and all(
        step | fields == step for step, fields in zip(steps, expected, strict=True)
    )
