"""The model that a fine-tuning run starts from: a run, a folder, or a Hub model."""

import functools
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import tokenizers
import torch
from safetensors import safe_open

from nanogpt.config.settings import HUB_PREFIX, Settings
from nanogpt.data.chat.prompts import TURN_TOKENS
from nanogpt.data.chat.template import ChatTemplate
from nanogpt.data.tasks import Task, Text
from nanogpt.data.tokenizer import Tokenizer
from nanogpt.errors import Problem, Remedy
from nanogpt.hub.model_source import ModelSource, keep_base, link_base, resolve
from nanogpt.hub.pull import complete
from nanogpt.model import gpt
from nanogpt.model.adapter import BASE_FILES, Base, is_bare_adapter
from nanogpt.model.folder import load_model, read_config, spec_for_config
from nanogpt.model.interface import LanguageModel
from nanogpt.model.spec import WEIGHTS, Config, ModelSpec, context_of
from nanogpt.store import checkpoint, inventory
from nanogpt.store.checkpoint import MANIFEST, RECORD, Checkpoint
from nanogpt.store.run import RunFolder

if TYPE_CHECKING:
    from nanogpt.model.hf import HFModel

_FINISHED_TURN = (
    {"role": "user", "content": "What is the capital of France?"},
    {"role": "assistant", "content": "The capital of France is Paris."},
)
_KNOWN_END = 0.01  # a model that gives the end of that turn a lower probability has yet to learn its token


class Weights(NamedTuple):
    model: LanguageModel
    config: Config
    generation: Config  # the contents of generation_config.json


@dataclass(frozen=True)
class Pretrained:
    """All but the weights, which `load` reads once it is known that they fit."""

    name: str
    config: Config
    tokenizer: Tokenizer
    parameters: int
    read: Callable[["Pretrained", bool], Weights]
    source: ModelSource
    task: type[Task] = Text
    turn_tokens: tuple[int, ...] = ()  # those of a plain template that it was given
    _loaded: dict[bool, Weights] = field(default_factory=dict, init=False, repr=False)

    @property
    def _text_config(self) -> Config:
        return self.config.get("text_config") or self.config

    def _size(self, *keys: str) -> int:
        """Model families have different names for one size."""
        return next((self._text_config[key] for key in keys if isinstance(self._text_config.get(key), int)), 0)

    @property
    def max_context(self) -> int:
        return context_of(self.config) or 2048

    @property
    def chats(self) -> bool:
        """With a template of its own."""
        return bool(self.tokenizer.chat_template) and not self.turn_tokens

    @property
    def spec(self) -> ModelSpec:
        return spec_for_config(self.config)

    @property
    def shape(self) -> dict[str, Any]:
        """The settings that it has decided."""
        width, heads = self._size("hidden_size", "n_embd", "d_model"), self._size("num_attention_heads", "n_head") or 1
        return {
            "architecture": self.spec.name,
            "depth": self._size("num_hidden_layers", "n_layer", "num_layers") or 1,
            "width": width,
            "heads": heads,
            "kv_heads": self._size("num_key_value_heads") or heads,
            "mlp_width": self._size("intermediate_size", "n_inner") or 4 * width,
            "vocab_size": max(self._size("vocab_size"), self.tokenizer.size),
            "ngram_rows": self.config["ngram_rows"] if self.spec.has_memory else None,
            "tokenizer": self.name,
        }

    def for_task(self, task: type[Task]) -> "Pretrained":
        """With any chat template that the task needs: its own, or a plain one whose tokens it has yet to learn."""
        if (tokenizer := task.fitted(self.tokenizer)) is self.tokenizer:
            return replace(self, task=task)
        encoder = tokenizers.Tokenizer.from_buffer(tokenizer.files["tokenizer.json"])
        turn_tokens = tuple(map(encoder.get_vocab().__getitem__, TURN_TOKENS))
        new_rows = max(0, tokenizer.size - self._size("vocab_size"))
        added = new_rows * self.shape["width"] * (1 if self._text_config.get("tie_word_embeddings") else 2)
        return replace(
            self, tokenizer=tokenizer, parameters=self.parameters + added, task=task, turn_tokens=turn_tokens
        )

    def load(self, *, frozen: bool = False) -> Weights:
        """Read once. Weights that will stay `frozen` keep the precision that they are stored in."""
        if frozen not in self._loaded:
            model, config, generation = self.read(self, frozen)
            if stop_ids := self.task.stop_ids(self.tokenizer):
                known = generation.get("eos_token_id") or []
                stop_ids |= set([known] if isinstance(known, int) else known)
                generation = generation | {"eos_token_id": sorted(stop_ids)}
            self._loaded[frozen] = Weights(model, config, generation)
        return self._loaded[frozen]

    def start(self, run: RunFolder, settings: Settings) -> Weights:
        """The weights at step 0. With LoRA that is a new adapter, and the base is pinned for `run`."""
        if not settings.lora_rank:
            return self.load()
        from nanogpt.model import hf, lora

        model, config, generation = self.load(frozen=True)
        assert isinstance(model, hf.HFModel)
        del self._loaded[True]  # PEFT changes it
        old_size = self._size("vocab_size")
        turn_tokens = self.turn_tokens or self._unlearnt_turn_tokens(model)
        new_tokens = sorted({*turn_tokens, *range(old_size, self.tokenizer.size)})
        adapter = lora.adapter_config(model, settings.lora_rank, new_tokens) | self.source.pin(run).as_config()
        return Weights(lora.LoraModel(model.hf, adapter, settings.seed), config, generation)

    def lora_notices(self) -> Iterator[str]:
        from nanogpt.model import hf, probes

        model = self.load(frozen=True).model
        if isinstance(model, hf.HFModel) and probes.has_fused_experts(model):
            yield Problem(
                f"{self.name} is a mixture of experts. Its experts stay frozen: the adapter is on attention and the "
                "other linear layers, so it learns new facts more slowly.",
                Remedy("Set $lora_rank to 0 to train every weight."),
            )

    def _unlearnt_turn_tokens(self, model: "HFModel") -> set[int]:
        """A base model may ship a template whose tokens it never saw. No adapter can tell their rows apart."""
        from nanogpt.model import probes

        if not self.task.takes_messages:
            return set()
        template = ChatTemplate(self.tokenizer)
        ids, is_label, _ = template.render(_FINISHED_TURN)
        stop_ids = template.stop_ids()
        end = next((n for n, id in enumerate(ids) if is_label[n] and id in stop_ids), None)
        if end is None or probes.last_token_probability(model, ids[: end + 1].tolist()) >= _KNOWN_END:
            return set()
        return template.special_ids & set(ids.tolist()) - set(self.tokenizer.prompt("a"))  # it knows its BOS


