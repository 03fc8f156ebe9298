import pytest

from nanogpt import UserError
from nanogpt.backends.local import Backend
from nanogpt.backends.zerogpu.backend import ZeroGPUBackend
from nanogpt.store.run import RunFolder
from nanogpt.web import train_more
from nanogpt.web.state import AppState
from nanogpt.web.view import view
from tests.runs import trained


def test_a_finished_run_offers_train_more_in_place_of_start():
    trained("default", steps=2)
    shown = view(AppState(ZeroGPUBackend()), is_authorized=True)
    assert shown.can_train_more
    assert shown.start[0] is False
    assert "If empty: 4 min, a free day's quota." in shown.more


def test_a_visitor_is_offered_no_more():
    trained("default", steps=2)
    assert not view(AppState(Backend()), is_authorized=False).can_train_more


@pytest.mark.parametrize("length", [{"steps": 9}, {"open_ended": True}])
def test_a_run_that_has_not_finished_offers_start(length):
    trained("default", until=1, **length)
    shown = view(AppState(Backend()), is_authorized=True)
    assert (shown.can_train_more, shown.start) == (False, (True, True))


def test_an_empty_box_is_a_days_quota():
    trained(steps=2)
    assert train_more.amount(" ", RunFolder.named("run"), ZeroGPUBackend()) == "240s"


@pytest.mark.parametrize("typed", ["lots", "0", "-5", "1.5"])
def test_a_bad_amount_names_its_field(typed):
    with pytest.raises(UserError, match="“How much more” cannot be"):
        train_more.amount(typed, RunFolder.named("run"), Backend())


def test_the_validation_is_set_beside_the_finished_models_once_there_is_a_new_one():
    before = trained("default", steps=2).record.val_bits_per_byte
    trained("default", more=2, until=2)
    assert ", from" not in view(AppState(Backend()), is_authorized=True).figures
    trained("default")
    assert f", from {before:.3f} at step 2" in view(AppState(Backend()), is_authorized=True).figures
