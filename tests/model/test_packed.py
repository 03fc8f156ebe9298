import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.distributions import Categorical, kl_divergence

from nanogpt.data.chat.packing import IGNORED, pack
from nanogpt.data.chat.template import Rendered
from nanogpt.errors import UserError
from nanogpt.model import hf
from nanogpt.model.interface import Batch
from nanogpt.train.compiler import compiler
from tests.model import test_ngram
from tests.model.test_gpt import both
from tests.models import TINY, llama

GROUPED = TINY | {"num_key_value_heads": 1, "head_dim": 8, "initializer_range": 0.3}
FAMILIES = {
    "llama": lambda: llama(initializer_range=0.3),
    "qwen3": lambda: transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**GROUPED)),
    "gemma3": lambda: transformers.Gemma3ForCausalLM(transformers.Gemma3TextConfig(**GROUPED, sliding_window=4)),
    "gpt2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(
            vocab_size=264, n_embd=16, n_layer=2, n_head=2, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0
        )
    ),
}


def model_and_reference(name):
    if name == "ours":
        return both(kv_heads=2)
    if name == "ngram":
        return test_ngram.both()
    torch.manual_seed(0)
    model, reference = FAMILIES[name](), FAMILIES[name]()
    reference.load_state_dict(model.state_dict())
    return hf.HFModel(model), reference


@pytest.mark.parametrize(
    ("name", "compiled"),
    [*((name, False) for name in ("ours", "ngram", *FAMILIES)), pytest.param("llama", True, marks=pytest.mark.slow)],
)
def test_a_packed_batch_gives_the_loss_and_gradients_of_its_conversations_one_at_a_time(name, compiled):
    model, reference = model_and_reference(name)
    if compiled:
        model.compile_training(compiler(torch.device("cpu")))
    generator = np.random.default_rng(0)
    conversations = [
        Rendered(generator.integers(1, 5, n, np.uint32), np.arange(n) >= n // 2, 0) for n in (9, 12, 4, 25, 7, 3)
    ]
    loss = model(Batch.from_packed(torch.from_numpy(pack(conversations, 25).astype(np.int64))))
    expected = 0
    for ids, is_label, _ in conversations:
        ids = torch.from_numpy(ids.astype(np.int64))
        labels = torch.where(torch.from_numpy(is_label), ids, IGNORED)[1:]
        expected += F.cross_entropy(reference(ids[None, :-1]).logits[0], labels, reduction="sum")
    (loss + expected).backward()
    torch.testing.assert_close(loss, expected, rtol=1e-5, atol=0)
    for key, parameter in reference.named_parameters():
        ours = getattr(model, "hf", model).get_parameter(key).grad.to_dense()
        torch.testing.assert_close(ours, parameter.grad, rtol=1e-3, atol=1e-3)


def test_soft_labels_give_the_divergence_from_their_distribution_and_no_pull_on_the_model_that_gave_them():
    model, reference = model_and_reference("llama")
    rows = pack([Rendered(np.arange(1, 10, dtype=np.uint32), np.arange(9) > 0, 0)], 9)
    batch = Batch.from_packed(torch.from_numpy(rows.astype(np.int64)))
    logits = reference(batch.inputs).logits.detach()

    own = logits.softmax(dim=2).topk(8)
    model(batch._replace(soft_labels=own.indices, probabilities=own.values)).backward()
    assert max(parameter.grad.abs().max() for parameter in model.parameters()) < 1e-3

    other = (2 * logits).softmax(dim=2).topk(logits.size(2) - 1)
    other.values[:, 4:] = 0
    loss = model(batch._replace(soft_labels=other.indices, probabilities=other.values))
    soft = kl_divergence(Categorical(logits=2 * logits[0, :4]), Categorical(logits=logits[0, :4]))
    hard = F.cross_entropy(logits[0, 4:], batch.labels[0, 4:], reduction="sum")
    torch.testing.assert_close(loss, hf.SOFT_WEIGHT * soft.sum() + hard, rtol=1e-4, atol=0)


@pytest.mark.parametrize("name", FAMILIES)
def test_attention_models_pass_the_check_for_packing(name):
    assert hf.check_packing(model_and_reference(name)[0], name) is None


def test_a_model_that_carries_one_conversation_into_the_next_is_refused():
    config = transformers.Lfm2Config(**GROUPED, layer_types=["conv", "full_attention"])
    with pytest.raises(UserError, match="carry one into the next"):
        hf.check_packing(hf.HFModel(transformers.Lfm2ForCausalLM(config)), "lfm2")
