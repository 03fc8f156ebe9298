"""A larger model that computes the same function, and is still a stock one.

A new block, head or MLP unit reads from the start, but writes nothing to the residual stream. A wider stream is
padded with what its norm takes for nothing: zeros for an RMS norm, and the mean for a layer norm. That alone would
shrink its root mean square by k = √(new width / old width). So all that writes to the stream is multiplied by k, and
all that reads it after a norm is divided by k.
"""

import torch
from torch import Tensor

from nanogpt.model.folder import new_model
from nanogpt.model.interface import trainable_state
from nanogpt.model.ngram import HASHES
from nanogpt.model.spec import Config

Weights = dict[str, Tensor]
_READERS = ("q_proj.weight", "k_proj.weight", "v_proj.weight", "fc1.weight")


@torch.no_grad()
def grown(old: Weights, config: Config, seed: int) -> Weights:
    """The weights of a model with this `config`. Its heads must be as wide, and grouped alike, as those of `old`."""
    fresh = new_model(config, seed)
    if config["model_type"] == "gpt2":
        return _grown_gpt2(old, trainable_state(fresh.get_submodule("hf")))
    return _grown_gpt(old, trainable_state(fresh))


def _grown_gpt(old: Weights, new: Weights) -> Weights:
    width, wider = (each["lm_head.weight"].size(1) for each in (old, new))
    k = (wider / width) ** 0.5
    # Each of the n-gram tables fills its own part of the stream, so each part is padded.
    kept = torch.arange(wider).view(len(HASHES), -1)[:, : width // len(HASHES)].flatten()
    trained_size = torch.stack([x.std() for name, x in old.items() if name.endswith(_READERS)]).mean() / k
    for name, x in new.items():
        if name.endswith(_READERS):  # at a new model's size, they would take long to matter beside the trained ones
            x *= trained_size / x.std()
    for name, x in old.items():
        if name == "lm_head.weight" and "ngrams.copy_scale" in old:
            _widen_head(new[name], x, kept, k)
        elif name == "model.embed_tokens.weight":
            new[name].zero_()[:, kept] = k * x
        elif name.endswith(("o_proj.weight", "fc2.weight")):
            new[name][kept, : x.size(1)] = k * x
        elif name.endswith((*_READERS, "lm_head.weight")):
            new[name][: len(x), kept] = x / k
        elif name == "ngrams.tables":
            new[name][:, : x.size(1)] = x
        elif name == "ngrams.copy_scale":  # it multiplies normed rows of the head, whose old part is now 1 / k as large
            new[name].zero_()[kept] = k**2 * x
        else:
            new[name][kept] = x / k if name == "ngrams.copy_gate" else k * x
    _imitate_trained_readers(old, new)
    return new


def _imitate_trained_readers(old: Weights, new: Weights) -> None:
    """A new head or unit starts near a trained one, and a new block as the block before it. They learn sooner so."""
    before: Weights = {}
    for name, x in new.items():
        if not name.endswith(_READERS):
            continue
        kind = name.split(".")[-2]
        if name in old:
            trained = len(old[name])
            x[trained:] = 0.8 * x[torch.arange(len(x) - trained) % trained] + 0.6 * x[trained:]
        else:
            x.copy_(before[kind])
        before[kind] = x


def _widen_head(new: Tensor, old: Tensor, kept: Tensor, k: float) -> None:
    """Each row keeps its root mean square. Copying norms these rows, and its epsilon would show at any other scale."""
    new[:, kept] = 0
    spare = old.norm(dim=1, keepdim=True) * (k**2 - k**-2) ** 0.5
    new *= spare / new.norm(dim=1, keepdim=True).clamp(min=1e-30)
    new[:, kept] = old / k


def _grown_gpt2(old: Weights, new: Weights) -> Weights:
    """Its matrices are (inputs, outputs), and its head is the embedding."""
    width, wider = (each["transformer.wte.weight"].size(1) for each in (old, new))
    k = (wider / width) ** 0.5
    for name, x in new.items():
        if ".c_proj." in name:
            x.zero_()
    for name, x in old.items():
        if any(writer in name for writer in (".wte.", ".wpe.", ".c_proj.")):
            rows = new[name][: len(x)] if x.ndim == 2 else new[name]
            rows[:] = k * x.mean(dim=-1, keepdim=True)
            rows[..., :width] = k * x
        elif ".ln_" in name:  # its gain divides by k for all that reads it. The head has been multiplied by k too.
            new[name][:width] = x / k ** (name.endswith("weight") + (".ln_f." in name))
        else:
            parts = 3 if ".c_attn." in name else 1  # queries, keys and values
            x, target = (each.unflatten(-1, (parts, -1)) for each in (x, new[name]))
            target[tuple(map(slice, x.shape))] = x
    return new
