"""Any causal language model of `transformers`, behind the interface that training uses."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_layers import GradientCheckpointingLayer

from nanogpt.data.chat.packing import IGNORED
from nanogpt.errors import UserError
from nanogpt.io.hub_client import hub, hub_errors
from nanogpt.model import layout
from nanogpt.model.adapter import BASE_FILES
from nanogpt.model.half import computing_in_fp32
from nanogpt.model.interface import Batch, Compiler, LanguageModel, positions_of, trainable_state
from nanogpt.model.modeling_ngram import NGramConfig, NGramForCausalLM
from nanogpt.model.spec import LARGE, is_plain_attention, without_code

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

# SDPA under a name that has no mask function, so that no mask is built and attention is plainly causal.
_CAUSAL_SDPA = "nanogpt_causal"
transformers.AttentionInterface.register(_CAUSAL_SDPA, layout.attention)

# This package's own copy of the code, so that the one in a model's folder is never needed.
AutoConfig.register(NGramConfig.model_type, NGramConfig)
AutoModelForCausalLM.register(NGramConfig, NGramForCausalLM)

SOFT_WEIGHT = 4  # of a soft label beside a hard one. It pulls on nothing until the model has strayed.
_WRAPPERS = ("gemma4", "qwen3_5", "qwen3_5_moe")  # multimodal models, of which a new run takes the text model alone
_DROPOUTS = ("attn_pdrop", "resid_pdrop", "embd_pdrop", "attention_dropout")


class HFModel(LanguageModel):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.hf = model.requires_grad_()  # some classes freeze a table, yet need it in the weights file
        self.train_loss = _loss
        self.blocks = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
        _avoid_host_syncs(model)
        self.pads_anywhere = model.config._attn_implementation == _CAUSAL_SDPA  # a sliding window would count padding
        self.compiled: dict[type, Callable[..., Any]] = {}  # by the class of a block
        self.is_compiled = self.recomputes = False
        self._may_compile = True  # this pass. Rows of ever new shapes would each be compiled anew.
        self.train()

    def forward(self, batch: Batch, *, per_token: bool = False) -> Tensor:
        if batch.packed is None:
            self._may_compile = True
            logits = self.hf(batch.inputs, use_cache=False).logits
            return (self.train_loss if self.training else _loss)(logits.flatten(0, 1), batch.labels.flatten()).sum()
        passes = [(places, self._loss_at(places, logits, batch)) for places, logits in self.labelled_logits(batch)]
        if not passes:  # it must still depend on every weight, for DistributedDataParallel
            return torch.stack([0 * x.sum() for x in self.parameters() if x.requires_grad]).sum()
        places, losses = map(torch.cat, zip(*passes, strict=True))
        if per_token:
            return losses.new_zeros(batch.labels.numel()).index_copy(0, places, losses).view_as(batch.labels)
        return losses.sum()

    def _loss_at(self, places: Tensor, logits: Tensor, batch: Batch) -> Tensor:
        parts = (batch.labels, batch.soft_labels, batch.probabilities)
        arguments = logits, *(x.flatten(0, 1)[places] for x in parts if x is not None)
        if not (self.is_compiled and self.training and self._may_compile and len(places) > 1):
            return _loss(*arguments)
        for x in arguments:
            torch._dynamo.mark_dynamic(x, 0)
        return self.train_loss(*arguments)

    def labelled_logits(self, batch: Batch) -> Iterator[tuple[Tensor, Tensor]]:
        """For each pass over packed rows: the places of its labels, and their logits. The head runs nowhere else."""
        assert batch.packed is not None and batch.positions is not None
        rows, positions, self._may_compile = batch.packed.numpy(), batch.positions, self.pads_anywhere
        if self.pads_anywhere:
            passes = layout.as_tree(rows, positions, is_compiled=self.is_compiled and self.training)
        else:
            passes = layout.as_padded_rows(rows, positions.device)
        for places, label_places, outputs, tree in passes:
            options = {"position_ids": positions.flatten()[places], "tree": tree} if tree else {}
            with self.hf.get_output_embeddings().register_forward_pre_hook(partial(_only, outputs)):
                logits = self.hf(batch.inputs.flatten()[places], use_cache=False, **options).logits
            yield label_places, logits.squeeze(0)

    def next_logits(self, tokens: Tensor, cache: Any = None, is_real: Tensor | None = None) -> tuple[Tensor, Any]:
        padding, new = {}, tokens.size(1)
        if is_real is not None:
            mask = _causal_mask(is_real, new) if self.pads_anywhere else is_real
            padding = {"attention_mask": mask, "position_ids": positions_of(is_real)[:, -new:]}
        with self.hf.get_output_embeddings().register_forward_pre_hook(lambda _, hidden: hidden[0][:, -1:]):
            output = self.hf(tokens, cache=cache, use_cache=True, **padding)
        return output.logits[:, -1].float(), output.cache

    def select_rows(self, cache: Any, rows: Tensor) -> Any:
        cache.reorder_cache(rows)
        return cache

    def logits_at(self, tokens: Tensor, mask: Tensor) -> Tensor:
        with self.hf.get_output_embeddings().register_forward_pre_hook(lambda _, hidden: hidden[0][mask][None]):
            return self.hf(tokens, use_cache=False).logits[0].float()

    def compile_training(self, compiler: Compiler) -> None:
        # One compiled block serves every layer, so compile time does not grow with depth.
        kinds: set[Any] = {type(self._for_training(block)) for block in self.blocks}
        self.compiled = {kind: partial(_with_any_length, compiler(kind.forward)) for kind in kinds}
        self.train_loss, self.is_compiled = compiler(_loss), True
        self._route_blocks()

    def checkpoint_activations(self) -> None:
        self.recomputes = True
        self._route_blocks()

    def _for_training(self, block: Any) -> Any:
        """What has the `forward` that a training step takes through `block`."""
        return block

    def _route_blocks(self) -> None:
        for block in self.blocks:
            block.forward = partial(self._block_forward, block)

    def _block_forward(self, block: Any, *args: Any, **kwargs: Any) -> Any:
        run = type(block).forward
        if self.training and self._may_compile:
            run = self.compiled.get(type(block), run)
        if self.recomputes and self.training:
            return checkpoint(partial(run, block, **kwargs), *args, use_reentrant=False)
        return run(block, *args, **kwargs)

    def embedding_and_head(self) -> tuple[list[nn.Parameter], nn.Parameter]:
        tables = [module.weight for module in self.hf.modules() if isinstance(module, nn.Embedding)]
        return tables, self.hf.get_output_embeddings().weight  # type: ignore[return-value]

    def save_weights(self, path: Path) -> None:
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            self.hf.save_pretrained(folder, state_dict=trainable_state(self.hf), max_shard_size="10000GB")
            (Path(folder) / "model.safetensors").rename(path)


def _avoid_host_syncs(model: Any) -> None:
    """Before each forward pass `transformers` reads the batch on the host, to look for padding and packed sequences."""
    model.base_model.warn_if_padding_and_no_attention_mask = lambda *_: None
    config = model.config.get_text_config()
    is_plain = is_plain_attention(config.to_dict())
    if is_plain and config._attn_implementation == "sdpa" and model.is_backend_compatible():
        model.set_attn_implementation(_CAUSAL_SDPA)


def _causal_mask(is_real: Tensor, new: int) -> Tensor:
    """(batch, 1, new, time). Padding attends to itself, because a row with nothing to attend to is not finite."""
    time = torch.arange(is_real.size(1), device=is_real.device)
    distance = time[-new:, None] - time
    return (((distance > 0) & is_real[:, None]) | (distance == 0))[:, None]


def _with_any_length(compiled: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The number of a tree's nodes changes from step to step, and one compiled block must serve them all."""
    if tree := kwargs.get("tree"):
        for index in (tree.places, *tree.repeats):
            torch._dynamo.mark_dynamic(index, 0)
        for x in tree_leaves((args, kwargs | {"tree": None})):
            if isinstance(x, Tensor) and x.shape[:2] == (1, len(tree.places)):
                torch._dynamo.mark_dynamic(x, 1)
    return compiled(*args, **kwargs)


