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

from nanogpt.config.presets import preset_values
from nanogpt.config.settings import DeviceKind, Overrides, Settings
from nanogpt.data.chat.prompts import TURN_TOKENS, with_plain_template
from nanogpt.data.chat.template import ChatTemplate
from nanogpt.data.source import HUB_PREFIX
from nanogpt.data.tokenizer import Tokenizer
from nanogpt.errors import UserError
from nanogpt.hub.model_source import ModelSource, resolve
from nanogpt.hub.pull import complete
from nanogpt.model import gpt
from nanogpt.model.adapter import BASE_FILES, Base, is_bare_adapter
from nanogpt.model.folder import load_model, read_config
from nanogpt.model.interface import LanguageModel
from nanogpt.model.spec import LORA_RANK, Config, new_settings, spec_for_config
from nanogpt.store import base_model, checkpoint, inventory
from nanogpt.store.checkpoint import MANIFEST, RECORD, Checkpoint
from nanogpt.store.run import RunFolder

if TYPE_CHECKING:
    from nanogpt.model.hf import HFModel

_FIXED = ("architecture", "depth", "width", "heads", "kv_heads", "mlp_width", "vocab_size", "ngram_rows", "tokenizer")
# Above this size, training every weight needs a token for each ten parameters to be worth its memory and its saves.
_LARGE, _PARAMETERS_PER_TOKEN = 200 * 10**6, 10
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
    is_chat: bool = False
    turn_tokens: tuple[int, ...] = ()  # those of a plain template that it was given
    _loaded: dict[bool, Weights] = field(default_factory=dict, init=False, repr=False)

    @property
    def max_context(self) -> int:
        config = self.config.get("text_config") or self.config
        return int(config.get("max_position_embeddings") or config.get("n_positions") or 2048)

    def base_settings(
        self, overrides: Overrides, kind: DeviceKind, memory: int | None = None, data_tokens: float = math.inf
    ) -> dict[str, Any]:
        """Its shape, with a recipe for fine-tuning and a batch that suits the device, which has `memory` bytes."""
        config = self.config.get("text_config") or self.config

        def first(*keys: str) -> int:
            return next((config[key] for key in keys if isinstance(config.get(key), int)), 0)

        spec = spec_for_config(self.config)
        width, heads = first("hidden_size", "n_embd", "d_model"), first("num_attention_heads", "n_head") or 1
        max_context = self.max_context
        base: dict[str, Any] = {
            "architecture": spec.name,
            "depth": first("num_hidden_layers", "n_layer", "num_layers") or 1,
            "width": width,
            "heads": heads,
            "kv_heads": first("num_key_value_heads") or heads,
            "mlp_width": first("intermediate_size", "n_inner") or 4 * width,
            "vocab_size": max(first("vocab_size"), self.tokenizer.size),
            "ngram_rows": config.get("ngram_rows") if spec.code else None,
            "tokenizer": self.name,
            "context": min(max_context, 1024 if kind == "gpu" else 256),
            **spec.fine_tuning_defaults(kind),
        }
        conflicts = [f"{key} is {base[key]}" for key in _FIXED if overrides.get(key, base[key]) != base[key]]
        if preset := overrides.get("preset"):
            values = preset_values({"preset": preset})
            if any(values[key] != base[key] for key in ("depth", "width", "heads")):
                conflicts.append(f"it is {base['depth']} layers × {width}, which is not the preset {preset}")
            base |= {key: values[key] for key in ("batch_size", "steps")}
            base["context"] = min(max_context, values["context"])
        if overrides.get("context", 0) > max_context:
            conflicts.append(f"context is at most {max_context}")
        if conflicts:
            raise UserError(f"{self.name} has its own shape: {', '.join(conflicts)}. Leave those settings out.")
        return base | self._lora_settings(overrides, base, memory, data_tokens)

    def _lora_settings(self, overrides: Overrides, base: Overrides, memory: int | None, data_tokens: float) -> Config:
        """An adapter is the default for conversations, for little text, and where `memory` holds no more."""
        spec, rank = spec_for_config(self.config), overrides.get("lora_rank")
        if not spec.uses_transformers:
            if rank:
                raise UserError(f"{self.name} is nanogpt's own GPT, which is fine-tuned whole. Leave lora_rank out.")
            return {}
        if rank is None:
            needed = spec.training_bytes(new_settings({**overrides, "init_from": self.name}, base), self.parameters)
            is_little = self.parameters > max(_LARGE, _PARAMETERS_PER_TOKEN * data_tokens)
            rank = (
                LORA_RANK
                if self.is_chat or (is_little and not overrides.get("fp8")) or (memory and needed > memory)
                else 0
            )
        return {"lora_rank": rank}

    def for_chat(self) -> "Pretrained":
        """With a chat template: its own, or else a plain one, whose turn tokens it has yet to learn."""
        if self.tokenizer.chat_template:
            return replace(self, is_chat=True)
        tokenizer = with_plain_template(self.tokenizer)
        encoder = tokenizers.Tokenizer.from_buffer(tokenizer.files["tokenizer.json"])
        turn_tokens = tuple(map(encoder.get_vocab().__getitem__, TURN_TOKENS))
        config = self.config.get("text_config") or self.config
        new_rows = max(0, tokenizer.size - config["vocab_size"])
        width = config.get("hidden_size") or config.get("n_embd", 0)
        parameters = self.parameters + new_rows * width * (1 if config.get("tie_word_embeddings") else 2)
        return replace(self, tokenizer=tokenizer, parameters=parameters, is_chat=True, turn_tokens=turn_tokens)

    def load(self, *, frozen: bool = False) -> Weights:
        """Read once. Weights that will stay `frozen` keep the precision that they are stored in."""
        if frozen not in self._loaded:
            model, config, generation = self.read(self, frozen)
            if self.is_chat:
                known = generation.get("eos_token_id") or []
                stop_ids = {*([known] if isinstance(known, int) else known), *ChatTemplate(self.tokenizer).stop_ids()}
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
        old_size = (self.config.get("text_config") or self.config)["vocab_size"]
        turn_tokens = self.turn_tokens or self._unlearnt_turn_tokens(model)
        new_tokens = sorted({*turn_tokens, *range(old_size, self.tokenizer.size)})
        adapter = lora.adapter_config(model, settings.lora_rank, new_tokens) | self.source.pin(run).as_config()
        return Weights(lora.LoraModel(model.hf, adapter, settings.seed), config, generation)

    def lora_notices(self) -> Iterator[str]:
        from nanogpt.model import hf

        model = self.load(frozen=True).model
        if isinstance(model, hf.HFModel) and hf.has_fused_experts(model):
            yield (
                f"{self.name} is a mixture of experts. Its experts stay frozen: the adapter is on attention and the "
                "other linear layers, so it learns new facts more slowly. lora_rank=0 trains every weight."
            )

    def _unlearnt_turn_tokens(self, model: "HFModel") -> set[int]:
        """A base model may ship a template whose tokens it never saw. No adapter can tell their rows apart."""
        from nanogpt.model import hf

        if not self.is_chat:
            return set()
        template = ChatTemplate(self.tokenizer)
        ids, is_label, _ = template.render(_FINISHED_TURN)
        stop_ids = template.stop_ids()
        end = next((n for n, id in enumerate(ids) if is_label[n] and id in stop_ids), None)
        if end is None or hf.last_token_probability(model, ids[: end + 1].tolist()) >= _KNOWN_END:
            return set()
        return template.special_ids & set(ids.tolist()) - set(self.tokenizer.prompt("a"))  # it knows its BOS


