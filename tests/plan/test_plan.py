"""The plan is a pure function, so its data and its base model are given here by their sizes alone."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from nanogpt.backends.zerogpu.backend import ZeroGPUBackend
from nanogpt.config.settings import PRESETS, SIZES
from nanogpt.data.tasks.task import Measure
from nanogpt.errors import UserError
from nanogpt.hub.pretrained import Pretrained
from nanogpt.plan.estimate import MANY_PASSES, Machine
from nanogpt.plan.plan import new_settings, plan

CPU = Machine("cpu", 64 * 10**9, 64 * 10**9)
GPU = replace(CPU, kind="gpu")
ZEROGPU = replace(ZeroGPUBackend().machine("auto"), host_memory=CPU.host_memory)


@dataclass(frozen=True)
class Data:
    tokens: int
    lengths: tuple[int, ...] = ()  # if it is made of examples
    vocabulary: int | None = None  # if its tokenizer cannot have the size that is asked for

    bar_to_replay, is_small_sheet = None, False
    has_examples = property(lambda self: bool(self.lengths))
    bytes = property(lambda self: 4 * self.tokens)

    def measure(self, settings, tokenizer):
        tokenizer = tokenizer or SimpleNamespace(size=self.vocabulary or settings.vocab_size)
        examples = max(1, self.tokens // max(self.lengths)) if self.lengths else None

        def tokens(context):
            return -(-self.tokens // (context + 1)) * (context + 1) if self.lengths else self.tokens

        return Measure("bpe", tokenizer, tokens, tokens, examples, self.lengths)


def base_of(parameters=135 * 10**6, positions=8192):
    shape = {"hidden_size": 576, "num_hidden_layers": 30, "num_attention_heads": 9, "intermediate_size": 1536}
    config = shape | {"model_type": "llama", "vocab_size": 49152, "max_position_embeddings": positions}
    tokenizer = SimpleNamespace(size=49152, chat_template="")
    return Pretrained("owner/base", config, tokenizer, parameters, read=None, source=None)


def decided(asked, machine=GPU, base=None, data=None):
    return plan(asked, machine, base, data).settings


sizes = st.integers(4, 10).flatmap(lambda digits: st.integers(10**digits, 3 * 10**digits))
datas = st.builds(Data, sizes, st.sampled_from([(), (), (40,), (700,)]), st.sampled_from([None, 257]))
requests = st.tuples(
    st.sampled_from([{}, {"budget": 30}, {"budget": 3600}, {"steps": 300}, {"epochs": 2}, {"open_ended": True}]),
    st.fixed_dictionaries({}, optional={"context": st.just(128), "optimizer": st.sampled_from(["adamw", "adamuon"])}),
).map(lambda parts: parts[0] | parts[1])
models = st.sampled_from([{}, {}, {"architecture": "ngram"}, {"heads": 2}, *({"preset": name} for name in PRESETS)])


@settings(max_examples=150, deadline=None, derandomize=True)
@given(requests, models | st.sampled_from([10**8, 10**9]), st.sampled_from([CPU, GPU, ZEROGPU]), datas, st.data())
def test_asking_for_a_derived_value_gives_the_same_plan(request, model, machine, data, draw):
    base, asked = (None, request | model) if isinstance(model, dict) else (base_of(model), request)
    try:
        expected = plan(asked, machine, base, data)
    except UserError:
        assume(False)
    derived = expected.settings.model_dump(exclude_none=True, exclude={"preset"} if base else None)
    some = draw.draw(st.sets(st.sampled_from(sorted(derived))))
    for keys in (*([key] for key in derived), some, derived):
        assert plan(asked | {key: derived[key] for key in keys}, machine, base, data) == expected, keys


@pytest.mark.parametrize(
    ("budget", "machine", "preset"),
    [("5m", GPU, "small"), ("40m", GPU, "medium"), ("10h", GPU, "large"), ("5m", CPU, "tiny")],
)
def test_the_size_follows_from_the_budget_and_the_device(budget, machine, preset):
    assert decided({"budget": budget}, machine).preset == preset


@pytest.mark.parametrize(("tokens", "preset"), [(10**5, "tiny"), (10**7, "mini"), (10**8, "small"), (10**10, "small")])
def test_the_size_is_the_smaller_of_the_budgets_and_the_datas(tokens, preset):
    assert decided({"budget": "4m"}, data=Data(tokens)).preset == preset


def test_a_shape_that_the_user_began_is_completed_as_on_any_data():
    assert decided({"heads": 6}, data=Data(10**5)).width == 384


@pytest.mark.parametrize(
    ("asked", "tokens", "batch_size"),
    [
        ({"budget": "1m"}, 10**7, 16),
        ({"budget": "1m", "architecture": "ngram"}, 10**7, 16),
        ({"budget": "1m"}, 10**5, 8),
        ({"budget": "1m", "batch_size": 4}, 10**7, 4),
        ({"steps": 100}, 10**7, 8),
    ],
)
def test_a_budget_that_affords_only_tiny_doubles_its_batch_on_ample_data(asked, tokens, batch_size):
    assert decided(asked, CPU, data=Data(tokens)).batch_size == batch_size


@given(sizes, st.sampled_from(SIZES), st.sampled_from([CPU, GPU]), st.integers(30, 10**4))
def test_no_default_plan_repeats_its_data_too_often_or_outlasts_its_budget(tokens, preset, machine, budget):
    found = plan({"preset": preset, "budget": budget}, machine, data=Data(tokens))
    assert found.estimate.passes <= MANY_PASSES
    assert found.settings.budget == budget
    assert found.settings.batch_size * (found.settings.context + 1) <= tokens


def test_plenty_of_data_changes_nothing():
    assert decided({"tokenizer": "bpe"}, ZEROGPU, data=Data(10**10)) == decided({"tokenizer": "bpe"}, ZEROGPU)


def test_the_rate_is_scaled_for_the_batch_that_the_data_leaves():
    found = decided({"preset": "small"}, data=Data(20_000))
    assert found.batch_size < PRESETS["small"]["batch_size"]
    assert found.lr == new_settings({"preset": "small", "batch_size": found.batch_size}).lr < decided({}).lr


def test_ngram_tables_are_sized_for_the_vocabulary_that_the_tokenizer_has():
    found = plan({"architecture": "ngram", "steps": 10}, CPU, data=Data(10**7, vocabulary=257))
    assert found.settings.ngram_rows == 32 * 257
    assert found.estimate.parameters == pytest.approx(1.38e6, rel=0.01)


@pytest.mark.parametrize(
    ("lengths", "positions", "context"),
    [((257,) * 99 + (9000,), 8192, 256), ((258,) * 9, 8192, 512), ((9000,), 8192, 2048), ((9000,), 600, 600)],
)
def test_the_context_holds_nearly_all_examples(lengths, positions, context):
    assert decided({}, base=base_of(positions=positions), data=Data(10**6, lengths)).context == context


def test_the_batch_grows_with_the_examples_and_can_be_shared():
    def batch(rows, machine=GPU):
        return decided({}, machine, base_of(), Data(513 * rows, (400,))).batch_size

    assert [batch(rows) for rows in (1, 40, 200, 10**6)] == [1, 2, 8, 16]
    assert batch(200, replace(GPU, processes=3)) == 12


@pytest.mark.parametrize(
    ("asked", "parameters", "memory", "data", "rank"),
    [
        ({}, 135 * 10**6, 10**12, Data(5000), 0),
        ({}, 135 * 10**6, 10**12, Data(5000, (40,)), 16),
        ({"lora_rank": 0}, 135 * 10**6, 10**12, Data(5000, (40,)), 0),
        ({}, 135 * 10**6, 2 * 10**9, Data(5000), 16),
        ({}, 360 * 10**6, 10**12, Data(5000), 16),
        ({}, 1700 * 10**6, 10**12, Data(10**9), 0),
    ],
)
def test_an_adapter_is_the_default_for_examples_little_text_and_what_would_not_fit(
    asked, parameters, memory, data, rank
):
    assert decided(asked, replace(CPU, memory=memory), base_of(parameters), data).lora_rank == rank