def _only(outputs: Tensor, _: nn.Module, hidden: tuple[Tensor]) -> Tensor:
    return hidden[0].flatten(0, 1).index_select(0, outputs)[None]


def _loss(
    logits: Tensor, labels: Tensor, soft_labels: Tensor | None = None, probabilities: Tensor | None = None
) -> Tensor:
    """Cross-entropy, or where there are soft labels the KL divergence from them, with all other tokens as one more."""
    if soft_labels is None or probabilities is None:
        return F.cross_entropy(logits.float(), labels, ignore_index=IGNORED, reduction="none")
    log_q = logits.float().log_softmax(dim=1).gather(1, torch.cat((labels[:, None], soft_labels), dim=1))
    hard, soft = log_q[:, 0], log_q[:, 1:]
    p_rest, q_rest = ((1 - x.sum(dim=1, keepdim=True)).clamp(min=1e-6) for x in (probabilities, soft.exp()))
    divergence = F.kl_div(torch.cat((soft, q_rest.log()), 1), torch.cat((probabilities, p_rest), 1), reduction="none")
    return torch.where(probabilities[:, 0] > 0, SOFT_WEIGHT * divergence.sum(dim=1), -hard)


def from_config(config: dict[str, Any], seed: int) -> HFModel:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return HFModel(untrained(config))


