"""A run's tokenizer: standard `tokenizer.json` files, encoded by tiktoken where it gives the same ids."""

import json
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import tiktoken
import tokenizers
from numpy.typing import NDArray
from tokenizers import decoders, models, pre_tokenizers, trainers

from nanogpt.errors import UserError
from nanogpt.io.hub_client import hub, hub_errors

Tokens = NDArray[Any]  # uint16, or uint32 for a vocabulary over 65,536

FILES = VOCABULARY, CONFIG = "tokenizer.json", "tokenizer_config.json"
END_OF_TEXT = "<|endoftext|>"
GPT2_REPO = "openai-community/gpt2"
GPT2_SIZE = 50_257
LONGEST_PIECE = 2**15  # characters; both libraries slow down or overflow their stack on huge inputs

_GPT2_WORDS = r"""'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"""
_RANKED = "ids_are_merge_ranks"  # marks, in tokenizer_config.json, a vocabulary that tiktoken can serve
# Marks a tokenizer that encodes the later parts of a cut document as continuations. A run whose tokenizer lacks it
# keeps its tokens.
_SEAMLESS = "continues_cut_documents"
_LAST_WORD_END = re.compile(r".*\S(?=[ \n])", re.DOTALL)

# Byte-level BPE spells each byte as a printable character.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_SPELLING = {byte: chr(byte) for byte in _PRINTABLE} | {
    byte: chr(256 + index) for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_BYTE_OF = {character: byte for byte, character in _SPELLING.items()}


def cut(text: str, limit: int) -> Iterator[str]:
    """Pieces of at most `limit` characters. They end at word boundaries, so cutting changes no token."""
    start = 0
    while len(text) - start > limit:
        word = _LAST_WORD_END.match(text, start, start + limit + 1)
        end = word.end() if word else start + limit
        yield text[start:end]
        start = end
    yield text[start:]


class Tokenizer:
    def __init__(self, files: Mapping[str, bytes], stop_ids: Iterable[int] = ()) -> None:
        self.files = dict(files)
        self.config = json.loads(files[CONFIG])
        self._hf = self.new_encoder()
        vocabulary = self._hf.get_vocab()
        self.size: int = max(vocabulary.values()) + 1
        self.dtype = np.uint16 if self.size <= 2**16 else np.uint32
        self.end_of_text: int = vocabulary[self.config["eos_token"]]
        self.stop_ids = {self.end_of_text, *stop_ids}
        bos = self.config.get("bos_token")
        self.start_of_text: int = vocabulary.get(bos, self.end_of_text) if isinstance(bos, str) else self.end_of_text
        self._bos = [token for token in self._hf.encode("").ids[:1] if self._hf.id_to_token(token) == bos]
        # Between two documents: end-of-text, then BOS for models that need it.
        self.separator = np.array([*dict.fromkeys([self.end_of_text, *self._bos])], self.dtype)

    def new_encoder(self) -> tokenizers.Tokenizer:
        encoder = tokenizers.Tokenizer.from_buffer(self.files[VOCABULARY])
        encoder.no_truncation()
        encoder.no_padding()
        encoder.encode_special_tokens = True  # "<|endoftext|>" in a document is text
        return encoder

    @property
    def adds_bos(self) -> bool:
        return bool(self._bos)

    @property
    def chat_template(self) -> str | None:
        template = self.config.get("chat_template")
        if isinstance(template, list):  # several, by name
            return next((named["template"] for named in template if named["name"] == "default"), None)
        return template

    def with_chat_template(self, source: str) -> Self:
        config = json.dumps(self.config | {"chat_template": source}, indent=2).encode()
        return type(self)(self.files | {CONFIG: config}, self.stop_ids)

    @classmethod
    def load(cls, folder: Path) -> Self:
        """With the further ids that a model in the same folder stops at."""
        generation = folder / "generation_config.json"
        stop = json.loads(generation.read_bytes()).get("eos_token_id") if generation.exists() else None
        stop_ids = [stop] if isinstance(stop, int) else stop or []
        return cls({name: (folder / name).read_bytes() for name in FILES}, stop_ids)

    def save(self, folder: Path) -> None:
        for name, content in self.files.items():
            (folder / name).write_bytes(content)

    def encode(self, text: str) -> Tokens:
        pieces = list(cut(text, LONGEST_PIECE))
        if self.config.get(_RANKED):
            parts = [self._tiktoken.encode_to_numpy(piece, disallowed_special=()) for piece in pieces]
        else:  # documents are cut before white space, so text that starts with it is a later part of one
            continues = [self.config.get(_SEAMLESS) and (n or piece[:1].isspace()) for n, piece in enumerate(pieces)]
            ids = (self.continued_ids(p) if later else self._ids(p) for p, later in zip(pieces, continues, strict=True))
            parts = [np.array(part, np.uint32) for part in ids]
        return np.concatenate(parts).astype(self.dtype, copy=False)

    def continued_ids(self, text: str) -> list[int]:
        """The ids of `text` in the middle of a document. At the start of one, SentencePiece would add a space."""
        for before in ("a", "\n"):  # whichever does not merge with the text
            start, ids = self._ids(before), self._ids(before + text)
            if ids[: len(start)] == start:
                return ids[len(start) :]
        return self._ids(text)

    def _ids(self, text: str) -> list[int]:
        return self._hf.encode_batch_fast([text], add_special_tokens=False)[0].ids  # this form releases the GIL

    def ends_document(self, tokens: Tokens) -> bool:
        """Whether `tokens` end with the separator."""
        return self.end_of_text in tokens[-len(self.separator) :]

    def prompt(self, text: str) -> list[int]:
        """The ids that `AutoTokenizer` gives, or end-of-text for an empty prompt."""
        ids = self._bos + self._hf.encode(text, add_special_tokens=False).ids
        return ids or [self.end_of_text]

    def decode(self, ids: Iterable[int]) -> str:
        return self._hf.decode(list(ids), skip_special_tokens=True)

    def continuation(self, prompt: list[int], ids: Iterable[int]) -> Iterator[str]:
        """The text of `ids` as they come. A character split across tokens is held back until it is whole."""
        if self.decode(prompt).endswith("\ufffd"):  # DecodeStream would take it for unfinished, and repeat the prompt
            prompt = self.prompt(".")
        stream = decoders.DecodeStream(prompt, skip_special_tokens=True)
        for token in ids:
            try:
                text = stream.step(self._hf, token)
            except Exception:  # it has no class of its own for invalid UTF-8 in byte-fallback tokens
                stream = decoders.DecodeStream(self.prompt("."), skip_special_tokens=True)
                text = "\ufffd" + (stream.step(self._hf, token) or "")
            if text:
                yield text

    @cached_property
    def _tiktoken(self) -> tiktoken.Encoding:
        vocabulary = self._hf.get_vocab(with_added_tokens=False)
        ranks = {bytes(map(_BYTE_OF.__getitem__, token)): rank for token, rank in vocabulary.items()}
        return tiktoken.Encoding("run", pat_str=_GPT2_WORDS, mergeable_ranks=ranks, special_tokens={})


