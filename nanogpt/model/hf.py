"""Any causal language model of `transformers`, behind the interface that training uses."""

import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_layers import GradientCheckpointingLayer

from nanogpt.data.chat.packing import FIRST, IGNORED, LABEL
from nanogpt.errors import UserError
from nanogpt.io.hub_client import hub, hub_errors
from nanogpt.model.adapter import BASE_FILES
from nanogpt.model.interface import Batch, Compiler, LanguageModel, packed_mask, positions_of, trainable_state
from nanogpt.model.modeling_ngram import NGramConfig, NGramForCausalLM
from nanogpt.model.spec import without_code

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

# SDPA under a name that has no mask function, so that no mask is built and attention is plainly causal.
_CAUSAL_SDPA = "nanogpt_causal"
transformers.AttentionInterface.register(_CAUSAL_SDPA, sdpa_attention_forward)

# This package's own copy of the code, so that the one in a model's folder is never needed.
AutoConfig.register(NGramConfig.model_type, NGramConfig)
AutoModelForCausalLM.register(NGramConfig, NGramForCausalLM)

SOFT_WEIGHT = 4  # of a soft label beside a hard one. It pulls on nothing until the model has strayed.
_ROUNDING = 1e-5  # relative; a mixture of experts rounds differently when its routing changes
_DROPOUTS = ("attn_pdrop", "resid_pdrop", "embd_pdrop", "attention_dropout")


class HFModel(LanguageModel):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.hf = model.requires_grad_()  # some classes freeze a table, yet need it in the weights file
        self.train_loss = _loss
        self.blocks = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
        _avoid_host_syncs(model)
        self.pads_anywhere = model.config._attn_implementation == _CAUSAL_SDPA  # a sliding window would count padding
        self.train()

    def forward(self, batch: Batch) -> Tensor:
        inputs, labels, positions, label_counts, soft_labels, probabilities = batch
        if positions is None or label_counts is None:
            return (self.train_loss if self.training else _loss)(self.hf(inputs, use_cache=False).logits, labels)
        # With any other attention, `transformers` makes each layer's mask from the positions, at one host sync.
        mask = packed_mask(positions) if self.hf.config._attn_implementation == _CAUSAL_SDPA else None
        # The head runs only where a label counts. The number of those varies, so this loss is not compiled.
        kept = (labels.flatten() == IGNORED).argsort(stable=True)[: int(label_counts.sum())]
        head = self.hf.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, hidden: hidden[0].flatten(0, 1).index_select(0, kept)[None]):
            logits = self.hf(inputs, attention_mask=mask, position_ids=positions, use_cache=False).logits
        if soft_labels is None or probabilities is None:
            return _loss(logits, labels.flatten()[kept])
        return _soft_loss(logits[0], *(x.flatten(0, 1)[kept] for x in (labels, soft_labels, probabilities)))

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
        for block in self.blocks:
            block.forward = partial(_block_forward, block, compiler(type(block).forward))
        self.train_loss = compiler(_loss)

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
    layer_types = getattr(config, "layer_types", None)
    is_plain = set(layer_types) == {"full_attention"} if layer_types else not getattr(config, "sliding_window", None)
    is_plain &= getattr(config, "is_causal", True)
    if is_plain and config._attn_implementation == "sdpa" and model.is_backend_compatible():
        model.set_attn_implementation(_CAUSAL_SDPA)


def _causal_mask(is_real: Tensor, new: int) -> Tensor:
    """(batch, 1, new, time). Padding attends to itself, because a row with nothing to attend to is not finite."""
    time = torch.arange(is_real.size(1), device=is_real.device)
    distance = time[-new:, None] - time
    return (((distance > 0) & is_real[:, None]) | (distance == 0))[:, None]


def _block_forward(block: nn.Module, compiled: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return (compiled if block.training else type(block).forward)(block, *args, **kwargs)


def _loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten(), ignore_index=IGNORED, reduction="sum")


