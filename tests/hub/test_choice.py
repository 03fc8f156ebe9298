from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from nanogpt.hub.choice import Choice, choose

COPIES = st.dictionaries(st.sampled_from("abc"), st.integers(1, 3)).map(lambda clock: SimpleNamespace(lineage=clock))


def saves(copy):
    return {(start, number) for start, count in copy.lineage.items() for number in range(count)}


@given(COPIES, COPIES, st.sampled_from([None, "local", "hub"]), st.booleans())
def test_a_copy_is_replaced_only_by_one_that_holds_its_work_or_when_it_is_set_aside(local, on_hub, keep, is_sound):
    choice = choose(local, on_hub, keep, hub_is_sound=is_sound)
    assert (choice is Choice.SAME) == (saves(local) == saves(on_hub))
    assert (choice is Choice.PUSH) == (saves(local) > saves(on_hub))
    assert (choice is Choice.PULL) == (saves(local) < saves(on_hub) and is_sound)
    assert choice is not Choice.KEEP_LOCAL or keep == "local"
    assert choice is not Choice.KEEP_HUB or (keep == "hub" and is_sound)
    assert choice is not Choice.ASK or keep is None or (keep == "hub" and not is_sound)


def test_the_only_copy_goes_on():
    copy = SimpleNamespace(lineage={})
    assert (choose(copy, None, "hub"), choose(None, copy, "local")) == (Choice.PUSH, Choice.PULL)