def load_pretrained(name: str, dropout: float = 0.0, home: Path | None = None) -> Pretrained:
    if Path(name).expanduser().is_dir() and all(run.name != name for run in checkpoint.local_runs(home)):
        name = str(Path(name).expanduser().absolute())  # a relative one could pass for a Hub model's
    files = ModelSource(name, home)
    with resolve(name, home) as source:
        is_run = isinstance(source, Path) and (source / MANIFEST).exists()
        if is_run and not spec_for_config(config := read_config(Path(source))).uses_transformers:
            generation = json.loads(Path(source, "generation_config.json").read_bytes())
            weights = Weights(load_model(Path(source)), config | {"attention_dropout": dropout}, generation)
            parameters = sum(x.numel() for x in weights.model.parameters())
            read = functools.partial(_read_gpt, weights)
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
    base_model.keep(run, functools.partial(base_model.link_files, folder), base)
    return inventory.digest_of(base.kept_in(run.folder))


def _read_gpt(weights: Weights, pretrained: Pretrained, frozen: bool) -> Weights:
    model, size = weights.model, pretrained.tokenizer.size
    assert isinstance(model, gpt.GPT)
    if size <= model.config.vocab_size:
        return weights
    return Weights(gpt.with_more_tokens(model, size), weights.config | {"vocab_size": size}, weights.generation)


def _read_hf(dropout: float, pretrained: Pretrained, frozen: bool) -> Weights:
    from nanogpt.model import hf

    # The checks below allow for the rounding of a mixture of experts only in fp32.
    dtype = "auto" if frozen and "expert" not in str(pretrained.config) else torch.float32
    with pretrained.source.folder() as folder:
        is_adapter = is_bare_adapter(folder)
        loaded = pretrained.source.merged(folder) if is_adapter else hf.load(folder, pretrained.name, dtype)
        if spec_for_config(pretrained.config).code:  # only our own model can pack its conversations
            return _read_gpt(Weights(load_model(folder), *hf.configs_of(loaded, dropout)), pretrained, frozen)
    hf.grow_vocabulary(loaded, pretrained.tokenizer.size)
    model = hf.HFModel(loaded)
    hf.check_causal(model, pretrained.name)
    if pretrained.is_chat:
        hf.check_packing(model, pretrained.name)
    return Weights(model, *hf.configs_of(loaded, dropout))