def load_pretrained(name: str, dropout: float = 0.0, home: Path | None = None) -> Pretrained:
    if Path(name).expanduser().is_dir() and all(run.name != name for run in checkpoint.local_runs(home)):
        name = str(Path(name).expanduser().absolute())  # a relative one could pass for a Hub model's
    files = ModelSource(name, home)
    with resolve(name, home) as source:
        is_run = isinstance(source, Path) and (source / MANIFEST).exists()
        if is_run and not spec_for_config(config := read_config(Path(source))).uses_transformers:
            parameters = sum(math.prod(shape) for shape in _shapes(Path(source, WEIGHTS)))
            read = functools.partial(_read_ours, dropout)
            return Pretrained(name, config, Tokenizer.load(Path(source)), parameters, read, files)
        from nanogpt.model import hf

        config, tokenizer = files.config_and_tokenizer(str(source))
        parameters = hf.count_parameters(name, config)
    read = functools.partial(_read_hf, dropout)
    return Pretrained(name.removeprefix(HUB_PREFIX), config, tokenizer, parameters, read, files)


def fetch_base(run: RunFolder, current: Checkpoint, named: str | None) -> str | None:
    """Have a LoRA run's base on this disk. Returns the digest of the run's own copy of it, if it has one.

    A lost local base is taken only from a place that the user `named`. A base in another run's repo is copied too,
    because that repo's history is squashed.
    """
    from nanogpt.model import hf

    base, part = Base.of(current.folder), inventory.base_part(current)
    if part and not complete(run, current.record, [part]):
        return part.digest
    if base.is_kept:
        if named is None:
            raise base.missing()
        return ModelSource(named, run.folder.parent).pin(run, expected=base).revision
    folder = hf.download(base.name, base.revision, [*BASE_FILES, MANIFEST, RECORD])
    if not ((folder / MANIFEST).exists() and (folder / RECORD).exists()):
        return None
    keep_base(run, functools.partial(link_base, folder), base)
    return inventory.digest_of(base.kept_in(run.folder))


def _shapes(weights: Path) -> list[list[int]]:
    """From the file's header alone."""
    with safe_open(weights, "pt") as file:
        return [file.get_slice(name).get_shape() for name in file.keys()]  # noqa: SIM118 - it is no dict


def _read_ours(dropout: float, pretrained: Pretrained, frozen: bool) -> Weights:
    """Without importing `transformers`."""
    with pretrained.source.folder() as folder:
        generation = json.loads((folder / "generation_config.json").read_bytes())
        weights = Weights(load_model(folder), pretrained.config | {"attention_dropout": dropout}, generation)
    return _with_vocabulary(weights, pretrained.tokenizer.size)


def _with_vocabulary(weights: Weights, size: int) -> Weights:
    model = weights.model
    assert isinstance(model, gpt.GPT)
    if size <= model.config.vocab_size:
        return weights
    return Weights(gpt.with_more_tokens(model, size), weights.config | {"vocab_size": size}, weights.generation)


def _read_hf(dropout: float, pretrained: Pretrained, frozen: bool) -> Weights:
    from nanogpt.model import hf, probes

    with pretrained.source.folder() as folder:
        if is_bare_adapter(folder):
            loaded = pretrained.source.merged(folder)
        else:
            loaded = hf.load(folder, pretrained.name, "auto" if frozen else torch.float32, pretrained.config)
        if pretrained.spec.code:  # only our own model can pack its conversations
            return _with_vocabulary(
                Weights(load_model(folder), *hf.configs_of(loaded, dropout)), pretrained.tokenizer.size
            )
    hf.grow_vocabulary(loaded, pretrained.tokenizer.size)
    model = hf.HFModel(loaded)
    probes.check_causal(model, pretrained.name)
    if pretrained.task.is_packed:
        probes.check_packing(model, pretrained.name)
    return Weights(model, *hf.configs_of(loaded, dropout))
