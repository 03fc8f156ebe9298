import pytest
from hypothesis import given
from hypothesis import strategies as st

from nanogpt.backends.events import EndOfStart
from nanogpt.backends.zerogpu import quota as booking
from nanogpt.backends.zerogpu.backend import ZeroGPUBackend
from nanogpt.backends.zerogpu.quota import Action, Quota, SchedulerError, book
from nanogpt.plan.estimate import FREE_SECONDS, Cost, slider_range
from nanogpt.plan.plan import plan
from nanogpt.store.record import descends

costs = st.builds(Cost, st.floats(0.002, 3), st.floats(0.1, 4), st.floats(0.5, 3))


@given(costs, st.integers(1, 10**6), st.floats(-50, 400), st.sampled_from([0, 90]))
def test_a_booking_keeps_to_its_limit_and_holds_a_step(cost, steps, limit, allowance):
    if booked := book(steps, cost, allowance=allowance, limit=limit):
        assert cost.seconds_for(1) <= booked.seconds <= limit and booked.seconds == int(booked.seconds)
        assert 1 <= booked.steps <= steps
    else:
        assert limit < cost.seconds_for(1) + 1


@given(costs)
def test_the_slider_reaches_two_minutes_and_its_default_draws_no_warning(cost):
    default, most = slider_range(cost)
    assert 10 <= default <= most and most * cost.step >= 118
    assert booking.waste_warning(default, cost, 10**9) is None
    assert booking.waste_warning(10, cost, 10**9) and not booking.waste_warning(10, cost, 80)


def test_seconds_left_are_divided_by_the_duration_factor():
    told = Quota(300, 1.5).after_refusal(SchedulerError(Action.BOOK_WHAT_IS_LEFT, "", 30, 600), booked=70)
    assert told.limit == 20
    assert told.after_job(29).used_up().wait == 600


@pytest.mark.parametrize("action", Action)
def test_no_refusal_is_answered_for_ever(action):
    quota, cost = Quota(300), Cost(0.1, 1, 1)
    with pytest.raises(EndOfStart):
        for _ in range(300):
            if not (booked := book(600, cost, allowance=0, limit=quota.limit)):
                raise EndOfStart(quota.used_up())
            quota = quota.after_refusal(SchedulerError(action, "", 10**6), booked.seconds)


def test_a_first_click_is_planned_to_finish_in_a_free_day():
    settings = plan({}, ZeroGPUBackend().machine("auto")).settings
    assert settings.preset == "small" and settings.budget <= FREE_SECONDS
    assert plan({"steps": 7}, ZeroGPUBackend().machine("auto")).settings.budget is None


def test_lineage():
    assert descends({"a": 2, "b": 1}, {"a": 2}) and descends({"a": 2}, {"a": 2})
    assert not descends({"a": 2, "b": 9}, {"a": 3}) and not descends({"a": 3}, {"a": 2, "b": 9})
