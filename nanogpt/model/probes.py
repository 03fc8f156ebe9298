"""What is found out about someone else's model by running it, before it is trained."""

from collections.abc import Sequence

import torch

from nanogpt.data.chat.packing import FIRST, LABEL
from nanogpt.errors import UserError
from nanogpt.model.hf import HFModel
from nanogpt.model.interface import Batch

_ROUNDING = 1e-5  # relative; a mixture of experts rounds differently when its routing changes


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
    """A model may claim plain attention in its config, and yet carry one conversation into the next."""
    size = model.hf.config.get_text_config().vocab_size
    rows = torch.randint(size // 4, size // 2, (2, 9), generator=torch.Generator().manual_seed(0))
    rows[:, 3:], rows[:, [0, 4]] = rows[0, 3:] | LABEL, rows[0, 0] | FIRST  # they differ before position 3 alone
    with torch.no_grad():
        passes = (model.eval().labelled_logits(Batch.from_packed(row[None])) for row in rows)
        a, b = (torch.cat([logits[places >= 4].float() for places, logits in each]) for each in passes)
    model.train()
    if (a - b).abs().max() > _ROUNDING * a.abs().max():
        raise UserError(
            f"{name} cannot be trained on conversations here: it would carry one into the next when they are packed. "
            "Choose another model, such as Qwen/Qwen3-1.7B."
        )


@torch.no_grad()
def last_token_probability(model: HFModel, ids: Sequence[int]) -> float:
    logits, _ = model.eval().next_logits(torch.tensor([ids[:-1]]))
    model.train()
    return float(logits[0].softmax(dim=0)[ids[-1]])


def has_fused_experts(model: HFModel) -> bool:
    """`transformers` keeps all the experts of a layer in one tensor, and not as linear layers."""
    return any(weight.ndim == 3 and "expert" in name for name, weight in model.named_parameters())
