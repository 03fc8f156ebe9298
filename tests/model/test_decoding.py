import functools
import random

import pytest
import torch
import transformers

from nanogpt.config.settings import Sampling
from nanogpt.model.decoding import greedy
from nanogpt.model.folder import config_for, new_model
from nanogpt.model.hf import HFModel
from nanogpt.plan.plan import new_settings
from nanogpt.train.evaluation import generate
from tests.model.test_packed import FAMILIES
from tests.models import TINY, llama
from tests.runs import MICRO

STOPS = set(range(0, 264, 5))  # so that replies end at different steps
HYBRIDS = ("lfm2", "qwen3.5", "gemma4")
LIMITS = {"max_tokens": 12, "stop_ids": STOPS, "vocabulary": 264}


def prompts(count=9, seed=0):
    """They begin alike, as under one system prompt, and one is the start of another."""
    draw = random.Random(seed)
    found = [[5, 6, 7, *(draw.randrange(1, 250) for _ in range(draw.randint(1, 12)))] for _ in range(count)]
    return [*found, [*found[0], 8]]


def sliding():
    torch.manual_seed(0)
    config = transformers.MistralConfig(**TINY, num_key_value_heads=1, sliding_window=4, initializer_range=0.5)
    return transformers.MistralForCausalLM(config)


def seeded(family):
    torch.manual_seed(0)
    return FAMILIES[family]()


def gpt2():
    torch.manual_seed(0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**TINY, initializer_range=0.5))


@pytest.mark.parametrize(
    "make",
    [lambda: llama(initializer_range=0.5), sliding, gpt2, *(functools.partial(seeded, name) for name in HYBRIDS)],
    ids=["llama", "sliding", "gpt2", *HYBRIDS],
)
def test_a_batch_gives_what_transformers_generates_for_each_prompt_alone(make):
    stock, expected = make().eval(), []
    for prompt in prompts():
        options = {"max_new_tokens": 12, "do_sample": False, "eos_token_id": sorted(STOPS), "pad_token_id": 0}
        reply = stock.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()
        expected.append([token for token in reply if token not in STOPS])
    assert len({len(reply) for reply in expected}) > 1
    assert greedy(HFModel(make()).eval(), prompts(), **LIMITS) == expected


@pytest.mark.parametrize("architecture", ["nanochat", "ngram"])
def test_our_own_models_reply_in_a_batch_as_they_do_alone(architecture):
    model = new_model(config_for(new_settings(MICRO | {"architecture": architecture})), seed=0).eval()
    for weight in model.parameters():
        weight.data = torch.randn(weight.shape, generator=torch.Generator().manual_seed(weight.numel()))
    limits = {"context": 32, "vocabulary": 264, "stop": STOPS}
    alone = [list(generate(model, prompt, Sampling(12, temperature=0), **limits)) for prompt in prompts()]
    assert greedy(model, prompts(), **LIMITS) == alone


@pytest.mark.parametrize("seed", range(3))
def test_a_reply_is_the_choice_that_the_likeliest_tokens_lead_to(seed):
    stock, draw = llama(initializer_range=0.5).eval(), random.Random(seed)
    choices = [[*each, 0] for each in {tuple(draw.choices([1, 2, 3], k=draw.randint(1, 3))) for _ in range(12)}]
    replies = greedy(HFModel(llama(initializer_range=0.5)).eval(), prompts(seed=seed), choices=choices, **LIMITS)

    def allowed_after(start, _, ids):
        written = ids[start:].tolist()
        return [choice[len(written)] for choice in choices if choice[: len(written)] == written]

    for prompt, reply in zip(prompts(seed=seed), replies, strict=True):
        allowed = functools.partial(allowed_after, len(prompt))
        options = {"max_new_tokens": 5, "do_sample": False, "eos_token_id": 0, "prefix_allowed_tokens_fn": allowed}
        assert [*reply, 0] == stock.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()