def untrained(config: dict[str, Any], dtype: torch.dtype = torch.float32) -> Any:
    return AutoModelForCausalLM.from_config(_parse(config), dtype=dtype)


@torch.no_grad()
def grow_vocabulary(model: Any, size: int) -> None:
    """New rows start near the mean of the old ones, and are the same every time."""
    if (old := model.get_input_embeddings().num_embeddings) >= size:
        return
    with torch.random.fork_rng(devices=[]):
        model.resize_token_embeddings(size, mean_resizing=False)
    for table in (model.get_input_embeddings().weight, model.get_output_embeddings().weight):
        noise = torch.randn(size - old, table.size(1), generator=torch.Generator().manual_seed(0))
        table[old:] = table[:old].mean(dim=0) + 0.1 * table[:old].std() * noise.to(table)


def pretrained_config(name: str, revision: str | None = None) -> dict[str, Any]:
    try:
        with hub_errors(f"the model {name}"):
            config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False).to_dict()
    except (OSError, ValueError) as error:
        raise UserError(f"{name} is no model that loads without remote code: {error}") from None
    if config.get("quantization_config"):
        raise UserError(f"{name} is quantised, and cannot be trained. Choose its full-precision original.")
    return without_code(config)


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    if config["model_type"] not in _WRAPPERS:
        return config
    shared = {key: config[key] for key in ("dtype", "tie_word_embeddings") if config.get(key) is not None}
    return config["text_config"] | shared


def count_parameters(name: str, config: dict[str, Any]) -> int:
    """Without allocating them."""
    try:
        with torch.device("meta"):
            return untrained(config).num_parameters()
    except ValueError:
        raise UserError(
            f"{name} is a {config['model_type']} model, which transformers cannot use to predict the next token. "
            "Choose a causal language model."
        ) from None


def is_large(folder: Path) -> bool:
    return count_parameters(str(folder), text_config(pretrained_config(str(folder)))) > LARGE


def download(name: str, revision: str | None = None, patterns: Sequence[str] = BASE_FILES) -> Path:
    """The folder of a model's weights. Given a repo with only pickles, `transformers` would have them converted."""
    if Path(name).is_dir():
        return Path(name)
    with hub_errors(f"the model {name}"):
        return Path(str(hub().snapshot_download(name, revision=revision, allow_patterns=list(patterns))))


def load(
    folder: Path,
    name: str | None = None,
    dtype: torch.dtype | str | None = None,
    config: dict[str, Any] | None = None,
    **options: Any,
) -> Any:
    """With the `dtype` "auto", matrices stay as they are stored. That is the default for a large model, and fp32 for
    any other. Both compute in fp32."""
    stored = pretrained_config(str(folder))
    config, dtype = config or stored, dtype or ("auto" if is_large(folder) else torch.float32)
    if is_unwrapped := config["model_type"] != stored["model_type"]:
        options["key_mapping"] = {r"^model\.language_model\.": "model."}
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder,
            config=_parse(config | {"dtype": stored.get("dtype")}),
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            use_kernels=False,  # or on a GPU it fetches kernels from the Hub and runs them, in the middle of a chunk
            output_loading_info=True,
            **options,
        )
    except (OSError, ValueError, RuntimeError) as error:
        reason = f"is no causal model with safetensors weights and no remote code: {error}"
        raise UserError(f"{name or folder} {reason}") from None
    model, loading_info = loaded
    if missing := loading_info["missing_keys"]:
        raise UserError(f"{name or folder} lacks weights that a causal model needs, such as {min(missing)}.")
    if is_unwrapped:
        model._weight_conversions = []  # or it would be saved under the wrapper's names
    return computing_in_fp32(model) if dtype == "auto" else model


def load_base(folder: Path, config: dict[str, Any], device: torch.device, dtype: torch.dtype | None) -> Any:
    """Straight to `device`, under a run's own `config`, which has its dropout and may have more tokens."""
    ours = _parse(config)
    size = ours.get_text_config().vocab_size
    ours.get_text_config().vocab_size = _parse(pretrained_config(str(folder))).get_text_config().vocab_size
    model = load(folder, dtype=dtype, config=ours.to_dict(), device_map=device)
    grow_vocabulary(model, size)
    return model


def configs_of(model: Any, dropout: float) -> tuple[dict[str, Any], dict[str, Any]]:
    """What to save as config.json and generation_config.json."""
    config = without_code(model.config.to_dict() | {"architectures": [type(model).__name__]})
    for part in (config, config.get("text_config") or {}):
        part |= {key: dropout for key in _DROPOUTS if key in part}
    return config, model.generation_config.to_diff_dict()


def _parse(config: dict[str, Any]) -> Any:
    return AutoConfig.for_model(**without_code(config))


def import_model(config: dict[str, Any]) -> None:
    """`transformers` imports an architecture's code when it is first looked up."""
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(_parse(config))]
