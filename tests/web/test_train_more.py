import pytest

from nanogpt import UserError
from nanogpt.api.planning import More, default_more
from nanogpt.backends.zerogpu.backend import ZeroGPUBackend
from nanogpt.web.view import view
from tests.runs import trained
from tests.web.handlers import owners_view, starts_on


def test_a_finished_run_offers_train_more_in_place_of_start():
    trained("default", steps=2)
    shown = owners_view(starts_on(ZeroGPUBackend()))
    assert shown["more"]
    assert shown["start"]["visible"] is False
    assert "If empty: 5 min, a free day's quota." in shown["amount"]["info"]


def test_a_visitor_is_offered_no_more():
    trained("default", steps=2)
    assert "more" not in view(starts_on())


@pytest.mark.parametrize("length", [{"steps": 9}, {"open_ended": True}])
def test_a_run_that_has_not_finished_offers_start(length):
    trained("default", until=1, **length)
    shown = owners_view()
    assert (shown["more"], shown["start"]) == (False, {"visible": True, "interactive": True})


def test_an_empty_box_is_a_days_quota():
    more, _ = default_more(trained(steps=2).record, ZeroGPUBackend())
    assert More.parse(str(more)) == More(None, 300)


@pytest.mark.parametrize("typed", ["lots", "0", "-5", "1.5"])
def test_a_bad_amount_names_its_field(typed):
    trained("default", steps=1)
    with pytest.raises(UserError, match="“How much more” cannot be"):
        starts_on().more_of(typed)


def test_the_validation_is_set_beside_the_finished_models_once_there_is_a_new_one():
    before = trained("default", steps=2).record.val_bits_per_byte
    trained("default", more=2, until=2)
    assert ", from" not in owners_view()["figures"]
    trained("default")
    assert f", from {before:.3f} at step 2" in owners_view()["figures"]
