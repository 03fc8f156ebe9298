"""A new run's size, length, batch and validations follow from how much text it has."""

import pytest

from nanogpt.backends.local import Backend
from nanogpt.backends.zerogpu.backend import ZeroGPUBackend
from nanogpt.errors import UserError
from nanogpt.runner.create import draft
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
    assert new.estimate.preset == "tiny"
    assert 3.8 < new.estimate.passes <= 4
    assert new.estimate.seconds < 10
    assert new.estimate.total_steps // new.record.settings.eval_every >= 10
    assert "Fine-tuning a pretrained model" in said
    assert ("budget unspent" in said) == bool(length)


def test_the_first_click_on_the_sample_reads_it_four_times(tmp_path):
    said = []
    assert 3.9 < draft({"data": "sample"}, Backend(), tmp_path, said.append).estimate.passes <= 4
    assert "Fine-tuning" not in " ".join(said)


def test_what_the_user_set_is_kept_with_a_warning(tmp_path):
    asked = {"preset": "mini", "steps": 900, "batch_size": 32, "eval_every": 0}
    new, said = drafted(tmp_path, 300_000, **asked)
    assert new.record.settings.model_dump(include=set(asked)) == asked
    assert "repeats the data" in said


def test_a_batch_that_the_user_set_must_still_fit_in_the_text(tmp_path):
    with pytest.raises(UserError, match="too little text"):
        drafted(tmp_path, 10_000, batch_size=64)


def test_epochs_inside_a_budget_train_as_those_epochs_alone_do(tmp_path):
    data = tmp_path / "text.txt"
    data.write_text("\n\n".join(documents(20)))
    within = trained("within", data=str(data), budget="1h", per_request=23).record
    trained("alone", data=str(data), epochs=4, batch_size=within.settings.batch_size)
    assert weights("within") == weights("alone")
    assert sum("val_loss" in row for row in rows("within")) >= 10
    assert train("within", budget="1h")[0].state == "finished"  # the same command adds nothing
