import json

import pytest

from nanogpt.errors import UserError
from nanogpt_benchmarks import compare
from nanogpt_benchmarks.ladder import NGRAM, PORTABLE, Contender, standings
from nanogpt_benchmarks.report import lines
from nanogpt_benchmarks.suite import Options, run_suite
from tests.runs import MICRO


def contender(rung, family, step_seconds, *offsets):
    """Each doubling of its steps gains 0.1."""
    curves = [{100 * 2**n: 3 - 0.1 * n + offset for n in range(6)} for offset in offsets]
    return Contender(rung, family, {"measured": step_seconds}, curves)


def test_ngram_is_set_against_the_best_portable_shape_seed_by_seed():
    slow, fast = contender("a", PORTABLE, 2, 0, 0), contender("b", PORTABLE, 1, 0, 0.1)
    ahead, behind = contender("a", NGRAM, 2, -0.3, -0.1), contender("b", NGRAM, 1, 1, 1)
    last = standings([slow, fast, ahead, behind], "measured")[-1]
    assert last["seconds"] == 3200
    assert [row["is_best"] for row in last["rows"]] == [False, True, True, False]
    assert last["rows"][0]["bits_per_byte"]["median"] == pytest.approx(2.6)
    assert last["rows"][2]["sooner"] == pytest.approx({"low": 2, "median": 3, "high": 4})
    assert last["rows"][3]["sooner"] is None  # it never got there


def test_the_ladder_trains_each_rung_in_both_architectures_for_equal_time(monkeypatch):
    def step_seconds(configs, *_):
        return {cfg.name: [cfg.settings.width / 32] for cfg in configs}

    monkeypatch.setattr(compare, "step_seconds", step_seconds)
    options = Options(8, 1, 1, ("ladder",), ("tiny", "tiny,width=64,ngram_rows=100"), seeds=2)
    results = json.loads(json.dumps(run_suite(MICRO | {"data": "sample", "compile": False}, options, print)))
    contenders = results["ladder"]["contenders"]
    assert [list(each["curves"][0])[-1] for each in contenders] == ["8", "8", "4", "4"]
    assert len({list(curve.values())[-1] for each in contenders for curve in each["curves"]}) == 8
    assert contenders[0]["step_seconds"]["modelled"] < contenders[1]["step_seconds"]["modelled"]
    assert "\n".join(lines(results)).count("ngram at tiny,width=64") == 6


@pytest.mark.parametrize(
    ("overrides", "only", "rung", "cause"),
    [
        ({}, ("ladder", "speed"), "tiny", "run alone"),
        ({"preset": "small"}, ("ladder",), "tiny", "--rung"),
        ({}, (), "classic", "from tiny to large"),
        ({}, (), "huge", "no preset"),
        ({}, (), "tiny,wide=2", "Unknown setting"),
    ],
)
def test_a_ladder_that_cannot_run_is_refused_with_the_cause(overrides, only, rung, cause):
    with pytest.raises(UserError, match=cause):
        run_suite(overrides, Options(1, 1, 1, only, (rung,)), print)