def byte_tokenizer() -> Tokenizer:
    return _byte_level(models.BPE({character: byte for byte, character in _SPELLING.items()}, []), ranked=True)


def gpt2_tokenizer(size: int) -> Tokenizer:
    """The first `size` - 1 ranks of GPT-2's BPE, then end-of-text. Each merge needs only earlier ones."""
    with hub_errors("GPT-2's tokenizer"):
        paths = [hub().hf_hub_download(GPT2_REPO, name) for name in ("vocab.json", "merges.txt")]
    vocabulary, merges = models.BPE.read_file(*paths)
    ranks = min(size, len(vocabulary)) - 1
    kept = {token: rank for token, rank in vocabulary.items() if rank < ranks}
    return _byte_level(models.BPE(kept, merges[: ranks - 256]), ranked=True)


def trained_tokenizer(texts: Iterable[str], size: int) -> Tokenizer:
    """A byte-level BPE of at most `size` tokens: a small corpus may give fewer."""
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(vocab_size=size - 1, initial_alphabet=list(_BYTE_OF), show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    return _byte_level(tokenizer.model, ranked=False)


def hf_tokenizer(name: str, revision: str | None = None) -> Tokenizer:
    """The tokenizer of a Hub model or a local folder, with its chat template and special tokens."""
    from transformers import AutoTokenizer

    try:
        with hub_errors(f"the tokenizer of {name}"):
            tokenizer = AutoTokenizer.from_pretrained(
                name, revision=revision, trust_remote_code=False, **{_SEAMLESS: True}
            )
    except (OSError, ValueError) as error:
        raise UserError(f"{name} has no tokenizer that loads without remote code: {error}") from None
    if tokenizer.eos_token is None:
        tokenizer.add_special_tokens({"eos_token": tokenizer.sep_token or END_OF_TEXT})
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder, save_jinja_files=False)  # the chat template goes in tokenizer_config.json
        if not (Path(folder) / VOCABULARY).exists():
            raise UserError(f"The tokenizer of {name} has no tokenizer.json form. Choose another.")
        return Tokenizer.load(Path(folder))


def _byte_level(model: models.Model, *, ranked: bool) -> Tokenizer:
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END_OF_TEXT])
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **dict.fromkeys(("bos_token", "eos_token", "pad_token"), END_OF_TEXT),
        "split_special_tokens": True,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        _RANKED: ranked,
    }
    return Tokenizer({VOCABULARY: tokenizer.to_str().encode(), CONFIG: json.dumps(config, indent=2).encode()})
