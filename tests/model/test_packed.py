import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Categorical, kl_divergence

from nanogpt.data.chat.packing import IGNORED, pack
from nanogpt.data.chat.prefix_tree import PrefixTree
from nanogpt.data.chat.template import Rendered
from nanogpt.errors import UserError
from nanogpt.model import hf, probes, tree_attention
from nanogpt.model.interface import Batch
from nanogpt.train.compiler import compiler
from tests.model import test_ngram
from tests.model.test_gpt import both
from tests.models import GEMMA4, QWEN3_5, TINY, llama

GROUPED = TINY | {"num_key_value_heads": 1, "head_dim": 8, "initializer_range": 0.3}
FAMILIES = {
    "llama": lambda: llama(initializer_range=0.3),
    "qwen3": lambda: transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**GROUPED)),
    "gemma3": lambda: transformers.Gemma3ForCausalLM(transformers.Gemma3TextConfig(**GROUPED, sliding_window=4)),
    "lfm2": lambda: transformers.Lfm2ForCausalLM(
        transformers.Lfm2Config(**GROUPED, layer_types=["conv", "full_attention"])
    ),
    "qwen3.5": lambda: transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**GROUPED | QWEN3_5)),
    "gemma4": lambda: transformers.Gemma4ForCausalLM(transformers.Gemma4TextConfig(**GROUPED | GEMMA4)),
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


def some_conversations(seed=0):
    """Most share a prefix. One comes twice, one is the start of another, and one has a tail."""
    generator = np.random.default_rng(seed)
    texts = [np.r_[7, 8, 9, generator.integers(1, 5, n)].astype(np.uint32) for n in (6, 9, 1, 22, 4)]
    texts += [texts[0], texts[1][:8], generator.integers(1, 5, 3, np.uint32)]
    return [Rendered(ids, (len(ids) // 2 <= np.arange(len(ids))) & (np.arange(len(ids)) < 20), 0) for ids in texts]


def batch_of(conversations):
    return Batch.from_packed(torch.from_numpy(pack(conversations, 25).astype(np.int64)))


@pytest.mark.parametrize(
    ("name", "how"),
    [
        *((name, "eager") for name in ("ours", "ngram", *FAMILIES)),
        *((name, how) for name in ("qwen3", "gpt2") for how in ("as on a GPU", "as if long")),
        *((name, "recomputed") for name in ("ours", "qwen3", "gpt2", "qwen3.5", "gemma4")),
        pytest.param("llama", "compiled", marks=pytest.mark.full),
    ],
)
def test_a_packed_batch_gives_the_loss_and_gradients_of_its_conversations_one_at_a_time(name, how, monkeypatch):
    model, reference = model_and_reference(name)
    if how == "as if long":
        monkeypatch.setattr(tree_attention, "SHORT", 0)
    if how in ("compiled", "as on a GPU"):
        model.compile_training(compiler(torch.device("cpu")) if how == "compiled" else lambda function: function)
    if how == "recomputed":
        model.checkpoint_activations()
    conversations = some_conversations()
    loss = model(batch_of(conversations))
    expected = 0
    for ids, is_label, _ in conversations:
        ids = torch.from_numpy(ids.astype(np.int64))
        labels = torch.where(torch.from_numpy(is_label), ids, IGNORED)[1:]
        expected += F.cross_entropy(reference(ids[None, :-1]).logits[0], labels, reduction="sum")
    (loss + expected).backward()
    torch.testing.assert_close(loss, expected, rtol=1e-5, atol=0)
    for key, parameter in reference.named_parameters():
        ours = getattr(model, "hf", model).get_parameter(key).grad.to_dense()
        torch.testing.assert_close(
            ours, parameter.grad, rtol=1e-3, atol=1e-5 + 1e-4 * float(parameter.grad.abs().max())
        )


def test_in_bf16_plain_matmuls_are_about_as_exact_as_fused_attention(monkeypatch):
    def gradients(is_half):
        model, _ = model_and_reference("qwen3")
        with torch.autocast("cpu", torch.bfloat16, enabled=is_half):
            model(batch_of(some_conversations())).backward()
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    exact, plain = gradients(is_half=False), gradients(is_half=True)
    monkeypatch.setattr(tree_attention, "SHORT", 0)
    fused = gradients(is_half=True)
    assert not torch.equal(plain, fused)
    assert (plain - exact).norm() < 1.5 * (fused - exact).norm()


@given(st.lists(st.tuples(st.lists(st.integers(0, 1), min_size=2, max_size=8), st.integers(0, 8)), min_size=1))
def test_a_tree_has_one_node_for_each_distinct_prefix_that_leads_to_a_label(drawn):
    conversations = [Rendered(np.array(ids, np.uint32), np.arange(len(ids)) == at + 1, 0) for ids, at in drawn]
    prefixes = {tuple(ids[: end + 1]) for ids, at in drawn if at + 1 < len(ids) for end in range(at + 1)}
    assert len(PrefixTree.of(pack(conversations, 12)).places) == len(prefixes)


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_rows_without_a_label_give_every_weight_a_gradient_of_zero(name):
    model, _ = model_and_reference(name)
    model(batch_of([Rendered(np.arange(5, dtype=np.uint32), np.zeros(5, bool), 0)])).backward()
    assert not any(parameter.grad.any() for parameter in model.parameters())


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
def test_each_family_passes_the_check_for_packing(name):
    assert probes.check_packing(model_and_reference(name)[0], name) is None


def test_a_model_that_hides_a_layer_which_carries_one_conversation_into_the_next_is_refused():
    model = FAMILIES["llama"]()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, hidden: hidden.cumsum(dim=1))
    with pytest.raises(UserError, match="carry one into the next"):
        probes.check_packing(hf.HFModel(model), "leaky")
