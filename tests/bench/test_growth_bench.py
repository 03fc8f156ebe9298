import json

import pytest

from nanogpt.errors import UserError
from nanogpt_benchmarks import growth
from nanogpt_benchmarks.report import lines
from nanogpt_benchmarks.suite import Options, run_suite

RUNG = "tiny,tokenizer=bytes,context=32,batch_size=16,depth=1,heads=1,width=8,mlp_width=16"
SETTINGS = {"data": "sample", "compile": False, "dtype": "fp32", "device": "cpu"}


def test_growth_is_set_beside_the_first_shape_and_a_planned_one():
    results = json.loads(json.dumps(run_suite(SETTINGS, Options(1, 1, 1, ("growth",), (RUNG,), 1, 4), print)))
    [trial] = results["growth"]
    assert trial["shapes"][0] == "1 × 8" != trial["shapes"][-1]
    assert trial["growing"][-1] < trial["fixed"] < trial["growing"][0]
    assert "gap closed" in "\n".join(lines(results))


def test_days_too_few_for_any_growth_are_refused(monkeypatch):
    monkeypatch.setattr(growth, "DAY_TOKENS", 1)
    with pytest.raises(UserError, match="does not grow"):
        run_suite(SETTINGS, Options(1, 1, 1, ("growth",), (RUNG,), 1, 2), print)