def _soft_loss(logits: Tensor, labels: Tensor, soft_labels: Tensor, probabilities: Tensor) -> Tensor:
    """Cross-entropy, or where there are soft labels the KL divergence from them, with all other tokens as one more."""
    log_q = logits.float().log_softmax(dim=1).gather(1, torch.cat((labels[:, None], soft_labels), dim=1))
    hard, soft = log_q[:, 0], log_q[:, 1:]
    p_rest, q_rest = ((1 - x.sum(dim=1, keepdim=True)).clamp(min=1e-6) for x in (probabilities, soft.exp()))
    divergence = F.kl_div(torch.cat((soft, q_rest.log()), 1), torch.cat((probabilities, p_rest), 1), reduction="none")
    return torch.where(probabilities[:, 0] > 0, SOFT_WEIGHT * divergence.sum(dim=1), -hard).sum()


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


def download(name: str, revision: str | None = None, patterns: Sequence[str] = BASE_FILES) -> Path:
    """The folder of a model's weights. Given a repo with only pickles, `transformers` would have them converted."""
    if Path(name).is_dir():
        return Path(name)
    with hub_errors(f"the model {name}"):
        return Path(str(hub().snapshot_download(name, revision=revision, allow_patterns=list(patterns))))


def load(
    folder: Path, name: str | None = None, dtype: torch.dtype | str = torch.float32, config: Any = None, **options: Any
) -> Any:
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder,
            config=config or _parse(pretrained_config(str(folder))),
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
    return model


def load_base(folder: Path, config: dict[str, Any], device: torch.device, dtype: torch.dtype) -> Any:
    """Straight to `device`, under a run's own `config`, which has its dropout and may have more tokens."""
    ours, theirs = _parse(config), _parse(pretrained_config(str(folder)))
    size = ours.get_text_config().vocab_size
    ours.get_text_config().vocab_size = theirs.get_text_config().vocab_size
    model = load(folder, dtype=dtype, config=ours, device_map=device)
    grow_vocabulary(model, size)
    return model


def check_causal(model: HFModel, name: str) -> None:
    """A model that sees later tokens would copy its labels, and reach a loss that means nothing."""
    size = model.hf.config.get_text_config().vocab_size
    first, second = torch.randint(size // 4, size // 2, (2, 1, 8), generator=torch.Generator().manual_seed(0))
    second[:, :4] = first[:, :4]
    with torch.no_grad():
        a, b = (model.eval().hf(tokens, use_cache=False).logits[:, :4].float() for tokens in (first, second))
    model.train()
    if (a - b).abs().max() > _ROUNDING * a.abs().max():
        raise UserError(
            f"{name} is not causal: later tokens change what it predicts for earlier ones, as in BERT. "
            "Choose a causal language model, such as distilbert/distilgpt2."
        )


def check_packing(model: HFModel, name: str) -> None:
    """A model with a recurrent state or a convolution carries one packed conversation into the next."""
    size = model.hf.config.get_text_config().vocab_size
    rows = torch.randint(size // 4, size // 2, (2, 9), generator=torch.Generator().manual_seed(0))
    rows[:, 4:], rows[:, [0, 4]] = rows[0, 4:] | LABEL, rows[0, 0] | FIRST  # they differ before position 4 alone
    with torch.no_grad():
        a, b = (model.eval()(Batch.from_packed(row[None])) for row in rows)
    model.train()
    if (a - b).abs() > _ROUNDING * a:
        raise UserError(
            f"{name} cannot be trained on conversations here: it would carry one into the next when they are packed. "
            "Choose a model whose layers are all attention."
        )


@torch.no_grad()
def last_token_probability(model: HFModel, ids: Sequence[int]) -> float:
    logits, _ = model.eval().next_logits(torch.tensor([ids[:-1]]))
    model.train()
    return float(logits[0].softmax(dim=0)[ids[-1]])


def has_fused_experts(model: HFModel) -> bool:
    """`transformers` keeps all the experts of a layer in one tensor, and not as linear layers."""
    return any(weight.ndim == 3 and "expert" in name for name, weight in model.named_parameters())


def configs_of(model: Any, dropout: float) -> tuple[dict[str, Any], dict[str, Any]]:
    """What to save as config.json and generation_config.json."""
    config = without_code(model.config.to_dict())
    for part in (config, config.get("text_config") or {}):
        part |= {key: dropout for key in _DROPOUTS if key in part}
    return config, model.generation_config.to_diff_dict()


def _parse(config: dict[str, Any]) -> Any:
    return AutoConfig.for_model(**without_code(config))


def import_model(config: dict[str, Any]) -> None:
    """`transformers` imports an architecture's code when it is first looked up."""
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(_parse(config))]
