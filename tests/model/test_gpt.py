import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM

from nanogpt.config.settings import PRESETS, Sampling
from nanogpt.model import gpt, loss
from nanogpt.model.folder import config_for
from nanogpt.model.gpt import GPT, GPTConfig, initial_weights, norm
from nanogpt.model.interface import Batch
from nanogpt.plan.plan import new_settings
from nanogpt.train.compiler import compiler
from nanogpt.train.estimates import count_parameters
from nanogpt.train.evaluation import choose, generate


def both(kv_heads=4):
    """Ours and the class of transformers, with the same weights, large enough to reach the soft cap."""
    config = GPTConfig(vocab_size=300, context=24, depth=2, width=32, mlp_width=48, heads=4, kv_heads=kv_heads)
    torch.manual_seed(0)
    weights = {
        name: torch.randn_like(x) * (1.5 if "head" in name else 0.2) for name, x in initial_weights(config, 0).items()
    }
    hf = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config.to_hf(), pad_token_id=None))
    hf.load_state_dict(weights)
    return GPT(config, weights), hf


@pytest.mark.parametrize("kv_heads", [4, 2, 1])
def test_logits_agree_with_transformers(kv_heads):
    ours, hf = both(kv_heads)
    tokens = torch.randint(300, (3, 24))
    torch.testing.assert_close(ours.logits(ours.model(tokens)), hf(tokens).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_tiled_loss_and_gradients_agree_with_transformers(compiled, monkeypatch):
    monkeypatch.setattr(loss, "CPU_TILE_LOGITS", 1)
    monkeypatch.setattr(loss, "MIN_TILE_ROWS", 24)
    ours, hf = both(kv_heads=2)
    if compiled:
        ours.compile_training(compiler(torch.device("cpu")))
    inputs, targets = torch.randint(300, (2, 3, 24))
    mine = ours(Batch(inputs, targets)) / 72
    theirs = F.cross_entropy(hf(inputs).logits.flatten(0, 1), targets.flatten())
    (mine + theirs).backward()
    torch.testing.assert_close(mine, theirs)
    for name, parameter in hf.named_parameters():
        torch.testing.assert_close(ours.get_parameter(name).grad, parameter.grad, atol=2e-5, rtol=1e-3)
    with torch.no_grad():
        torch.testing.assert_close(ours.eval()(Batch(inputs, targets)) / 72, theirs)


def test_the_polynomial_soft_cap_is_as_close_as_it_says():
    raw = torch.cat((torch.linspace(-100, 100, 200_001), torch.tensor([-torch.inf, -1e30, 1e30, torch.inf])))
    tanh, exp_logits = loss.by_polynomials(raw)
    exact = 15 * torch.tanh(raw.double() / 15)
    errors = torch.maximum((exp_logits.log() - exact).abs(), (15 * tanh - exact).abs())
    assert errors[raw.abs() <= 45].max() < 5e-5 and errors.max() < 2e-3 and tanh.abs().max() <= 1
    assert loss.by_polynomials(torch.tensor(torch.nan))[1].isnan()


def test_manual_attention_agrees_with_torchs():
    torch.manual_seed(0)
    q, k, v, grad_output = (norm(x).requires_grad_() for x in torch.randn(4, 2, 3, 20, 128))
    for keys in (k, q):  # a query's own key gives the largest score that there can be
        results = gpt.manual_attention(q, keys, v), F.scaled_dot_product_attention(q, keys, v, is_causal=True)
        torch.testing.assert_close(*results)
        torch.testing.assert_close(
            *(torch.autograd.grad(y, (q, keys, v), grad_output) for y in results), atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.full)])
def test_bf16_gradients_point_as_fp32_ones_do(compiled):
    inputs, targets = torch.randint(300, (2, 3, 24), generator=torch.Generator().manual_seed(1))
    gradients = []
    for is_mixed in (False, True):
        model, _ = both()
        if is_mixed and compiled:
            model.compile_training(compiler(torch.device("cpu")))
        with torch.autocast("cpu", torch.bfloat16, enabled=is_mixed):
            total = model(Batch(inputs, targets))
        total.backward()
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
    assert F.cosine_similarity(*gradients, dim=0) > 0.99 and not torch.equal(*gradients)


@given(st.integers(1, 5000), st.integers(257, 300_000), st.sampled_from(["cpu", "cuda"]))
def test_tiles_are_equal_and_bounded(tokens, vocabulary, device):
    rows = loss.tile_rows(tokens, vocabulary, device)
    assert tokens % rows == 0
    assert rows <= loss.MIN_TILE_ROWS or rows * vocabulary <= (loss.GPU_TILE_LOGITS if device == "cuda" else 2**21)


def test_a_gpu_gets_large_tiles():
    assert loss.tile_rows(65_536, 8192, "cuda") == 32_768


def test_cached_greedy_text_is_that_of_transformers():
    ours, hf = both(kv_heads=2)
    expected = hf.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=20, do_sample=False, eos_token_id=None)
    ids = list(generate(ours.eval(), [5, 6, 7], Sampling(60, temperature=0), context=24, vocabulary=300, stop=()))
    assert ids[:20] == expected[0, 3:].tolist()
    assert len(ids) == 60  # past the context


@pytest.mark.parametrize(
    ("sampling", "possible"),
    [
        (Sampling(temperature=1), {0, 1, 2, 3}),
        (Sampling(temperature=1, top_k=3), {1, 2, 3}),
        (Sampling(1, 1, 0, 0.6), {2, 3}),
    ],
)
def test_top_k_and_top_p_keep_the_likeliest(sampling, possible):
    logits, generator = torch.tensor([0.1, 0.2, 0.3, 0.4]).log(), torch.Generator().manual_seed(0)
    assert {choose(logits, sampling, generator) for _ in range(300)} == possible


@pytest.mark.parametrize("preset", PRESETS)
def test_parameters_are_counted_as_transformers_does(preset):
    settings = new_settings({"preset": preset})
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config_for(settings)))
    assert count_parameters(settings) == model.num_parameters()
