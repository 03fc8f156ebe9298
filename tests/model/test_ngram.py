import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from nanogpt.model import modeling_ngram, ngram
from nanogpt.model.gpt import norm
from nanogpt.model.interface import Batch
from nanogpt.model.ngram import NGramConfig, NGramGPT, find_copies, initial_weights, table_rows
from nanogpt.train.compiler import compiler

ALPHABET = 4  # so that n-grams of every length recur
tokens_of = st.lists(st.integers(0, ALPHABET - 1), min_size=2, max_size=24)


def both(rows=50):
    """Ours and the class of the modelling file, with the same random weights."""
    config = NGramConfig(300, context=24, depth=2, width=32, mlp_width=48, heads=4, kv_heads=2, ngram_rows=rows)
    torch.manual_seed(0)
    weights = {name: torch.randn_like(x) * 0.3 for name, x in initial_weights(config, 0).items()}
    hf = modeling_ngram.NGramForCausalLM(modeling_ngram.NGramConfig(**config.to_hf(), pad_token_id=None))
    hf.load_state_dict(weights)
    return NGramGPT(config, weights), hf


OURS, HF = both()


def logits(model, tokens):
    return model.logits_at(tokens, torch.ones_like(tokens, dtype=torch.bool)).view(*tokens.shape, -1)


@pytest.mark.parametrize("rows", [50, 0])
def test_logits_agree_with_the_modelling_file(rows):
    ours, hf = both(rows)
    tokens = torch.randint(ALPHABET, (3, 24))
    torch.testing.assert_close(logits(ours, tokens), hf(tokens).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.full)])
def test_gradients_agree_with_the_modelling_file(compiled):
    ours, hf = both()
    if compiled:
        ours.train_ends = tuple(map(compiler(torch.device("cpu")), ours.train_ends))
    inputs, labels = torch.randint(ALPHABET, (2, 3, 24))
    (ours(Batch(inputs, labels)) / 72 + F.cross_entropy(hf(inputs).logits.flatten(0, 1), labels.flatten())).backward()
    for name, parameter in hf.named_parameters():
        torch.testing.assert_close(ours.get_parameter(name).grad.to_dense(), parameter.grad, atol=2e-5, rtol=1e-3)


@given(tokens_of, st.data())
def test_a_later_token_has_no_effect_on_an_earlier_logit(tokens, data):
    at = data.draw(st.integers(1, len(tokens) - 1))
    other = tokens[:at] + [(token + 1) % ALPHABET for token in tokens[at:]]
    for forward in (lambda x: logits(OURS, x), lambda x: HF(x).logits):
        a, b = (forward(torch.tensor([row]))[0] for row in (tokens, other))
        assert torch.equal(a[:at], b[:at])
        assert not torch.equal(a[at], b[at])


@given(tokens_of)
def test_what_is_copied_is_what_followed_the_longest_match(tokens):
    head = torch.randn(ALPHABET, 8, generator=torch.Generator().manual_seed(0))
    longest, copies = find_copies(torch.tensor([tokens]), torch.arange(len(tokens))[None], head, start=0)
    for end in range(1, len(tokens) + 1):
        followers = {
            n: [tokens[i] for i in range(n, end) if tokens[i - n : i] == tokens[end - n : end]] for n in (1, 2, 3)
        }
        length = max((n for n in followers if followers[n]), default=0)
        found = followers.get(length, [])
        assert longest[0, end - 1] == length
        torch.testing.assert_close(copies[0, end - 1], norm(head)[found].sum(dim=0) / (len(found) + 1))


@given(tokens_of, st.data())
@torch.no_grad()
def test_the_cache_changes_no_logit(tokens, data):
    tokens, prompt = torch.tensor([tokens]), data.draw(st.integers(1, len(tokens) - 1))
    expected, ours, theirs = logits(OURS, tokens), None, None
    for start, end in zip([0, *range(prompt, 24)], range(prompt, tokens.size(1) + 1), strict=False):
        last, ours = OURS.next_logits(tokens[:, start:end], ours)
        output = HF(tokens[:, start:end], cache=theirs)
        theirs = output.cache
        torch.testing.assert_close(last, expected[:, end - 1], atol=1e-4, rtol=0)
        torch.testing.assert_close(output.logits, expected[:, start:end], atol=1e-4, rtol=0)


@pytest.mark.parametrize("beams", [1, 3])
def test_a_padded_batch_generates_as_its_prompts_do_alone_and_uncached(beams):
    prompts, options = [[1, 2, 1, 0, 2, 1], [0, 0, 1]], {"max_new_tokens": 8, "num_beams": beams, "eos_token_id": None}
    padded = torch.tensor([[0] * (6 - len(prompt)) + prompt for prompt in prompts])
    mask = torch.tensor([[0] * (6 - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    alone = [HF.generate(torch.tensor([prompt]), use_cache=False, **options)[0, -8:] for prompt in prompts]
    assert torch.equal(HF.generate(padded, attention_mask=mask, **options)[:, -8:], torch.stack(alone))


def test_stored_tables_keep_their_rows():
    rows = table_rows(torch.tensor([[0, 4095, 2**20 - 1]]), torch.arange(3)[None], 131_072)
    assert rows.tolist() == [[[82499, 172327], [41044, 132510], [78326, 151509]]]


def test_two_bigrams_seldom_share_every_row():
    pairs = torch.cartesian_prod(torch.arange(512), torch.arange(512))
    rows = table_rows(pairs, torch.arange(2)[None], 32 * 512)[:, 1]
    assert rows.unique().numel() > 0.99 * len(ngram.HASHES) * 32 * 512
    assert len(rows.unique(dim=0)) > 0.99 * len(pairs)
