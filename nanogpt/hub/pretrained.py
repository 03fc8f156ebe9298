"""The model that a fine-tuning run starts from: a run, a folder, or a Hub model."""

import functools
import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
import torch
import yaml
from huggingface_hub import metadata_load

from nanogpt.config.presets import preset_values
from nanogpt.config.settings import REPO_ID, DeviceKind, Overrides, Settings
from nanogpt.data.chat_template import TURN_TOKENS, ChatTemplate, with_plain_template
from nanogpt.data.source import HUB_PREFIX
from nanogpt.data.tokenizer import Tokenizer, hf_tokenizer
from nanogpt.errors import UserError
from nanogpt.hub import catalog
from nanogpt.hub.pull import complete, with_withheld
from nanogpt.hub.remote import inspect
from nanogpt.model import gpt
from nanogpt.model.adapter import BASE_FILES, Base
from nanogpt.model.folder import load_merged, load_model, read_config
from nanogpt.model.interface import LanguageModel
from nanogpt.model.spec import ADAPTER_CONFIG, ADAPTER_WEIGHTS, LORA_RANK, Config, new_settings, spec_for_config
from nanogpt.store import base_model, checkpoint, inventory
from nanogpt.store.checkpoint import MANIFEST, RECORD, Checkpoint
from nanogpt.store.run import RunFolder

_FIXED = ("architecture", "depth", "width", "heads", "kv_heads", "mlp_width", "vocab_size", "ngram_rows", "tokenizer")
# Every weight is trained only on a token for each 1,000 parameters, or for each one of a large model, whose
# checkpoints take much of a request's time to save and to restore.
_PARAMETERS_PER_TOKEN, _LARGE = 1000, 500 * 10**6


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
    source: "_Source"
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
            is_little = data_tokens < self.parameters / (1 if self.parameters > _LARGE else _PARAMETERS_PER_TOKEN)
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
        new_tokens = sorted({*self.turn_tokens, *range(old_size, self.tokenizer.size)})
        adapter = lora.adapter_config(model, settings.lora_rank, new_tokens) | self.source.pin(run).as_config()
        return Weights(lora.LoraModel(model.hf, adapter, settings.seed), config, generation)


@dataclass(frozen=True)
class _Source:
    """Where a model's files are."""

    name: str
    home: Path | None

    @functools.cached_property
    def _downloaded(self) -> Path:
        """Named after the commit. It is looked up once, so that the model which is checked is the one pinned."""
        from nanogpt.model import hf

        repo = self.name.removeprefix(HUB_PREFIX)
        folder = hf.download(repo, patterns=[*BASE_FILES, "README.md"])
        if not any(folder.glob("model*.safetensors")):  # perhaps the repo of a LoRA run
            hf.download(repo, folder.name, [MANIFEST, RECORD, ADAPTER_CONFIG, ADAPTER_WEIGHTS])
        return folder

    @contextmanager
    def folder(self) -> Iterator[Path]:
        with _resolve(self.name, self.home) as source:
            if isinstance(source, Path):
                yield source
            elif _is_lora_run(self._downloaded) and _has_own_base(self._downloaded):  # that is in its private repo
                with checkpoint.snapshot(catalog.open_run(source, self.home)) as newest:
                    yield newest.folder
            else:
                yield self._downloaded

    def pin(self, run: RunFolder, expected: Base | None = None) -> Base:
        with _resolve(self.name, self.home) as source, self.folder() as folder:
            if _is_lora_run(folder):
                return base_model.keep(run, load_merged(folder).save_pretrained, expected)
            if isinstance(source, Path):
                return base_model.keep(run, functools.partial(base_model.link_files, folder), expected)
            return Base(source, folder.name)

    def settings(self) -> Settings | None:
        """Those of the run that it is, if it is one."""
        with _resolve(self.name, self.home) as source, suppress(UserError):
            if isinstance(source, Path):
                return Checkpoint.read(source).record.settings
            if (remote := inspect(source)) and remote.record:
                return with_withheld(remote.record, remote).settings
        return None

    def licence(self) -> str | None:
        """As its model card gives it."""
        with self.folder() as folder, suppress(OSError, ValueError, yaml.YAMLError):
            if (folder / MANIFEST).exists():
                return Checkpoint.read(folder).record.base_licence
            card = metadata_load(folder / "README.md") or {}
            licence = card.get("license_name") or card.get("license")
            return licence[:200] if isinstance(licence, str) else None
        return None


def load_pretrained(name: str, dropout: float = 0.0, home: Path | None = None) -> Pretrained:
    if Path(name).expanduser().is_dir() and all(run.name != name for run in checkpoint.local_runs(home)):
        name = str(Path(name).expanduser().absolute())  # a relative one could pass for a Hub model's
    files = _Source(name, home)
    with _resolve(name, home) as source:
        is_run = isinstance(source, Path) and (source / MANIFEST).exists()
        if is_run and not spec_for_config(config := read_config(Path(source))).uses_transformers:
            generation = json.loads(Path(source, "generation_config.json").read_bytes())
            weights = Weights(load_model(Path(source)), config | {"attention_dropout": dropout}, generation)
            parameters = sum(x.numel() for x in weights.model.parameters())
            read = functools.partial(_read_gpt, weights)
            return Pretrained(name, config, Tokenizer.load(Path(source)), parameters, read, files)
        from nanogpt.model import hf

        config = hf.pretrained_config(str(source))
        parameters, tokenizer = hf.count_parameters(name, config), hf_tokenizer(str(source))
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
        return _Source(named, run.folder.parent).pin(run, expected=base).revision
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
        loaded = load_merged(folder) if _is_lora_run(folder) else hf.load(folder, pretrained.name, dtype)
        if spec_for_config(pretrained.config).code:  # only our own model can pack its conversations
            return _read_gpt(Weights(load_model(folder), *hf.configs_of(loaded, dropout)), pretrained, frozen)
    hf.grow_vocabulary(loaded, pretrained.tokenizer.size)
    model = hf.HFModel(loaded)
    hf.check_causal(model, pretrained.name)
    if pretrained.is_chat:
        hf.check_packing(model, pretrained.name)
    return Weights(model, *hf.configs_of(loaded, dropout))


def _is_lora_run(folder: Path) -> bool:
    return (folder / MANIFEST).exists() and (folder / ADAPTER_CONFIG).exists()


def _has_own_base(lora_run: Path) -> bool:
    return inventory.base_part(Checkpoint.read(lora_run)) is not None


@contextmanager
def _resolve(name: str, home: Path | None) -> Iterator[Path | str]:
    run = next((run for run in checkpoint.local_runs(home) if run.name == name), None)
    if run:
        with checkpoint.snapshot(run) as newest:
            yield newest.folder
    elif name.startswith(HUB_PREFIX) and Path(name.removeprefix(HUB_PREFIX)).exists():
        raise UserError(f"{name} cannot be told from a folder of this machine. Choose another model.")
    elif Path(name).expanduser().is_dir():
        yield Path(name).expanduser()
    elif re.fullmatch(REPO_ID, name.removeprefix(HUB_PREFIX)):
        yield name.removeprefix(HUB_PREFIX)
    elif catalog.repo_named(name, home):
        with checkpoint.snapshot(catalog.open_run(name, home)) as newest:
            yield newest.folder
    else:
        raise UserError(f"{name} is no run, no folder, and no Hub model of the form OWNER/NAME.")
