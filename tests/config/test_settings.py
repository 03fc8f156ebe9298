import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nanogpt.config.files import parse_pairs, read_settings
from nanogpt.config.settings import PRESETS, typed
from nanogpt.errors import UserError
from nanogpt.plan.phases import More
from nanogpt.plan.plan import new_settings
from nanogpt.units import duration, parse_duration


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"dpeth": 3}, "Unknown setting 'dpeth'. Did you mean 'depth'"),
        ({"n_layer": 3}, "Did you mean 'depth'"),
        ({"width": 100, "heads": 3}, "heads 3 must divide width 100"),
        ({"width": 30, "heads": 2}, "must be even"),
        ({"heads": 4, "kv_heads": 3}, "kv_heads 3 must divide heads 4"),
        ({"depth": 0}, "depth = 0"),
        ({"depth": True}, "takes a number"),
        ({"depth": "two"}, "depth = 'two'"),
        ({"lr": "nan"}, "lr = 'nan'"),
        ({"budget": "soon"}, "90s, 5m or 2h"),
        ({"preset": "huge"}, "no preset 'huge'"),
        ({"patience": 2}, "needs eval_every"),
        ({"micro_batch": 3}, "must divide batch_size"),
        ({"hub": "no-owner"}, "OWNER/NAME"),
        ({"device": "tpu"}, "device 'tpu' is unknown"),
    ],
)
def test_a_wrong_setting_is_named(given, words):
    with pytest.raises(UserError, match=words):
        new_settings(given)


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_has_one_length(name):
    settings = new_settings({"preset": name})
    assert settings.steps and not settings.budget and not settings.epochs


def test_presets_are_those_of_the_manual():
    tiny, classic, gpt2 = (new_settings({"preset": name}) for name in ("tiny", "classic", "gpt2"))
    assert (tiny.context, tiny.tokens_per_step, gpt2.tokens_per_step, gpt2.lr) == (256, 2048, 524_288, 6e-4)
    assert (classic.lr, classic.beta1, classic.beta2, classic.weight_decay) == (3e-4, 0.9, 0.95, 0.1)
    assert (classic.warmup_steps, classic.steps, classic.lr_floor, classic.schedule) == (100, 5000, 0.1, "cosine")


def test_steps_override_a_budget_and_a_budget_the_preset():
    assert new_settings({"budget": "5m", "steps": 7}).model_dump(include={"steps", "budget"}) == {
        "steps": 7,
        "budget": None,
    }
    assert new_settings({"budget": "5m"}).model_dump(include={"steps", "budget"}) == {"steps": None, "budget": 300}


def test_derived_settings_follow_what_was_given():
    settings = new_settings(parse_pairs(["width=256", "heads = 8"]))
    assert (settings.kv_heads, settings.mlp_width) == (8, 512)
    assert new_settings({"preset": "classic", "lr": 1e-3}).embedding_lr == 1e-3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.toml", 'sample_prompt = "Café"\r\n[model]\r\ndepth = 3\r\n'),
        ("a.JSON", json.dumps({"sample_prompt": "Café", "model": {"depth": 3}}, ensure_ascii=False)),
    ],
)
def test_settings_files_read_alike_however_saved(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read_settings(tmp_path / name) == {"sample_prompt": "Café", "depth": 3}


@pytest.mark.parametrize(
    ("text", "words"),
    [("depth = ", "not valid TOML"), ('{"depth": 1, "depth": 2}', "given twice"), ("{\n'depth': 1}", "line 2")],
)
def test_a_broken_settings_file_says_where(tmp_path, text, words):
    (tmp_path / "a").write_text(text)
    with pytest.raises(UserError, match=words):
        read_settings(tmp_path / "a")


def test_durations():
    assert [parse_duration(text) for text in ("90s", "5m", "2h", "1h30m", "45", "1.5 min")] == [
        90,
        300,
        7200,
        5400,
        45,
        90,
    ]
    assert [duration(seconds) for seconds in (22_200, 300, 61, 0.2)] == ["6 h 10 min", "5 min", "1 min 1 s", "0 s"]


@given(st.integers(1, 10**8))
def test_an_amount_can_be_typed_as_it_is_shown(number):
    for amount in (More(number, None), More(None, number if number < 3600 else number // 60 * 60)):
        assert More.parse(str(amount)) == amount
    assert More.parse(f"{number:,}").steps == typed({"steps": f"{number:,}"})["steps"] == number


@pytest.mark.parametrize("text", ["5 min", "5 Minutes", "5mins", " 300  seconds ", "4 min 60 sec"])
def test_five_minutes_can_be_spelled_out(text):
    assert More.parse(text).seconds == typed({"budget": text})["budget"] == 300


@pytest.mark.parametrize("text", ["1,5", "1,5 min", "1.000", "0,500", "1,00"])
def test_a_comma_or_point_that_may_mark_decimals_is_not_guessed_at(text):
    with pytest.raises(UserError):
        More.parse(text)
