"""A new run's size, length, batch and validations follow from how much text it has."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nanogpt.backends.local import Backend
from nanogpt.backends.zerogpu.backend import ZeroGPUBackend
from nanogpt.config.presets import SIZES
from nanogpt.errors import UserError
from nanogpt.plan.plan import Plan, sized_settings
from nanogpt.runner.create import draft
from nanogpt.runner.data_defaults import DataDefaults
from nanogpt.train.estimates import count_parameters
from tests.runs import documents, rows, sample_text, train, trained, weights


def text_file(folder, size):
    path = folder / "text.txt"
    path.write_text(sample_text()[:size])
    return str(path)


def drafted(folder, size, **settings):
    said = []
    new = draft({"data": text_file(folder, size)} | settings, ZeroGPUBackend(), folder / "data", said.append)
    return new, " ".join(said)


@pytest.mark.parametrize("size", [100_000, 300_000])
@pytest.mark.parametrize("length", [{}, {"budget": "4m"}])
def test_a_small_upload_gets_a_small_model_a_few_passes_and_a_curve(tmp_path, size, length):
    new, said = drafted(tmp_path, size, **length)
    assert new.plan.preset == "tiny"
    assert 3.8 < new.plan.passes <= 4
    assert new.plan.seconds < 10
    assert new.plan.total_steps // new.record.settings.eval_every >= 10
    assert "Fine-tuning a pretrained model" in said
    assert ("budget unspent" in said) == bool(length)


def test_the_first_click_on_the_sample_reads_it_four_times(tmp_path):
    said = []
    assert 3.9 < draft({"data": "sample"}, Backend(), tmp_path, said.append).plan.passes <= 4
    assert "Fine-tuning" not in " ".join(said)


@pytest.mark.parametrize(("tokens", "preset"), [(10**5, "tiny"), (10**7, "mini"), (10**8, "small"), (10**10, "small")])
def test_the_size_is_the_smaller_of_the_budgets_and_the_datas(tokens, preset):
    assert sized_settings({"budget": "4m"}, "gpu", data_tokens=tokens).preset == preset


@pytest.mark.parametrize(
    ("asked", "tokens", "batch_size"),
    [
        ({"budget": "1m"}, 10**7, 16),
        ({"budget": "1m", "architecture": "ngram"}, 10**7, 16),
        ({"budget": "1m"}, 10**5, 8),
        ({"budget": "1m", "batch_size": 4}, 10**7, 4),
        ({"budget": "1m", "preset": "tiny"}, 10**7, 8),
        ({"steps": 100}, 10**7, 8),
    ],
)
def test_a_budget_that_chooses_tiny_doubles_its_batch_on_ample_data(asked, tokens, batch_size):
    assert sized_settings(asked, "cpu", data_tokens=tokens).batch_size == batch_size


def test_a_shape_that_the_user_began_is_completed_as_on_any_data():
    assert sized_settings({"heads": 6}, "gpu", data_tokens=10**5).width == 384


def test_what_the_user_set_is_kept_with_a_warning(tmp_path):
    asked = {"preset": "mini", "steps": 900, "batch_size": 32, "eval_every": 0}
    new, said = drafted(tmp_path, 300_000, **asked)
    assert new.record.settings.model_dump(include=set(asked)) == asked
    assert "repeats the data" in said


def test_a_batch_that_the_user_set_must_still_fit_in_the_text(tmp_path):
    with pytest.raises(UserError, match="too little text"):
        drafted(tmp_path, 10_000, batch_size=64)


@given(st.integers(10**4, 10**10), st.sampled_from(SIZES), st.sampled_from(["cpu", "gpu"]), st.integers(30, 10**4))
def test_no_default_plan_repeats_its_data_too_often_or_outlasts_its_budget(tokens, preset, kind, budget):
    asked = {"preset": preset, "budget": budget}
    settings = sized_settings(asked, kind)
    parameters = count_parameters(settings)
    fitted = DataDefaults(asked, parameters, kind, tokens).for_text(settings)
    plan = Plan.of(fitted, parameters, kind, tokens)
    assert plan.warning is None
    assert fitted.budget == budget
    assert fitted.batch_size * (fitted.context + 1) <= tokens


def test_plenty_of_data_changes_nothing():
    settings = sized_settings({}, "gpu", default_budget=240)
    assert DataDefaults({}, count_parameters(settings), "gpu", 10**10).for_text(settings) == settings


def test_epochs_inside_a_budget_train_as_those_epochs_alone_do(tmp_path):
    data = tmp_path / "text.txt"
    data.write_text("\n\n".join(documents(20)))
    within = trained("within", data=str(data), budget="1h", per_request=23).record
    trained("alone", data=str(data), epochs=4, batch_size=within.settings.batch_size)
    assert weights("within") == weights("alone")
    assert sum("val_loss" in row for row in rows("within")) >= 10
    assert train("within", budget="1h")[0].state == "finished"  # the same command adds nothing
