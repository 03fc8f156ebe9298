import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nanogpt.model.folder import config_for, new_model
from nanogpt.model.growth import grown
from nanogpt.model.interface import Batch, trainable_state
from nanogpt.plan.plan import new_settings

TOKENS = torch.randint(6, (2, 17), generator=torch.Generator().manual_seed(0))  # few kinds, so there is much to copy


def config_of(architecture, depth, groups, group, units):
    shape = {"depth": depth, "heads": groups * group, "kv_heads": groups, "width": 8 * groups * group}
    tables = {"ngram_rows": 50} if architecture == "ngram" else {}
    asked = {"architecture": architecture, "mlp_width": units, "vocab_size": 260, "context": 16}
    return config_for(new_settings(asked | shape | tables))


def inner(model):
    return getattr(model, "hf", model)


@pytest.mark.parametrize("architecture", ["nanochat", "ngram", "gpt2"])
@settings(max_examples=12)
@given(st.tuples(*[st.integers(1, 3)] * 4), st.tuples(*[st.integers(0, 3)] * 3), st.sampled_from([0.001, 0.3]))
def test_a_grown_model_has_the_same_logits_and_every_new_weight_comes_to_learn(architecture, sizes, more, head_scale):
    depth, groups, group, units = sizes
    group = 1 if architecture == "gpt2" else group
    small = new_model(config_of(architecture, depth, groups, group, 8 * units), 0).eval()
    torch.manual_seed(0)
    for name, parameter in small.named_parameters():
        parameter.data.normal_(std=head_scale if "lm_head" in name else 0.3)
    config = config_of(architecture, depth + more[0], groups + more[1], group, 8 * (units + more[2]))
    large = new_model(config, 1).eval()
    inner(large).load_state_dict(grown(trainable_state(inner(small)), config, 2), strict=architecture != "gpt2")

    everywhere = torch.ones_like(TOKENS[:, 1:], dtype=torch.bool)
    before, after = (model.logits_at(TOKENS[:, 1:], everywhere) for model in (small, large))
    torch.testing.assert_close(after, before, atol=1e-4, rtol=0)

    optimizer = torch.optim.SGD(large.parameters(), 1e-3)
    for _ in range(3):
        optimizer.zero_grad()
        large(Batch.from_rows(TOKENS)).backward()
        optimizer.step()
    for name, parameter in large.named_parameters():
        if parameter.ndim == 2:
            assert parameter.grad.to_dense().any(dim=0).float().mean() > 0.8, name  # a few ReLUs may be off
